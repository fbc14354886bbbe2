"""The vLLM plug-in's switches, its check of vLLM's release, its configuration and its worker."""

import contextlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import _mylib_vllm
import mylib
from _mylib_engines.hooks import Support
from _mylib_engines.settings import CODECS
from _mylib_vllm import compatibility, settings
from reference import calls_of
from vllm_ranks import (
    PRIVATE,
    engine_config,
    groups,
    logged,
    needs_vllm,
    on_two_ranks,
    variables,
    without_settings,
)


@pytest.fixture(autouse=True)
def _no_settings():
    with mock.patch.dict(os.environ, without_settings(), clear=True):
        yield


def python(code, first=(), **env):
    env = os.environ | PRIVATE | env
    env["PYTHONPATH"] = os.pathsep.join(map(str, [*first, Path(__file__).parent, *sys.path[1:]]))
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)


def succeeds(code, **options):
    done = python(code, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


# Without vLLM


def test_the_entry_points_are_off_and_import_nothing():
    for kind, function in [("platform", "platform_class"), ("general", "check_platform")]:
        (entry,) = importlib.metadata.entry_points(group=f"vllm.{kind}_plugins", name="mylib")
        assert entry.load() is getattr(_mylib_vllm, function)
    succeeds(
        "import sys, _mylib_vllm as plugin\n"
        "assert plugin.platform_class() is None and plugin.check_platform() is None\n"
        "assert not {'mylib', 'torch', 'vllm'} & set(sys.modules)",
        MYLIB_VLLM_CODEC="not read",
    )


@pytest.mark.parametrize(("value", "on"), [("", False), ("0", False), ("1", True), ("yes", True)])
def test_the_switch(monkeypatch, value, on):
    monkeypatch.setenv("MYLIB_VLLM", value)
    assert settings.asked_for() == on


@pytest.mark.parametrize("text", ["int7", "-1", "1.5"])
@pytest.mark.parametrize(
    "name", ["", "_CODEC", "_CODEC_MIN_BYTES", "_FUSE", "_LINEAR", "_MAX_BYTES"]
)
def test_a_bad_value_is_named(monkeypatch, name, text):
    monkeypatch.setenv(f"MYLIB_VLLM{name}", text)
    with pytest.raises(ValueError, match=f"MYLIB_VLLM{name} must be .* not '{text}'"):
        settings.read()


def test_every_codec_is_offered():
    assert set(CODECS) == set(mylib._codec.CODECS)


@pytest.mark.parametrize("version", ["0.25.1", "0.37.0rc1", "1.26.0", "0.1.dev7+gabc", "dev"])
def test_a_release_outside_the_range_is_named(tmp_path, version):
    expected = f"vLLM {version} is not among the supported releases, 0.26 to 0.36"
    assert compatibility.SUPPORT.problem(version, tmp_path) == expected


@pytest.mark.parametrize(
    ("source", "missing"),
    [
        ("class A:\n x: int = 0\n def f(self, a, b, c=0): pass", ""),
        ("class A:\n def f(self, a, b): self.x = self.f = 0", ""),
        ("class A:\n x = 0\n def f(self, b, a): pass", "vllm.m.A.f(a, b)"),
        ("class A:\n def f(self, a, b): x = 0", "vllm.m.A.x"),
        ("x = 0\ndef f(a, b): pass", "vllm.m.A.x, vllm.m.A.f(a, b)"),
    ],
)
def test_a_missing_hook_is_named(tmp_path, source, missing):
    (package := tmp_path / "vllm").mkdir()
    (package / "m.py").write_text(source)
    support = Support("vLLM", (0, 30), (0, 30), {"m": ["A.x", "A.f(a, b)"]})
    assert support.problem("0.30.1", package).partition("lacks ")[2] == missing


# Discovery

ON_THE_CPU = "import vllm_without_gpu; vllm_without_gpu.select('cpu')"
START = """
import vllm.plugins
from vllm.platforms import current_platform
vllm.plugins.load_general_plugins()
"""


@needs_vllm
def test_vllm_is_unchanged_unless_asked():
    succeeds(
        START + "import sys\n"
        "assert type(current_platform).__module__.startswith('vllm.')\n"
        "assert '_mylib_vllm' in sys.modules and 'mylib' not in sys.modules"
    )


@needs_vllm
@pytest.mark.parametrize(
    ("prelude", "value", "message"),
    [
        ("", "yes", "MYLIB_VLLM must be 0 or 1"),
        (ON_THE_CPU.replace("'cpu'", "'rocm'"), "1", "vLLM finds rocm here"),
        (
            "import os; os.environ['MYLIB_VLLM'] = '0'\n"
            "from vllm.platforms import current_platform; os.environ['MYLIB_VLLM'] = '1'",
            "1",
            "in every process before it imports vLLM",
        ),
    ],
    ids=["bad value", "other platform", "plug-in skipped"],
)
def test_vllm_stops_if_the_request_cannot_be_met(prelude, value, message):
    done = python(prelude + START, MYLIB_VLLM=value)
    assert done.returncode != 0
    assert message in done.stderr.splitlines()[-1], done.stderr


@needs_vllm
@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("_version.py", "'0.", "'9.", "is not among the supported releases"),
        ("v1/worker/gpu_worker.py", "def sample_tokens", "def sample", "Worker.sample_tokens"),
    ],
    ids=["release", "hook"],
)
def test_an_unsupported_vllm_warns_once_and_runs_alone(tmp_path, file, old, new, message):
    installed = Path(importlib.util.find_spec("vllm").origin).parent
    shutil.copytree(installed, tmp_path / "vllm", copy_function=os.symlink)
    (tmp_path / "vllm" / file).unlink()
    (tmp_path / "vllm" / file).write_text((installed / file).read_text().replace(old, new))
    program = ON_THE_CPU + START + "assert type(current_platform).__name__ == 'CpuPlatform'"
    printed = succeeds(program, first=[tmp_path], MYLIB_VLLM="1")
    (warning,) = (line for line in printed.splitlines() if "MYLIB_VLLM" in line)
    assert message in warning


