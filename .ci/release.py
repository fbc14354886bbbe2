"""Builds the files of a release, and tries them as users would. ./run calls it."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DIST = ROOT / "dist"
ARCHITECTURES = "8.0;9.0;10.0;12.0+PTX"
# Most installed builds of torch are for CUDA 12, on drivers that cannot run CUDA 13's code.
OLDER_CUDA, OLDER_TAG = "12.8", "cu128"
OLDER_TOOLKIT = ROOT / "build" / OLDER_TAG
MOST_BYTES = 30_000_000
OLDEST_TORCH, TOO_OLD_TORCH = "torch==2.11.*", "torch==2.10.*"
# The torch that is imported has loaded these.
OF_TORCH = ["libtorch_cpu.so", "libc10.so"]
OF_THE_SYSTEM = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+))\.so\.\d+")


def say(text: str) -> None:
    print(f"release: {text}", flush=True)


def call(*command: str | Path, cwd: Path = ROOT, **variables: str) -> None:
    if subprocess.call(command, cwd=cwd, env=os.environ | variables):
        sys.exit(f"release: this failed: {' '.join(map(str, command))}")


def cmake_arguments() -> str:
    return f"-DCAR_CUDA=ON {os.environ.get('CMAKE_ARGS', '')}"


def older_nvcc() -> Path:
    """Installs it from conda-forge, unless that has been done."""
    nvcc = OLDER_TOOLKIT / "bin/nvcc"
    if not nvcc.exists():
        if not shutil.which("micromamba"):
            sys.exit(f"release: micromamba is needed, to install nvcc {OLDER_CUDA}")
        packages = ["cuda-nvcc-impl", "cuda-cudart-static", "cuda-driver-dev", "cuda-cccl"]
        call(
            *("micromamba", "create", "--yes", "--quiet", "--prefix", OLDER_TOOLKIT),
            *("--override-channels", "--channel", "conda-forge"),
            *(f"cuda-version={OLDER_CUDA}", *packages),
        )
    return nvcc


def build_wheel(sdist: Path, folder: Path, tag: str = "", **variables: str) -> Path:
    """The wheel is made from the sdist, which shows that that is whole. `tag` joins its version."""
    architectures = os.environ.get("TORCH_CUDA_ARCH_LIST") or ARCHITECTURES
    say(f"building for {architectures}, with {variables.get('CUDACXX', 'the usual nvcc')}")
    shutil.unpack_archive(sdist, folder / "source")
    (source,) = (folder / "source").iterdir()
    if tag:
        project = source / "pyproject.toml"
        project.write_text(re.sub(r'(?m)^(version = "[^"]+)', rf"\1+{tag}", project.read_text()))
    call(
        *(sys.executable, "-m", "build", "--no-isolation", "--wheel", "--outdir", folder, source),
        cwd=source,
        TORCH_CUDA_ARCH_LIST=architectures,
        CMAKE_ARGS=cmake_arguments(),
        **variables,
    )
    excluded = [f"--exclude={library}" for library in OF_TORCH]
    repair = [sys.executable, "-m", "auditwheel", "repair", "--only-plat", *excluded]
    call(*repair, "--wheel-dir", folder / "tagged", *folder.glob("*.whl"))
    (wheel,) = folder.glob("tagged/*.whl")
    check_wheel(wheel, folder)
    return wheel


def build() -> None:
    nvcc = older_nvcc()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        call(sys.executable, "-m", "build", "--no-isolation", "--sdist", "--outdir", folder)
        (sdist,) = folder.glob("*.tar.gz")
        wheels = [
            build_wheel(sdist, folder / "usual"),
            build_wheel(sdist, folder / OLDER_TAG, OLDER_TAG, CUDACXX=str(nvcc)),
        ]
        DIST.mkdir(exist_ok=True)
        for old in DIST.glob("mylib_car-*"):
            old.unlink()
        for made in (*wheels, sdist):
            say(f"wrote {shutil.copy(made, DIST)}, of {made.stat().st_size / 1e6:.1f} MB")


def check_wheel(wheel: Path, scratch: Path) -> None:
    if "-py3-none-manylinux" not in wheel.name or wheel.stat().st_size >= MOST_BYTES:
        sys.exit(f"release: {wheel.name}, of {wheel.stat().st_size} bytes, cannot be released")
    with zipfile.ZipFile(wheel) as archive:
        libraries = [name for name in archive.namelist() if re.search(r"\.so(\.|$)", name)]
        if libraries != ["mylib/libmylib_ops.so"]:
            sys.exit(f"release: the wheel holds the libraries {libraries}")
        library = archive.extract(libraries[0], scratch)
    needed = subprocess.check_output(["patchelf", "--print-needed", library], text=True).split()
    if others := [each for each in needed if not (each in OF_TORCH or OF_THE_SYSTEM.match(each))]:
        sys.exit(f"release: the wheel links {others}")


class Environment:
    """A clean one, outside the checkout."""

    def __init__(self, folder: Path, *requirements: str) -> None:
        say(f"making an environment with {', '.join(requirements)}")
        self.folder, self.python = folder, folder / "env/bin/python"
        call(sys.executable, "-m", "venv", "--clear", folder / "env")
        self.install(*requirements)

    def install(self, *arguments: str | Path, **variables: str) -> None:
        pip = self.python, "-m", "pip", "--quiet", "--disable-pip-version-check"
        call(*pip, "install", *arguments, cwd=self.folder, **variables)

    def run(self, command: str) -> None:
        call(self.python, "-I", "-m", "mylib", command, cwd=self.folder)

    def run_demo(self, source: str | Path, **variables: str) -> None:
        say(f"installing {source}")
        self.install("--force-reinstall", "--no-deps", source, **variables)
        self.run("demo")
        self.run("doctor")


def check() -> None:
    wheels = sorted(DIST.glob("mylib_car-*.whl"), key=lambda path: OLDER_TAG in path.name)
    found = [*wheels, *DIST.glob("mylib_car-*.tar.gz")]
    if len(found) != 3:
        sys.exit("release: dist/ must hold two wheels and one sdist; ./run wheel writes them")
    wheel, older, sdist = found
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for each in wheels:
            check_wheel(each, folder / "unpacked")
        old = Environment(folder, TOO_OLD_TORCH)
        old.install("--no-deps", wheel)
        importing = [str(old.python), "-I", "-c", "import mylib"]
        error = subprocess.run(importing, capture_output=True, text=True).stderr
        if "mylib needs torch 2.11 or later" not in error:
            sys.exit(f"release: an older torch gets no clear message:\n{error}")
        for torch in (OLDEST_TORCH, "torch"):
            newest = Environment(folder, torch, str(wheel))
            # Before the extra, whose packages would hide a missing dependency.
            newest.run("doctor")
            newest.install(f"{wheel}[demo]")
            newest.run("demo")
        newest.run_demo(older)
        # One architecture shows as much, in a quarter of the time.
        variables = {"CMAKE_ARGS": cmake_arguments()}
        if not shutil.which("nvidia-smi"):
            variables["TORCH_CUDA_ARCH_LIST"] = os.environ.get("TORCH_CUDA_ARCH_LIST") or "9.0"
        for source in (sdist, f"git+{ROOT.as_uri()}"):
            newest.run_demo(source, **variables)
    say("the wheels, the sdist and the repository's last commit all work")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["build", "check"])
    build() if parser.parse_args().step == "build" else check()
