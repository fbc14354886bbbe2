"""Replaces a model's layers with sharded ones, and keeps its tied weights tied."""

import contextvars
import dataclasses
import fnmatch
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from mylib.nn._sharded import Sharded

Model = TypeVar("Model", bound=nn.Module)
_Plan = Mapping[str, Callable[[Any], nn.Module]]


@dataclasses.dataclass(frozen=True)
class _Copy:
    """`layer` has copied its part of `source`, as its tensor `name`."""

    source: Tensor
    layer: Sharded
    name: str

    def part(self) -> tuple[Any, ...]:
        """Equal for copies that can be one parameter."""
        layer, tensor = self.layer, getattr(self.layer, self.name)
        dim = layer._split_dims().get(self.name)
        kept = None if dim is None else (dim, layer._offset(), layer._count(), layer._ranks)
        # The codes of a quantized weight depend on which values share a scale.
        granularity = getattr(layer, "_granularity", "row") if self.name == "weight" else None
        return kept, granularity, type(tensor), tensor.shape, tensor.dtype, tensor.device


_copies: contextvars.ContextVar[list[_Copy] | None] = contextvars.ContextVar("copies", default=None)
"""Inside `parallelize`, the copies that its plan has made."""
_copied = WeakIdKeyDictionary()
"""For each parameter that a layer has copied, weak references to its module and to that layer."""


def note_copies(module: nn.Module, layer: Sharded, stacklevel: int) -> None:
    """`layer` has just been made from `module`. `stacklevel` leads to the user's call."""
    copies = _copies.get()
    for name, source in module.named_parameters(recurse=False):
        if getattr(layer, name, None) is None:
            continue
        if copies is not None:
            copies.append(_Copy(source, layer, name))
        if not getattr(layer, name).requires_grad:
            continue
        earlier = _copied.get(source)
        if copies is None and earlier and (earlier[0]() is not module or earlier[1]() is not None):
            warnings.warn(
                f"another layer was made from the same {name}, and the two are not tied, so their "
                "gradients will differ from the unsharded model's; use mylib.nn.parallelize",
                stacklevel=stacklevel,
            )
        _copied[source] = weakref.ref(module), weakref.ref(layer)


def parallelize(model: Model, plan: _Plan) -> Model:
    """Replaces submodules of `model` in place, and returns it. After an error it is unchanged.

    Args:
        plan: Maps `fnmatch` patterns of submodules' names to functions that make their
            replacements, such as `RowParallelLinear.from_module`. The first pattern that matches
            counts.

    Tied weights stay tied. If a trainable one cannot, that is a ValueError.
    """
    chosen = _choose(model, plan)
    originals = {name: model.get_submodule(name) for name in chosen}
    copies: list[_Copy] = []
    token = _copies.set(copies)
    try:
        for name, make in chosen.items():
            if not isinstance(replacement := make(originals[name]), nn.Module):
                raise ValueError(f"plan must give a module for {name!r}, not {replacement!r}")
            model.set_submodule(name, replacement)
        _tie(model, copies)
    except BaseException:
        for name, original in originals.items():
            model.set_submodule(name, original)
        raise
    finally:
        _copies.reset(token)
    return model


def _choose(model: nn.Module, plan: _Plan) -> dict[str, Callable[[Any], nn.Module]]:
    """The function for each submodule that is to be replaced. Those inside one are left to it."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(plan, Mapping) or not all(
        isinstance(pattern, str) and callable(make) for pattern, make in plan.items()
    ):
        raise ValueError(
            "plan must map patterns to functions such as RowParallelLinear.from_module"
        )
    names = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    for pattern in plan:
        if not fnmatch.filter(names, pattern):
            raise ValueError(f"plan has the pattern {pattern!r}, which matches no submodule")
    chosen: dict[str, Callable[[Any], nn.Module]] = {}
    for name in names:
        makers = [make for pattern, make in plan.items() if fnmatch.fnmatch(name, pattern)]
        if makers and not any(name.startswith(f"{outer}.") for outer in chosen):
            chosen[name] = makers[0]
    return chosen


def _tie(model: nn.Module, copies: list[_Copy]) -> None:
    paths = {layer: name for name, layer in model.named_modules()}
    whole = {id(parameter): name for name, parameter in model.named_parameters()}
    firsts: dict[int, _Copy] = {}
    for copy in (copy for copy in copies if copy.layer in paths):
        first, path = firsts.setdefault(id(copy.source), copy), f"{paths[copy.layer]}.{copy.name}"
        other = whole.get(id(copy.source))
        if first.part() == copy.part():
            setattr(copy.layer, copy.name, getattr(first.layer, first.name))
        else:
            other = f"{paths[first.layer]}.{first.name}"
        if other is not None and copy.source.requires_grad:
            raise ValueError(
                f"plan would untie {path} from {other}; shard both in the same way, or freeze them "
                "with requires_grad_(False)"
            )
