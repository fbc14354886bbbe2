"""Compiles an entry point to the kernels whose headers the flashinfer-python package ships."""

import ctypes
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from bench import ROOT

SOURCES = Path(__file__).parent
LIBRARIES = ROOT / "build/bench"


def build(name: str, architecture: str = "native") -> None:
    """Keeps a library that is there, so that one can be built elsewhere."""
    library = LIBRARIES / f"{name}.so"
    if library.exists():
        return
    package = importlib.util.find_spec("flashinfer")
    if package is None or package.origin is None or not shutil.which("nvcc"):
        sys.exit("This benchmark needs nvcc, and: pip install --no-deps flashinfer-python")
    data = Path(package.origin).parent / "data"
    LIBRARIES.mkdir(parents=True, exist_ok=True)
    options = ["-std=c++17", "-O3", "-use_fast_math", "-DNDEBUG", "--expt-relaxed-constexpr"]
    folders = [f"-I{data / folder}" for folder in ("include", "spdlog/include")]
    shared = ["-shared", "-Xcompiler=-fPIC", f"-arch={architecture}", "-o", str(library)]
    subprocess.run(["nvcc", *options, *folders, *shared, str(SOURCES / f"{name}.cu")], check=True)


class EntryPoint:
    """It takes an array of pointers, some numbers and a stream, and returns CUDA's status."""

    def __init__(self, library: str, function: str) -> None:
        self._function = ctypes.CDLL(str(LIBRARIES / f"{library}.so"))[function]

    def __call__(self, pointers: list[int], *numbers: float) -> None:
        if status := self._function(
            (ctypes.c_void_p * len(pointers))(*pointers),
            *(ctypes.c_float(each) if isinstance(each, float) else each for each in numbers),
            ctypes.c_void_p(torch.cuda.current_stream().cuda_stream),
        ):
            raise RuntimeError(f"{self._function.__name__} gave CUDA error {status}")
