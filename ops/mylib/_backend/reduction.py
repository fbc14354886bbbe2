"""Which reductions exist for which dtypes, and which of them the operators have."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

BITWISE = ("band", "bor", "bxor")
_FLOATING = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_WHOLE = (torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64)
_NAMES = {kind.value: name.lower() for name, kind in ReduceOp.RedOpType.__members__.items()}
_PREMUL_SUM = ReduceOp.PREMUL_SUM.value


@dataclasses.dataclass(frozen=True)
class Reduction:
    op: str
    """The name of a `ReduceOp`, in lower case."""
    codec: str = "none"
    factor: float | Tensor | None = None
    """Multiplies each rank's input."""
    has_operator: bool = True
    refusal: str = ""
    """Why there is no such reduction, if there is none."""

    def scaled(self, tensor: Tensor) -> Tensor:
        if self.factor is None:
            return tensor
        # Torch cannot multiply FP8 on a GPU.
        wide = tensor.float() if tensor.itemsize == 1 else tensor
        return (wide * self.factor).to(tensor.dtype)


def reductions(codec: str) -> Callable[[Any, Tensor], Reduction]:
    """Makes the function from a `ReduceOp` and a tensor to their reduction."""
    known = functools.cache(functools.partial(_reduction, codec))

    def find(op: Any, tensor: Tensor) -> Reduction:
        # The hash of a ReduceOp is its enumerator, which takes a microsecond longer by name.
        kind = hash(op)
        found = known(kind, tensor.dtype, tensor.layout)
        if kind != _PREMUL_SUM:
            return found
        factor = op.__getstate__()[1]
        if isinstance(factor, Tensor):
            factor = factor.detach().reshape(()).clone()
        return dataclasses.replace(found, factor=factor)

    return find


def _reduction(codec: str, kind: int, dtype: torch.dtype, layout: torch.layout) -> Reduction:
    """Complex numbers are summed as pairs of real ones."""
    name = _NAMES[kind]
    op = "sum" if name == "premul_sum" else name
    is_sum = op in ("sum", "avg")
    is_sparse = layout is torch.sparse_coo
    is_whole = not (dtype.is_floating_point or dtype.is_complex)
    if (
        (is_whole and dtype not in _WHOLE)
        or (op in BITWISE and not is_whole)
        or (name == "premul_sum" and is_whole)
        or (op == "avg" and dtype == torch.bool)
        or (not is_sum and (dtype.is_complex or is_sparse))
    ):
        tensors = f"sparse {dtype}" if is_sparse else dtype
        refusal = f"op cannot be ReduceOp.{name.upper()} for {tensors} tensors"
        return Reduction(op, has_operator=False, refusal=refusal)
    if layout is not torch.strided and (not is_sparse or dtype.is_complex):
        return Reduction(op, has_operator=False)
    if is_sum and dtype.to_real() in _FLOATING:
        return Reduction(op, codec)
    has_dtype = dtype in (*_FLOATING, torch.int32, torch.int64)
    return Reduction(op, has_operator=has_dtype and op in ("sum", "max", "min"))
