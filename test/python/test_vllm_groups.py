"""The vLLM plug-in's communicator, in the installed vLLM's own groups and layers."""

from unittest import mock

import pytest
import torch

import mylib
import reference
import reference_codec
from engine_ranks import init_that_fails
from reference import assert_same_bits, calls_of, inputs
from vllm_ranks import engine_config, groups, logged, on_two_ranks, own, variables

on_both_platforms = on_two_ranks(platforms=("cuda", "cpu"))


def vllm_sums(ctx, group, dtype=torch.float32):
    x = torch.arange(64, device=ctx.device).to(dtype)
    mine = x * ctx.rank
    assert torch.equal(group.all_reduce(mine), x)
    assert torch.equal(mine, x * ctx.rank)


@on_both_platforms
def test_the_platform_is_vllms_own(ctx):
    from vllm.platforms import current_platform

    assert type(current_platform).__name__ == "MylibPlatform"
    assert type(current_platform).__base__.__module__ in (
        "vllm.platforms.cuda",
        "vllm.platforms.cpu",
    )
    assert not current_platform.is_out_of_tree()


@on_both_platforms
def test_collectives(ctx):
    with groups(ctx) as tp:
        for dtype in (torch.float32, torch.bfloat16, torch.int64):
            xs = inputs(ctx, (4, 6, 10), dtype)
            x, total = own(ctx, xs), reference.reduce(xs)
            assert_same_bits(tp.all_reduce(x), total)
            turned = tp.all_reduce(x.transpose(0, 2))
            assert turned.stride() == x.transpose(0, 2).stride()
            assert_same_bits(turned.contiguous(), total.transpose(0, 2).contiguous())
            for dim in (0, 1, -1):
                assert_same_bits(tp.all_gather(x, dim), torch.cat(xs, dim))
                assert_same_bits(tp.reduce_scatter(x, dim), total.chunk(2, dim)[ctx.rank])
            assert_same_bits(x, xs[ctx.rank])
        assert calls_of(tp.device_communicator.car) == 3 * 8


@on_both_platforms
def test_uneven_collectives(ctx):
    with groups(ctx) as tp:
        xs = inputs(ctx, (6, 5))
        for sizes in ([1, 5], [6, 0], [3, 3], None):
            parts = reference.reduce(xs).split(sizes or 3)
            part = tp.reduce_scatterv(own(ctx, xs), 0, sizes)
            assert_same_bits(part, parts[ctx.rank])
            output = torch.empty_like(part)
            into = tp.device_communicator.reduce_scatterv_into_output
            assert into(own(ctx, xs), output, 0, sizes) is output
            assert_same_bits(output, parts[ctx.rank])
            assert_same_bits(tp.all_gatherv(part, 0, sizes), torch.cat(parts))
            values, signs = tp.all_gatherv([part, part > 0], 0, sizes)
            assert_same_bits(values, torch.cat(parts))
            assert torch.equal(signs, values > 0)
        assert calls_of(tp.device_communicator.car) == 4 * 5


@on_two_ranks
def test_tensor_parallel_layers(ctx):
    from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    def loaded(layer, whole):
        layer.weight.weight_loader(layer.weight, whole)
        return layer

    torch.manual_seed(0)
    table, up, down, head = (
        torch.randn(shape).to(ctx.device) / 4 for shape in [(128, 32), (64, 32), (32, 64), (8, 32)]
    )
    tokens = torch.tensor([0, 63, 64, 127, 5], device=ctx.device)
    expected = (table[tokens] @ up.T).relu() @ down.T @ head.T
    with groups(ctx) as tp, ctx.device, torch.compiler.set_stance("force_eager"):
        plain = {"bias": False, "return_bias": False}
        model = torch.nn.Sequential(
            loaded(VocabParallelEmbedding(128, 32), table),
            loaded(ColumnParallelLinear(32, 64, **plain), up),
            torch.nn.ReLU(),
            loaded(RowParallelLinear(64, 32, **plain), down),
            loaded(ColumnParallelLinear(32, 8, gather_output=True, **plain), head),
        )
        torch.testing.assert_close(model(tokens), expected)
        assert calls_of(tp.device_communicator.car) == 3


