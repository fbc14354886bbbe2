"""python -m bench: its list is complete, and the manual's commands are ones that it takes."""

import inspect
import re
import shlex
import subprocess
import sys

import pytest

from bench import ROOT
from bench.__main__ import BENCHMARKS, load, main, parser_of
from bench.peers import peer_build
from mylib.testing import Ranks

OPTIONAL = ["matplotlib", "transformers"]


def load_or_skip(name):
    try:
        return load(name)
    except SystemExit as refusal:
        if not any(f"needs {package}" in str(refusal) for package in OPTIONAL):
            raise
        pytest.skip(str(refusal))


def commands_in_the_manual():
    text = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    lines = re.findall(r"python -m bench +(?!NAME)([^`#\s][^`#\n]*)", text)
    return [shlex.split(line) for line in sorted(set(lines))]


def test_the_list_has_every_benchmark_and_needs_no_package():
    command = [sys.executable, "-E", "-S", "-m", "bench"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    names = {
        ".".join(path.relative_to(ROOT / "bench").with_suffix("").parts)
        for path in ROOT.glob("bench/**/*.py")
        if "\ndef main(" in path.read_text() and path.stem != "__main__"
    }
    assert set(re.findall(r"^  (\S+)", printed.partition("benchmarks:")[2], re.MULTILINE)) == names


def test_the_manual_names_every_benchmark_and_no_other():
    assert {name for name, *_ in commands_in_the_manual()} == set(BENCHMARKS)


@pytest.mark.parametrize("command", commands_in_the_manual(), ids=lambda command: command[0])
def test_a_command_of_the_manual_imports_and_takes_its_arguments(command):
    name, *arguments = command
    benchmark = load_or_skip(name)
    inspect.signature(benchmark.main).bind(**vars(parser_of(name).parse_args(arguments)))


def test_ranks_import_a_benchmark_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Ranks(1, placement="cpu") as ranks:
        (result,) = ranks.run(load("allreduce.cpu_gloo").measure)
    assert result["times"]


@pytest.mark.parametrize("arguments", [["nothing"], ["collectives", "--nothing"]])
def test_bad_arguments_are_refused(arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["bench", *arguments])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "nothing" in capsys.readouterr().err


def test_a_missing_package_gives_the_remedy(monkeypatch):
    monkeypatch.delitem(sys.modules, "bench.programs.hugging_face", raising=False)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match="pip install transformers"):
        load("programs.hugging_face")


def test_a_missing_peer_gives_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(peer_build, "LIBRARIES", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match="nvcc, and: pip install --no-deps flashinfer-python"):
        peer_build.build("vllm_peer")
    with pytest.raises(SystemExit, match="needs Open MPI"):
        load("allreduce.cpu_mpi").main()


@pytest.mark.parametrize(
    ("name", "plot"), [("allreduce.plot", "performance.svg"), ("codecs.plot", "codecs.svg")]
)
def test_a_plot_is_drawn_from_the_manual(name, plot, tmp_path, monkeypatch):
    benchmark = load_or_skip(name)
    monkeypatch.setattr(benchmark.plots, "DOCS", tmp_path)
    benchmark.main()
    assert "not NVLink figures" in (tmp_path / plot).read_text()
