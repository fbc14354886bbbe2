"""Compiles an entry point to the kernels whose headers another package ships."""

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
    """For a peer in FlashInfer's headers. Exits with the remedy if it cannot be built."""
    if is_built(name):
        return
    package = folder_of("flashinfer")
    if package is None or not shutil.which("nvcc"):
        sys.exit("This benchmark needs nvcc, and: pip install --no-deps flashinfer-python")
    folders = [f"-I{package / 'data' / folder}" for folder in ("include", "spdlog/include")]
    compile_library(name, ["-std=c++17", "-use_fast_math", f"-arch={architecture}", *folders])


def is_built(name: str) -> bool:
    """A library that is there is kept, so that one can be built elsewhere."""
    return (LIBRARIES / f"{name}.so").exists()


def folder_of(package: str) -> Path | None:
    """Finds a package without importing it."""
    found = importlib.util.find_spec(package)
    return None if found is None or found.origin is None else Path(found.origin).parent


def compile_library(name: str, options: list[str]) -> None:
    LIBRARIES.mkdir(parents=True, exist_ok=True)
    usual = ["-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-shared", "-Xcompiler=-fPIC"]
    files = [str(SOURCES / f"{name}.cu"), "-o", str(LIBRARIES / f"{name}.so")]
    subprocess.run(["nvcc", *usual, *options, *files], check=True)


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