@on_both_platforms
def test_a_compiled_graph_holds_only_vllms_operators(ctx):
    targets = []

    def backend(graph, example_inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    with groups(ctx) as tp:
        xs = inputs(ctx, (4, 8))
        compiled = torch.compile(lambda x: tp.all_reduce(x), backend=backend, fullgraph=True)
        assert_same_bits(compiled(own(ctx, xs)), reference.reduce(xs))
        assert calls_of(tp.device_communicator.car) == 1
    assert "vllm.all_reduce" in targets


@on_two_ranks
def test_vllms_graph_capture(ctx):
    if ctx.device.type != "cuda":
        pytest.skip("needs a GPU")
    from vllm.distributed.parallel_state import graph_capture

    with groups(ctx) as tp:
        x, graph = torch.zeros(4, 64, device=ctx.device), torch.cuda.CUDAGraph()
        with graph_capture(ctx.device) as capture, torch.cuda.graph(graph, stream=capture.stream):
            y = tp.all_reduce(x)
        for seed in range(3):
            xs = inputs(ctx, x.shape, seed=seed)
            x.copy_(xs[ctx.rank])
            graph.replay()
            assert_same_bits(y, reference.reduce(xs))
        assert calls_of(tp.device_communicator.car) == 1


@on_two_ranks
def test_the_codec_is_for_large_sums_of_activations(ctx):
    with (
        variables(MYLIB_VLLM_CODEC="int8", MYLIB_VLLM_CODEC_MIN_BYTES=512),
        groups(ctx, engine_config()) as tp,
    ):
        xs = inputs(ctx, (4, 64), torch.bfloat16)
        assert_same_bits(tp.all_reduce(own(ctx, xs)), reference_codec.reduce(xs, "int8"))
        total = sum(reference_codec.round_trip(x, "int8") for x in xs).bfloat16()
        assert_same_bits(tp.reduce_scatter(own(ctx, xs), 0), total.chunk(2)[ctx.rank])
        assert_same_bits(tp.all_gather(own(ctx, xs), 0), torch.cat(xs))
        for size, dtype in [(256, torch.float32), (256, torch.int32), (255, torch.bfloat16)]:
            xs = inputs(ctx, (size,), dtype)
            assert_same_bits(tp.all_reduce(own(ctx, xs)), reference.reduce(xs))


@on_two_ranks
def test_large_calls_go_back_to_vllm(ctx):
    with variables(MYLIB_VLLM_MAX_BYTES=1024), groups(ctx, engine_config()) as tp:
        for count, calls in [(256, 2), (258, 2), (2, 4)]:
            xs = inputs(ctx, (count,))
            assert_same_bits(tp.all_reduce(own(ctx, xs)), reference.reduce(xs))
            assert_same_bits(tp.all_gather(own(ctx, xs[0].chunk(2)), 0), xs[0])
            assert calls_of(tp.device_communicator.car) == calls


@on_two_ranks
def test_the_whole_size_decides_for_uneven_parts(ctx):
    from _mylib_vllm.communicator import VllmCommunicator

    part = torch.ones([1, 256][ctx.rank], device=ctx.device)
    with (
        variables(MYLIB_VLLM_MAX_BYTES=1024),
        groups(ctx, engine_config()) as tp,
        mock.patch.object(VllmCommunicator, "all_gatherv", return_value="theirs"),
    ):
        assert tp.all_gatherv(part, 0, [1, 256]) == "theirs"


@on_two_ranks(cases=["MYLIB_VLLM_CODEC=lossless", "VLLM_BATCH_INVARIANT=1"])
def test_a_codec_and_determinism_keep_sums_of_any_size(ctx, case):
    name, value = case.split("=")
    with variables(MYLIB_VLLM_MAX_BYTES=0, **{name: value}), groups(ctx, engine_config()) as tp:
        xs = inputs(ctx, (4, 64), torch.bfloat16)
        assert_same_bits(tp.all_reduce(own(ctx, xs)), reference.reduce(xs))
        assert calls_of(tp.device_communicator.car) == 1


@on_two_ranks
def test_what_would_go_to_nccl_goes_back_to_vllm(ctx):
    if ctx.device.type != "cuda":
        pytest.skip("needs a GPU")
    with groups(ctx, engine_config()) as tp:
        x, car = torch.ones(2**26, device=ctx.device), tp.device_communicator.car
        assert car.explain(x).route == "nccl"
        assert (tp.all_reduce(x) == 2).all()
        assert calls_of(car) == 0


@on_two_ranks
def test_a_group_whose_calls_would_all_go_back_is_not_kept(ctx):
    from _mylib_vllm import fusions

    with (
        variables(MYLIB_VLLM_MAX_BYTES=0),
        logged("INFO") as lines,
        logged("WARNING") as warnings,
        groups(ctx, config := engine_config()) as tp,
    ):
        assert tp.device_communicator.car is None
        vllm_sums(ctx, tp)
    inner = config.with_hf_config(config.model_config.hf_config)
    assert fusions.chosen(config) == fusions.chosen(inner) == []
    assert "leaves group vllm:tp" in lines[0]
    assert ctx.rank != 0 or "fuse_allreduce_rms stays off" in warnings[0]


@on_two_ranks
def test_ranks_must_agree_on_the_variables(ctx):
    with (
        variables(MYLIB_VLLM_MAX_BYTES=1024 + ctx.rank),
        pytest.raises(ValueError, match=r"differ in .*max_bytes=1024.*max_bytes=1025"),
        groups(ctx),
    ):
        pass


@on_two_ranks
def test_one_line_says_what_is_carried(ctx):
    with (
        variables(MYLIB_VLLM_MAX_BYTES=5000),
        logged("INFO") as lines,
        groups(ctx, engine_config("Qwen3Moe")),
    ):
        pass
    assert len(lines) == (ctx.rank == 0)
    for line in lines:
        ours, theirs = line.split("vLLM keeps")
        assert ours.startswith("mylib carries group tp:")
        assert "of up to 5000 bytes; norms after allreduces" in ours
        assert "without MYLIB_VLLM_LINEAR=1" in theirs
        assert "expert-parallel groups, since no tokens travel" in theirs


@on_two_ranks
def test_the_line_claims_no_fusion_that_cannot_happen(ctx):
    with (
        variables(MYLIB_VLLM_LINEAR=1),
        logged("INFO") as lines,
        groups(ctx, engine_config(enforce_eager=True, worker_cls="their.Worker")),
    ):
        pass
    assert ctx.rank != 0 or "only where the model calls a fused function" in lines[0]
    assert ctx.rank != 0 or "not with this worker class" in lines[0]


@on_two_ranks
def test_the_deadline_comes_before_vllms(ctx):
    from vllm import envs

    def seconds(**options):
        with (
            mock.patch.object(mylib, "init", wraps=mylib.init) as init,
            groups(ctx, engine_config(**options)),
        ):
            return init.call_args_list[0].kwargs["timeout"].total_seconds()

    assert 60 <= seconds() < envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS
    assert seconds(distributed_timeout_seconds=777) == 777
    with variables(VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=50):
        assert seconds() == 40


@on_two_ranks
def test_pipeline_groups_stay_with_vllm(ctx):
    from vllm.distributed import get_pp_group

    with groups(ctx, engine_config(tensor_parallel_size=1, pipeline_parallel_size=2)) as tp:
        assert tp.device_communicator is None
        assert get_pp_group().device_communicator.car is None
        vllm_sums(ctx, get_pp_group())


@on_two_ranks
def test_tokens_reach_other_ranks_experts_through_mylib(ctx):
    from vllm.distributed import get_dp_group, get_ep_group
    from vllm.forward_context import get_forward_context, set_forward_context

    config = engine_config(
        "Qwen3Moe", tensor_parallel_size=1, data_parallel_size=2, enable_expert_parallel=True
    )
    config.parallel_config.data_parallel_rank = ctx.rank
    assert config.parallel_config.worker_cls.endswith("MylibWorker")
    sizes = [3, 5]
    tokens, weights = reference.random((8, 256)), reference.random((8, 2), seed=1)
    chosen = torch.arange(16, dtype=torch.int32).view(8, 2)
    mine = [own(ctx, each.split(sizes)) for each in (tokens, weights, chosen)]
    counts = {"num_tokens": sizes[ctx.rank], "num_tokens_across_dp": torch.tensor(sizes)}
    with (
        groups(ctx, config),
        set_forward_context(None, config, **counts),
        get_forward_context().dp_metadata.sp_local_sizes(1),
    ):
        gathered = get_ep_group().dispatch(*mine)
        for result, whole in zip(gathered[:3], (tokens, weights, chosen), strict=True):
            assert_same_bits(result, whole)
        outputs = inputs(ctx, tokens.shape)
        total = reference.reduce(outputs).split(sizes)[ctx.rank]
        assert_same_bits(get_ep_group().combine(own(ctx, outputs)), total)
        assert calls_of(get_dp_group().device_communicator.car) == 4
        assert get_ep_group().device_communicator.car is None


@on_two_ranks
def test_other_dtypes_stay_with_vllm(ctx):
    with groups(ctx) as tp, logged("WARNING") as lines:
        vllm_sums(ctx, tp, torch.uint8)
        assert calls_of(tp.device_communicator.car) == 0
        assert ctx.rank != 0 or "torch.uint8" in lines[0]


@on_both_platforms
def test_all_ranks_fall_back_if_one_cannot_start(ctx):
    init = mylib.init

    def refused(*args, **options):
        return init(*args, **options, transport="pigeon" if ctx.rank == 1 else "auto")

    for broken in (refused, init_that_fails(ctx.rank == 1, "pigeon")):
        with (
            mock.patch.object(mylib, "init", broken),
            logged("WARNING") as lines,
            groups(ctx) as tp,
        ):
            assert tp.device_communicator.car is None
            assert "without mylib" in lines[0]
            assert "pigeon" in lines[0]
            vllm_sums(ctx, tp)
            gathered = tp.all_gather(torch.full([1], float(ctx.rank), device=ctx.device), 0)
            assert gathered.tolist() == [0, 1]


@on_two_ranks(cases=["suspend resume", "checkpoint_prepare checkpoint_restore"])
def test_sleep_and_checkpoints_free_the_workspace(ctx, case):
    from _mylib_vllm.communicator import VllmCommunicator

    leave, come_back = case.split()
    if not hasattr(VllmCommunicator, leave):
        pytest.skip(f"this vLLM has no {leave}")
    with groups(ctx) as tp:
        communicator, xs = tp.device_communicator, inputs(ctx, (4, 64))
        for _ in range(2):
            getattr(communicator, leave)()
        with pytest.raises((RuntimeError, ValueError), match="suspended"):
            tp.all_reduce(own(ctx, xs))
        for _ in range(2):
            getattr(communicator, come_back)()
        assert_same_bits(tp.all_reduce(own(ctx, xs)), reference.reduce(xs))


@on_both_platforms
def test_destroy_closes_the_communicator(ctx):
    with groups(ctx) as tp:
        communicator = tp.device_communicator
    with pytest.raises(RuntimeError, match="closed"):
        communicator.car.check()
    communicator.destroy()
