"""Checks that an installed engine is a supported release, and has what a plug-in relies on.

The check reads the engine's source and imports none of it, because it runs while the engine is
still being imported, and in processes that must not touch CUDA.
"""

import ast
import dataclasses
import multiprocessing
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class Support:
    engine: str
    oldest: tuple[int, ...]
    newest: tuple[int, ...]
    """A version is compared in as many parts as each end has."""
    hooks: Mapping[str, list[str]]
    """By module, its names and its classes' fields, and its functions with the first parameters."""

    def accepts(self, version: Any, warn: Callable[[str], None]) -> bool:
        """`version` is the engine's module of that name. Only the main process gets to `warn`."""
        problem = self.problem(version.__version__, Path(version.__file__).parent)
        # Only the name marks a child process while that still imports its main module.
        if problem and multiprocessing.current_process().name == "MainProcess":
            warn(problem)
        return not problem

    def problem(self, version: str, package: Path) -> str:
        """Why the engine in the folder `package` cannot be served, or "" if it can."""
        release = tuple(int(part) for part in re.findall(r"\d+", version))
        if release < self.oldest or release[: len(self.newest)] > self.newest:
            ends = " to ".join(".".join(map(str, end)) for end in (self.oldest, self.newest))
            return f"{self.engine} {version} is not among the supported releases, {ends}"
        missing = [
            f"{package.name}.{module}.{hook}"
            for module, hooks in self.hooks.items()
            for hook in _missing(package.joinpath(*module.split(".")).with_suffix(".py"), hooks)
        ]
        return f"{self.engine} {version} lacks {', '.join(missing)}" if missing else ""


def _missing(file: Path, hooks: list[str]) -> Iterator[str]:
    found = list(_definitions(ast.parse(file.read_bytes()))) if file.exists() else []
    for hook in hooks:
        name, *parameters = re.findall(r"[\w.]+", hook)
        if not any((name, parameters) == (each, its[: len(parameters)]) for each, its in found):
            yield hook


def _definitions(scope: ast.AST, prefix: str = "") -> Iterator[tuple[str, list[str]]]:
    """Each name, and its positional parameters if it is a function's."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.FunctionDef):
            names = (each.arg for each in node.args.args)
            yield prefix + node.name, [name for name in names if name not in ("self", "cls")]
        elif isinstance(node, ast.ClassDef):
            yield prefix + node.name, []
            yield from _definitions(node, f"{prefix}{node.name}.")
            yield from ((f"{prefix}{node.name}.{name}", []) for name in _set_on_self(node))
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield prefix + node.id, []
        else:
            yield from _definitions(node, prefix)


def _set_on_self(scope: ast.ClassDef) -> Iterator[str]:
    for node in ast.walk(scope):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name
