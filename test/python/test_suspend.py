"""Giving the workspace back, and taking it again."""

import contextlib
import gc
import os
import resource
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from every_call import KINDS, ROUTES, connect, is_poisoned, prepare
from mylib.testing import Ranks, on_ranks
from reference import MIB, allreduce, assert_same_bits, inputs, lag, needs_gpu, reduce
from reference_tables import ops
from test_failures import die_and_leave_a_child, interrupt_soon
from test_graphs import capture
from test_hierarchy import by_hosts, on_hosts
from test_resources import footprint, growth, with_descriptors_left

EVERY_ROUTE = [
    pytest.param(route, marks=() if route == "default" else needs_gpu) for route in ROUTES
]
# The graphs of the first kinds do not hold the workspace on the default route, and the others' do.
LIGHT_KINDS = ["push", "pull", "two_shot", "plain_norm", "experts"]
HOLDING_KINDS = ["streamed", "staged", "push_lookup", "bags", "linear_chunks", "push_gather"]


def check_sum(ctx, comm, seed=0, count=30_001):
    xs = inputs(ctx, (count,), torch.int32, seed)
    assert_same_bits(allreduce(xs[ctx.rank].to(ctx.device), group_name=comm.name), reduce(xs))


def workspace_of(comm):
    return comm.stats()["workspace_bytes"]


def shared_bytes():
    """How much of mylib's shared host memory this process maps, its peers' included."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    ranges = [line.split()[0].split("-") for line in lines if "memfd:mylib-car" in line]
    return sum(int(end, 16) - int(begin, 16) for begin, end in ranges)


def held_bytes(ctx):
    """Only differences of this mean anything. On a shared GPU it counts the peers' memory too."""
    dist.barrier()
    held = -torch.cuda.mem_get_info()[0] if ctx.device.type == "cuda" else shared_bytes()
    dist.barrier()
    return held


def let_background_frees_end(ctx):
    gc.collect()
    if ctx.device.type == "cuda":
        torch.cuda.empty_cache()
        time.sleep(1)


@pytest.mark.parametrize("route", EVERY_ROUTE)
@on_ranks(2, 3, timeout=600)
def test_each_kind_of_call_is_right_before_and_after(ctx, route):
    with connect(ctx, route) as comm:
        for kind in KINDS:
            if ctx.device.type == "cpu" and kind.endswith("chunks"):
                continue
            call, expected = prepare(comm, kind)
            # On a GPU, this call is still queued when suspend() begins.
            lag(ctx, 1, 0.01)
            before = call()
            comm.suspend()
            comm.resume()
            assert torch.equal(before, expected), kind
            assert torch.equal(call(), expected), kind


@on_ranks(1, 2, 8)
def test_the_workspace_is_given_back_and_taken_again(ctx):
    with connect(ctx) as comm:
        check_sum(ctx, comm)
        let_background_frees_end(ctx)
        whole, before = workspace_of(comm), held_bytes(ctx)
        comm.suspend()
        freed = before - held_bytes(ctx)
        assert 0 < workspace_of(comm) < 0.01 * MIB
        # On the CPU, only the part of the workspace that is shared is counted here.
        assert freed >= (whole - 2 * MIB if ctx.device.type == "cuda" else 3 * MIB * ctx.world_size)
        comm.resume()
        assert workspace_of(comm) == whole
        assert (
            abs(held_bytes(ctx) - before) <= (ctx.device.type == "cuda") * 4 * MIB * ctx.world_size
        )
        check_sum(ctx, comm, seed=1)


@on_ranks(2)
def test_many_rounds_leave_nothing(ctx):
    with connect(ctx) as comm:
        for turn in range(60):
            comm.suspend()
            comm.resume()
            check_sum(ctx, comm, turn)
            if turn == 9:
                before = footprint(ctx)
        grown = growth(before, footprint(ctx))
    assert max(grown["descriptors"], grown["threads"]) <= 0, grown
    assert max(grown["gpu"], grown["resident"]) < 8 * MIB, grown


@on_ranks(3)
def test_tensors_of_empty_are_left_alone_and_freed_ones_are_unmapped(ctx):
    xs = inputs(ctx, (300_000,))
    with connect(ctx) as comm:
        kept = comm.empty(300_000, torch.float32).copy_(xs[ctx.rank])
        comm.suspend()
        comm.resume()
        let_background_frees_end(ctx)
        before = held_bytes(ctx)
        comm.empty(64 * MIB, torch.uint8)
        comm.suspend()
        assert_same_bits(kept, xs[ctx.rank])
        comm.resume()
        let_background_frees_end(ctx)
        assert held_bytes(ctx) - before < 32 * MIB
        assert_same_bits(allreduce(kept, algorithm="two_shot", group_name=comm.name), reduce(xs))


