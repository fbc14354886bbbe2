"""python -m mylib doctor and accept, and the log."""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import mylib
from mylib import __main__, _timing
from mylib._health import links, machine, operators, running, stress
from mylib._health.report import Report
from mylib.testing import on_ranks
from reference import needs_gpu

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def command(*arguments):
    with mock.patch.object(sys, "argv", ["mylib", *map(str, arguments)]):
        return __main__.main()


def problems_in(report):
    return [each["what"] for each in report["findings"] if each["severity"] == "problem"]


def test_accept_checks_every_operator_and_writes_its_report(tmp_path, capsys):
    path = tmp_path / "report.json"
    assert command("accept", "--seconds", 1, "--report", path) == 0
    report = json.loads(path.read_bytes())
    assert (report["healthy"], problems_in(report)) == (True, [])
    facts = report["facts"]
    names = {schema.name for schema in torch._C._jit_get_all_schemas()}
    checked = {f"mylib::{name}" for label in facts["Operators"] for name in label.split(", ")}
    assert checked == {name for name in names if name.startswith("mylib::")}
    assert int(facts["Calls under stress"]["pull_two_shot"]) > 0
    assert "torch.distributed" in facts["Microseconds for a bfloat16 sum"]["8 KiB"]
    assert facts["Routes of a bfloat16 sum"]["4 KiB"].startswith("custom")
    assert capsys.readouterr().out.endswith(f"No problem was found.\nWrote {path}\n")


def test_accept_replaces_no_other_file(tmp_path, capsys):
    (path := tmp_path / "notes.json").write_text("[]")
    assert command("accept", "--report", path) == 2
    assert "replaces only a report" in capsys.readouterr().err
    assert path.read_text() == "[]"


@on_ranks(2)
def test_a_stale_result_on_one_rank_is_a_problem(ctx):
    right, kept = torch.ops.mylib.car_allreduce, {}

    def stale(x, *arguments, **options):
        result = right(x, *arguments, **options)
        return result if ctx.rank == 0 else kept.setdefault((x.shape, x.dtype), result + 1)

    stale.default = right.default
    with mock.patch.object(torch.ops.mylib, "car_allreduce", stale):
        for check, what in [
            (operators.check_operators, "car_allreduce gave a wrong result on rank 1"),
            (stress.check_under_stress, r"pull_two_shot gave \d+ wrong elements on rank 1"),
        ]:
            report = check(ctx, argparse.Namespace(seconds=0))
            assert report.is_healthy == (ctx.rank == 0)
            assert bool(re.search(what, report.text())) == (ctx.rank == 1)


@pytest.mark.parametrize("library", ["mylib", "torch.distributed", "symm_mem's two_shot"])
def test_a_wrong_sum_in_the_timing_is_a_problem_unless_it_is_symm_mems(library):
    with pytest.raises(RuntimeError) as wrong:
        _timing.verify(library, torch.zeros(1), torch.ones(1))
    work = running._Work({}, argparse.Namespace(), deadline=0)
    work._report.check = running.TIMES
    work.fail(f"failed: {wrong.value}")
    (finding,) = work.conclude().findings
    assert finding.severity == ("warning" if "symm_mem" in library else "problem")


def test_the_doctor_under_torchrun_names_a_rank_that_fails(tmp_path):
    (script := tmp_path / "failing.py").write_text(
        "import os, sys\n"
        "from mylib import __main__\n"
        "from mylib._health import links\n"
        "def break_down(context, options):\n"
        "    os.write(1, b'noise')\n"
        "    assert context.rank == 0, 'a fault'\n"
        "    return links.check_pairs(context, options)\n"
        "links.CHECKS['more'] = break_down\n"
        "if os.environ['RANK'] == '1':\n"
        "    os.environ['MYLIB_TUNING'] = 'missing.json'\n"
        "sys.exit(__main__.main())\n"
    )
    done = subprocess.run(
        [*TORCHRUN, script, "doctor", "--json"],
        capture_output=True,
        text=True,
        timeout=200,
        env=os.environ | ({} if torch.cuda.device_count() >= 2 else {"CUDA_VISIBLE_DEVICES": ""}),
    )
    assert done.returncode == 1, done.stderr
    report = json.loads(done.stdout)
    assert "on rank 1, the check of more failed: a fault" in problems_in(report)
    unread = "missing.json cannot be read"
    (tuning,) = (each for each in report["findings"] if unread in each["what"])
    assert (tuning["check"], report["complete"]) == ("machine", False)
    assert report["facts"]["Writes between ranks"]["To rank 1"] == "verified from 2 of 2 ranks"


