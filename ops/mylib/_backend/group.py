"""The process group: which of torch's calls the operators take, and which fall back."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mylib import _torch_distributed
from mylib._backend import calls
from mylib._backend.channel import Channel, name_for
from mylib._backend.fallback import Fallback, Messages
from mylib._backend.gpu_lane import GpuLane, hold_host
from mylib._backend.options import BackendOptions
from mylib._backend.work import DONE, NO_LIMIT, Call, in_turn

NAME = "car"
_CPU = torch.device("cpu")
_Tensors = Sequence[Tensor]
_Rows = Sequence[int]
_AllgatherOptions = _torch_distributed.AllgatherOptions


def create(place: Any, options: Any) -> "CarGroup":
    """`place` is what torch tells the maker of a backend."""
    if options is None:
        world = dist.group.WORLD
        options = world._given if isinstance(world, CarGroup) else BackendOptions()
        if isinstance(world, CarGroup) and place.timeout != dist.default_pg_timeout:
            options = dataclasses.replace(options, timeout=None)
    if not isinstance(options, BackendOptions):
        raise ValueError(f"pg_options must be a mylib.BackendOptions, not {options!r}")
    return CarGroup(place, options)


def _collective(options: type[Any], overloaded: bool = False) -> Callable[[Any], Any]:
    """For a method whose last argument is `options`, which callers may leave out.

    Torch gives an `overloaded` one shorter forms too, such as `allreduce(tensor, op)`. Its own
    method turns those into the full form, and calls ours again.
    """

    def decorate(method: Any) -> Any:
        @functools.wraps(method)
        def entry(self: "CarGroup", *args: Any, opts: Any = None, **kwargs: Any) -> Any:
            if opts is not None:
                return method(self, *args, opts=opts, **kwargs)
            if args and isinstance(args[-1], options):
                return method(self, *args)
            if overloaded:
                return getattr(dist.ProcessGroup, method.__name__)(self, *args, **kwargs)
            return method(self, *args, opts=options(), **kwargs)

        return entry

    return decorate


def _falling_back(name: str, options: type[Any], overloaded: bool = True) -> Any:
    """A collective that we do not have, which still takes its turn among ours."""

    def method(self: "CarGroup", *args: Any, opts: Any = None) -> dist.Work:
        return self._fall_back(name, *args, *([] if opts is None else [opts]))

    method.__name__ = name
    return _collective(options, overloaded)(method)


def _submit(
    channel: Channel, name: str, call: Call, outputs: _Tensors, inputs: _Tensors, opts: Any
) -> dist.Work:
    if getattr(opts, "config", None) is not None:
        channel.refuse(inputs[0])
        raise NotImplementedError('the "car" backend takes no config for a collective')
    if (limit := opts.timeout) <= NO_LIMIT:
        return channel.issue(name, call, outputs, inputs, opts.asyncOp)
    if inputs and limit > channel.timeout:
        warnings.warn(
            f"a call cannot wait longer than its group's {channel.timeout.total_seconds():g} s",
            stacklevel=1,
        )
    work = channel.issue(name, call, outputs, inputs, asynchronous=True)
    work._limit = limit
    if not opts.asyncOp:
        work.wait()
    return work


def _tensors_in(argument: Any) -> list[Tensor]:
    if isinstance(argument, list | tuple):
        return [tensor for item in argument for tensor in _tensors_in(item)]
    return [argument] if isinstance(argument, Tensor) else []


class CarGroup(dist.ProcessGroup):
    """Torch has renamed several of these methods, so they have each name."""

    def __init__(self, place: Any, given: BackendOptions) -> None:
        store, rank, size = place.store, place.group_rank, place.group_size
        _torch_distributed.construct_group(self, store, rank, size)
        self._given = given
        settings = dataclasses.replace(given, timeout=given.timeout or place.timeout)
        self._settings = settings
        self._store = store
        self._reduction = calls.reductions(settings.codec)
        self._fallback = Fallback(place, settings._timeout)
        self._fallback.serve(self)
        self._messages: Messages | None = None
        name = name_for(place.group_id)
        self._channels = {
            "cpu": Channel(store, rank, size, name, "cpu", settings),
            "cuda": Channel(store, rank, size, name, "cuda", settings, self._fallback.connect),
        }
        self._channels["cpu"].serves(_CPU)

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> dist.Store:
        return self._store

    @_collective(dist.AllreduceOptions, overloaded=True)
    def allreduce(self, tensors: _Tensors, opts: Any) -> dist.Work:
        if len(tensors) == 1:
            tensor = tensors[0]
            how = self._reduction(opts.reduceOp, tensor)
            if how is not None and (channel := self._serving(tensor, sparse=True)):
                call = calls.allreduce(channel, tensor, how)
                return _submit(channel, "mylib::car_allreduce_", call, tensors, tensors, opts)
        return self._fall_back("allreduce", tensors, opts)

    @_collective(dist.AllreduceCoalescedOptions)
    def allreduce_coalesced(self, tensors: _Tensors, opts: Any) -> dist.Work:
        return self._reduce(
            "car_allreduce_",
            lambda channel, output, input, how: calls.allreduce(channel, output, how),
            (tensors, tensors),
            opts,
        ) or self._fall_back("allreduce_coalesced", tensors, opts)

    @_collective(dist.ReduceScatterOptions, overloaded=True)
    def reduce_scatter(self, outputs: _Tensors, inputs: Sequence[_Tensors], opts: Any) -> dist.Work:
        return self._scatter(outputs, inputs, opts) or self._fall_back(
            "reduce_scatter", outputs, inputs, opts
        )

    @_collective(dist.ReduceScatterOptions)
    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any) -> dist.Work:
        return self._scatter([output], [input], opts) or self._fall_back(
            "_reduce_scatter_base", output, input, opts
        )

    @_collective(dist.ReduceScatterOptions)
    def reduce_scatter_tensor_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any
    ) -> dist.Work:
        return self._scatter(outputs, inputs, opts) or self._fall_back(
            "reduce_scatter_tensor_coalesced", outputs, inputs, opts
        )

    @_collective(_AllgatherOptions, overloaded=True)
    def allgather(self, outputs: Sequence[_Tensors], inputs: _Tensors, opts: Any) -> dist.Work:
        return self._gather(outputs, inputs, opts) or self._fall_back(
            "allgather", outputs, inputs, opts
        )

    @_collective(_AllgatherOptions)
    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any) -> dist.Work:
        return self._gather([output], [input], opts) or self._fall_back(
            "_allgather_base", output, input, opts
        )

    @_collective(_AllgatherOptions)
    def allgather_into_tensor_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any
    ) -> dist.Work:
        return self._gather(outputs, inputs, opts) or self._fall_back(
            "allgather_into_tensor_coalesced", outputs, inputs, opts
        )

    @_collective(_AllgatherOptions)
    def allgather_coalesced(
        self, outputs: Sequence[_Tensors], inputs: _Tensors, opts: Any
    ) -> dist.Work:
        """Here the outer list is by rank."""
        return self._gather(list(zip(*outputs, strict=False)), inputs, opts) or self._fall_back(
            "allgather_coalesced", outputs, inputs, opts
        )

    @_collective(dist.AllToAllOptions)
    def alltoall(self, outputs: _Tensors, inputs: _Tensors, opts: Any) -> dist.Work:
        return self._issue(
            "car_alltoall", calls.alltoall, ([outputs], [inputs]), opts
        ) or self._fall_back("alltoall", outputs, inputs, opts)

    @_collective(dist.AllToAllOptions, overloaded=True)
    def alltoall_base(
        self, output: Tensor, input: Tensor, output_rows: _Rows, input_rows: _Rows, opts: Any
    ) -> dist.Work:
        prepare = functools.partial(calls.alltoall, output_rows=output_rows, input_rows=input_rows)
        return self._issue("car_alltoall", prepare, ([output], [input]), opts) or self._fall_back(
            "alltoall_base", output, input, output_rows, input_rows, opts
        )

    @_collective(dist.BroadcastOptions, overloaded=True)
    def broadcast(self, tensors: _Tensors, opts: Any) -> dist.Work:
        if len(tensors) == 1 and (channel := self._serving(tensors[0])):
            call = calls.broadcast(channel, tensors[0], opts.rootRank)
            return _submit(channel, "mylib::car_broadcast_", call, tensors, tensors, opts)
        return self._fall_back("broadcast", tensors, opts)

    @_collective(dist.BarrierOptions, overloaded=True)
    def barrier(self, opts: Any) -> dist.Work:
        """As with NCCL, no rank leaves before every rank's GPU has come that far."""
        cpu, gpu = self._channels["cpu"], self._channels["cuda"]
        steps: list[Call] = []
        if opts.device_ids and torch.cuda.is_available():
            gpu.serves(torch.device("cuda", opts.device_ids[0]))
        if isinstance(gpu.lane, GpuLane):
            steps.append(functools.partial(hold_host, gpu.lane.mark()))
        elif (device := _torch_distributed.gpu_in_use()) is not None:
            event = torch.cuda.current_stream(device).record_event()
            steps.append(functools.partial(hold_host, event))
        # An asynchronous one must not wait for the calls that are issued after it.
        steps.append(functools.partial(gpu.check, wait=not opts.asyncOp))
        if cpu.serves(_CPU) and opts.timeout <= cpu.timeout:
            steps.append(functools.partial(calls.meet, cpu))
        else:
            steps += [cpu.check, functools.partial(self._fallback.meet, opts.timeout)]
        return _submit(cpu, "c10d::barrier", in_turn(steps), [], [], opts)

    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    all_to_all_single = alltoall_base
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced

    reduce = _falling_back("reduce", dist.ReduceOptions)
    gather = _falling_back("gather", dist.GatherOptions)
    gather_single = _falling_back("gather_single", dist.GatherOptions, overloaded=False)
    scatter = _falling_back("scatter", dist.ScatterOptions)

    def send(self, tensors: _Tensors, dstRank: int, tag: int) -> Any:
        return self._message("send", tensors, dstRank, tag)

    def recv(self, tensors: _Tensors, srcRank: int, tag: int) -> Any:
        return self._message("recv", tensors, srcRank, tag)

    def _start_coalescing(self, device: torch.device) -> None:
        """NCCL must not know yet: our own calls in between would become part of its batch."""
        self._messages = Messages(self._fallback)
        self._channels["cpu"].batch = []

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        messages, self._messages = self._messages, None
        channel = self._channels["cuda" if device.type == "cuda" else "cpu"]
        works, self._channels["cpu"].batch = self._channels["cpu"].batch or [], None
        if messages is None or not (messages.tensors or channel.lane):
            return DONE
        # Torch drops the works of the block's collectives, so this one stands for them too.
        call = in_turn([*(work.wait for work in works), lambda: messages.exchange(device)])
        messages.started = channel.issue("c10d::coalesced", call, [], messages.tensors, True)
        return messages.started

    def split_group(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError('the "car" backend has no split_group; use new_group')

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

    def _serving(self, tensor: Tensor, sparse: bool = False) -> Channel | None:
        """The channel, if the operators can take such a tensor."""
        channel = self._channels["cuda" if tensor.is_cuda else "cpu"]
        fits = (tensor.is_cuda or tensor.is_cpu) and (
            (tensor.layout is torch.strided and not tensor.is_quantized)
            or (sparse and tensor.is_sparse)
        )
        if fits and (channel.communicator is not None or channel.serves(tensor.device)):
            return channel
        return None

    def _issue(
        self, name: str, prepare: Callable[..., Call], pairs: tuple[Any, Any], opts: Any
    ) -> dist.Work | None:
        """Makes `prepare(channel, output, input)` of each pair. None if the operators cannot."""
        outputs, inputs = map(_tensors_in, pairs)
        if not inputs or len(pairs[0]) != len(pairs[1]):
            return None
        if (channel := self._serving(inputs[0])) is None:
            return None
        try:
            steps = [prepare(channel, *pair) for pair in zip(*pairs, strict=True)]
        except ValueError:
            channel.refuse(inputs[0])
            raise
        return _submit(channel, f"mylib::{name}", in_turn(steps), outputs, inputs, opts)

    def _gather(self, outputs: Any, inputs: _Tensors, opts: Any) -> dist.Work | None:
        return self._issue("car_allgather", calls.allgather, (outputs, inputs), opts)

    def _scatter(self, outputs: _Tensors, inputs: Any, opts: Any) -> dist.Work | None:
        return self._reduce("car_reducescatter", calls.reduce_scatter, (outputs, inputs), opts)

    def _reduce(
        self, name: str, prepare: Callable[..., Call], pairs: tuple[_Tensors, Any], opts: Any
    ) -> dist.Work | None:
        ways = [self._reduction(opts.reduceOp, output) for output in pairs[0]]
        if None in ways:
            return None
        each = iter(ways)
        return self._issue(name, lambda *args: prepare(*args, next(each)), pairs, opts)

    def _fall_back(self, name: str, *args: Any) -> dist.Work:
        """The first argument holds the outputs, and the last is the options."""
        tensors = _tensors_in(args)
        channel = self._channels["cuda" if any(tensor.is_cuda for tensor in tensors) else "cpu"]
        if "reduce" in name and any(tensor.is_floating_point() for tensor in tensors):
            self._warn_of_lost_options(name, channel)
        call = functools.partial(self._fallback.run, name, *args)
        return channel.issue(f"c10d::{name}", call, _tensors_in(args[0]), tensors, args[-1].asyncOp)

    def _warn_of_lost_options(self, name: str, channel: Channel) -> None:
        if self._settings.codec != "none" or self._settings.deterministic:
            why = channel.why_unavailable or "mylib has no such reduction"
            warnings.warn(
                f"this {name.strip('_')} goes to gloo or NCCL, without the group's codec or "
                f"determinism, since {why}",
                stacklevel=1,
            )

    def _message(self, name: str, tensors: _Tensors, peer: int, tag: int) -> dist.Work | None:
        """Our own have no tags, and a send of ours may wait for its receive."""
        if self._messages is not None and self._messages.batch is None:
            self._messages.add(name, tensors, peer, tag)
            return self._messages
        # Gloo needs no batches.
        batch = _torch_distributed.message_batch() if tensors[0].is_cuda else None
        if batch is None:
            return getattr(self._fallback.group, name)(tensors, peer, tag)
        # Another is left only if its call has raised.
        if self._messages is None or self._messages.batch != batch:
            self._messages = Messages(self._fallback, batch)
        self._messages.add(name, tensors, peer, tag)
        return self._end_coalescing(tensors[0].device) if self._messages.is_full() else None