@pytest.mark.parametrize("route", EVERY_ROUTE)
@on_ranks(2)
def test_messages_go_on_where_they_left_off(ctx, route):
    with connect(ctx, route) as comm:
        for turn in range(3):
            xs, peer = inputs(ctx, (200_000 + turn,), seed=turn), 1 - ctx.rank
            mine = xs[ctx.rank].to(ctx.device)
            received = ops.car_sendrecv(mine, peer, peer, mine.shape, group_name=comm.name)
            comm.suspend()
            comm.resume()
            assert_same_bits(received, xs[peer])


@on_ranks(1, 2)
def test_repeating_either_does_nothing_and_needs_no_peer(ctx):
    with connect(ctx, timeout=30) as comm:
        whole = workspace_of(comm)
        for _ in range(ctx.rank + 1):
            comm.resume()
        check_sum(ctx, comm)
        for _ in range(ctx.rank + 2):
            comm.suspend()
        assert workspace_of(comm) < whole
        comm.resume()
        check_sum(ctx, comm, seed=1)


@pytest.mark.parametrize("route", EVERY_ROUTE)
@on_ranks(1, 2)
def test_calls_are_refused_meanwhile(ctx, route):
    x = torch.ones(8, device=ctx.device)
    with connect(ctx, route) as comm:
        plan = comm.explain(x)
        comm.suspend()
        for call in (lambda: allreduce(x, group_name=comm.name), lambda: comm.empty(8)):
            with pytest.raises(RuntimeError, match=r"is suspended; call resume\(\)"):
                call()
        comm.check()
        assert (comm.explain(x), comm.stats()["refusals"]) == (plan, 2)
        comm.resume()
        check_sum(ctx, comm)


@on_ranks(3)
def test_a_call_that_only_one_rank_made_meanwhile_fails_resume(ctx):
    with connect(ctx) as comm:
        comm.suspend()
        if ctx.rank == 1:
            with pytest.raises(RuntimeError, match="is suspended"):
                check_sum(ctx, comm)
        with pytest.raises(RuntimeError, match="disagree on which call this is"):
            comm.resume()
        dist.barrier()


@pytest.mark.parametrize("route", EVERY_ROUTE[:-1])
@on_ranks(3)
def test_one_rank_suspends_while_the_others_call(ctx, route):
    with connect(ctx, route, timeout=60) as comm:
        call, _ = prepare(comm, "push")

        def disagree():
            comm.suspend() if ctx.rank == 1 else call()
            comm.check()

        # Without heaps, NCCL is aborted, and some ranks may hear only of that.
        message = r"disagree.*suspend\(\)" + ("|stopped" if route == "nccl" else "")
        for attempt in (disagree, comm.suspend, comm.resume):
            with pytest.raises(RuntimeError, match=message):
                attempt()
        dist.barrier()


@pytest.mark.parametrize("method", ["suspend", "resume"])
@on_ranks(2)
def test_a_late_rank_is_named_at_the_timeout(ctx, method):
    with connect(ctx, timeout=4 if ctx.device.type == "cuda" else 2) as comm:
        if method == "resume":
            comm.suspend()
        for rank in range(2):
            if ctx.rank == rank:
                with pytest.raises(RuntimeError, match=r"timed out after .* for rank 1"):
                    getattr(comm, method)()
            dist.barrier()


@pytest.mark.parametrize("method", ["suspend", "resume"])
@on_ranks(2)
def test_ctrl_c_ends_the_wait_and_the_peer_hears_of_it(ctx, method):
    with connect(ctx, timeout=60) as comm:
        if method == "resume":
            comm.suspend()
        if ctx.rank == 0:
            interrupt_soon()
            with pytest.raises(KeyboardInterrupt):
                getattr(comm, method)()
        dist.barrier()
        with pytest.raises(RuntimeError, match="interrupted"):
            getattr(comm, method)()
        dist.barrier()