@needs_gpu
def test_under_torchrun_a_rank_takes_a_gpu_and_names_those_left_out(tmp_path):
    (script := tmp_path / "two.py").write_text(
        "import sys\n"
        "from mylib import __main__\n"
        "from mylib.testing import _placement\n"
        "_placement.gpus = lambda: 2\n"
        "sys.exit(__main__.main())\n"
    )
    doctor = [*TORCHRUN[:-1], "--nproc-per-node=1", script, "doctor", "--json"]
    done = subprocess.run(doctor, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert "cuda:0" in report["facts"]["Ranks"]["Rank 0"]
    assert any("only 1 of 2 GPUs" in each["what"] for each in report["findings"])


def test_the_doctor_ends_although_a_peer_never_comes():
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    place |= {"TORCHELASTIC_RUN_ID": "alone", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    doctor = [sys.executable, "-m", "mylib", "doctor", "--timeout", "2"]
    done = subprocess.run(
        doctor, env=os.environ | place, capture_output=True, text=True, timeout=90
    )
    assert done.returncode == 1
    assert "did not end within 2 s" in done.stdout
    assert f"torch {torch.__version__}" in done.stdout


def examined(folder, monkeypatch, script, gpus=0):
    (tool := folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    machine.examine(report := Report())
    return report


def test_gpus_that_torch_does_not_see_are_a_problem(tmp_path, monkeypatch):
    gpu = "Abacus, 1 MiB, 00:00.0, Default, Disabled, 535.1"
    links = "\tGPU0\tGPU1\nGPU0\tX\tNV18\t0-7\nGPU1\tNV18\tX\t0-7"
    script = f"[ $1 = topo ] && echo '{links}' || echo '0, {gpu}\n1, {gpu}'"
    report = examined(tmp_path, monkeypatch, script)
    assert not report.is_healthy
    assert "lists 2 GPUs, and torch sees none" in report.text()
    assert report.facts["Software"]["Driver"] == "535.1"
    assert report.facts["Topology, by nvidia-smi topo -m"] == {"GPU0": "X NV18", "GPU1": "NV18 X"}


@pytest.mark.parametrize(
    ("driver", "cuda", "warns"),
    [("535.1", "13.0", True), ("535.1", "12.8", False), ("580.2", "13.0", False)],
)
def test_an_old_driver_is_named_although_torch_counts_its_gpus(
    tmp_path, monkeypatch, driver, cuda, warns
):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    script = f"echo '0, Abacus, 1 MiB, 00:00.0, Default, Disabled, {driver}'"
    assert ("install driver 580" in examined(tmp_path, monkeypatch, script, 1).text()) == warns


def test_a_failing_nvidia_smi_is_a_problem_only_beside_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_PCI_DEVICES", bus := tmp_path / "bus")
    assert examined(tmp_path, monkeypatch, "exit 9").is_healthy
    (bus / "0").mkdir(parents=True)
    (bus / "0/vendor").write_text("0x10de\n")
    (bus / "0/class").write_text("0x030200\n")
    assert not examined(tmp_path, monkeypatch, "exit 9").is_healthy


@on_ranks(3)
def test_each_pair_is_tried_alone(ctx):
    real = mylib.init

    def init(name, transport, **options):
        if name == "0 and 2":
            raise RuntimeError("a write was lost")
        return real(
            name=name, transport=transport if ctx.device.type == "cuda" else "auto", **options
        )

    with mock.patch.object(mylib, "init", init):
        links._try_peer_memory(ctx, report := Report())
    (warning,) = report.findings
    assert warning.what.endswith("slower: 0 and 2")
    facts = report.facts["Writes between ranks"].values()
    assert sorted(facts) == ["verified" if ctx.rank == 1 else "a write was lost", "verified"]


def test_a_silent_driver_and_a_damaged_tuning_file_get_remedies(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_TOOL_SECONDS", 0.2)
    (tuning := tmp_path / "tuning.json").write_text("{")
    monkeypatch.setenv("MYLIB_TUNING", str(tuning))
    driver, file = examined(tmp_path, monkeypatch, "exec sleep 60").findings
    assert ("no answer" in driver.what, "Xid" in driver.remedy) == (True, True)
    assert ("line 1, column 2" in file.what, "mylib tune" in file.remedy) == (True, True)


def logged(ctx, level):
    """A rank's standard error is a file."""
    log = Path("/proc/self/fd/2")
    before = len(log.read_bytes())
    with (
        mock.patch.dict(os.environ, MYLIB_LOG=level),
        mylib.init(device=ctx.device, name="log") as comm,
    ):
        torch.ops.mylib.car_allreduce(x := torch.ones(3, device=ctx.device), group_name="log")

        def disagree():
            torch.ops.mylib.car_allreduce(x[ctx.rank :], group_name="log")
            comm.check()

        with pytest.raises(RuntimeError, match="ranks disagree"):
            disagree()
    text = log.read_bytes()[before:].decode()
    return re.findall(rf"^\[mylib {os.getpid()}\.\d+, rank {ctx.rank} of 2\] (.*)", text, re.M)


@on_ranks(2)
def test_the_log(ctx):
    assert logged(ctx, "off") == []
    first, *_, failure, last = lines = logged(ctx, "info")
    assert first.startswith(f"set up on {ctx.comm.hardware}")
    assert (failure.startswith("failed: "), last) == (True, "closed")
    call = "car::allreduce of 12 bytes, route custom"
    assert call not in lines
    assert call in logged(ctx, "debug")
    with pytest.raises((ValueError, RuntimeError), match="MYLIB_LOG must be"):
        logged(ctx, "loud" if ctx.rank else "off")
