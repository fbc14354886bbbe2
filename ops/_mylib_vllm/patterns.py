"""Recognizes what vLLM's graphs have around an allreduce. Nothing here changes a graph."""

import dataclasses
from typing import Any

import torch
from torch.fx import Node

from mylib.compiler import _patterns
from mylib.compiler._internals import surely_contiguous, surely_equal
from mylib.compiler._nodes import (
    aten,
    calls,
    constant_of,
    either_way,
    first,
    is_cast_among,
    is_item,
    is_reshape,
    is_tensor,
    same_shape,
    sizes_like,
    skip,
    value,
)
from mylib.compiler._patterns import Quantization

_LAYER, _LAYER_WITH_SHARED = "vllm::moe_forward", "vllm::moe_forward_shared"
_NVFP4_KERNEL = "_C::scaled_fp4_quant.out"
_PACKED_FP8_KERNEL = "_C::per_token_group_fp8_quant_packed"
_FP8 = torch.float8_e4m3fn
# vLLM keeps a computed FP8 scale above this only to avoid 0 / 0, as our own least scale does.
_LEAST_SCALE = 1 / (448 * 512)
_is_cast = is_cast_among(torch.float16, torch.bfloat16, torch.float32)


@dataclasses.dataclass(frozen=True)
class Norm:
    """An RMSNorm of an allreduce's result, after any residual."""

    call: Node
    allreduce: Node
    residual: Node | None
    weight: Node
    weight_offset: float
    eps: float
    normed: Node
    residual_out: Node | None


@dataclasses.dataclass(frozen=True)
class Experts:
    """A layer of experts, whose routed part is scaled and then added to any shared part."""

    arguments: list[Any]
    has_shared: bool
    routed_scale: float


@dataclasses.dataclass(frozen=True)
class Nvfp4:
    codes: Node
    scales: Node
    global_scale: Node
    is_swizzled: bool


@dataclasses.dataclass(frozen=True)
class PackedFp8:
    """FP8 codes with DeepGEMM's packed UE8M0 scales."""

    codes: Node
    scales: Node


def norm_at(call: Node) -> Norm | None:
    adds = _is(call, "vllm_ir::fused_add_rms_norm")
    if not adds and not _is(call, "vllm_ir::rms_norm"):
        return None
    given = arguments(call)
    if not is_tensor(given["weight"]) or given.get("variance_size") is not None:
        return None
    rows, (weight, offset) = given["x"], _patterns.weight_and_offset(given["weight"])
    normed, residual_out = (_result(call, 0), _result(call, 1)) if adds else (call, rows)
    if not (
        normed is not None
        # The fused call returns the norm's input too, but only from where the norm stands.
        and all(user is call or (user > call and not adds) for user in rows.users)
        and value(rows).is_floating_point()
        and all(surely_contiguous(value(each)) for each in (normed, residual_out) if each)
        and isinstance(value(rows).shape[-1], int)
        and sizes_like(call.graph, rows) is not None
        and surely_equal(value(weight).shape, value(rows).shape[-1:])
        and value(weight).dtype in (value(rows).dtype, torch.float32)
    ):
        return None
    terms = [(rows, given.get("x_residual"))]
    if not adds and calls(rows, aten.add):
        # Models from Transformers add their residual themselves.
        terms = [
            pair
            for pair in either_way(rows)
            if _is_private(pair[0]) and is_tensor(pair[1]) and pair[0] is not pair[1]
        ]
    for total, residual in terms:
        allreduce = source_of(total)
        if _is(allreduce, "vllm::all_reduce") and all(
            same_shape(each, rows) and value(each).dtype == value(rows).dtype
            for each in filter(None, (total, residual))
        ):
            eps = given["epsilon"]
            return Norm(call, allreduce, residual, weight, offset, eps, normed, residual_out)
    return None


def source_of(node: Node) -> Node:
    """What has the same rows as `node`, and reaches nothing else through any reshapes."""
    while (
        is_reshape(node)
        and _is_private(first(node))
        and surely_equal(value(first(node)).shape[-1:], value(node).shape[-1:])
    ):
        node = first(node)
    return node


