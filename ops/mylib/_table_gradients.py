"""The local part of a lookup's backward. To it, a plain lookup is one of bags with one index."""

from typing import NamedTuple

import torch
from torch import Tensor

from mylib import _communicator
from mylib._formats import dequantize


class Table(NamedTuple):
    """What the gradients need to know besides the shard."""

    row_offset: int
    num_rows: int
    format: str = "dense"
    padding_idx: int | None = None
    mean: bool = False


def _summed_in(grad: Tensor, shard: Tensor) -> torch.dtype:
    return torch.promote_types(torch.promote_types(grad.dtype, shard.dtype), torch.float32)


def sparse_gradients(
    grad: Tensor,
    shard: Tensor,
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    table: Table,
    for_weights: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns rows of the shard, with repeats, the gradient of each, and that of the weights.

    `offsets` ends with the last bag's end, and need not start at 0.
    """
    sizes = offsets.diff()
    bags = torch.repeat_interleave(sizes).long()
    places = torch.arange(len(bags), device=bags.device) + offsets[0]
    chosen = indices[places].long()
    counted = torch.ones_like(chosen, dtype=torch.bool)
    if table.padding_idx is not None:
        counted = chosen != table.padding_idx % table.num_rows
    end = min(table.row_offset + len(shard), table.num_rows)
    own = counted & (chosen >= table.row_offset) & (chosen < end)
    rows, places = chosen[own] - table.row_offset, places[own]

    wide = _summed_in(grad, shard)
    values = grad[bags[own]].to(wide)
    weights_grad = values.new_zeros(len(indices) if for_weights else 0)
    if for_weights:
        weights_grad[places] = (values * dequantize(shard[rows], table.format, grad.shape[1])).sum(
            1
        )
    if weights is not None:
        values = values * weights[places, None].to(wide)
    if table.mean:
        values = values / torch.bincount(bags[counted], minlength=len(sizes))[bags[own], None]
    return rows, values, weights_grad


# An operator, so that the compiler need not trace sizes that depend on the indices.
@torch.library.custom_op("_mylib::bag_gradients", mutates_args=())
def dense_gradients(
    grad: Tensor,
    shard: Tensor,
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    for_shard: bool,
    for_weights: bool,
    row_offset: int,
    num_rows: int,
    format: str,
    padding_idx: int | None,
    mean: bool,
) -> tuple[Tensor, Tensor]:
    """Those of the shard and of the weights. One that is not wanted is empty."""
    table = Table(row_offset, num_rows, format, padding_idx, mean)
    rows, values, weights_grad = sparse_gradients(
        grad, shard, indices, offsets, weights, table, for_weights
    )
    if not for_shard:
        return shard.new_empty(0), weights_grad
    return values.new_zeros(shard.shape).index_add_(0, rows, values).to(shard.dtype), weights_grad


@dense_gradients.register_fake
def _fake_gradients(
    grad: Tensor,
    shard: Tensor,
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    for_shard: bool,
    for_weights: bool,
    *table: object,
) -> tuple[Tensor, Tensor]:
    wide = _summed_in(grad, shard)
    return (
        shard.new_empty(shard.shape if for_shard else 0),
        grad.new_empty(indices.numel() if for_weights else 0, dtype=wide),
    )


# An operator, since a compiled graph may be cached and then run by another rank.
@torch.library.custom_op("_mylib::in_whole_batch", mutates_args=())
def in_whole_batch(part: Tensor, world_size: int, group_name: str) -> Tensor:
    """This rank's part of a batch, among zeros for the others'."""
    whole = part.new_zeros(world_size, *part.shape)
    whole[_communicator.find(group_name, part.device).rank] = part
    return whole.flatten(0, 1)


@in_whole_batch.register_fake
def _fake_whole_batch(part: Tensor, world_size: int, group_name: str) -> Tensor:
    return part.new_empty(world_size * part.shape[0], part.shape[1])
