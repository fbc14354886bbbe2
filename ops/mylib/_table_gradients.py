"""The local part of a lookup's backward. To it, a plain lookup is one of bags with one index."""

from typing import NamedTuple

import torch
from torch import Tensor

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


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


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

    `offsets` ends with the last bag's end, and need not start at 0. On a GPU it may be bad.
    """
    batch, count, wide = len(grad), len(indices), _summed_in(grad, shard)
    weights_grad = grad.new_zeros(count if for_weights else 0, dtype=wide)
    # In a CUDA graph no size may depend on the data. So there every index gets a row, of zeros if
    # it is not this rank's.
    fixed = is_capturing(grad)
    first, last = (0, count) if fixed else offsets[[0, -1]].clamp(0, count).tolist()
    last = max(first, last) if batch and len(shard) else first
    places = torch.arange(first, last, device=grad.device)
    chosen = indices[first:last].long()
    bags = torch.searchsorted(offsets.long().contiguous(), places, right=True) - 1
    counted = (bags >= 0) & (bags < batch)
    bags = bags.clamp(0, batch - 1)
    if table.padding_idx is not None:
        counted &= chosen != table.padding_idx % table.num_rows
    sizes = bags.new_zeros(batch).index_add_(0, bags, counted.long()) if table.mean else None
    end = min(table.row_offset + len(shard), table.num_rows)
    own = counted & (chosen >= table.row_offset) & (chosen < end)
    rows = chosen - table.row_offset
    if fixed:
        rows = torch.where(own, rows, places % max(len(shard), 1))
    else:
        (kept,) = own.nonzero(as_tuple=True)
        rows, places, bags, own = rows[kept], places[kept], bags[kept], own[kept]

    values = grad[bags].to(wide)
    if for_weights:
        products = values * dequantize(shard[rows], table.format, grad.shape[1])
        weights_grad[places] = products.sum(1).where(own, 0)
    if weights is not None:
        values = values * weights[places, None].to(wide)
    if sizes is not None:
        values = values / sizes[bags, None]
    return rows, values.where(own[:, None], 0) if fixed else values, weights_grad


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
    if values.is_cuda and values.numel():
        # There index_add_ sums in another order on each run.
        sums = torch.ops.aten.embedding_dense_backward(values, rows, len(shard), -1, False)
    else:
        sums = values.new_zeros(shard.shape).index_add_(0, rows, values)
    return sums.to(shard.dtype), weights_grad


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
