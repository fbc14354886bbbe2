"""Versioned JSON files that users keep, and may edit. Errors name the place."""

import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn


class _Object(dict[str, Any]):
    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        keys = [key for key, _ in pairs]
        self.repeats = [key for key in self if keys.count(key) > 1]


@dataclasses.dataclass(frozen=True)
class Node:
    """A value in such a file."""

    file: Path
    place: str
    value: Any

    def refuse(self, problem: str) -> NoReturn:
        raise ValueError(f"{self.file}: {self.place or 'the top level'} {problem}")

    def fields(self, needed: Collection[str], optional: Collection[str] = ()) -> dict[str, "Node"]:
        """An optional one that is missing has the value None. Any object may have a comment."""
        found = self._of(dict, "an object")
        for key in found.repeats:
            self.refuse(f"has {key!r} twice")
        known = [*needed, *optional, "comment"]
        for key in found.keys() - known:
            self.refuse(f"has the unknown key {key!r}; the keys are {', '.join(known)}")
        for key in (key for key in needed if key not in found):
            self.refuse(f"lacks the key {key!r}")
        prefix = self.place and f"{self.place}."
        return {key: Node(self.file, prefix + key, found.get(key)) for key in known}

    def items(self) -> list["Node"]:
        found = enumerate(self._of(list, "a list"))
        return [Node(self.file, f"{self.place}[{index}]", item) for index, item in found]

    def text(self, choices: Collection[str] = ()) -> str:
        found = self._of(str, "a string").strip()
        if not found or not found.isprintable() or (choices and found not in choices):
            self._expected(f"one of {', '.join(choices)}" if choices else "a line of text")
        return found

    def truth(self) -> bool:
        return self._of(bool, "true or false")

    def number(self) -> float:
        if type(self.value) not in (int, float) or not 0 <= self.value < 2**63:
            self._expected("a number from 0 up")
        return self.value

    def whole(self) -> int:
        if self.number() % 1:
            self._expected("a whole number")
        return int(self.value)

    def _of(self, kind: type, what: str) -> Any:
        return self.value if isinstance(self.value, kind) else self._expected(what)

    def _expected(self, what: str) -> NoReturn:
        self.refuse(f"must be {what}, not {json.dumps(self.value)[:60]}")


def has_content(path: Path) -> bool:
    """Not so a pipe, which reading might wait for."""
    return path.is_file() and path.stat().st_size > 0


def read(path: Path, kind: str, version: int, keys: Collection[str]) -> dict[str, Node]:
    """Raises ValueError. `version` is the latest that the caller knows."""
    top = Node(path, "", _parse(path))
    if isinstance(top.value, dict):
        if top.value.get("format", kind) != kind:
            Node(path, "format", top.value["format"]).text([kind])
        for key in (key for key in ("format", "version") if key not in top.value):
            top.refuse(f"lacks the key {key!r}")
        found = Node(path, "version", top.value["version"])
        if not 1 <= found.whole() <= version:
            advice = "; upgrade mylib" * (found.whole() > version)
            found.refuse(f"is {found.value}, and this release reads 1 to {version}{advice}")
    return top.fields(["format", "version", *keys])


def text_of(kind: str, version: int, content: dict[str, Any]) -> str:
    return json.dumps({"format": kind, "version": version} | content, indent=2, ensure_ascii=False)


def write(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    """Leaves any old file whole until the new one is."""
    text = text_of(kind, version, content)
    if path.exists() and not path.is_file():
        path.write_text(text + "\n", encoding="utf-8")
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_text(text + "\n", encoding="utf-8")
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)


def _parse(path: Path) -> Any:
    try:
        # From bytes, it finds UTF-16 and byte order marks by itself.
        return json.loads(path.read_bytes(), object_pairs_hook=_Object)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise ValueError(f"{path}: {place} is not valid JSON ({error.msg})") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"{path}: line {line} is not Unicode; save it as UTF-8") from None
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None
