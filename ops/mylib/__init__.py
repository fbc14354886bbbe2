"""Custom allreduce kernels for PyTorch.

Importing registers the operators in `torch.ops.mylib`, and torch.distributed's "car" backend.
"""

from mylib import (  # noqa: F401
    _autograd,
    _batches,
    _codec,
    _compile,
    _experts,
    _linear,
    _moves,
    _norm,
    _table_autograd,
    compiler,
    ddp,
    fsdp,
    nn,
)
from mylib._backend import BackendOptions
from mylib._communicator import Communicator, Plan
from mylib._formats import quantize_table
from mylib._init import init
from mylib._published_weights import weight_from_fp8_blocks, weight_from_gptq
from mylib._weights import dequantize_weight, quantize_weight

__all__ = [
    "BackendOptions",
    "Communicator",
    "Plan",
    "compiler",
    "ddp",
    "dequantize_weight",
    "fsdp",
    "init",
    "nn",
    "quantize_table",
    "quantize_weight",
    "weight_from_fp8_blocks",
    "weight_from_gptq",
]