def fp8_after(norm: Norm) -> Quantization | None:
    """The one FP8 quantization of the norm's result, by vLLM's kernel or written out."""
    like = _patterns.Norm(norm.allreduce, norm.call, norm.eps, norm.weight, 0.0, norm.normed)
    found = _patterns.quantizations(like, least_scale=_LEAST_SCALE)
    found += filter(None, map(_fp8_kernel, _readers(norm)))
    if len(found) != 1:
        return None
    fp8 = dataclasses.replace(found[0], static_scale=skip(found[0].static_scale, is_reshape))
    fits = (
        value(fp8.codes).dtype == _FP8
        and surely_equal(value(fp8.codes).shape[-1:], value(norm.normed).shape[-1:])
        and sizes_like(norm.call.graph, fp8.codes) is not None
        and surely_contiguous(value(fp8.codes))
        and (fp8.static_scale is None or fp8.static_scale < norm.call)
        and (fp8.computed_scale is None or _has_our_layout(fp8))
    )
    return fp8 if fits else None


def nvfp4_after(norm: Norm) -> Nvfp4 | None:
    """The one call of vLLM's kernel that quantizes the norm's result to NVFP4, without padding."""
    if (found := _only_call(norm, _NVFP4_KERNEL)) is None:
        return None
    given, codes, scales = found
    scale = given["input_scale"]
    fits = (
        surely_equal(2 * value(codes).shape[-1], value(norm.normed).shape[-1])
        and sizes_like(norm.call.graph, codes) is not None
        and surely_equal(value(scale).numel(), 1)
        and value(scale).dtype == torch.float32
        and scale < norm.call
    )
    return Nvfp4(codes, scales, scale, given["is_sf_swizzled_layout"]) if fits else None


def packed_fp8_after(norm: Norm) -> PackedFp8 | None:
    """The one call of vLLM's kernel that quantizes the norm's result for DeepGEMM."""
    if (found := _only_call(norm, _PACKED_FP8_KERNEL)) is None:
        return None
    given, codes, scales = found
    fits = (
        given["group_size"] == 128
        and value(codes).dtype == _FP8
        and surely_equal(value(codes).shape[-1], value(norm.normed).shape[-1])
        and sizes_like(norm.call.graph, codes) is not None
    )
    return PackedFp8(codes, scales) if fits else None


def experts_before(part: Node, norm: Norm) -> Experts | None:
    """The layer of experts that makes `part` and nothing else, if it can wait until the norm."""
    terms: list[tuple[Any, Any]] = [*either_way(part)] if calls(part, aten.add) else [(part, None)]
    for routed, shared in terms:
        if not _is_private(routed) or not (shared is None or _is_private(shared)):
            continue
        scale = constant_of(routed, aten.mul)
        routed = routed if scale is None else first(routed)
        if not is_item(routed, int(shared is not None)) or not _is_private(routed):
            continue
        call = first(routed)
        if shared is None and _wraps(call, _LAYER) and len(call.users) == 1:
            given = dict(call.kwargs)
        elif _is(call, _LAYER_WITH_SHARED) and is_item(shared, 0) and first(shared) is call:
            given = arguments(call)
        else:
            continue
        # vLLM may find a layer by counting the calls, so their order must stay.
        between = (node for node in call.graph.nodes if call < node < norm.call)
        if any(_wraps(node, _LAYER) or _is(node, _LAYER_WITH_SHARED) for node in between):
            continue
        schema = torch.ops.vllm.moe_forward_shared.default._schema
        values: list[Any] = [given.get(each.name, each.default_value) for each in schema.arguments]
        if value(values[0]).dim() == 2 and same_shape(routed, part):
            return Experts(values, shared is not None, 1.0 if scale is None else scale)
    return None


def gates_and_values(product: Node) -> Node | None:
    """What `product` is `silu(first half) * second half` of."""
    if is_item(product) and _wraps(kernel := first(product), "_C::silu_and_mul"):
        return kernel.kwargs["input"]
    for activated, values in either_way(product) if calls(product, aten.mul) else ():
        gates = _under_silu(skip(activated, _is_cast))
        whole = _halved(gates, 0)
        if whole is not None and whole is _halved(values, 1):
            return whole if value(whole).dtype == value(product).dtype else None
    return None