@on_ranks(2)
def test_closing_while_suspended_frees_the_rest_and_is_noticed(ctx):
    let_background_frees_end(ctx)
    before = shared_bytes()
    with connect(ctx, timeout=60) as comm:
        comm.suspend()
        if ctx.rank == 0:
            with pytest.raises(RuntimeError, match=r"rank 1 .*closed"):
                comm.resume()
    with pytest.raises(RuntimeError, match="is closed"):
        comm.resume()
    let_background_frees_end(ctx)
    assert shared_bytes() <= before
    with connect(ctx) as comm:
        check_sum(ctx, comm)


def resume_without_rank_1(ctx):
    ctx.comm.suspend()
    dist.barrier()
    if ctx.rank == 1:
        die_and_leave_a_child()
    began = time.monotonic()
    with pytest.raises(RuntimeError, match=r"rank \d has exited") as raised:
        ctx.comm.resume()
    return str(raised.value), time.monotonic() - began


def test_a_rank_that_is_killed_meanwhile_is_noticed_within_five_seconds():
    with Ranks(3, killable=True) as ranks:
        first, killed, last = ranks.run(resume_without_rank_1, may_exit=[1])
    assert killed is None
    for error, waited in (first, last):
        assert "rank 1 has exited" in error
        assert waited < 5


