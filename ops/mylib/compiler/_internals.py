"""The pass's uses of torch's private interfaces. Inductor is imported only where it is needed."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx import Graph, Node

from mylib import _torch_distributed, _torch_private

GraphPass = Callable[[Graph], None]

_SLOTS = ("joint_custom_pre_pass", "post_grad_custom_post_pass")
_DEFAULT_TIMEOUT = timedelta(minutes=10)
_installed: list[tuple[str, Any, Any]] = []


def install(on_traced: GraphPass, on_final: GraphPass, key: str) -> None:
    """`on_traced` sees a graph in program order, and `on_final` each forward or backward after
    Inductor's patterns. Each runs after the user's passes. `key` goes into the cache's key."""
    from torch._inductor import config

    uninstall()
    for slot, ours in zip(_SLOTS, (on_traced, on_final), strict=True):
        chain = _chain_class()(getattr(config, slot), ours, key)
        setattr(config, slot, chain)
        # Newer torch keeps a setting for each thread. Those that have none read this.
        entry = vars(config)["_config"][slot]
        _installed.append((slot, chain, entry.env_value_default))
        entry.env_value_default = chain


def uninstall() -> None:
    while _installed:
        from torch._inductor import config

        slot, chain, default = _installed.pop()
        vars(config)["_config"][slot].env_value_default = default
        # The user may have wrapped the chain in a pass of their own since.
        chain.ours = None
        if getattr(config, slot) is chain:
            setattr(config, slot, chain.theirs)


@functools.cache
def _chain_class() -> Any:
    from torch._inductor import custom_graph_pass

    aware: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", None)
    base: Any = aware or custom_graph_pass.CustomGraphPass

    class Chain(base):  # type: ignore[misc]
        def __init__(self, theirs: Any, ours: GraphPass | None, key: str) -> None:
            self.theirs, self.ours, self._key = theirs, ours, key
            passes = theirs if isinstance(theirs, list | tuple) else [theirs]
            self._earlier = [each for each in passes if each is not None]

        def __call__(self, graph: Graph, is_inference: bool = False) -> None:
            for each in self._earlier:
                if aware and isinstance(each, aware):
                    each(graph, is_inference=is_inference)
                else:
                    each(graph)
            if self.ours is not None:
                self.ours(graph)

        def uuid(self) -> tuple[Any, ...] | None:
            """None turns the caches off, as a pass without one does by itself."""
            theirs = [
                each.uuid() if isinstance(each, custom_graph_pass.CustomGraphPass) else None
                for each in self._earlier
            ]
            return None if None in theirs else (self._key, self.ours is not None, *theirs)

        def __deepcopy__(self, memo: Any) -> "Chain":
            """Inductor copies its settings, and `uninstall` must reach the copies."""
            return self

    return Chain


@functools.cache
def prepare_lowerings(calls: tuple[Any, ...], marker: Any) -> None:
    """Has Inductor schedule `calls` by their numbers, and `marker` tie torch's collectives in."""
    from torch._inductor import lowering

    for call in calls:
        _torch_private.keep_in_order(call, capturable=True)
    lowering.register_lowering(marker, type_promotion_kind=None)(_order_collectives)


def _order_collectives() -> None:
    """Inductor keeps torch's collectives in order, and ours, but would let the two kinds pass each
    other. Ranks whose graphs differ could then each wait for what the other has put off."""
    from torch._inductor import ir
    from torch._inductor.virtualized import V

    calls = vars(V.graph).get("mylib_calls", {})
    numbers = {id(kernel): number for number, kernel in calls.items()}
    passed: set[int] = set()
    for kernel in V.graph.operations:
        if id(kernel) in numbers:
            passed.add(numbers[id(kernel)])
        elif isinstance(kernel, ir._CollectiveKernel) and not isinstance(kernel, ir._WaitKernel):
            # Its neighbours. If a later pass has shuffled the calls, these still make no cycle.
            before = list(itertools.takewhile(passed.__contains__, sorted(calls)))[-1:]
            after = sorted(number for number in calls if number > max(passed, default=0))[:1]
            pairs = [(calls[n], kernel) for n in before] + [(kernel, calls[n]) for n in after]
            for first, second in pairs:
                V.graph.additional_buffer_deps[second.get_operation_name()].add(first.get_name())


def compiles_ahead_of_time() -> bool:
    from torch._inductor.virtualized import V

    return V.aot_compilation is True


def collective_of(node: Node) -> str | None:
    """The name of torch's functional collective or wait that the node calls."""
    target = node.target
    spaces = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor")
    if isinstance(target, torch._ops.OpOverload) and target.namespace in spaces:
        return target._opname
    return None


def mutates(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_for_training(node: Node) -> bool:
    """Of a node that `on_traced` sees."""
    return "partitioner_tag" in node.meta


def surely_equal(left: Any, right: Any) -> bool:
    """For sizes or shapes. It adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    if isinstance(left, Sequence):
        return len(left) == len(right) and all(map(surely_equal, left, right))
    return statically_known_true(sym_eq(left, right))


def surely_contiguous(fake: Tensor) -> bool:
    """It adds no guard."""
    step: Any = 1
    for size, stride in reversed(list(zip(fake.shape, fake.stride(), strict=True))):
        if not (surely_equal(size, 1) or surely_equal(stride, step)):
            return False
        step *= size
    return True


def add_call(graph: Graph, target: Any, *args: Any, **options: Any) -> Node:
    """At the graph's insertion point, and with its fake result."""
    node = graph.call_function(target, args, options)
    fakes, fake_options = torch.fx.map_arg((args, options), lambda arg: arg.meta["val"])
    with torch._guards.detect_fake_mode(fakes) or contextlib.nullcontext():
        node.meta["val"] = target(*fakes, **fake_options)
    return node


def group_named(name: str) -> dist.ProcessGroup:
    return torch._C._distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def is_registered(group: dist.ProcessGroup | None, name: str) -> bool:
    try:
        return group_named(name) is group
    except RuntimeError:
        return False


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    return _torch_distributed.timeout_of(group, device.type) or _DEFAULT_TIMEOUT


def is_fake(group: dist.ProcessGroup) -> bool:
    """Its ranks do not exist, as when a program is traced or its memory is estimated."""
    return dist.get_backend(group) == "fake"


def allreduce_by_group(input: Tensor, op: str, group_name: str) -> Tensor:
    functional = torch.ops._c10d_functional
    return functional.wait_tensor(functional.all_reduce(input.contiguous(), op, group_name))
