"""Torch's collectives: which of them the operators take, and which fall back."""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mylib import _store, _torch_distributed, _torch_modes
from mylib._backend import calls
from mylib._backend.channel import Channel, name_for
from mylib._backend.fallback import Fallback
from mylib._backend.gpu_lane import GpuLane, hold_host
from mylib._backend.messages import Block
from mylib._backend.options import NAME, BackendOptions
from mylib._backend.place import Place
from mylib._backend.reduction import reductions
from mylib._backend.work import NO_LIMIT, Call, Work, in_turn

_CPU = torch.device("cpu")
_Tensors = Sequence[Tensor]
_Lists = Sequence[_Tensors]
_Rows = Sequence[int]
_AllgatherOptions = _torch_distributed.AllgatherOptions
_OPERATORS: dict[Callable[..., Call], str] = {
    calls.allreduce: "mylib::car_allreduce_",
    calls.reduce_scatter: "mylib::car_reducescatter",
    calls.allgather: "mylib::car_allgather",
    calls.alltoall: "mylib::car_alltoall",
    calls.alltoall_of_rows: "mylib::car_alltoall",
    calls.broadcast: "mylib::car_broadcast_",
}


def _collective(
    options: type[Any], name: str = "", overloaded: bool = False
) -> Callable[[Any], Any]:
    """For a method whose last argument is `options`, which callers may leave out.

    `name` is the method's name in a `ProcessGroup` of any version, if that differs. Torch gives an
    `overloaded` one shorter forms too, such as `allreduce(tensor, op)`. Its own method turns those
    into the full form, and calls ours again. Where ours returns None, gloo or NCCL gets the call.
    """

    def decorate(method: Any) -> Any:
        known, signature = name or method.__name__, inspect.signature(method)

        def run(self: "Collectives", args: Sequence[Any]) -> Work:
            return method(self, *args) or self._pass_on(known, args)

        @functools.wraps(method)
        def entry(self: "Collectives", *args: Any, **kwargs: Any) -> Any:
            if kwargs or not args or not isinstance(args[-1], options):
                if overloaded and "opts" not in kwargs:
                    return getattr(super(Collectives, self), known)(*args, **kwargs)
                opts = kwargs.pop("opts", None) or options()
                if kwargs:
                    args = signature.bind(self, *args, opts=opts, **kwargs).args[1:-1]
                args = (*args, opts)
            if self._bypasses_dispatcher and (self._foreign or _torch_modes.dispatch_modes()):
                return self._detour(known, args, functools.partial(run, self, args))
            return method(self, *args) or self._pass_on(known, args)

        return entry

    return decorate


def tensors_in(argument: Any) -> list[Tensor]:
    if isinstance(argument, list | tuple):
        return [tensor for item in argument for tensor in tensors_in(item)]
    return [argument] if isinstance(argument, Tensor) else []