# The configuration


@on_two_ranks
def test_flashinfers_fusion_is_off_unless_asked_for(ctx):
    from vllm.config import VllmConfig
    from vllm.config.vllm import enable_allreduce_rms_fusion

    def fuses(config: VllmConfig):
        return config.compilation_config.pass_config.fuse_allreduce_rms

    with mock.patch("vllm.utils.flashinfer.has_flashinfer", return_value=True):
        config = engine_config()
        assert ctx.device.type == "cuda" or enable_allreduce_rms_fusion(config)
    assert fuses(config) is False
    with logged("WARNING") as lines:
        assert fuses(
            engine_config(compilation_config={"pass_config": {"fuse_allreduce_rms": True}})
        )
    assert ctx.rank != 0 or "FlashInfer" in lines[0]


@on_two_ranks
def test_each_choice_of_fusions_has_a_cache_of_its_own(ctx):
    from _mylib_vllm import fusions

    keys, config = set(), engine_config(additional_config={"theirs": 1})
    for fuse, linear, expected in [(1, 0, ["norm"]), (0, 0, []), (1, 1, ["norm", "linear"])]:
        with variables(MYLIB_VLLM_FUSE=fuse, MYLIB_VLLM_LINEAR=linear):
            fusions.choose(config, on_cuda=True)
        assert fusions.chosen(config) == expected
        # Releases differ in the name of what their cache's key is made of.
        keys.add(str((getattr(config, "compile_factors", None) or config.compute_hash)()))
    assert len(keys) == 3
    assert config.additional_config["theirs"] == 1


@on_two_ranks
def test_fusions_keep_clear_of_what_they_would_break(ctx):
    from _mylib_vllm import fusions

    with variables(MYLIB_VLLM_LINEAR=1):
        assert fusions.chosen(engine_config(tensor_parallel_size=1)) == []
        for options in [{"cpu_offload_gb": 1}, {"offload_group_size": 2}, {"enable_lora": True}]:
            assert fusions.chosen(engine_config(**options)) == ["norm"]
        with variables(VLLM_BATCH_INVARIANT=1):
            assert fusions.chosen(engine_config()) == []


@on_two_ranks
def test_a_pipeline_must_show_nan(ctx):
    from vllm import envs

    with pytest.raises(ValueError, match="set VLLM_COMPUTE_NANS_IN_LOGITS=1"):
        engine_config(pipeline_parallel_size=2)
    for name in ("VLLM_COMPUTE_NANS_IN_LOGITS", "VLLM_RAISE_ON_LOGIT_NANS"):
        if hasattr(envs, name):
            with variables(**{name: 1}):
                parallel = engine_config(pipeline_parallel_size=2).parallel_config
            assert parallel.worker_cls.endswith("MylibWorker")


@on_two_ranks
def test_groups_that_would_hide_a_failure_stay_with_vllm(ctx):
    from _mylib_vllm.config import why_not_experts

    def reason(**options):
        return why_not_experts(engine_config("Qwen3Moe", data_parallel_size=2, **options))

    assert "would not be seen" in reason()
    assert reason(enable_expert_parallel=True) == reason(tensor_parallel_size=1) == ""


@on_two_ranks
def test_a_worker_of_the_users_own_is_kept(ctx):
    with logged("WARNING") as lines:
        assert engine_config(worker_cls="their.Worker").parallel_config.worker_cls == "their.Worker"
    assert ctx.rank != 0 or "VLLM_RAISE_ON_LOGIT_NANS" in lines[0]
    with pytest.raises(ValueError, match="pipeline parallelism"):
        engine_config(worker_cls="their.Worker", pipeline_parallel_size=2)


