"""Collectives and messages on each of a GPU's routes."""

import functools
import itertools
import time
from random import Random

import pytest
import torch
import torch.distributed as dist

from every_call import ROUTES, connect, error_of, errors_of, is_poisoned
from mylib.testing import on_ranks
from reference import KIB, MIB, WORLD_SIZES, any_bits, assert_same_bytes, inputs, needs_gpu, random
from test_collectives import allgather, alltoall, broadcast_, check_all, reducescatter
from test_graphs import capture
from test_layouts import LAYOUTS, stored_as
from test_messages import DOOMED, recv_, send, sendrecv

pytestmark = needs_gpu


@pytest.mark.parametrize("route", ROUTES)
@on_ranks(2, 3)
def test_all_routes_give_the_same_bits(ctx, route):
    layouts = itertools.islice(itertools.cycle(["dense", *LAYOUTS]), ctx.rank, None)
    kinds = [(torch.bfloat16, "none"), (torch.int64, "none"), (torch.float16, "int6")]
    with connect(ctx, route, deterministic=True):
        for (dtype, codec), splits, shape in itertools.product(
            kinds, [[0], [4], [3, 0, 7][: ctx.world_size]], [[5, 1, 8], [3, 1, 3001]]
        ):
            check_all(ctx, shape, 1, splits, dtype, next(layouts), "sum", codec, "doomed")
        for count, root in itertools.product([0, 7, 300_001], range(ctx.world_size)):
            x = stored_as(next(layouts), any_bits((count,), torch.uint8, ctx.rank), ctx.device)
            broadcast_(x, root, **DOOMED)
            assert_same_bytes(x, any_bits((count,), torch.uint8, root))


@pytest.mark.parametrize("route", ["nccl", "across_hosts"])
@on_ranks(3)
def test_nccls_own_reduce_scatter(ctx, route):
    xs = [x.remainder(9).float() * 3 for x in inputs(ctx, (6, 12), torch.int32)]
    with connect(ctx, route) as comm:
        for dim, layout, op in itertools.product([0, 1], LAYOUTS, ["sum", "avg"]):
            x = stored_as(layout, xs[ctx.rank], ctx.device)
            expected = sum(xs).chunk(3, dim)[ctx.rank] / (3 if op == "avg" else 1)
            result = reducescatter(x, 3, dim=dim, op=op, **DOOMED)
            torch.testing.assert_close(result.cpu(), expected)
        assert comm.stats()["calls"] == {"custom": 0, "nccl": 20}


@on_ranks(*WORLD_SIZES)
def test_words_that_look_like_an_empty_slot_keep_their_bits(ctx):
    words = torch.tensor([-1, 2**63 - 1, -2, 2**63 - 2, 0, -(2**63)])
    pairs = torch.cartesian_prod(words, words).flatten()
    for turn in range(5):
        xs = [pairs.roll(2 * rank + 6 * turn) for rank in range(ctx.world_size)]
        assert_same_bytes(allgather(xs[ctx.rank].to(ctx.device), ctx.world_size), torch.cat(xs))