@on_ranks(2)
def test_a_forked_child_cannot_resume(ctx):
    with connect(ctx) as comm:
        comm.suspend()
        if (child := os.fork()) == 0:
            try:
                comm.resume()
            except RuntimeError as error:
                os._exit(0 if "fork" in str(error) or ctx.device.type == "cuda" else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        comm.resume()
        check_sum(ctx, comm)


@contextlib.contextmanager
def without_room(ctx):
    """Fills the GPU, or on the CPU forbids a file as large as the shared memory."""
    if ctx.device.type == "cuda":
        taken = []
        for size in (2**30, 2**24):
            with contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    taken.append(torch.empty(size, dtype=torch.uint8, device=ctx.device))
        yield
        taken.clear()
        torch.cuda.empty_cache()
    else:
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
        yield
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def fail_to_resume(ctx, comm, shortage, message):
    """Rank 1 has the shortage."""
    left, mapped = workspace_of(comm), shared_bytes()
    dist.barrier()
    with shortage if ctx.rank == 1 else contextlib.nullcontext():
        dist.barrier()
        with pytest.raises(RuntimeError, match=f"(?s){message}.*still suspended"):
            comm.resume()
    assert workspace_of(comm) == left
    assert shared_bytes() <= mapped
    dist.barrier()


@pytest.mark.parametrize("route", EVERY_ROUTE)
@on_ranks(3)
def test_all_ranks_may_try_again_if_one_lacks_the_memory(ctx, route):
    with connect(ctx, route, timeout=60) as comm:
        check_sum(ctx, comm)
        comm.suspend()
        # Ranks that share a GPU all find it full.
        poor = "1" if ctx.placement in ("cpu", "own-gpu") else r"\d"
        for _ in range(2):
            fail_to_resume(ctx, comm, without_room(ctx), f"rank {poor}")
        comm.resume()
        check_sum(ctx, comm, seed=1)


@pytest.mark.parametrize("left", [0, 1, 2])
@on_ranks(3)
def test_all_ranks_may_try_again_if_one_lacks_descriptors(ctx, left):
    """The rank cannot make its own memory, or cannot receive that of one or both of its peers."""
    with connect(ctx, timeout=60) as comm:
        comm.suspend()
        fail_to_resume(ctx, comm, with_descriptors_left(left), "rank 1: ")
        comm.resume()
        check_sum(ctx, comm)


def capture_all(comm, kinds):
    calls, expected = zip(*(prepare(comm, kind) for kind in kinds), strict=True)
    for call in calls:
        call()
    graph, results = capture(lambda: [call() for call in calls])
    # A graph does not hold its inputs.
    graph.calls = calls
    return graph, results, expected


@needs_gpu
@pytest.mark.parametrize("kinds", [LIGHT_KINDS, HOLDING_KINDS], ids=["light", "holding"])
@pytest.mark.parametrize("route", ROUTES)
@on_ranks(1, 2, 3)
def test_graphs_stay_valid(ctx, route, kinds):
    with connect(ctx, route) as comm:
        graph, results, expected = capture_all(comm, kinds)
        for turn in range(3):
            comm.suspend()
            # This takes the addresses of any memory that was freed, and shows a write to them.
            others = [torch.full((16 * MIB,), 7, dtype=torch.int32).cuda() for _ in range(3)]
            comm.resume()
            for result in results:
                result.zero_()
            lag(ctx, turn % ctx.world_size)
            graph.replay()
            assert all(map(torch.equal, results, expected))
            assert all((other == 7).all() for other in others)
            check_sum(ctx, comm, turn)
            del others
            torch.cuda.empty_cache()


@needs_gpu
@on_ranks(2)
def test_the_scratch_stays_only_while_a_graph_holds_the_workspace(ctx):
    def left_when_suspended():
        let_background_frees_end(ctx)
        comm.suspend()
        left = workspace_of(comm)
        comm.resume()
        return left

    with connect(ctx) as comm:
        graphs = [capture_all(comm, LIGHT_KINDS)]
        assert left_when_suspended() < MIB
        graphs.append(capture_all(comm, ["staged"]))
        assert 64 * MIB <= left_when_suspended() <= 67 * MIB
        graphs.pop()
        assert left_when_suspended() < MIB


@needs_gpu
@on_ranks(2)
def test_a_graph_in_a_pool_and_a_replay_on_another_stream(ctx):
    xs = inputs(ctx, (3_000_000,))
    x, side, graph = xs[ctx.rank].cuda(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with connect(ctx) as comm:
        pool = comm.memory_pool(64 * MIB)
        with torch.cuda.graph(graph, pool=pool.id):
            result = allreduce(x * 2, algorithm="two_shot", group_name=comm.name)
        for _ in range(2):
            with torch.cuda.stream(side):
                result.zero_()
                lag(ctx, 1, 0.3)
                graph.replay()
            comm.suspend()
            assert_same_bits(result, reduce([each * 2 for each in xs]))
            comm.resume()


@needs_gpu
@pytest.mark.parametrize("kinds", [LIGHT_KINDS, HOLDING_KINDS], ids=["light", "holding"])
@pytest.mark.parametrize("route", ROUTES)
@on_ranks(2)
def test_a_replay_meanwhile_is_a_failed_call(ctx, route, kinds):
    with connect(ctx, route, timeout=60) as comm:
        graph, results, _ = capture_all(comm, kinds)
        comm.suspend()
        graph.replay()
        assert all(map(is_poisoned, results))
        dist.barrier()
        for method in (comm.check, comm.resume):
            with pytest.raises(RuntimeError, match=r"replayed a CUDA graph while .* suspended"):
                method()
        dist.barrier()
    for result in results:
        result.fill_(1)
    graph.replay()
    assert all(map(is_poisoned, results))
    check_sum(ctx, ctx.comm)


@needs_gpu
@pytest.mark.parametrize("kind", ["push", "staged"])
@pytest.mark.parametrize("route", ["default", "host"])
@on_ranks(2)
def test_a_replay_on_one_rank_fails_resume_on_all(ctx, route, kind):
    with connect(ctx, route, timeout=60) as comm:
        graph, _, _ = capture_all(comm, [kind])
        comm.suspend()
        if ctx.rank == 1:
            graph.replay()
        with pytest.raises(RuntimeError, match="rank 1 replayed a CUDA graph"):
            comm.resume()
        dist.barrier()


@needs_gpu
@on_ranks(2)
def test_neither_can_be_captured(ctx):
    x = torch.zeros(1, device=ctx.device)

    def refuse(method):
        x.add_(1)
        with pytest.raises(ValueError, match="cannot be captured"):
            method()

    with connect(ctx) as comm:
        for method in (comm.suspend, comm.resume):
            graph, _ = capture(lambda method=method: refuse(method))
            graph.replay()
            method()
        assert x.item() == 2
        check_sum(ctx, comm)


@needs_gpu
@on_ranks(4)
def test_the_hierarchical_route(ctx):
    xs = inputs(ctx, (100_000,))
    x, expected = xs[ctx.rank].cuda(), by_hosts(xs, "aabb", "int8")
    with on_hosts(ctx, "aabb", timeout=60) as comm:
        assert comm.explain(x, codec="int8").route == "hierarchical"
        assert_same_bits(allreduce(x, codec="int8", group_name=comm.name), expected)
        comm.suspend()
        assert workspace_of(comm) < MIB
        fail_to_resume(ctx, comm, without_room(ctx), "rank")
        comm.resume()
        graph, result = capture(lambda: allreduce(x, codec="int8", group_name=comm.name))
        comm.suspend()
        comm.resume()
        graph.replay()
        assert_same_bits(result, expected)
