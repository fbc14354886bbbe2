"""A layer's lookup: the raw operator, with the gradients of ranks that hold the same loss."""

import torch
from torch import Tensor

from mylib._native import public
from mylib._table_autograd import Differentiated, Lookup
from mylib._table_gradients import Tables


def lookup(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    row_offset: int,
    num_rows: int,
    dim: int,
    format: str,
    padding_idx: int | None,
    sparse: bool,
    out_dtype: torch.dtype | None,
    group_name: str,
    mode: str = "sum",
    include_last_offset: bool = True,
    codec: str = "none",
) -> Tensor:
    """Of bags, if there are offsets."""
    options = {
        "format": format,
        "embedding_dim": dim,
        "out_dtype": out_dtype,
        "group_name": group_name,
    }

    def run() -> Tensor:
        if offsets is None:
            return public.car_embedding.default(weight, indices, row_offset, num_rows, **options)
        return public.car_embedding_bag.default(
            *(weight, indices, offsets, row_offset, num_rows, weights),
            mode=mode,
            include_last_offset=include_last_offset,
            padding_idx=padding_idx,
            codec=codec,
            **options,
        )

    tables = Tables([row_offset], [num_rows], [format], padding_idx, mode == "mean")
    described = Lookup(
        tables, group_name, include_last_offset=include_last_offset, one_loss=True, sparse=sparse
    )
    return Differentiated.apply(run, described, indices, offsets, weights, weight)


# As an operator it survives torch.export, which would keep only the raw one, and its gradients.
_library = torch.library.Library("_mylib", "FRAGMENT")
_library.define(torch.library.infer_schema(lookup, mutates_args=(), op_name="layer_lookup"))
_library.impl("layer_lookup", lookup, "CompositeImplicitAutograd")
