"""Loads the compiled operators."""

from pathlib import Path

import torch

if tuple(int(part) for part in torch.__version__.split(".")[:2]) < (2, 11):
    raise ImportError(f"mylib needs torch 2.11 or later, and found {torch.__version__}")

_LIBRARY = Path(__file__).with_name("libmylib_ops.so")
if not _LIBRARY.exists():
    raise ImportError(f"{_LIBRARY.parent} is not built; install it with pip, or use ./run")
torch.ops.load_library(str(_LIBRARY))

public = torch.ops.mylib
private = torch.ops._mylib