def _copied(argument: Any, keep: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Any:
    """In new lists, since the caller may change its own before the call runs."""
    if isinstance(argument, list | tuple):
        return [_copied(item, keep) for item in argument]
    return keep(argument) if isinstance(argument, Tensor) else argument


def _is_dense(tensor: Tensor) -> bool:
    return (
        (tensor.is_cuda or tensor.is_cpu)
        and tensor.layout is torch.strided
        and not tensor.is_quantized
    )


class Collectives:
    """What `CarBackend` and `CarGroup` share. Its methods have the names of torch's `Backend`."""

    _bypasses_dispatcher = False
    _foreign: Mapping[str, str] = {}
    """The other backends that this object stands in for, by device type."""

    def _open(self, place: Place, given: BackendOptions) -> None:
        """Collective."""
        self._place, self._given = place, given
        settings = dataclasses.replace(given, timeout=given.timeout or place.timeout)
        self._settings = settings
        self._reduction = reductions(settings.codec)
        self._sequence_number = 0
        self._block: Block | None = None
        member, timeout = (place.rank, place.size), settings._timeout or place.timeout
        store = _store.fresh(place.store, *member, timeout.total_seconds(), "to join the group")
        self._fallback = Fallback.open(
            dataclasses.replace(place, store=store), timeout, settings.max_blocks
        )
        name = name_for(place.name)
        self._channels = {
            "cpu": Channel(store, *member, name, "cpu", settings),
            "cuda": Channel(store, *member, name, "cuda", settings, self._fallback.connect),
        }
        self._channels["cpu"].serves(_CPU)

    def _bound_device(self) -> torch.device | None:
        raise NotImplementedError

    def _detour(self, name: str, args: Sequence[Any], ours: Callable[[], Any]) -> Any:
        """Does for a call what the dispatcher would have done. `args` end with the options."""
        raise NotImplementedError

    def getBackendName(self) -> str:
        return NAME

    def _get_sequence_number_for_group(self) -> int:
        return self._sequence_number

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from 0, as with gloo and NCCL."""

    @_collective(dist.AllreduceOptions, overloaded=True)
    def allreduce(self, tensors: _Tensors, opts: Any) -> Work | None:
        if len(tensors) != 1:
            return None
        tensor = tensors[0]
        how = self._reduction(opts.reduceOp, tensor)
        is_cuda = tensor.is_cuda
        channel = self._channels["cuda" if is_cuda else "cpu"]
        # This is a short cut for the commonest call, and the only way for a sparse tensor.
        if (
            how.has_operator
            and (is_cuda or tensor.is_cpu)
            and not tensor.is_complex()
            and getattr(opts, "config", None) is None
            and (channel.communicator is not None or channel.serves(tensor.device))
        ):
            call = channel.operators.allreduce(tensor, how)
            name = "mylib::car_sparse_allreduce" if tensor.is_sparse else "mylib::car_allreduce_"
            return self._submit(channel, name, call, [tensor], (), opts)
        return self._issue(calls.allreduce, opts, tensors)

    @_collective(dist.AllreduceCoalescedOptions)
    def allreduce_coalesced(self, tensors: _Tensors, opts: Any) -> Work | None:
        return self._issue(calls.allreduce, opts, tensors)

    @_collective(dist.ReduceOptions, overloaded=True)
    def reduce(self, tensors: _Tensors, opts: Any) -> Work | None:
        if len(tensors) != 1:
            return None
        return self._issue(calls.reduce, opts, tensors, None, opts.rootRank)

    @_collective(dist.BroadcastOptions, overloaded=True)
    def broadcast(self, tensors: _Tensors, opts: Any) -> Work | None:
        if len(tensors) != 1 or opts.rootTensor:
            return None
        return self._issue(calls.broadcast, opts, tensors, None, opts.rootRank)

    @_collective(dist.ReduceScatterOptions, overloaded=True)
    def reduce_scatter(self, outputs: _Tensors, inputs: _Lists, opts: Any) -> Work | None:
        return self._issue(calls.reduce_scatter, opts, outputs, inputs)

    @_collective(dist.ReduceScatterOptions, "_reduce_scatter_base")
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        return self._issue(calls.reduce_scatter, opts, [output], [input])

    @_collective(dist.ReduceScatterOptions, "reduce_scatter_tensor_coalesced")
    def reduce_scatter_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any
    ) -> Work | None:
        return self._issue(calls.reduce_scatter, opts, outputs, inputs)

    @_collective(_AllgatherOptions, overloaded=True)
    def allgather(self, outputs: _Lists, inputs: _Tensors, opts: Any) -> Work | None:
        return self._issue(calls.allgather, opts, outputs, inputs)

    @_collective(_AllgatherOptions, "_allgather_base")
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        return self._issue(calls.allgather, opts, [output], [input])

    @_collective(_AllgatherOptions, "allgather_into_tensor_coalesced")
    def all_gather_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any
    ) -> Work | None:
        return self._issue(calls.allgather, opts, outputs, inputs)

    @_collective(_AllgatherOptions)
    def allgather_coalesced(self, outputs: _Lists, inputs: _Tensors, opts: Any) -> Work | None:
        """Here the outer list is by rank."""
        if any(len(each) != len(inputs) for each in outputs):
            return None
        return self._issue(calls.allgather, opts, list(zip(*outputs, strict=True)), inputs)

    @_collective(dist.GatherOptions, overloaded=True)
    def gather(self, outputs: _Lists, inputs: _Tensors, opts: Any) -> Work | None:
        return self._issue(calls.gather, opts, outputs or [[]], inputs, opts.rootRank)

    @_collective(dist.GatherOptions)
    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        return self._issue(calls.gather, opts, [output], [input], opts.rootRank)

    @_collective(dist.ScatterOptions, overloaded=True)
    def scatter(self, outputs: _Tensors, inputs: _Lists, opts: Any) -> Work | None:
        return self._issue(calls.scatter, opts, outputs, inputs or [[]], opts.rootRank)

    @_collective(dist.AllToAllOptions)
    def alltoall(self, outputs: _Tensors, inputs: _Tensors, opts: Any) -> Work | None:
        return self._issue(calls.alltoall, opts, [outputs], [inputs])

    @_collective(dist.AllToAllOptions, "alltoall_base", overloaded=True)
    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: _Rows, input_rows: _Rows, opts: Any
    ) -> Work | None:
        return self._issue(calls.alltoall_of_rows, opts, [output], [input], output_rows, input_rows)

    @_collective(dist.BarrierOptions, overloaded=True)
    def barrier(self, opts: Any) -> Work:
        """As with NCCL, no rank leaves before every rank's GPU has come that far."""
        cpu, gpu = self._channels["cpu"], self._channels["cuda"]
        device = self._bound_device()
        if opts.device_ids and torch.cuda.is_available():
            device = torch.device("cuda", opts.device_ids[0])
        names_gpu = device is not None and device.type == "cuda"
        if device and names_gpu and gpu.serves(device) and opts.timeout <= gpu.timeout:
            return self._barrier_on_gpu(device, opts)
        steps: list[Call] = []
        if isinstance(gpu.lane, GpuLane):
            steps.append(functools.partial(hold_host, gpu.lane.mark()))
        elif (device := _torch_distributed.gpu_in_use()) is not None:
            event = torch.cuda.current_stream(device).record_event()
            steps.append(functools.partial(hold_host, event))
        # An asynchronous one must not wait for the calls that are issued after it.
        steps.append(functools.partial(gpu.check, wait=not opts.asyncOp))
        if cpu.serves(_CPU) and opts.timeout <= cpu.timeout:
            steps.append(functools.partial(calls.meet, cpu.operators, _CPU))
            return self._submit(cpu, "c10d::barrier", in_turn(steps), [], [], opts)
        steps += [cpu.check, self._fallback.with_options(opts).meet]
        return self._submit(cpu, "c10d::barrier", in_turn(steps), [], [], opts, by_operator=False)

    def _barrier_on_gpu(self, device: torch.device, opts: Any) -> Work:
        """Leaves the CPU's lane alone, which another thread may be using, as a checkpoint does."""
        gpu = self._channels["cuda"]
        self._sequence_number += 1
        call = functools.partial(calls.meet, gpu.operators, device)
        work = gpu.issue("c10d::barrier", call, [], [], asynchronous=True)
        # A wait that has a limit holds the host.
        work._limit = opts.timeout if opts.timeout > NO_LIMIT else timedelta.max
        if not opts.asyncOp:
            work.wait()
        return work

    def send(self, tensors: _Tensors, dstRank: int, tag: int) -> Any:
        return self._message("send", tensors, dstRank, tag)

    def recv(self, tensors: _Tensors, srcRank: int, tag: int) -> Any:
        return self._message("recv", tensors, srcRank, tag)

    def _message(self, name: str, tensors: _Tensors, peer: int, tag: int) -> Any:
        """These fall back, since ours have no tags, and a send of ours may wait for its receive."""
        if self._block is None:
            return getattr(self._fallback.group, name)(tensors, peer, tag)
        self._block.add(name, tensors, peer, tag)
        return self._block

    def _begin_block(self) -> None:
        self._block = Block(self._fallback.group)
        for channel in self._channels.values():
            channel.batch = self._block.works

    def _end_block(self) -> Block:
        block, self._block = self._block or Block(self._fallback.group), None
        for channel in self._channels.values():
            channel.batch = None
        block.end(self._channels["cuda"])
        return block

    def set_timeout(self, timeout: timedelta) -> None:
        self._fallback.group.set_timeout(timeout)
        warnings.warn(
            "the new timeout is for gloo and NCCL; mylib's operators keep that of the set-up",
            stacklevel=3,
        )

    def shutdown(self) -> None:
        for channel in self._channels.values():
            channel.close()
        self._fallback.group.shutdown()

    def abort(self) -> None:
        self._fallback.group.abort()
        for channel in self._channels.values():
            channel.close(cancel=True)

    def _issue(
        self,
        prepare: Callable[..., Call],
        opts: Any,
        outputs: Sequence[Any],
        inputs: Sequence[Any] | None = None,
        *more: Any,
    ) -> Work | None:
        """Issues `prepare(route, output, input, reduction, *more)` for each output, as one call.

        A call in place has no inputs, and one that only moves data has no reduction. Returns None
        for arguments of a kind that `calls` does not take.
        """
        written, read = tensors_in(outputs), tensors_in(inputs)
        tensors = written + read
        if not tensors or not all(map(_is_dense, tensors)):
            return None
        if inputs is not None and len(inputs) != len(outputs):
            return None
        channel = self._channels["cuda" if tensors[0].is_cuda else "cpu"]
        columns = [_copied(outputs)]
        if inputs is not None:
            columns.append(_copied(inputs, channel.input_for_later) if opts.asyncOp else inputs)
        ways = []
        if (op := getattr(opts, "reduceOp", None)) is not None:
            columns.append(ways := [self._reduction(op, output) for output in outputs])
        by_operator = (
            prepare in _OPERATORS
            and all(how.has_operator for how in ways)
            and getattr(opts, "config", None) is None
            and channel.serves(tensors[0].device)
        )
        route = channel.operators if by_operator else self._fallback.with_options(opts)
        try:
            steps = [prepare(route, *row, *more) for row in zip(*columns, strict=True)]
        except calls.RefusalError:
            channel.refuse()
            raise
        if ways and not by_operator:
            self._warn_of_lost_options(prepare.__name__, channel, tensors)
        name = _OPERATORS[prepare] if by_operator else f"c10d::{prepare.__name__}"
        return self._submit(channel, name, in_turn(steps), written, read, opts, by_operator)

    def _pass_on(self, name: str, args: Sequence[Any]) -> Work:
        """Gloo or NCCL gets the call as it is, in its turn. `args` begin with the outputs, and end
        with the options."""
        outputs, tensors = tensors_in(args[0]), tensors_in(args)
        channel = self._channels["cuda" if any(tensor.is_cuda for tensor in tensors) else "cpu"]
        if "reduce" in name:
            self._warn_of_lost_options(name, channel, tensors)
        opts = _torch_distributed.copy_of_options(args[-1])
        inputs = _copied(args[1:-1], channel.input_for_later) if opts.asyncOp else args[1:-1]
        call = functools.partial(self._fallback.run, name, _copied(args[0]), *inputs, opts)
        return self._submit(channel, f"c10d::{name}", call, outputs, tensors, opts, False)

    def _submit(
        self,
        channel: Channel,
        name: str,
        call: Call,
        outputs: _Tensors,
        inputs: _Tensors,
        opts: Any,
        by_operator: bool = True,
    ) -> Work:
        """Gloo and NCCL keep a call's own timeout themselves. For an operator, its work does."""
        self._sequence_number += 1
        if not by_operator or (limit := opts.timeout) <= NO_LIMIT:
            return channel.issue(name, call, outputs, inputs, opts.asyncOp)
        if limit > channel.timeout:
            warnings.warn(
                f"a call cannot wait longer than its group's {channel.timeout.total_seconds():g} s",
                stacklevel=1,
            )
        work = channel.issue(name, call, outputs, inputs, asynchronous=True)
        work._limit = limit
        if not opts.asyncOp:
            work.wait()
        return work

    def _warn_of_lost_options(self, name: str, channel: Channel, tensors: _Tensors) -> None:
        has_options = self._settings.codec != "none" or self._settings.deterministic
        if has_options and any(tensor.is_floating_point() for tensor in tensors):
            why = channel.why_unavailable or "mylib has no such reduction"
            warnings.warn(
                f"this {name.strip('_')} goes to gloo or NCCL, without the group's codec or "
                f"determinism, since {why}",
                stacklevel=1,
            )
