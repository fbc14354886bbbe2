"""The decorator for pytest."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from mylib.testing._ranks import DEFAULT_TIMEOUT, Ranks

_shared_ranks = functools.cache(Ranks)


def on_ranks(
    *world_sizes: int, timeout: float = DEFAULT_TIMEOUT, killable: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., None]]:
    """Makes `test(context, ...)` a pytest test that runs on every rank, once for each world size.

    Its other arguments, parameters and fixtures alike, are pickled. Tests of one world size share
    their processes.
    """
    import pytest

    if not world_sizes or not all(isinstance(size, int) for size in world_sizes):
        raise ValueError("world_sizes must be one or more numbers, as in @on_ranks(2, 4)")

    def decorate(body: Callable[..., Any]) -> Callable[..., None]:
        @functools.wraps(body)
        def test(*, world_size: int, **kwargs: Any) -> None:
            __tracebackhide__ = True
            _shared_ranks(world_size, killable=killable)._run(test, (), kwargs, timeout, ())

        _context, *others = inspect.signature(body).parameters.values()
        parameters = [inspect.Parameter("world_size", inspect.Parameter.KEYWORD_ONLY), *others]
        vars(test)["__signature__"] = inspect.Signature(
            [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
        )
        vars(test)["body_on_ranks"] = body
        return pytest.mark.parametrize("world_size", world_sizes, ids="W{}".format)(test)

    return decorate
