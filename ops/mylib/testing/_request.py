"""What passes between a test and its ranks."""

import dataclasses
import functools
import importlib
import importlib.util
import inspect
import pickle
import sys
from collections.abc import Callable
from typing import Any

_SCRIPT = "__mylib_main__"


@dataclasses.dataclass(frozen=True)
class Request:
    """A call of a function that the ranks can import."""

    search_path: list[str]
    module: str
    file: str
    name: str
    arguments: bytes
    renew: bool
    """Whether the world's communicator is to be set up anew."""

    @staticmethod
    def of(function: Callable[..., Any], arguments: Any, renew: bool) -> "Request":
        if not inspect.isfunction(function) or "<" in function.__qualname__:
            raise ValueError(f"function must be defined at the top of a module, not {function!r}")
        if function.__module__ == "__main__":
            # For results whose classes the script defines.
            sys.modules.setdefault(_SCRIPT, sys.modules["__main__"])
        return Request(
            list(sys.path),
            function.__module__,
            inspect.getfile(inspect.unwrap(function)),
            function.__qualname__,
            pickle.dumps(arguments),
            renew,
        )

    def function(self) -> Callable[..., Any]:
        sys.path[:] = self.search_path
        found = functools.reduce(getattr, self.name.split("."), _load(self.module, self.file))
        return getattr(found, "body_on_ranks", found)


@dataclasses.dataclass(frozen=True)
class Reply:
    value: bytes = pickle.dumps(None)
    traceback: str | None = None
    skipped: str | None = None
    position: tuple[int, int] | None = None
    """The world communicator's counts of calls and refusals. None if it has failed or closed."""


@functools.cache
def _load(name: str, file: str) -> Any:
    if name == "__main__":
        # Under another name, so that the script does not start ranks of its own.
        name = _SCRIPT
    else:
        try:
            module = importlib.import_module(name)
            if module.__file__ == file:
                return module
        except ModuleNotFoundError:
            pass
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise ImportError(f"cannot import {file}")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if name == _SCRIPT:
        sys.modules["__main__"] = module
    spec.loader.exec_module(module)
    return module
