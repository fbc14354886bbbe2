"""Tuning files, and what init makes of them."""

import json
import os
import random
import re
import statistics
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

import mylib
from mylib import _alternatives, _tune, _tuning
from mylib._tuning import Range
from mylib.testing import on_ranks
from reference import KIB, MIB, check_call, inputs, needs_gpu

VERSION_1 = """{
  "format": "mylib tuning", "version": 1, "comment": "Büro",
  "groups": [
    {"device": "cuda", "hardware": "8 x Abacus, peer memory", "max_bytes": 16777216,
     "comment": "kept",
     "ranges": [{"up_to": 65536, "kernel": "push_one_shot"},
                {"up_to": 1048576, "kernel": "pull_two_shot"}]}
  ]
}
"""
ABACUS = _tuning.Tuning(
    "cuda",
    "8 x Abacus, peer memory",
    [Range(65536, "push_one_shot"), Range(MIB, "pull_two_shot")],
    16 * MIB,
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_reads_the_same_however_it_is_saved(tmp_path, encoding):
    path = tmp_path / "tuning.json"
    for text in (VERSION_1, VERSION_1.replace("\n", "\r\n").replace("65536", "6.5536e4")):
        path.write_bytes(text.encode(encoding))
        assert _tuning.read(path) == [ABACUS]


DAMAGES = [
    ("65536,", "65536", "line 6, column 33 is not valid JSON"),
    ("65536", '"64K"', 'groups[0].ranges[0].up_to must be a number from 0 up, not "64K"'),
    ("65536", "1.5", "groups[0].ranges[0].up_to must be a whole number"),
    ("65536", "NaN", "groups[0].ranges[0].up_to must be a number"),
    ("1048576", "65536", "groups[0].ranges[1].up_to must be above"),
    ("16777216", "true", "groups[0].max_bytes must be a number"),
    ("pull_two_shot", "ring", "groups[0].ranges[1].kernel must be one of push_one_shot,"),
    ("max_bytes", "maxbytes", "groups[0] has the unknown key 'maxbytes'"),
    ('"device": "cuda", ', "", "groups[0] lacks the key 'device'"),
    ('"comment": "kept"', '"max_bytes": 0', "groups[0] has 'max_bytes' twice"),
    ('"version": 1,', "", "the top level lacks the key 'version'"),
    ('"version": 1', '"version": 3', "version is 3, and this release reads 1 to 2"),
    ('"comment": "kept"', '"nccl_window": 1', "groups[0].nccl_window must be true or false, not 1"),
    ("65536,", '65536, "blocks": 0,', "groups[0].ranges[0].blocks must be at least 1"),
    ("mylib tuning", "mylib bench", "format must be one of mylib tuning"),
    ("ü", "\udcfc", "line 2 is not Unicode"),
    (VERSION_1, "[]", "the top level must be an object"),
    (VERSION_1, "", "line 1, column 1"),
]


@pytest.mark.parametrize(("old", "new", "error"), DAMAGES, ids=range(len(DAMAGES)))
def test_the_error_names_the_damaged_place(tmp_path, old, new, error):
    path = tmp_path / "tuning.json"
    path.write_bytes(VERSION_1.replace(old, new).encode(errors="surrogateescape"))
    with pytest.raises(ValueError, match=re.escape(f"{path}: ") + ".*" + re.escape(error)):
        _tuning.read(path)


def test_adding_a_group_keeps_the_rest(tmp_path):
    path = tmp_path / "tuning.json"
    path.write_text(VERSION_1, encoding="utf-8")
    path.chmod(0o640)
    other = _tuning.Tuning("cpu", "2 x Fingers", [Range(10, "pull_one_shot", 3)], nccl_window=True)
    for _ in range(2):
        _tuning.add(path, other)
    assert _tuning.read(path) == [ABACUS, other]
    stored = json.loads(path.read_bytes())
    assert stored | {"groups": stored["groups"][:1], "version": 1} == json.loads(VERSION_1)
    assert os.listdir(tmp_path) == [path.name]
    assert path.stat().st_mode & 0o777 == 0o640


def test_winners_become_ranges():
    times = {
        1: {"push_one_shot": 1.0, "pull_two_shot": 5.0, "nccl": 0.5},
        2: {"push_one_shot": 5.05, "pull_two_shot": 5.0, "nccl": 9.0},
        3: {"pull_two_shot": 6.0, "nccl": 9.0},
        4: {"pull_two_shot": 12.0, "nccl": 9.0},
    }
    tuning = _tune.tuning_of(_tune.Measured("cuda", "any", "", times, False))
    assert tuning.ranges == [Range(2, "push_one_shot"), Range(4, "pull_two_shot")]
    assert (tuning.max_bytes, tuning.nccl_window) == (3, False)
    del times[4]
    for is_left_to_nccl, max_bytes in [(False, None), (True, 3)]:
        measured = _tune.Measured("cuda", "any", "", times, is_left_to_nccl)
        assert _tune.tuning_of(measured).max_bytes == max_bytes


def test_blocks_and_a_window_are_chosen_where_they_win():
    times = {
        1: {"pull_two_shot": 5.0, "push_in_turns": 9.0, "nccl": 9.0, "nccl_window": 9.5},
        2: {"pull_two_shot": 20.0, "push_in_turns/2": 10.0, "nccl": 15.0, "nccl_window": 14.0},
        3: {"pull_two_shot": 40.0, "push_in_turns/2": 20.0, "nccl": 25.0, "nccl_window": 18.0},
    }
    measured = _tune.Measured("cuda", "any", "", times, False)
    ranges = [Range(1, "pull_two_shot"), Range(3, "push_in_turns", 2)]
    assert _tune.tuning_of(measured) == _tuning.Tuning("cuda", "any", ranges, 2, True)
    report = _tune._report(measured, _tune.tuning_of(measured)).splitlines()
    assert [row.split()[-1] for row in report[-3:-1]] == ["push_in_turns/2", "nccl_window"]
    assert report[-1].startswith("NCCL is faster above 2 B")


def test_only_a_clear_gain_is_advised():
    times = {_alternatives.USUAL: 105.0, "NCCL": 100.0}
    assert _alternatives.advice(MIB, times) is None
    what, remedy = _alternatives.advice(MIB, times | {"host memory": 50.0})
    assert what == "at 1 MiB, a sum would be 2.1 times as fast through host memory"
    assert "MYLIB_TRANSPORT=host" in remedy


def measured_with_noise(seed, times_at):
    """Each round takes up to a third longer, and one in twenty takes several times as long."""
    noise = random.Random(seed)

    def disturbed(time):
        return time * noise.uniform(1, 1.33) * (5 if noise.random() < 0.05 else 1)

    rounds = {
        size: {kernel: [disturbed(time) for _ in range(7)] for kernel, time in times.items()}
        for size, times in times_at.items()
    }
    medians = {
        size: {kernel: statistics.median(each) for kernel, each in found.items()}
        for size, found in rounds.items()
    }
    return _tune.Measured("cuda", "any", "", medians, False, rounds)


def test_noise_makes_no_crossover():
    equal = dict.fromkeys(["pull_one_shot", "pull_two_shot", "nccl"], 5.0)
    tunings = [
        _tune.tuning_of(measured_with_noise(seed, dict.fromkeys(range(1, 21), equal)))
        for seed in range(100)
    ]
    assert sum(len(each.ranges) > 1 or each.max_bytes is not None for each in tunings) <= 2


def test_a_real_crossover_shows_through_noise():
    times = {size: {"pull_one_shot": 2.0**size, "pull_two_shot": 45.0} for size in range(1, 11)}
    for seed in range(20):
        first, second = _tune.tuning_of(measured_with_noise(seed, times)).ranges
        assert first in [Range(5, "pull_one_shot"), Range(6, "pull_one_shot")]
        assert second == Range(10, "pull_two_shot")


def write(ctx, folder, ranges, hardware=None, max_bytes=None):
    """Only rank 0 has the file."""
    path = folder / f"{ctx.rank}" / "mylib" / "tuning.json"
    if ctx.rank == 0:
        ranges = [Range(*each) for each in ranges]
        tuning = _tuning.Tuning(ctx.device.type, hardware or ctx.comm.hardware, ranges, max_bytes)
        _tuning.add(path, tuning)
    return path


def kernels_of(ctx, sizes, **options):
    with mylib.init(device=ctx.device, name="tuned", **options) as comm:
        for size in sizes:
            check_call(ctx, inputs(ctx, (size // 4,), torch.float32), group_name="tuned")
        return [comm.explain(torch.empty(size // 4, device=ctx.device)).kernel for size in sizes]


@on_ranks(3)
def test_all_ranks_follow_the_file_of_rank_0(ctx, tmp_path):
    path = write(ctx, tmp_path, [(KIB, "pull_two_shot"), (MIB, "pull_one_shot")])
    sizes = [KIB, KIB + 4, MIB, 4 * MIB]
    tuned = ["pull_two_shot", "pull_one_shot", "pull_one_shot", "pull_two_shot"]
    assert kernels_of(ctx, sizes, tuning=path) == tuned
    with mock.patch.dict(os.environ, MYLIB_TUNING=str(path), XDG_CONFIG_HOME=str(path.parents[1])):
        assert kernels_of(ctx, sizes) == tuned
        assert kernels_of(ctx, sizes, tuning="")[0].endswith("one_shot")
        del os.environ["MYLIB_TUNING"]
        assert kernels_of(ctx, sizes) == tuned


@needs_gpu
@on_ranks(4)
def test_each_kernel_can_be_chosen_and_max_bytes_is_a_default(ctx, tmp_path):
    sizes = [4 * KIB, 64 * KIB, 256 * KIB, MIB]
    kernels = ["push_two_shot", "pull_two_shot", "push_one_shot", "pull_one_shot"]
    path = write(ctx, tmp_path, list(zip(sizes, kernels, strict=True)), max_bytes=256 * KIB)
    assert kernels_of(ctx, sizes, tuning=path, max_bytes=MIB) == kernels
    assert kernels_of(ctx, sizes, tuning=path, deterministic=True)[:3] == kernels[:3]
    with mylib.init(name="tuned", tuning=path) as comm:
        assert comm.explain(torch.empty(MIB // 4, device="cuda")).route == "nccl"


@on_ranks(2)
def test_a_file_from_other_hardware_is_ignored_with_a_warning(ctx, tmp_path):
    path = write(ctx, tmp_path, [(MIB, "pull_two_shot")], hardware="2 x Abacus")
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        assert kernels_of(ctx, [KIB], tuning=path)[0].endswith("one_shot")
    assert len([each for each in heard if "'2 x Abacus'" in str(each.message)]) == (ctx.rank == 0)


@on_ranks(2)
def test_that_warning_leaves_no_rank_waiting_if_it_is_an_error(ctx, tmp_path):
    path = write(ctx, tmp_path, [(MIB, "pull_two_shot")], hardware="2 x Abacus")

    def use():
        with mylib.init(device=ctx.device, name="strict", tuning=path) as comm:
            torch.ops.mylib.car_allreduce(torch.ones(1, device=ctx.device), group_name="strict")
            comm.check()

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(RuntimeError if ctx.rank else UserWarning, match=r"Abacus|rank 0"):
            use()


def test_a_new_tuning_goes_to_a_pipe_an_empty_file_or_the_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MYLIB_TUNING", "~/empty.json")
    (tmp_path / "empty.json").touch()
    _tuning.add(_tuning.usual_path(), ABACUS)
    assert _tuning.read(tmp_path / "empty.json") == [ABACUS]
    reader, writer = os.pipe()
    _tuning.add(Path(f"/dev/fd/{writer}"), ABACUS)
    os.close(writer)
    with open(reader) as pipe:
        assert pipe.read() == (tmp_path / "empty.json").read_text()


@on_ranks(2)
def test_a_damaged_or_missing_file_fails_init_on_all_ranks(ctx, tmp_path):
    path = tmp_path / f"{ctx.rank}.json"
    for problem in ("cannot be read", "line 1, column 2"):
        with pytest.raises(RuntimeError if ctx.rank else ValueError, match=f"0.json.*{problem}"):
            mylib.init(device=ctx.device, name="tuned", tuning=path)
        path.write_text("{")
    assert kernels_of(ctx, [KIB], tuning="")[0].endswith("one_shot")
