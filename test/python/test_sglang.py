"""The SGLang plug-in's switch, its check of SGLang's release, its start and its failures."""

import contextlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import time
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import _mylib_sglang
import mylib
from _mylib_sglang.compatibility import SUPPORT
from engine_ranks import init_that_fails
from sglang_on_cpu import environment, needs_sglang
from sglang_ranks import communicator, counted, logged, on_two_ranks, parts, tensor_parallel

IGNORED = "MYLIB_SGLANG=1 is ignored, and SGLang uses its own communicator: "


def stays_with_sglang(ctx, group):
    xs = parts(5, 8)
    assert communicator(group) is None
    assert torch.equal(group.all_reduce(xs[ctx.rank].clone()), xs[0] + xs[1])


def of_both(lines):
    gathered = [None, None]
    dist.all_gather_object(gathered, lines)
    return gathered[0] + gathered[1]


# Without SGLang


def test_the_entry_point():
    (entry,) = importlib.metadata.entry_points(group="sglang.srt.plugins", name="mylib")
    assert entry.load() is _mylib_sglang.register


@pytest.mark.parametrize("off", ["", "0"])
def test_it_imports_nothing_while_off(off):
    code = (
        "import sys, _mylib_sglang; _mylib_sglang.register()\n"
        "print({'mylib', 'sglang', 'torch'} & set(sys.modules))"
    )
    env = os.environ | {"MYLIB_SGLANG": off, "MYLIB_SGLANG_CODEC": "not read"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, timeout=60) == b"set()\n"


@pytest.mark.parametrize(
    ("release", "reason"),
    [
        ("0.5.21", "SGLang 0.5.21 is not among the supported releases, 0.5.22 to 1.0.1"),
        ("1.0.2", "SGLang 1.0.2 is not among the supported releases, 0.5.22 to 1.0.1"),
        ("1.0.1.post1", "sglang.srt.managers.scheduler.Scheduler.process_batch_result(batch, "),
    ],
)
def test_another_sglang_gets_one_warning(release, reason, monkeypatch, caplog, tmp_path):
    version = types.SimpleNamespace(__version__=release, __file__=tmp_path / "sglang/version.py")
    monkeypatch.setitem(sys.modules, "sglang", types.SimpleNamespace(version=version))
    monkeypatch.setenv("MYLIB_SGLANG", "1")
    _mylib_sglang.register()
    with mock.patch("multiprocessing.current_process") as child:
        child().name = "Process-1"
        _mylib_sglang.register()
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert record.getMessage().startswith(IGNORED)
    assert reason in record.getMessage()


# The start


@needs_sglang
def test_the_installed_sglang_is_supported():
    package = Path(importlib.util.find_spec("sglang").origin).parent
    assert SUPPORT.problem(importlib.metadata.version("sglang"), package) == ""


