"""Every use of torch's private interfaces."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy


def below_autograd(op: Any, keys: Any, args: Sequence[Any], options: Any) -> Any:
    """Passes a call on from a kernel for autograd or for version counters."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return op.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *args, **options)


def tensors_in(args: Sequence[Any]) -> list[Tensor]:
    """Of an operator's arguments, whose lists do not nest."""
    items = (item for arg in args for item in (arg if isinstance(arg, list | tuple) else [arg]))
    return [item for item in items if isinstance(item, Tensor)]


def has_tangent(*tensors: Tensor | None) -> bool:
    return forward_ad._current_level >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
    )


def hold_gpu(cycles: int) -> None:
    """Queues a kernel that does nothing for that long."""
    torch.cuda._sleep(cycles)


def cuda_allocator(allocate: int, free: int) -> Any:
    """Returns an allocator for `torch.cuda.MemPool`, from the addresses of two C functions."""
    return torch._C._cuda_customAllocator(allocate, free)


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def store_of_world() -> dist.Store:
    return store_of(dist.distributed_c10d._get_default_group())


def name_of(group: dist.ProcessGroup) -> str | None:
    try:
        return group.group_name or None
    except RuntimeError:
        return None


def on_functionalization(op: Any, rewrite: Callable[..., Any]) -> None:
    """Has the compiler trace `rewrite(number, *args, **kwargs)` in place of `op`.

    Numbers rise in program order, over all such operators of one graph.
    """

    def rule(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        mode.mylib_calls = getattr(mode, "mylib_calls", 0) + 1
        with mode:
            return rewrite(mode.mylib_calls, *args, **kwargs)

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule)


class _SavedNodeMeta(dict[str, Any]):
    """Keeps its policy, which checkpointing in torch 2.16 overwrites once an operator is traced."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, CheckpointPolicy.MUST_SAVE if key == "recompute" else value)


@contextlib.contextmanager
def never_recomputed() -> Iterator[None]:
    """For what is traced meanwhile, in a region of activation checkpointing too."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode()
    nodes: Any = mode.tracer.graph.nodes if mode is not None else []
    before = len(nodes)
    yield
    for node in itertools.islice(reversed(nodes), len(nodes) - before):
        node.meta = _SavedNodeMeta(node.meta, recompute=CheckpointPolicy.MUST_SAVE)


def never_fold(op: Any) -> None:
    """Tracing really runs an operator on constants, unless it takes it for a random one."""
    op._tags = [*op._tags, torch.Tag.nondeterministic_seeded]


def run_for_real(op: Any, args: Sequence[Any], options: Any) -> Any:
    """Calls the C++ kernel, which serves every device, whatever the arguments' devices."""
    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **options)


def is_real(tensor: Tensor) -> bool:
    return not tensor.is_meta and not isinstance(tensor, FakeTensor)


def never_drop(packet: Any) -> None:
    for target in (packet, packet.default):
        torch.fx.node.has_side_effect(target)


def keep_in_order(op: Any, capturable: bool) -> None:
    """Has Inductor schedule the calls of `op` by their `number` argument. Imports Inductor."""
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    call_as_it_is = lowering.fallback_handler(op, add_to_fallback_set=False)

    def lower(*args: Any, **kwargs: Any) -> Any:
        graph = V.graph
        if not capturable:
            # Cutting the graph around the call would hand its tuple of results to a CUDA graph.
            graph.disable_cudagraphs_reason = f"{op} cannot be captured"
        first_new = len(graph.operations)
        result = call_as_it_is(*args, **kwargs)
        kernel = next(
            node
            for node in reversed(graph.operations[first_new:])
            if isinstance(node, ir.FallbackKernel)
        )
        kernels = vars(graph).setdefault("mylib_calls", {})
        number = kwargs["number"]
        # Its two neighbours are enough to make a chain of all.
        before = max((other for other in kernels if other < number), default=None)
        after = min((other for other in kernels if other > number), default=None)
        kernels[number] = kernel
        for first, second in ((before, number), (number, after)):
            if first is not None and second is not None:
                waits_for = graph.additional_buffer_deps[kernels[second].get_operation_name()]
                waits_for.add(kernels[first].get_name())
        return result

    lowering.register_lowering(op, type_promotion_kind=None)(lower)
