"""Shapes and gradients of the exchanges between ranks' own batches and their tables' owners.

A size that depends on the rank comes from an argument, or is left open, since a compiled graph
may be cached and then run by another rank.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mylib import _autograd, _compile, _torch_shortcut
from mylib._moves import Adjoint, some_size
from mylib._native import public

Sizes = Sequence[int]


def _own_size(options: dict[str, Any], argument: str = "output_size") -> Any:
    size = options.get(argument)
    return torch.library.get_ctx().new_dynamic_size() if size is None else some_size(size)


def _width(dims: Sizes, options: dict[str, Any]) -> int:
    features = options.get("features") or range(len(dims))
    offsets = options.get("column_offsets") or [0] * len(dims)
    return some_size(sum(dim for _, _, dim in set(zip(features, offsets, dims, strict=False))))


def _jagged_shapes(
    lengths: Tensor,
    indices: Tensor,
    weights: Tensor | None,
    batch_sizes: Sizes,
    owners: Sizes,
    num_rows: Sizes,
    capacity: int,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    room = some_size(capacity)
    return (
        indices.new_empty(_own_size(options, "num_offsets")),
        indices.new_empty(room),
        indices.new_empty(0, dtype=torch.float32) if weights is None else weights.new_empty(room),
    )


def _pooled_shape(
    input: Tensor, batch_sizes: Sizes, owners: Sizes, dims: Sizes, **options: Any
) -> Tensor:
    if options.get("reverse"):
        return input.new_empty(some_size(sum(batch_sizes)), _own_size(options))
    return input.new_empty(_own_size(options), _width(dims, options))


def _lookup_shape(
    shards: Sequence[Tensor],
    indices: Tensor,
    offsets: Tensor,
    batch_sizes: Sizes,
    owners: Sizes,
    dims: Sizes,
    *rest: Any,
    **options: Any,
) -> Tensor:
    dtype = options.get("out_dtype") or torch.float32
    return indices.new_empty(_own_size(options), _width(dims, options), dtype=dtype)


def _back_from_pooled(
    input: Tensor, *placement: Sizes, **options: Any
) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    was_reverse, shape = options.get("reverse", False), input.shape

    def back(grad: Tensor) -> Tensor:
        changes = {
            "codec": options.get("grad_codec", "none"),
            "grad_codec": "none",
            "reverse": not was_reverse,
            "output_size": shape[0 if was_reverse else 1],
        }
        return public.car_pooled_alltoall.default(grad, *placement, **options | changes)

    return back, input


_compile.register_collective("jagged_alltoall", _jagged_shapes)
_compile.register_collective("pooled_alltoall", _pooled_shape)
_compile.register_collective("pooled_lookup", _lookup_shape)
_autograd.register_without_gradient(public.car_jagged_alltoall)
_autograd.register(public.car_pooled_alltoall.default, Adjoint, _back_from_pooled)
_autograd.register_without_gradient(public.car_pooled_lookup)
for _packet in (public.car_jagged_alltoall, public.car_pooled_alltoall, public.car_pooled_lookup):
    _torch_shortcut.install(_packet)
