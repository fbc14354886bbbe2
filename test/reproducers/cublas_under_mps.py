"""Shows that torch.mm can leave parts of a product unwritten under MPS. It does not use mylib.

Run it on a Hopper GPU that has no MPS server yet. It starts a private one, and multiplies matrices
of ones in a single client, with one share of the GPU after another.
"""

import itertools
import os
import subprocess
import sys
import tempfile

import torch

CONTROL = "nvidia-cuda-mps-control"
PERCENTAGES = ["50", "33.33", "25", "12.5"]
SHAPES = list(itertools.product([1, 8, 52, 128, 200, 300, 700, 1024, 2100], [1008, 4096, 8192]))
INNER = 1024


def is_written_whole(rows, columns):
    left, right = (torch.ones(n, INNER, device="cuda").bfloat16() for n in (rows, columns))
    product = left.new_full((rows, columns), torch.nan)
    return bool((torch.mm(left, right.T, out=product) == INNER).all())


def client(percentage):
    wrong = [shape for shape in SHAPES if not is_written_whole(*shape)]
    gpu = torch.cuda.get_device_properties()
    print(f"{percentage}% of {gpu.name}, {gpu.multi_processor_count} multiprocessors: ", end="")
    print(f"{len(wrong)} of {len(SHAPES)} products are wrong", *wrong)


def main():
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        subprocess.run([CONTROL, "-d"], env=env, check=True)
        try:
            for percentage in PERCENTAGES:
                share = {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": percentage}
                subprocess.run([sys.executable, __file__, percentage], env=env | share, check=True)
        finally:
            subprocess.run([CONTROL], input="quit", text=True, env=env, check=True)


if __name__ == "__main__":
    client(sys.argv[1]) if len(sys.argv) > 1 else main()
