"""Custom allreduce kernels for PyTorch. Importing registers the operators in `torch.ops.mylib`."""

from mylib import _autograd, _codec, _compile  # noqa: F401
from mylib._communicator import Communicator, Plan
from mylib._init import init

__all__ = ["Communicator", "Plan", "init"]
