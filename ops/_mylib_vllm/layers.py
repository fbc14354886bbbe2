"""Puts our operators into a loaded model: in its linear layers and experts, and in the functions
through which uncompiled models ask for an allreduce with its norm."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)

from _mylib_vllm import experts, fusions, operators


class SmallBatchLinearMethod(UnquantizedLinearMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dtype != layer.weight.dtype:
            return super().apply(layer, x, bias)
        return operators.local_linear(x, layer.weight, bias)


def adapt(model: torch.nn.Module, config: Any) -> None:
    if fusions.LINEAR in fusions.chosen(config):
        for layer in filter(_is_plain_linear, model.modules()):
            layer.quant_method = SmallBatchLinearMethod()
    if fusions.NORM in fusions.chosen(config):
        _replace_fused_functions()
        experts.adapt(config)


def _is_plain_linear(layer: Any) -> bool:
    return (
        isinstance(layer, ColumnParallelLinear | RowParallelLinear)
        and type(layer.quant_method) is UnquantizedLinearMethod
        and layer.weight.dtype in (torch.bfloat16, torch.float16)
        and layer.weight.dim() == 2
    )


def fused_allreduce_rms_norm(
    hidden_states: Tensor, residual: Tensor | None, norm: Any, weight_offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    return operators.rmsnorm(
        *(hidden_states, residual, norm.weight, norm.variance_epsilon),
        weight_offset=weight_offset,
        group_name=get_tp_group().unique_name,
    )


_FUSED_FUNCTIONS = {
    "fused_allreduce_rms_norm": fused_allreduce_rms_norm,
    "fused_allreduce_gemma_rms_norm": functools.partial(
        fused_allreduce_rms_norm, weight_offset=1.0
    ),
}


def _replace_fused_functions() -> None:
    """Models import them by name, and releases keep them in different modules."""
    for module_name, module in list(sys.modules.items()):
        for name, ours in _FUSED_FUNCTIONS.items() if module_name.startswith("vllm.") else ():
            code = getattr(vars(module).get(name), "__code__", None)
            if code and code.co_varnames[: code.co_argcount] == (
                "hidden_states",
                "residual",
                "norm",
            ):
                setattr(module, name, ours)
