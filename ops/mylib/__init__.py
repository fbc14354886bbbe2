"""Custom allreduce kernels for PyTorch.

Importing registers the operators in `torch.ops.mylib`, and torch.distributed's "car" backend.
"""

from mylib import (  # noqa: F401
    _autograd,
    _codec,
    _compile,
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

__all__ = [
    "BackendOptions",
    "Communicator",
    "Plan",
    "compiler",
    "ddp",
    "fsdp",
    "init",
    "nn",
    "quantize_table",
]