@on_ranks(3, 8)
def test_parts_of_more_rounds_than_the_staging_area_has_halves(ctx):
    size = 17 * MIB // ctx.world_size // 8 + 1
    splits = [size, 0, size // 2, *[1] * (ctx.world_size - 3)]
    with connect(ctx, max_bytes=1024 * MIB) as comm:
        check_all(ctx, [2, 1], 1, splits, torch.float32, group_name="doomed")
        assert comm.stats()["calls"] == {"custom": 3, "nccl": 0}


@pytest.mark.parametrize("route", ["default", "host"])
@on_ranks(2, 3, 8)
def test_small_and_large_splits_mix(ctx, route):
    """Each pair of ranks pushes or streams by its own sizes, and some ranks only push."""
    ranks, pick = range(ctx.world_size), Random(0)
    with connect(ctx, route) as comm:
        for turn in range(12):
            large = [[], [300_001], [300_001, 1_200_000]][turn % 3]
            choices = [0, 1, 37, 4000] * ctx.world_size + large * 2
            sizes = [pick.choices(choices, k=len(ranks)) for _ in ranks]

            def part(sender, to, sizes=sizes, turn=turn):
                # Some words are all ones, like an empty slot.
                values = torch.arange(sizes[sender][to], device=ctx.device) * (sender + 2) + to
                return values.where((values + turn) % 5 > 0, -1)

            x = torch.cat([part(ctx.rank, to) for to in ranks])
            result = alltoall(x, [own[ctx.rank] for own in sizes], sizes[ctx.rank], **DOOMED)
            assert torch.equal(result, torch.cat([part(sender, ctx.rank) for sender in ranks]))
        comm.check()


@on_ranks(2)
def test_a_pair_that_disagrees_on_pushing_fails(ctx):
    x = torch.ones(400_000 if ctx.rank else 4, device=ctx.device)
    with connect(ctx, timeout=20) as comm:
        errors = errors_of(comm, lambda: alltoall(x, [len(x) // 2] * 2, **DOOMED))
        assert any("disagree on an alltoall's splits" in error for error in errors)


@on_ranks(2)
def test_max_bytes_is_that_of_the_whole_tensor(ctx):
    with connect(ctx, max_bytes=KIB) as comm:
        for turn, count in enumerate([KIB // 8, KIB // 8 + 1]):
            x = torch.ones(count, device=ctx.device)
            assert (reducescatter(allgather(x, 2, **DOOMED), 2, **DOOMED) == 2).all()
            assert comm.stats()["calls"] == {"custom": 2, "nccl": 2 * turn}


@pytest.mark.parametrize("route", ROUTES)
@on_ranks(3)
def test_splits_that_disagree_fail_on_all_ranks(ctx, route):
    x = torch.ones(6, 100, device=ctx.device)
    with connect(ctx, route, timeout=20) as comm:
        assert (alltoall(x, [2, 2, 2], **DOOMED) == 1).all()
        received = [3, 2, 1] if ctx.rank == 1 else [2, 2, 2]
        errors = errors_of(comm, lambda: alltoall(x, received, **DOOMED))
        assert any("disagree on an alltoall's splits" in error for error in errors)


@pytest.mark.parametrize("route", ["default", "nccl"])
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.complex64]
)
@on_ranks(2)
def test_a_failed_broadcast_poisons_all_but_its_root(ctx, route, dtype):
    values = torch.ones(8, 6).to(dtype)
    x = values.to(ctx.device).T
    with connect(ctx, route) as comm:
        broadcast_(x, 0, **DOOMED)
        graph, _ = capture(lambda: broadcast_(x, 0, **DOOMED))
        comm.check()
        dist.barrier()
    graph.replay()
    if ctx.rank == 0:
        assert_same_bytes(x, values.T)
    else:
        assert is_poisoned(x.cpu())


@pytest.mark.parametrize("route", ["nccl", "across_hosts"])
@on_ranks(3)
def test_messages_with_checksums(ctx, route):
    dst, src = (ctx.rank + 1) % 3, (ctx.rank - 1) % 3
    with connect(ctx, route):
        for count, layout in zip([0, 1, 8, 13, 700_001], LAYOUTS, strict=True):
            own, theirs = (any_bits((count,), torch.uint8, rank) for rank in (ctx.rank, src))
            x = stored_as(layout, own, ctx.device)
            assert_same_bytes(sendrecv(x, dst, src, [count], **DOOMED), theirs)
        dist.barrier()


@pytest.mark.parametrize("route", ["default", "across_hosts"])
@pytest.mark.parametrize("difference", ["dtype", "longer", "shorter", "refusal"])
@on_ranks(2)
def test_a_receive_takes_no_other_message(ctx, route, difference):
    x = torch.ones(100, dtype=torch.float16, device=ctx.device)
    with connect(ctx, route, timeout=4) as comm:
        assert torch.equal(sendrecv(x, 1 - ctx.rank, 1 - ctx.rank, [100], **DOOMED), x)
        if ctx.rank == 0:
            other = {"dtype": x.bfloat16(), "longer": x.repeat(2), "shorter": x[:50]}
            if difference == "refusal":
                with pytest.raises(ValueError, match="peer"):
                    send(x, 2, **DOOMED)
            call = functools.partial(send, other.get(difference, x), 1, **DOOMED)
            if route == "default":
                assert "disagree" in error_of(comm, call)
            else:
                call()
        else:
            error = error_of(comm, lambda: recv_(x, 0, **DOOMED) or x)
            assert "disagree" in error or (route != "default" and difference.endswith("er"))
        dist.barrier()


@pytest.mark.parametrize("route", ["default", "across_hosts"])
@on_ranks(2)
def test_a_receive_knows_which_refused_calls_can_have_been_messages_to_it(ctx, route):
    x, other = torch.full((2,), 1.0 + ctx.rank, device=ctx.device), 1 - ctx.rank
    with connect(ctx, route, timeout=20) as comm:
        with pytest.raises(ValueError, match="dst"):
            sendrecv(x, 99, other, [2], **DOOMED)
        assert sendrecv(x, other, other, [2], **DOOMED).tolist() == [1 + other] * 2
        comm.check()
        # Two refused sends each, which the one refused receive cannot make up for.
        for _ in range(2):
            with pytest.raises(ValueError, match="input is not a dense"):
                send(x.to_sparse(), other, **DOOMED)
        errors = errors_of(comm, lambda: sendrecv(x, other, other, [2], **DOOMED))
        assert any("of the earlier messages" in error for error in errors)


@pytest.mark.parametrize("route", ["default", "nccl", "across_hosts"])
@on_ranks(2)
def test_a_pairs_first_calls_need_not_mirror_each_other(ctx, route):
    x = torch.full((3,), ctx.rank + 1.0, device=ctx.device)
    with connect(ctx, route, timeout=20) as comm:
        if ctx.rank == 1:
            recv_(result := torch.zeros_like(x), 0, **DOOMED)
            send(x, 0, **DOOMED)
        else:
            result = sendrecv(x, 1, 1, [3], **DOOMED)
        comm.check()
        assert result.tolist() == [2 - ctx.rank] * 3
        dist.barrier()


@on_ranks(2)
def test_a_pairs_first_message_may_be_captured(ctx):
    x, other = torch.full((3,), ctx.rank + 1.0, device=ctx.device), 1 - ctx.rank

    def gather_and_swap():
        return sendrecv(allgather(x, 2, **DOOMED) * x[0], other, other, [6], **DOOMED)

    with connect(ctx, "nccl", timeout=20) as comm:
        graph, replayed = capture(gather_and_swap)
        for turn in range(3):
            result = gather_and_swap() if turn == ctx.rank else graph.replay() or replayed
            assert result.tolist() == [other + 1] * 3 + [2 * (other + 1)] * 3
        comm.check()
        del graph
        dist.barrier()


@on_ranks(2)
def test_first_splits_that_have_both_ranks_only_send(ctx):
    x = torch.ones(2, device=ctx.device)
    sent = [[0, 2], [2, 0]][ctx.rank]
    with connect(ctx, "nccl", timeout=20) as comm:
        errors = errors_of(comm, lambda: alltoall(x, [0, 0], sent, **DOOMED))
        assert any("disagree on an alltoall's splits" in error for error in errors)
    assert x.sum() == 2


@pytest.mark.parametrize("route", ["nccl", "across_hosts"])
@on_ranks(2)
def test_a_collective_takes_no_message_for_its_part(ctx, route):
    x = torch.ones(16, device=ctx.device)
    with connect(ctx, route, timeout=20) as comm:
        assert (alltoall(x, **DOOMED) == 1).all()
        if ctx.rank == 0:
            # With the two words that follow its data, it is as long as a part.
            send(x[:4] * 5, 1, **DOOMED)
        errors = errors_of(comm, lambda: alltoall(x, **DOOMED))
        said = "has not received it" if route == "nccl" else "ranks disagree on it"
        assert any(said in error for error in errors)


@on_ranks(3)
def test_a_long_wait_outlives_a_rank_that_has_no_part_in_it(ctx):
    x = torch.full((3,), float(ctx.rank), device=ctx.device)
    with connect(ctx) as comm:
        # At first the host waits for NCCL to connect, and then the GPU for the message.
        for _ in range(2 * (ctx.rank > 0)):
            time.sleep(3 * (ctx.rank == 1))
            (send if ctx.rank == 1 else recv_)(x, 3 - ctx.rank, **DOOMED)
            comm.check()
    assert x.tolist() == [min(ctx.rank, 1)] * 3
    dist.barrier()


@pytest.mark.parametrize("route", ["default", "nccl"])
@pytest.mark.parametrize("all_connected", [False, True])
@on_ranks(3)
def test_a_sendrecv_outlives_the_peer_of_its_finished_half(ctx, route, all_connected):
    x = torch.full((1 << 22,), float(ctx.rank), device=ctx.device)
    with connect(ctx, route) as comm:
        # NCCL connects these two, so that the first need not wait for the third.
        if ctx.rank < 2:
            (send, recv_)[ctx.rank](x[:3].clone(), 1 - ctx.rank, **DOOMED)
        if ctx.rank > 0 and all_connected:
            (send, recv_)[ctx.rank - 1](x[:3].clone(), 3 - ctx.rank, **DOOMED)
        dist.barrier()
        if ctx.rank == 0:
            send(x[:3], 1, **DOOMED)
        elif ctx.rank == 1:
            assert sendrecv(x, 2, 0, [3], **DOOMED).tolist() == [0] * 3
        else:
            time.sleep(4)
            recv_(x, 1, **DOOMED)
            assert (x == 1).all()
        comm.check()
    dist.barrier()


@on_ranks(2)
def test_a_receive_from_a_rank_that_leaves(ctx):
    x = torch.ones(3, device=ctx.device)
    with connect(ctx) as comm:
        sendrecv(x, 1 - ctx.rank, 1 - ctx.rank, [3], **DOOMED).cpu()
        dist.barrier()
        if ctx.rank == 1:
            assert "rank 0 " in error_of(comm, lambda: recv_(x, 0, **DOOMED) or x)
    dist.barrier()


@pytest.mark.parametrize("route", ["default", "across_hosts"])
@on_ranks(2)
def test_replayed_messages_match_eager_ones(ctx, route):
    other, x = 1 - ctx.rank, torch.zeros(1000, device=ctx.device)

    def swap():
        return sendrecv(x, other, other, [1000], **DOOMED)

    with connect(ctx, route) as comm:
        swap()
        graph, replayed = capture(swap)
        for turn in range(6):
            x.copy_(random((1000,), seed=2 * turn + ctx.rank))
            if turn == 3:
                with pytest.raises(ValueError, match="dst"):
                    sendrecv(x, 2, other, [1000], **DOOMED)
            result = swap() if turn % 2 == ctx.rank else graph.replay() or replayed
            assert_same_bytes(result, random((1000,), seed=2 * turn + other))
        comm.check()
        del graph
        dist.barrier()
