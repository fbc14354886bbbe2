"""python -m mylib bench and tune."""

import fcntl
import json
import os
import pty
import struct
import subprocess
import sys
import termios
from unittest import mock

import pytest

from mylib import __main__, _tuning
from mylib._bench import measure
from mylib.testing import on_ranks, placement

SIZES = ["--min-size", "4K", "--max-size", "16KiB"]
VERSION_1 = {
    "format": "mylib bench",
    "version": 1,
    "hardware": "4 x Abacus",
    "world_size": 4,
    "dtype": "float32",
    "notes": ["By hand"],
    "points": [
        {"library": "mylib", "size": 8000, "microseconds": 2.0, "kernel": "push_one_shot"},
        {"library": "other", "size": 16, "microseconds": 1.0, "kernel": "ring"},
    ],
}


def command(*arguments):
    with mock.patch.object(sys, "argv", ["mylib", *map(str, arguments)]):
        return __main__.main()


def test_bench_under_torchrun_with_a_terminal(tmp_path, capsys):
    stored = tmp_path / "new" / "run.json"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    arguments = [*torchrun, "-m", "--", "mylib", "bench", *SIZES, "--json", stored]
    done = subprocess.run(
        arguments, stdout=subprocess.PIPE, stderr=terminal, text=True, timeout=300
    )
    os.set_blocking(screen, False)
    shown = os.read(screen, 2**16).decode(errors="replace")
    for descriptor in (screen, terminal):
        os.close(descriptor)
    assert done.returncode == 0, shown
    assert "0/3" in shown
    points = json.loads(stored.read_bytes())["points"]
    assert {(point["library"], point["size"]) for point in points} >= {
        (library, size)
        for library in ("mylib", "torch.distributed")
        for size in (4096, 8192, 16384)
    }
    assert command("bench", "--show", stored) == 0
    assert done.stdout.count("busbw") >= 2
    assert done.stdout.endswith(capsys.readouterr().out)


@pytest.mark.skipif(placement(2) == "cpu", reason="symm_mem needs a GPU")
@pytest.mark.parametrize("inputs", ["ordinary", "empty"])
def test_bench_on_gpus(inputs, capsys):
    assert command("bench", *SIZES, "--inputs", inputs) == 0
    head, *rows = (line.split() for line in capsys.readouterr().out.splitlines()[-6:])
    assert head == ["mylib", "torch.distributed", "symm_mem"]
    assert [(row[0], row[5], row[9]) for row in rows[2:]] == [
        (size, "push_one_shot", "nccl") for size in ("4096", "8192", "16384")
    ]


@pytest.mark.parametrize("name", ["bench", "tune"])
def test_an_impossible_size_gets_one_line(name, tmp_path, capsys):
    output = ["--output", tmp_path / "tuning.json"] * (name == "tune")
    assert command(name, "--max-size", "4096G", *output) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: --max-size must be under ")


@on_ranks(2)
def test_a_backend_that_one_rank_lacks_is_left_out(ctx):
    with mock.patch("torch.distributed.is_backend_available", return_value=ctx.rank == 0):
        run = measure.measure(ctx, measure.Settings(tuning="", eager=True), [4096])
    assert "mylib" in run.libraries()
    assert "torch.distributed" not in run.libraries()
    assert any(note.startswith("No torch.distributed") for note in run.notes)


def test_stored_results_of_version_1(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    (stored := tmp_path / "run.json").write_text(json.dumps(VERSION_1))
    again, picture = tmp_path / "again.json", tmp_path / "run.svg"
    assert command("bench", "--show", stored, "--json", again, "--plot", picture) == 0
    last = capsys.readouterr().out.splitlines()[-1].split()
    assert last == ["8000", "2000", "2.00", "4.00", "6.00", "push_one_shot", "-", "-", "-", "-"]
    assert json.loads(again.read_bytes()) == VERSION_1
    assert "4 x Abacus" in picture.read_text()


def test_tune_writes_the_kernels_that_it_reports(tmp_path, capsys):
    path = tmp_path / "tuning.json"
    with mock.patch.dict(os.environ, MYLIB_TUNING=str(path)):
        assert command("tune", "--max-size", "8K", "--inputs", "empty") == 0
    (tuning,) = _tuning.read(path)
    lines = capsys.readouterr().out.splitlines()
    assert tuning.hardware in lines
    assert tuning.hardware.startswith("2 x ")
    rows = [line.split() for line in lines if line.split()[1:2] == ["KiB"]]
    assert [row[0] for row in rows] == ["2", "3", "4", "6", "8"]
    for row in rows:
        assert row[-1] == next(r.kernel for r in tuning.ranges if int(row[0]) * 1024 <= r.up_to)


def test_one_rank_has_nothing_to_tune(tmp_path, capsys):
    assert command("tune", "--world-size", "1", "--output", tmp_path / "tuning.json") == 2
    assert "no custom kernels to choose from" in capsys.readouterr().err


def test_mistakes_are_refused_before_any_work(tmp_path, capsys):
    (damaged := tmp_path / "damaged.json").write_text("{")
    for arguments, problem in [
        (["tune", "--output", damaged], "line 1, column 2"),
        (["tune", "--output", tmp_path], "cannot be written"),
        (["tune"], "pass --output"),
        (["bench", "--show", damaged], "line 1, column 2"),
        (["bench", "--json", damaged / "run.json"], "cannot be written"),
        (["bench", "--plot", "run.doc"], "must end in"),
        (["bench", "--min-size", "1M", "--max-size", "1K"], "--max-size must be at least"),
        (["bench", "--min-size", "0"], "from 16 up"),
        (["bench", "--json", damaged], "replaces only earlier results"),
    ]:
        assert command(*arguments) == 2
        assert problem in capsys.readouterr().err
    with mock.patch.dict(os.environ, MYLIB_TUNING=str(damaged)):
        assert command("bench") == 2
    # Without torchrun, RANK means nothing.
    with mock.patch.dict(os.environ, RANK="1"):
        assert command("bench", *SIZES, "--json", damaged) == 2
    assert damaged.read_text() == "{"
