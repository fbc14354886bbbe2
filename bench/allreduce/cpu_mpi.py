"""Times the CPU engine beside Open MPI's allreduce over shared memory, through the C++ API."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import ROOT, common

BUILD = ROOT / "build/bench/cpu"
PROGRAM = BUILD / "cpu_mpi"
# Its own choice, and then recursive doubling, the ring, the segmented ring and Rabenseifner's.
ALGORITHMS = [0, 3, 4, 5, 6]


def build() -> None:
    settings = ["-GNinja", "-DCAR_CUDA=OFF", "-DCMAKE_BUILD_TYPE=Release"]
    sources = [Path(__file__).with_suffix(".cpp"), BUILD / "src/libcar.a"]
    commands: list[list[str | Path]] = [
        ["cmake", "-S", ROOT, "-B", BUILD, *settings],
        ["cmake", "--build", BUILD, "--target", "car"],
        ["mpicxx", "-std=c++20", "-O2", f"-I{ROOT / 'include'}", *sources, "-o", PROGRAM],
    ]
    for command in commands:
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def measure(algorithm: int) -> dict[int, tuple[float, float]]:
    """By size, our microseconds and then theirs."""
    settings = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
        "OMPI_MCA_coll_tuned_allreduce_algorithm": str(algorithm),
    }
    with tempfile.TemporaryDirectory() as folder:
        command = ["mpirun", "-n", "2", "--use-hwthread-cpus", str(PROGRAM), folder]
        lines = subprocess.check_output(command, env=settings | dict(os.environ), timeout=120)
    rows = (line.split() for line in lines.splitlines())
    return {int(size): (float(ours), float(theirs)) for size, ours, theirs in rows}


def main() -> None:
    if not all(map(shutil.which, ["mpicxx", "mpirun", "cmake", "ninja"])):
        sys.exit("This benchmark needs Open MPI (Debian: libopenmpi-dev), cmake and ninja on PATH.")
    build()
    runs = [measure(algorithm) for algorithm in ALGORITHMS]
    rows = []
    for size in runs[0]:
        ours, theirs = min((run[size] for run in runs), key=lambda pair: pair[1])
        rows.append((common.size_name(size), ours, theirs, theirs / ours))
    print("Microseconds a call, at W = 2\n")
    common.print_table(["Size", "mylib", "Open MPI's best", "Speed-up"], rows)
    common.print_speedup("8 KiB to 16 MiB", [row[-1] for row in rows], 1.2)
