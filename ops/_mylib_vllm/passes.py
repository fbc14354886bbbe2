"""The compile passes. One joins an allreduce with the norm after it, and with a quantization after
that, or with the experts or the GEMM of a small batch before it. The other gives the GEMMs of large
batches back to torch.

Ranks whose graphs differ still meet: a call that has taken in its GEMM matches one that has not.
One that has taken in its experts does not, so the ranks agree on that when they load the model.
"""

import operator
from typing import Any

from torch.fx import Graph, Node
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.distributed import get_tp_group

from _mylib_vllm import fusions, operators, patterns
from _mylib_vllm.config import logger
from _mylib_vllm.patterns import Norm
from mylib.compiler._internals import add_call, surely_equal
from mylib.compiler._nodes import aten, escapes, first, sizes_like, value

# The passes of vLLM's that tidy a graph up, or that have the first claim to an allreduce.
_EARLIER = {
    "NoOpEliminationPass",
    "AddRMSNormFusionPass",
    "SequenceParallelismPass",
    "AsyncTPPass",
    "AllReduceFusionPass",
}


class MylibPassManager(PostGradPassManager):
    def configure(self, config: Any) -> None:
        super().configure(config)
        if fusions.NORM in fusions.chosen(config):
            places = (
                n + 1 for n, each in enumerate(self.passes) if type(each).__name__ in _EARLIER
            )
            self.passes.insert(max(places, default=0), FusionPass(config))
        if fusions.LINEAR in fusions.chosen(config):
            self.passes.insert(0, LargeBatchPass())


class LargeBatchPass(InductorPass):
    """Our operator would only call torch's GEMM, and its Python would slow a prefill down."""

    def is_applicable_for_range(self, compile_range: Any) -> bool:
        return compile_range.start > fusions.SMALL_BATCH

    def __call__(self, graph: Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=operators.local_linear):
            input, weight, bias = node.args
            width = value(weight).shape[1]
            can_restore_shape = value(input).dim() == 2 or sizes_like(graph, input) is not None
            if not (isinstance(width, int) and can_restore_shape):
                continue
            with graph.inserting_before(node):
                rows = add_call(graph, aten.reshape.default, input, [-1, width])
                factors = rows, add_call(graph, aten.permute.default, weight, [1, 0])
                if bias is None:
                    product = add_call(graph, aten.mm.default, *factors)
                else:
                    product = add_call(graph, aten.addmm.default, bias, *factors)
                node.replace_all_uses_with(_shaped(product, like=input))
            graph.erase_node(node)

    def uuid(self) -> str:
        return f"mylib's large batches {fusions.digest_of_sources()}"


class FusionPass(InductorPass):
    def __init__(self, config: Any) -> None:
        self._with_experts = fusions.EXPERTS in fusions.chosen(config)

    def __call__(self, graph: Graph) -> None:
        is_small = get_pass_context().compile_range.end <= fusions.SMALL_BATCH
        # Each norm is matched only when those before it are fused, since it reads their results.
        for node in list(graph.nodes):
            if (norm := patterns.norm_at(node)) and _group_of(norm) == get_tp_group().unique_name:
                fused = _fuse(norm, is_small, self._with_experts)
                logger.debug("mylib has fused %s into %s", norm.allreduce, fused.target)

    def uuid(self) -> str:
        return f"mylib {fusions.digest_of_sources()} {self._with_experts}"


def _group_of(norm: Norm) -> str:
    return patterns.arguments(norm.allreduce)["group_name"]


def _fuse(norm: Norm, is_small: bool, with_experts: bool) -> Node:
    """The new call takes the norm's place. vLLM's last passes remove what is then unused."""
    graph, part = norm.call.graph, first(norm.allreduce)
    product, rest = patterns.source_of(part), (norm.weight, norm.eps)
    options = {"weight_offset": norm.weight_offset, "group_name": _group_of(norm)}
    results = [norm.normed, norm.residual_out]
    with graph.inserting_before(norm.call):
        fp8, fp4 = patterns.fp8_after(norm), patterns.nvfp4_after(norm)
        packed = patterns.packed_fp8_after(norm)
        is_private = len(part.users) == 1
        if fp8 and not escapes(norm.normed, list(filter(None, [fp8.codes, fp8.computed_scale]))):
            results = [fp8.codes, fp8.computed_scale, norm.residual_out]
            options |= {"block_size": fp8.block_size}
            terms = (_shaped(each, like=fp8.codes) for each in (part, norm.residual))
            operands = *terms, *rest, fp8.static_scale
            fused = add_call(graph, operators.rmsnorm_fp8, *operands, **options)
        elif fp4 and not escapes(norm.normed, [fp4.codes, fp4.scales]):
            results = [fp4.codes, fp4.scales, norm.residual_out]
            options |= {"scale_layout": "swizzled" if fp4.is_swizzled else "linear"}
            terms = (_shaped(each, like=fp4.codes) for each in (part, norm.residual))
            operands = *terms, *rest, fp4.global_scale
            fused = add_call(graph, operators.rmsnorm_nvfp4, *operands, **options)
        elif packed and not escapes(norm.normed, [packed.codes, packed.scales]):
            results = [packed.codes, packed.scales, norm.residual_out]
            terms = (_shaped(each, like=packed.codes) for each in (part, norm.residual))
            fused = add_call(graph, operators.rmsnorm_packed_fp8, *terms, *rest, **options)
        elif is_private and with_experts and (layer := patterns.experts_before(product, norm)):
            options |= {"has_shared": layer.has_shared, "routed_scale": layer.routed_scale}
            operands = _shaped(norm.residual, like=product), *rest, *layer.arguments
            fused = add_call(graph, operators.experts_rmsnorm, *operands, **options)
        elif is_private and is_small and _is_product(product):
            input, weight = first(product), product.args[1]
            halves = patterns.gates_and_values(patterns.source_of(input))
            options |= {"activation": "none" if halves is None else "silu_mul"}
            operands = _shaped(halves or input, like=norm.normed), weight, norm.residual, *rest
            fused = add_call(graph, operators.linear_rmsnorm, *operands, **options)
        else:
            operands = _shaped(part, like=norm.normed), norm.residual, *rest
            fused = add_call(graph, operators.rmsnorm, *operands, **options)
        for index, old in enumerate(results):
            if old is not None:
                new = add_call(graph, operator.getitem, fused, index)
                if value(new).dtype != value(old).dtype:
                    new = add_call(graph, aten.view.dtype, new, value(old).dtype)
                old.replace_all_uses_with(_shaped(new, like=old))
    return fused


def _shaped(rows: Any, like: Node) -> Any:
    """`rows`, or None, with the leading dimensions of `like`."""
    if rows is None or surely_equal(value(rows).shape[:-1], value(like).shape[:-1]):
        return rows
    sizes = sizes_like(rows.graph, like)
    assert sizes is not None
    return add_call(rows.graph, aten.reshape.default, rows, [*sizes[:-1], value(rows).shape[-1]])


def _is_product(node: Node) -> bool:
    """Of one of our linear layers, and without a bias."""
    return node.target is operators.local_linear and node.args[2] is None
