"""An asynchronous call of the "car" backend owns its arguments, its work and its memory."""

import functools
import gc
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from groups import group_of, set_up
from mylib.testing import on_ranks
from reference import needs_gpu


def hold_up(ctx, group):
    """Rank 0's next calls stay queued for a while."""
    set_up(ctx, group)
    time.sleep(0.1 * ctx.rank)
    dist.all_reduce(torch.zeros(1, device=ctx.device), group=group, async_op=True)


@pytest.mark.parametrize(("op", "expected"), [("SUM", [2, 20, 200]), ("PRODUCT", [1, 100, 10_000])])
@pytest.mark.parametrize("refilled", ["list", "tensors"])
@on_ranks(2)
def test_a_call_takes_its_inputs_as_they_are_at_issue(ctx, refilled, op, expected):
    if refilled == "tensors" and ctx.device.type == "cuda":
        pytest.skip("as with NCCL, a GPU's stream must wait for a call before it writes its input")
    with group_of("car") as group:
        hold_up(ctx, group)
        buffer = torch.zeros(5, 3, device=ctx.device)
        inputs, outputs, works = list(buffer[:2]), buffer[2:], []
        for output, value in zip(outputs, (1, 10, 100), strict=True):
            for place, x in enumerate(inputs):
                inputs[place] = (x if refilled == "tensors" else x.clone()).fill_(value)
            how = getattr(dist.ReduceOp, op)
            works.append(dist.reduce_scatter(output, inputs, how, group, async_op=True))
        for work in works:
            work.wait()
        assert outputs[:, 0].tolist() == expected


@on_ranks(2)
def test_lists_of_outputs_splits_and_options_may_be_reused(ctx):
    x = torch.full((2,), 3.0 + ctx.rank, device=ctx.device)
    with group_of("car") as group:
        hold_up(ctx, group)
        gathered = [torch.zeros_like(x), torch.zeros_like(x)]
        outputs, splits, options = list(gathered), [1, 1], dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.PRODUCT
        works = [
            dist.all_gather(outputs, x, group, async_op=True),
            dist.all_to_all_single(swapped := x.clone(), x, splits, splits, group, async_op=True),
            group.allreduce(reduced := [product := x.clone()], options),
        ]
        for each in (outputs, splits, reduced):
            each.clear()
        options.reduceOp = dist.ReduceOp.MIN
        for work in works:
            work.wait()
        assert torch.stack([*gathered, swapped, product]).tolist() == [
            *([3, 3], [4, 4], [3, 4], [12, 12])
        ]


@on_ranks(2)
def test_a_call_reads_what_a_queued_one_writes(ctx):
    with group_of("car") as group:
        hold_up(ctx, group)
        x, whole = torch.ones(4, device=ctx.device), torch.zeros(4, device=ctx.device)
        dist.all_reduce(x, group=group, async_op=True)
        dist.all_gather_into_tensor(whole, x[2:], group, async_op=True).wait()
        assert whole.tolist() == [2] * 4


class Dispatched(TorchDispatchMode):
    seen = ()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen += (func,)
        return func(*args, **kwargs or {})


class Called(TorchFunctionMode):
    seen = ()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen += (func,)
        return func(*args, **kwargs or {})


@on_ranks(2)
def test_a_thread_that_runs_the_queue_lends_it_no_mode(ctx):
    def modes(_):
        return torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")

    with group_of("car") as group:
        for _ in range(20):
            parts = [torch.zeros(2), torch.zeros(2)]
            work = dist.all_gather(parts, torch.ones(2), group, async_op=True)
            future = work.get_future().then(modes)
            with torch.inference_mode(), torch.autocast("cpu"), Dispatched() as a, Called() as b:
                work.wait()
                assert future.wait() == (False, False)
                assert modes(None) == (True, True)
            assert (a.seen, b.seen) == ((), ())