def arguments(call: Node) -> dict[str, Any]:
    names = (each.name for each in call.target._schema.arguments)  # type: ignore[union-attr]
    return dict(zip(names, call.args, strict=False)) | call.kwargs


def _readers(norm: Norm) -> list[Node]:
    """What uses the norm's result, as it is or reshaped."""
    views = [norm.normed, *filter(is_reshape, norm.normed.users)]
    return [user for view in views for user in view.users]


def _only_call(norm: Norm, kernel: str) -> tuple[dict[str, Any], Node, Node] | None:
    """The arguments and the two results of a kernel that is called once on the norm's result."""
    found = [user for user in _readers(norm) if _wraps(user, kernel)]
    if len(found) != 1:
        return None
    codes, scales = _result(found[0], 1), _result(found[0], 2)
    return None if codes is None or scales is None else (dict(found[0].kwargs), codes, scales)


def _is_private(arg: Any) -> bool:
    """Whether it is a tensor that only one node reads."""
    return is_tensor(arg) and len(arg.users) == 1


def _is(arg: Any, name: str) -> bool:
    """By name, since some of vLLM's operators exist only in some builds."""
    return isinstance(arg, Node) and _name_of(arg.target) == name


def _wraps(arg: Node, name: str) -> bool:
    """Whether it is the functional form of a kernel that writes to its arguments."""
    return arg.target is torch.ops.higher_order.auto_functionalized and _name_of(first(arg)) == name


def _name_of(target: Any) -> str | None:
    return target.name() if isinstance(target, torch._ops.OpOverload) else None


def _result(call: Node, index: int) -> Node | None:
    return next((user for user in call.users if is_item(user, index)), None)


def _fp8_kernel(call: Node) -> Quantization | None:
    given: dict[str, Any] = call.kwargs
    if (codes := _result(call, 1)) is None:
        return None
    if _wraps(call, "_C::static_scaled_fp8_quant"):
        scale = value(given["scale"])
        is_single = surely_equal(scale.numel(), 1) and scale.dtype == torch.float32
        return Quantization(codes, static_scale=given["scale"]) if is_single else None
    if _wraps(call, "_C::dynamic_per_token_scaled_fp8_quant") and given["scale_ub"] is None:
        return Quantization(codes, computed_scale=_result(call, 2))
    if _wraps(call, "_C::per_token_group_fp8_quant") and not given["scale_ue8m0"]:
        return Quantization(codes, computed_scale=_result(call, 2), block_size=given["group_size"])
    return None


def _has_our_layout(fp8: Quantization) -> bool:
    """GEMMs read the scales by their strides. Ours are a column, or a column for each block."""
    assert fp8.computed_scale is not None
    scales, (*rows, width) = value(fp8.computed_scale), value(fp8.codes).shape
    return (
        scales.dtype == torch.float32
        and surely_equal(scales.shape, (*rows, width // (fp8.block_size or width)))
        and surely_contiguous(scales.movedim(-1, 0))
    )


def _under_silu(node: Any) -> Any:
    """Torch's releases write it as `x * sigmoid(x)`, or as `x / (1 + exp(-x))`."""
    if calls(node, aten.mul):
        for x, gate in either_way(node):
            if calls(gate, aten.sigmoid) and first(gate) is x:
                return skip(x, _is_cast)
    elif calls(node, aten.div) and constant_of(divisor := node.args[1], aten.add) == 1:
        power = first(divisor)  # type: ignore[arg-type]
        if calls(power, aten.exp) and calls(first(power), aten.neg):
            return skip(first(node), _is_cast) if first(first(power)) is first(node) else None
    return None


def _halved(node: Any, half: int) -> Node | None:
    """The tensor of whose rows `node` is that half."""
    if not calls(node, aten.slice):
        return None
    given, whole = arguments(node), value(first(node))
    width = whole.shape[-1]
    fits = (
        isinstance(width, int)
        and given.get("dim", 0) in (-1, whole.dim() - 1)
        and given.get("step", 1) == 1
        and (given.get("start") or 0) == half * width / 2
        and surely_equal(value(node).shape[-1] * 2, width)
    )
    return first(node) if fits else None
