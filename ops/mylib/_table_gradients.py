"""The local part of a lookup's backward. To it, a plain lookup is one of bags with one index.

It takes neighbouring tables of one width and dtype at once, as if their shards were one.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mylib._formats import dequantize


class Tables(NamedTuple):
    """What the gradients need to know besides the shards."""

    row_offsets: Sequence[int]
    num_rows: Sequence[int]
    formats: Sequence[str]
    padding_idx: int | None = None
    """Only a single table has one."""
    mean: bool = False

    def part(self, run: slice) -> "Tables":
        return self._replace(
            row_offsets=self.row_offsets[run],
            num_rows=self.num_rows[run],
            formats=self.formats[run],
        )


class _RowGradients(NamedTuple):
    """It has an entry for each use of a row, so rows repeat."""

    rows: Tensor
    """Each is counted from the start of its own shard."""
    joined_rows: Tensor
    values: Tensor
    counts: list[int] | None
    """If the entries are sorted by table, this says how many each table has."""
    weights_grad: Tensor


def _summed_in(grad: Tensor, shard: Tensor) -> torch.dtype:
    return torch.promote_types(torch.promote_types(grad.dtype, shard.dtype), torch.float32)


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _of_each(table: Tensor, columns: list[list[int]]) -> Sequence[Tensor | int]:
    """Looks each of the numbers in `table` up in each of the columns."""
    if len(columns[0]) == 1:
        return [column[0] for column in columns]
    if is_capturing(table):
        # A graph cannot hold a copy from the host's ordinary memory.
        values = [table.new_full((), value) for column in columns for value in column]
        return torch.stack(values).view(len(columns), -1)[:, table].unbind()
    return table.new_tensor(columns)[:, table].unbind()


def _read(
    shards: Sequence[Tensor],
    formats: Sequence[str],
    dim: int,
    table: Tensor,
    rows: Tensor,
    counts: list[int] | None,
) -> Tensor:
    """Returns the values of `rows`, each from the shard that `table` names."""
    if counts is not None:
        parts = zip(shards, rows.split(counts), formats, strict=True)
        found = [dequantize(shard[its_rows], format, dim) for shard, its_rows, format in parts]
        return torch.cat(found) if len(found) > 1 else found[0]
    # Without counts, each shard is read for every entry, and only its own entries are kept.
    values = shards[0].new_zeros(len(rows), dim)
    for number, (shard, format) in enumerate(zip(shards, formats, strict=True)):
        if len(shard):
            its_values = dequantize(shard[rows.clamp(0, len(shard) - 1)], format, dim)
            values = its_values.where(table[:, None] == number, values)
    return values


def _row_gradients(
    grad: Tensor,
    shards: Sequence[Tensor],
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    tables: Tables,
    for_weights: bool,
    sparse: bool = False,
) -> _RowGradients:
    """Finds this rank's rows among the indices, their gradients, and that of the weights.

    `offsets` ends with the last bag's end, and need not start at 0. On a GPU it may be bad.
    """
    batch, count, wide = len(grad), len(indices), _summed_in(grad, shards[0])
    starts = list(itertools.accumulate(map(len, shards), initial=0))
    bag_count, dim = batch * len(shards), grad.shape[1] // len(shards)
    weights_grad = grad.new_zeros(count if for_weights else 0, dtype=wide)
    # In a CUDA graph no size may depend on the data. So there every index gets a row, of zeros if
    # it is not this rank's.
    fixed = is_capturing(grad)
    first, last = (0, count) if fixed else offsets[[0, -1]].clamp(0, count).tolist()
    last = max(first, last) if batch and starts[-1] else first
    places = torch.arange(first, last, device=grad.device)
    chosen = indices[first:last].long()
    bags = torch.searchsorted(offsets.long().contiguous(), places, right=True) - 1
    counted = (bags >= 0) & (bags < bag_count)
    bags = bags.clamp(0, bag_count - 1)
    if tables.padding_idx is not None:
        counted &= chosen != tables.padding_idx % tables.num_rows[0]
    sizes = bags.new_zeros(bag_count).index_add_(0, bags, counted.long()) if tables.mean else None
    ends = [
        min(begin + len(shard), rows)
        for begin, shard, rows in zip(tables.row_offsets, shards, tables.num_rows, strict=True)
    ]
    table = bags // max(batch, 1)
    begin, end, start = _of_each(table, [[*tables.row_offsets], ends, starts[:-1]])
    own = counted & (chosen >= begin) & (chosen < end)
    rows = chosen - begin
    joined_rows, counts = rows + start, None
    if fixed:
        joined_rows = joined_rows.where(own, places % max(starts[-1], 1))
    else:
        (kept,) = own.nonzero(as_tuple=True)
        if len(shards) == 1:
            counts = [len(kept)]
        elif for_weights or sparse:
            # Bad offsets on a GPU may have mixed the tables up.
            in_order, order = table[kept].sort(stable=True)
            kept, counts = kept[order], in_order.bincount(minlength=len(shards)).tolist()
        rows, joined_rows, table, places, bags, own = (
            each[kept] for each in (rows, joined_rows, table, places, bags, own)
        )

    values = grad.unflatten(1, (len(shards), dim))[bags % max(batch, 1), table].to(wide)
    if for_weights:
        products = values * _read(shards, tables.formats, dim, table, rows, counts)
        weights_grad[places] = products.sum(1).where(own, 0)
    if weights is not None:
        values = values * weights[places, None].to(wide)
    if sizes is not None:
        values = values / sizes[bags, None]
    if fixed:
        values = values.where(own[:, None], 0)
    return _RowGradients(rows, joined_rows, values, counts, weights_grad)


def sparse_gradients(
    grad: Tensor,
    shards: Sequence[Tensor],
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    for_weights: bool,
    tables: Tables,
) -> tuple[list[Tensor], Tensor]:
    """Returns the shards' gradients, with repeated rows, and that of the weights."""
    if is_capturing(grad):
        raise RuntimeError(
            "a sparse gradient cannot be captured in a CUDA graph, since its size depends on the "
            "indices; use sparse=False"
        )
    rows, _, values, counts, weights_grad = _row_gradients(
        grad, shards, indices, offsets, weights, tables, for_weights, sparse=True
    )
    values = values.to(shards[0].dtype)
    parts = zip(rows[None].split(counts, 1), values.split(counts), shards, strict=True)
    return [
        torch.sparse_coo_tensor(its_rows, its_values, shard.shape, check_invariants=False)
        for its_rows, its_values, shard in parts
    ], weights_grad


