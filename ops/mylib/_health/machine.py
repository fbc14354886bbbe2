"""What can be learnt of this host without a GPU's context, or a peer."""

import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import torch

from mylib import _tuning
from mylib._health.report import Report
from mylib._native import private
from mylib._timing import MIB

_TOOL_SECONDS = 20
_PCI_DEVICES = Path("/sys/bus/pci/devices")
# NCCL has buffers there for GPUs without peer access.
_LEAST_SHARED_MEMORY = 1024 * MIB
_DRIVER_FOR_CUDA_13 = 580
_VARIABLES = re.compile(r"MYLIB_|NCCL_|CUDA_|PYTORCH_(CUDA_)?ALLOC_CONF$")


def versions() -> str:
    return f"mylib {importlib.metadata.version('mylib-car')}, torch {torch.__version__}"


def examine(report: Report) -> None:
    report.note("Software", "Versions", f"{versions()}, Python {platform.python_version()}")
    report.note("Software", "System", platform.platform())
    report.note("Software", "mylib's kernels", "CPU and CUDA" if private.has_cuda() else "CPU")
    report.note("Software", "torch's CUDA", torch.version.cuda or "none")
    for name in sorted(filter(_VARIABLES.match, os.environ)):
        report.note("Environment", name, repr(os.environ[name]))
    _examine_gpus(report)
    report.note("Software", "Tuning file", usable_tuning(report) or "none")


def usable_tuning(report: Report) -> str:
    """The path that `init` would read, unless it cannot."""
    path = _tuning.path_for_init(None)
    try:
        return str(path) if path and _tuning.read(path) else ""
    except ValueError as error:
        report.problem(
            f"mylib.init will fail on the tuning file {error}",
            "Repair it, or move it away and run `python -m mylib tune`.",
        )
        return ""


def _examine_gpus(report: Report) -> None:
    columns = "index,name,memory.total,pci.bus_id,compute_mode,mig.mode.current,driver_version"
    listed = _nvidia_smi(report, f"--query-gpu={columns}", "--format=csv,noheader")
    for line in listed:
        index, *facts, mode, mig, driver = (cell.strip() for cell in line.split(","))
        report.note("GPUs", f"GPU {index}", ", ".join([*facts, f"{mode} mode", f"MIG {mig}"]))
        report.note("Software", "Driver", driver)
    visible = torch.cuda.device_count()
    report.note("GPUs", "Visible to torch", visible)
    if len(listed) > 1:
        rows = [row.split() for row in _nvidia_smi(None, "topo", "-m") if re.match(r"GPU\d", row)]
        for name, *links in rows:
            report.note("Topology, by nvidia-smi topo -m", name, " ".join(links[: len(rows)]))
    if listed and not visible and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        report.problem(
            f"nvidia-smi lists {len(listed)} GPUs, and torch sees none",
            f"Check CUDA_VISIBLE_DEVICES, and that the driver is {_DRIVER_FOR_CUDA_13} or later."
            if torch.version.cuda
            else "This torch is for the CPU only. Install one for CUDA.",
        )
    if listed and visible and _is_too_old(driver):
        # torch counts GPUs that it cannot use. A forward-compatibility package may make up for it.
        report.warn(
            f"driver {driver} is too old for CUDA 13, which this torch is built for",
            f"If the ranks cannot start, install driver {_DRIVER_FOR_CUDA_13} or later.",
        )
    if visible and not private.has_cuda():
        report.problem(
            "there are GPUs, but this mylib was built without its CUDA kernels",
            "Put nvcc on PATH, and install it again with CMAKE_ARGS=-DCAR_CUDA=ON.",
        )
    if visible > 1 and os.path.isdir("/dev/shm"):
        free = shutil.disk_usage("/dev/shm").free
        if free < _LEAST_SHARED_MEMORY:
            report.warn(
                f"/dev/shm has {free // MIB} MiB free, which may be too little for NCCL",
                "Give the container more, as with `docker run --shm-size=1g`.",
            )


def _is_too_old(driver: str) -> bool:
    major, cuda = driver.partition(".")[0], torch.version.cuda or ""
    return cuda.startswith("13.") and major.isdigit() and int(major) < _DRIVER_FOR_CUDA_13


def has_exclusive_gpu(report: Report) -> bool:
    """Whether `examine` has found one that takes only one process."""
    return any("Exclusive" in fact for fact in report.facts["GPUs"].values())


def _has_gpu_on_bus() -> bool:
    return any(
        (device / "vendor").read_text().startswith("0x10de")
        and (device / "class").read_text().startswith("0x03")
        for device in _PCI_DEVICES.glob("*")
    )


def _nvidia_smi(report: Report | None, *arguments: str) -> list[str]:
    """Its lines, or none. It is a problem if it fails on a machine with GPUs."""
    if not shutil.which("nvidia-smi"):
        return []
    try:
        done = subprocess.run(
            ["nvidia-smi", *arguments], capture_output=True, text=True, timeout=_TOOL_SECONDS
        )
    except subprocess.TimeoutExpired:
        trouble = f"no answer within {_TOOL_SECONDS} s"
    else:
        if done.returncode == 0:
            return [line for line in done.stdout.splitlines() if line.strip()]
        trouble = (done.stdout + done.stderr).strip()
    if report is not None:
        (report.problem if _has_gpu_on_bus() else report.warn)(
            f"nvidia-smi fails: {trouble}",
            "If this machine has GPUs, look for Xid errors in dmesg, and reload the driver.",
        )
    return []