@on_two_ranks(platforms=("cuda", "cpu"))
def test_elastic_groups_are_refused(ctx):
    from vllm.config import VllmConfig
    from vllm.platforms import current_platform

    config = VllmConfig()
    config.parallel_config.enable_elastic_ep = True
    with pytest.raises(NotImplementedError, match="elastic"):
        current_platform.apply_config_platform_defaults(config)


# The worker

STEP = mock.Mock(total_num_scheduled_tokens=1)


@contextlib.contextmanager
def worker_with(config, output):
    """Our worker, around steps of vLLM's that only return `output`, at once or when asked."""
    from vllm.v1.outputs import AsyncModelRunnerOutput
    from vllm.v1.worker.gpu_worker import Worker

    from _mylib_vllm.worker import MylibWorker

    worker = MylibWorker.__new__(MylibWorker)
    worker.vllm_config = config
    pending = mock.Mock(AsyncModelRunnerOutput, **{"get_output.return_value": output})
    with (
        mock.patch.object(Worker, "execute_model", return_value=output),
        mock.patch.object(Worker, "sample_tokens", return_value=pending),
        mock.patch.object(Worker, "sleep"),
        mock.patch.object(Worker, "wake_up"),
    ):
        yield worker


@on_two_ranks
def test_a_failed_call_stops_its_steps_output(ctx):
    config = engine_config()
    with groups(ctx, config) as tp, worker_with(config, "tokens") as worker:
        assert worker.execute_model(STEP) == worker.sample_tokens(None).get_output() == "tokens"
        queued = worker.sample_tokens(None)
        with contextlib.suppress(RuntimeError):
            tp.all_reduce(torch.ones(8 + ctx.rank, device=ctx.device)).cpu()
        with pytest.raises(RuntimeError, match="ranks disagree"):
            queued.get_output()
        with pytest.raises(RuntimeError, match="ranks disagree"):
            worker.execute_model(STEP)


@on_two_ranks
def test_a_step_with_tokens_ends_with_a_call_that_all_ranks_must_reach(ctx):
    config = engine_config()
    with groups(ctx, config) as tp, worker_with(config, None) as worker:
        for tokens, calls in [(0, 0), (3, 1)]:
            worker.execute_model(mock.Mock(total_num_scheduled_tokens=tokens))
            assert calls_of(tp.device_communicator.car) == calls


@on_two_ranks
def test_during_a_sleep_mylib_is_suspended_and_calls_go_to_vllm(ctx):
    config, x = engine_config(), torch.ones(8, device=ctx.device)
    with groups(ctx, config) as tp, worker_with(config, None) as worker:
        car = tp.device_communicator.car
        worker.sleep(1)
        with pytest.raises(RuntimeError, match="suspended"):
            torch.ops.mylib.car_allreduce(x, group_name=car.name)
        assert tp.all_reduce(x).tolist() == [2] * 8
        assert calls_of(car) == 0
        worker.wake_up(["weights"])
        worker.wake_up(["kv_cache"])
        assert tp.all_reduce(x).tolist() == [2] * 8
        assert calls_of(car) == 1


@on_two_ranks
def test_the_old_ray_executor_gets_a_warning(ctx):
    from vllm import envs

    from _mylib_vllm.config import check_each_step

    if not hasattr(envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND"):
        pytest.skip("this vLLM has only the new Ray executor")
    config = engine_config()
    config.parallel_config.distributed_executor_backend = "ray"
    for is_new in (1, 0):
        with variables(VLLM_USE_RAY_V2_EXECUTOR_BACKEND=is_new), logged("WARNING") as lines:
            check_each_step(config)
        assert ctx.rank != 0 or any("old Ray" in line for line in lines) == (not is_new)


@on_two_ranks
def test_nan_from_an_earlier_stage_stops_the_output(ctx):
    from vllm.v1.outputs import ModelRunnerOutput

    with variables(VLLM_COMPUTE_NANS_IN_LOGITS=1):
        config = engine_config(pipeline_parallel_size=2)
    output = ModelRunnerOutput(["a", "b"], {"a": 0, "b": 1}, num_nans_in_logits={"a": 0, "b": 0})
    with groups(ctx, engine_config()), worker_with(config, output) as worker:
        assert worker.sample_tokens(None).get_output() is output
        output.num_nans_in_logits["b"] = 256
        with pytest.raises(RuntimeError, match="earlier pipeline stage"):
            worker.sample_tokens(None).get_output()
        with pytest.raises(RuntimeError, match="earlier pipeline stage"):
            worker.execute_model(STEP)