# An operator, so that the compiler need not trace sizes that depend on the indices.
@torch.library.custom_op("_mylib::joined_bag_gradients", mutates_args=())
def dense_gradients(
    grad: Tensor,
    shards: Sequence[Tensor],
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    for_weights: bool,
    for_shards: bool,
    row_offsets: Sequence[int],
    num_rows: Sequence[int],
    format: str,
    padding_idx: int | None,
    mean: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the gradient of the joined shards and that of the weights. One that is not wanted is
    empty.

    `format` names each shard's format, with commas between them. Only the weights' gradient uses
    it. Cached backward graphs call this operator, so its schema must stay as it is.
    """
    tables = Tables(row_offsets, num_rows, format.split(","), padding_idx, mean)
    _, rows, values, _, weights_grad = _row_gradients(
        grad, shards, indices, offsets, weights, tables, for_weights
    )
    if not for_shards:
        return shards[0].new_empty(0), weights_grad
    count = sum(map(len, shards))
    if values.is_cuda and values.numel():
        # There index_add_ sums in another order on each run.
        sums = torch.ops.aten.embedding_dense_backward(values, rows, count, -1, False)
    else:
        sums = values.new_zeros(count, shards[0].shape[1]).index_add_(0, rows, values)
    return sums.to(shards[0].dtype), weights_grad


@dense_gradients.register_fake
def _fake_gradients(
    grad: Tensor,
    shards: Sequence[Tensor],
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    for_weights: bool,
    for_shards: bool,
    *tables: object,
) -> tuple[Tensor, Tensor]:
    shape = sum(shard.shape[0] for shard in shards), shards[0].shape[1]
    return (
        shards[0].new_empty(shape if for_shards else 0),
        grad.new_empty(indices.numel() if for_weights else 0, dtype=_summed_in(grad, shards[0])),
    )


# Torch's compile cache outlives an upgrade of mylib, and its backward graphs may call this form.
@torch.library.custom_op("_mylib::bag_gradients", mutates_args=())
def _gradients_of_one_table(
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
    tables = [row_offset], [num_rows], format, padding_idx, mean
    return dense_gradients(
        grad, [shard], indices, offsets, weights, for_weights, for_shard, *tables
    )