@on_ranks(2)
def test_a_gather_under_selective_checkpointing(ctx):
    def policy(context, op, *args, **kwargs):
        saves = op is torch.ops.aten.mm.default
        return checkpoint.CheckpointPolicy["MUST_SAVE" if saves else "PREFER_RECOMPUTE"]

    def block(x, pause):
        whole = x.new_empty(4, 2)
        work = dist.all_gather_into_tensor(whole, x.detach(), group, async_op=True)
        time.sleep(next(pause))
        work.wait()
        return (whole @ x).sin().sum()

    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
    xs = [torch.eye(2, device=ctx.device) + rank for rank in range(2)]
    x = xs[ctx.rank].clone().requires_grad_()
    (expected,) = torch.autograd.grad((torch.cat(xs) @ x).sin().sum(), x)
    with group_of("car") as group:
        set_up(ctx, group)
        # The pauses decide which thread runs the call, in the forward and in the backward.
        for pauses in [(0, 0.05), (0.05, 0)]:
            loss = checkpoint.checkpoint(
                block, x, iter(pauses), use_reentrant=False, context_fn=contexts
            )
            torch.testing.assert_close(torch.autograd.grad(loss, x)[0], expected)


@on_ranks(2)
def test_a_work_that_only_cpp_holds_is_whole(ctx):
    with group_of("car") as group:
        hold_up(ctx, group)
        tensors = torch.ones(3, 2, device=ctx.device)
        boxes = [dist.all_reduce(x, group=group, async_op=True).boxed() for x in tensors]
        dist.barrier(group)
        gc.collect()
        for box in boxes:
            work = dist.Work.unbox(box)
            assert work.wait()
            assert work.get_future().wait()[0].tolist() == [2, 2]


@on_ranks(2)
def test_nothing_keeps_the_tensors_of_a_call_that_was_waited_for(ctx):
    with group_of("car") as group:
        x = torch.ones(4, device=ctx.device)
        dist.all_reduce(x, group=group, async_op=True).wait()
        total = funcol.wait_tensor(funcol.all_reduce(x, "sum", group))
        storages = [weakref.ref(each.untyped_storage()) for each in (x, total)]
        del x, total
        deadline = time.monotonic() + 10
        while any(storage() is not None for storage in storages):
            assert time.monotonic() < deadline
            time.sleep(0.01)


@needs_gpu
@on_ranks(2)
def test_freed_tensors_are_reused_while_the_gpu_is_behind(ctx):
    with group_of("car") as group:
        set_up(ctx, group)
        dist.all_reduce(torch.ones(2**20, device=ctx.device), group=group, async_op=True).wait()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        torch.cuda._sleep(500_000_000)
        for _ in range(40):
            x = torch.ones(2**20, device=ctx.device)
            dist.all_reduce(x, group=group, async_op=True).wait()
        assert torch.cuda.memory_reserved() - before <= 20 * 2**20
        assert x.unique().item() == 2


@needs_gpu
@on_ranks(2)
def test_a_wait_on_another_stream_does_not_free_the_input(ctx):
    with group_of("car") as group:
        whole = torch.empty(2**15, device=ctx.device)
        hold_up(ctx, group)
        x = torch.ones(2**14, device=ctx.device)
        work = dist.all_gather_into_tensor(whole, x, group, async_op=True)
        del x
        with torch.cuda.Stream():
            work.wait()
        torch.zeros(2**14, device=ctx.device)
        torch.cuda.synchronize()
        assert whole.unique().tolist() == [1]


@needs_gpu
@on_ranks(2)
def test_a_barrier_on_the_gpu_runs_beside_a_threads_cpu_calls(ctx):
    """As in an asynchronous checkpoint. The ranks start the two in opposite orders."""
    with group_of("car") as group:
        set_up(ctx, group)
        objects = [None, None]

        def save():
            time.sleep(0.2 * ctx.rank)
            dist.all_gather_object(objects, ctx.rank, group)

        thread = threading.Thread(target=save)
        thread.start()
        time.sleep(0.1)
        dist.barrier(group, device_ids=[ctx.device.index])
        thread.join()
        assert objects == [0, 1]


@needs_gpu
@on_ranks(2)
def test_a_barrier_on_the_gpu_holds_the_host(ctx):
    with group_of("car") as group:
        set_up(ctx, group)
        if ctx.rank == 1:
            time.sleep(0.3)
        arrived = time.monotonic()
        dist.barrier(group, device_ids=[ctx.device.index])
        left = time.monotonic()
        dist.all_reduce(latest := torch.tensor(arrived, dtype=torch.float64), dist.ReduceOp.MAX)
        assert left >= latest.item()
