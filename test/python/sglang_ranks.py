"""Runs a test on two CPU processes in which SGLang has loaded the plug-in."""

import collections
import contextlib
import functools
import importlib
import logging
import os
import tempfile
from unittest import mock

import pytest
import torch

import sglang_on_cpu
from engine_ranks import listening, register, run_registered, until_exit
from mylib.testing import Ranks


def on_two_ranks(*cases):
    """Like `on_ranks`. The body also gets each of `cases`, if there are any."""

    def decorate(body):
        name = register(body)

        @sglang_on_cpu.needs_sglang
        @pytest.mark.parametrize("case", [[case] for case in cases] or [[]], ids=cases or [""])
        def test(case):
            _ranks().run(_run, name, case, timeout=900)

        return test

    return decorate


@functools.cache
def _ranks():
    env = sglang_on_cpu.environment(MYLIB_SGLANG="1")
    return until_exit.enter_context(Ranks(2, env=env, placement="cpu"))


def _run(ctx, name, case):
    _start()
    run_registered(name, ctx, *case)


@functools.cache
def _start():
    sglang_on_cpu.hide_kernels()
    importlib.import_module("sglang.srt.plugins").load_plugins()


@functools.cache
def _model_folder():
    folder = until_exit.enter_context(tempfile.TemporaryDirectory())
    sglang_on_cpu.model_config().save_pretrained(folder)
    return folder


@contextlib.contextmanager
def tensor_parallel(ctx, settings=None, later=None, **options):
    """Sets the groups up as SGLang's scheduler does, and yields the tensor-parallel one.

    `settings` has the ends of the variables' names. `later` has options that SGLang would refuse
    on a CPU, which are set after it has checked the others.
    """
    from sglang.srt import runtime_context as context
    from sglang.srt.distributed import parallel_state as state
    from sglang.srt.layers.dp_attention import initialize_dp_attention
    from sglang.srt.server_args import ServerArgs

    variables = {f"MYLIB_SGLANG_{end}": str(value) for end, value in (settings or {}).items()}
    with mock.patch.dict(os.environ, variables):
        arguments = ServerArgs(model_path=_model_folder(), **sglang_on_cpu.OPTIONS | options)
        place = context.SpawnRanks(world_rank=ctx.rank, dp_rank=None, gpu_id=ctx.rank)
        context.publish(arguments, role="scheduler", ranks=place)
        if later:
            context.get_context().override("test", **later)
        state.set_custom_all_reduce(False)
        state.init_distributed_environment(2, ctx.rank, "env://", ctx.rank, "gloo")
        try:
            state.initialize_model_parallel()
            initialize_dp_attention(server_args=arguments)
            yield context.get_parallel().tp_group
        finally:
            state.destroy_model_parallel()


def communicator(group):
    """Returns None if the group is SGLang's own."""
    from _mylib_sglang.groups import carried

    return carried[group.unique_name].carrier.car if group.unique_name in carried else None


@contextlib.contextmanager
def counted():
    """Yields how often each of mylib's operators has run in the group, and with which codec."""
    from _mylib_engines.carrier import Carrier

    counts, call = collections.Counter(), Carrier.call

    def count(carrier, operator, *args, **options):
        name, codec = operator.__name__.partition(".")[0], options.get("codec", "none")
        counts[name if codec == "none" else f"{name} in {codec}"] += 1
        return call(carrier, operator, *args, **options)

    with mock.patch.object(Carrier, "call", count):
        yield counts


@contextlib.contextmanager
def logged():
    """Yields the plug-in's log lines, each after its level."""
    lines, logger = [], logging.getLogger("sglang.mylib")
    logger.setLevel(logging.INFO)
    with listening(logger, lambda each: lines.append(f"{each.levelname} {each.getMessage()}")):
        yield lines


def parts(*shape, dtype=torch.bfloat16):
    """Two tensors of distinct values, which are the same in every process."""
    values = torch.randn(2, *shape, generator=torch.Generator().manual_seed(sum(shape)))
    return (values * 100).to(dtype).unbind()