@needs_sglang
def test_sglang_loads_it_and_it_stays_off():
    code = (
        "import sys; from sglang.srt import plugins; plugins.load_plugins()\n"
        "assert '_mylib_sglang' in sys.modules and 'mylib' not in sys.modules\n"
        "assert '_mylib_sglang.hooks' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], env=os.environ | environment(), check=True)


@on_two_ranks()
def test_one_line_says_what_is_carried(ctx):
    with logged() as lines, tensor_parallel(ctx) as group:
        car = communicator(group)
        assert of_both(lines) == [
            f"INFO mylib carries group {group.unique_name} ({car.hardware}), with a deadline of "
            "240 s: allreduces; the RMSNorms between a layer's allreduces and its next stage. "
            "SGLang keeps other collectives, other groups and a model's own kernels, which are not "
            "hooked."
        ]
    assert communicator(group) is None
    with pytest.raises(RuntimeError, match="closed"):
        car.check()


@on_two_ranks()
def test_the_line_gives_the_limits_and_their_reasons(ctx):
    settings = {"MAX_BYTES": 4096, "CODEC": "int8", "CODEC_MIN_BYTES": 9000, "FUSE": 0}
    later = {"flashinfer_allreduce_fusion_backend": "auto"}
    with logged() as lines, tensor_parallel(ctx, settings, later):
        (line,) = of_both(lines)
    ours, theirs = line.split("SGLang keeps")
    assert "up to 4096 bytes" in ours
    assert "from 9000 bytes, in int8" in ours
    assert "norms after allreduces, which mylib does not take with MYLIB_SGLANG_FUSE=0" in theirs
    assert "for FlashInfer's fusion" in theirs


@on_two_ranks()
def test_the_deadline_comes_before_both_of_sglangs(ctx):
    for options, seconds in [
        ({"watchdog_timeout": 1000}, 800),
        ({"dist_timeout": 100}, 80),
        ({"dist_timeout": 1000}, 240),
    ]:
        with mock.patch("mylib.init", wraps=mylib.init) as init, tensor_parallel(ctx, **options):
            assert init.call_args_list[0].kwargs["timeout"].total_seconds() == seconds


@on_two_ranks("pipeline", "weights", "elastic", "persist", "multiplexing")
def test_an_engine_that_it_cannot_serve_gets_one_warning(ctx, word):
    from sglang.srt.runtime_context import get_context, get_parallel
    from sglang.srt.server_args import ServerArgs

    from _mylib_sglang import groups

    option, value = {
        "pipeline": ("pp_size", 2),
        "weights": ("dwdp_size", 2),
        "elastic": ("elastic_ep_backend", "nixl"),
        "persist": ("cuda_graph_persistence", "save"),
        "multiplexing": ("enable_pdmux", True),
    }[word]
    if not hasattr(ServerArgs(model_path="dummy"), option):
        pytest.skip(f"this release lacks {option}")
    with logged() as lines, tensor_parallel(ctx, {"MAX_BYTES": 0}) as group:
        # Two CPU ranks cannot set these engines up, so the option comes after the groups.
        lines.clear()
        with contextlib.ExitStack() as stack:
            if option == "pp_size":
                stack.enter_context(mock.patch.object(type(get_parallel()), option, 2, create=True))
            else:
                get_context().override("test", **{option: value})
            groups.open_tensor_parallel()
        stays_with_sglang(ctx, group)
        (line,) = of_both(lines)
    assert line.startswith(f"WARNING {IGNORED}")
    assert word in line


@on_two_ranks()
def test_a_rank_without_the_plug_in(ctx):
    from sglang.srt.distributed import parallel_state as state

    from _mylib_sglang import groups

    hooked = state.initialize_model_parallel
    groups._store().delete_key(groups._note_of(ctx.rank))
    with (
        mock.patch.object(state, hooked.__name__, hooked if ctx.rank else hooked.__wrapped__),
        logged() as lines,
        tensor_parallel(ctx) as group,
    ):
        stays_with_sglang(ctx, group)
        assert of_both(lines) == [f"WARNING {IGNORED}rank 0 does not run the plug-in"]


@on_two_ranks()
def test_a_hook_that_fails_on_one_rank(ctx):
    from sglang.srt.plugins import HookRegistry

    hook = "sglang.srt.managers.scheduler.Scheduler.process_batch_result"
    applied = HookRegistry._patched - ({hook} if ctx.rank else set())
    with (
        mock.patch.object(HookRegistry, "_patched", applied),
        logged() as lines,
        tensor_parallel(ctx) as group,
    ):
        stays_with_sglang(ctx, group)
        assert of_both(lines) == [f"WARNING {IGNORED}rank 1 could not hook {hook}"]


@on_two_ranks()
def test_a_set_up_that_fails_on_one_rank(ctx):
    init = init_that_fails(ctx.rank == 1, "no memory is left")
    with mock.patch("mylib.init", init), logged() as lines, tensor_parallel(ctx) as group:
        stays_with_sglang(ctx, group)
    (line,) = lines
    assert "runs without mylib" in line
    assert "no memory is left" in line


@on_two_ranks()
def test_bad_settings_stop_the_start(ctx):
    for settings, message in [
        ({"CODEC": "int7"}, "MYLIB_SGLANG_CODEC must be one of"),
        ({"FUSE": ctx.rank}, "differ in their settings"),
    ]:
        with pytest.raises(ValueError, match=message), tensor_parallel(ctx, settings):
            pass


# Failures


def fail_unseen(ctx, group):
    """The ranks disagree on a size. As on a GPU, the caller does not learn of that."""
    with contextlib.suppress(RuntimeError):
        group.all_reduce(torch.ones(4 + ctx.rank))


@on_two_ranks("overlapped", "asserted", "in_turn")
def test_the_scheduler_reads_no_token_after_a_failure(ctx, mode):
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.utils import GenerationBatchResult

    scheduler, batch, result = mock.MagicMock(), mock.MagicMock(), GenerationBatchResult()
    read = scheduler.batch_result_processor.process_batch_result_decode
    with tensor_parallel(ctx) as group:
        Scheduler.process_batch_result(scheduler, batch, result)
        read.assert_called_once_with(batch, result)

        def synchronize():
            """The step is still running, and fails while the scheduler waits for its tokens."""
            fail_unseen(ctx, group)
            if mode == "asserted":
                raise RuntimeError("CUDA error: device-side assert triggered")

        if mode in ("overlapped", "asserted"):
            result.copy_done = mock.Mock(synchronize=synchronize)
        else:
            fail_unseen(ctx, group)
        with pytest.raises(RuntimeError, match="disagree"):
            Scheduler.process_batch_result(scheduler, batch, result)
        assert read.call_count == 1


@on_two_ranks()
def test_a_step_ends_with_a_call_that_all_ranks_must_reach(ctx):
    from _mylib_sglang import failures

    def step(is_draft):
        return failures.forward(lambda runner: "logits", mock.Mock(is_draft_worker=is_draft))

    with tensor_parallel(ctx) as group:
        with counted() as counts:
            assert step(is_draft=True) == step(is_draft=False) == "logits"
        assert counts == {"car_allreduce_": 1}
        dist.barrier()
        if ctx.rank == 0:
            with pytest.raises(RuntimeError, match="rank 1"):
                step(is_draft=False)
        else:
            communicator(group).close()
        dist.barrier()


@on_two_ranks()
def test_a_failure_is_logged_while_the_scheduler_is_stuck(ctx):
    with tensor_parallel(ctx) as group, logged() as lines:
        fail_unseen(ctx, group)
        time.sleep(2)
    (line,) = lines
    assert line.startswith("ERROR A call of mylib's has failed")
    assert "disagree" in line
