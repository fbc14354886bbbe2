"""Gradients of the table operators."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mylib import _autograd
from mylib._native import public
from mylib._table_gradients import Tables, dense_gradients, sparse_gradients
from mylib._table_shapes import layout_of

# The dense gradient of joined shards is summed in float32 first, beside their own gradients.
_MOST_JOINED_ELEMENTS = 2**23


class Lookup(NamedTuple):
    tables: Tables
    group_name: str
    dims: Sequence[int] | None = None
    """Of the tables, if there are several."""
    include_last_offset: bool = True
    scatter_world_size: int | None = None
    one_loss: bool = False
    """Whether the ranks hold the same loss, and not one each."""
    sparse: bool = False


def _runs_of(kinds: Sequence[object], sizes: Sequence[int]) -> Iterator[slice]:
    """Yields the places of neighbours of one kind, whose sizes stay within the limit together."""
    first = 0
    for end in range(1, len(kinds) + 1):
        is_last = end == len(kinds) or kinds[end] != kinds[first]
        if is_last or sum(sizes[first : end + 1]) > _MOST_JOINED_ELEMENTS:
            yield slice(first, end)
            first = end


def _parted(joined: Tensor, shards: Sequence[Tensor]) -> list[Tensor]:
    """Each shard's gradient has a storage of its own."""
    if len(shards) == 1:
        return [joined]
    return torch.ops.aten.split_with_sizes_copy(joined, [shard.shape[0] for shard in shards])


class Differentiated(torch.autograd.Function):
    """Gives gradients to the lookup that `run` makes. Without offsets, it is a plain one."""

    @staticmethod
    def forward(
        ctx: Any,
        run: Callable[[], Tensor],
        lookup: Lookup,
        indices: Tensor,
        offsets: Tensor | None,
        weights: Tensor | None,
        *shards: Tensor,
    ) -> Tensor:
        ctx.lookup = lookup
        if weights is None or not weights.requires_grad:
            # Only their shapes matter, so they may change before the backward.
            shards = tuple(shard.new_zeros(()).expand(shard.shape) for shard in shards)
        ctx.save_for_backward(indices, offsets, weights, *shards)
        return run()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        lookup: Lookup = ctx.lookup
        indices, offsets, weights, *shards = ctx.saved_tensors
        for_weights, *for_shards = ctx.needs_input_grad[4:]
        if lookup.scatter_world_size is not None:
            grad = public.car_allgather.default(
                grad, lookup.scatter_world_size, group_name=lookup.group_name
            )
        elif not lookup.one_loss:
            grad = public.car_allreduce.default(grad, group_name=lookup.group_name)
        if offsets is None:
            indices = indices.reshape(-1)
            grad = grad.reshape(indices.numel(), grad.shape[-1])
            offsets = torch.arange(indices.numel() + 1, device=indices.device)
        elif not lookup.include_last_offset:
            offsets = torch.cat([offsets, offsets.new_full((1,), indices.numel())])

        batch, dims = grad.shape[0], lookup.dims or [grad.shape[1]]
        columns = list(itertools.accumulate(dims, initial=0))
        kinds = [(dims[at], shard.dtype, for_shards[at]) for at, shard in enumerate(shards)]
        # Only a dense gradient takes memory in proportion to its shard.
        sizes = [
            shard.numel() if is_wanted and not lookup.sparse else 0
            for shard, is_wanted in zip(shards, for_shards, strict=True)
        ]
        shard_grads: list[Tensor | None] = []
        weights_grads = []
        for run in _runs_of(kinds, sizes):
            if not (is_wanted := for_shards[run.start]) and not for_weights:
                shard_grads += [None] * len(shards[run])
                continue
            tables = lookup.tables.part(run)
            part = grad[:, columns[run.start] : columns[run.stop]]
            starts = offsets[run.start * batch : run.stop * batch + 1]
            arguments = part, shards[run], indices, starts, weights, for_weights
            if lookup.sparse and is_wanted:
                grads, weights_grad = sparse_gradients(*arguments, tables)
            else:
                row_offsets, num_rows, formats, *options = tables
                joined, weights_grad = dense_gradients(
                    *arguments, is_wanted, row_offsets, num_rows, ",".join(formats), *options
                )
                grads = _parted(joined, shards[run]) if is_wanted else []
            shard_grads += grads or [None] * len(shards[run])
            weights_grads.append(weights_grad)

        total = None
        if for_weights:
            # A rank's weights reach only the rows that it has.
            total = functools.reduce(torch.add, weights_grads).to(weights.dtype)
            if lookup.one_loss:
                total = public.car_allreduce.default(total, group_name=lookup.group_name)
        return None, None, None, None, total, *shard_grads


# Each takes an operator's arguments, and returns those of Differentiated after `run`.


def _embedding(
    shard: Tensor, indices: Tensor, row_offset: int, num_rows: int, **options: Any
) -> tuple[Any, ...]:
    lookup = Lookup(Tables([row_offset], [num_rows], ["dense"]), options.get("group_name", ""))
    return lookup, indices, None, None, shard


def _embedding_bag(
    shard: Tensor,
    indices: Tensor,
    offsets: Tensor,
    row_offset: int,
    num_rows: int,
    weights: Tensor | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    format, mean = options.get("format", "dense"), options.get("mode") == "mean"
    lookup = Lookup(
        Tables([row_offset], [num_rows], [format], options.get("padding_idx"), mean),
        options.get("group_name", ""),
        include_last_offset=options.get("include_last_offset", False),
    )
    return lookup, indices, offsets, weights, shard


def _embedding_bags(
    shards: Sequence[Tensor],
    indices: Tensor,
    offsets: Tensor,
    row_offsets: Sequence[int],
    num_rows: Sequence[int],
    weights: Tensor | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    formats, dims = layout_of(shards, options)
    lookup = Lookup(
        Tables(row_offsets, num_rows, formats, mean=options.get("mode") == "mean"),
        options.get("group_name", ""),
        dims,
        scatter_world_size=options.get("scatter_world_size"),
        sparse=options.get("sparse", False),
    )
    return lookup, indices, offsets, weights, *shards


_autograd.register(public.car_embedding.default, Differentiated, _embedding)
_autograd.register(public.car_embedding_bag.default, Differentiated, _embedding_bag)
_autograd.register(public.car_embedding_bags.default, Differentiated, _embedding_bags)
_autograd.register(
    public.car_sparse_allreduce.default,
    _autograd.WithoutGradient,
    lambda *args, **_: ("car_sparse_allreduce has no gradient; detach its values", args[1]),
)
