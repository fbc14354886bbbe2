"""vLLM's device communicator, with the collectives that a carrier takes on our operators."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

import mylib

# A graph from vLLM's cache may call the operators, and nothing else would have registered them.
from _mylib_vllm import operators  # noqa: F401
from _mylib_vllm.config import pool_bytes
from _mylib_vllm.opening import carriers, open_group
from _mylib_vllm.platform import VllmPlatform

_ops = torch.ops.mylib
_Call = Callable[..., Tensor]
VllmCommunicator: Any = resolve_obj_by_qualname(VllmPlatform.get_device_communicator_cls())


class MylibCommunicator(VllmCommunicator):
    """The base is set up in full: it is the fallback, and models reach into its attributes."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        config = get_current_vllm_config_or_none()
        self._carrier = open_group(self.cpu_group, self.device, self.unique_name, config)
        self.car = None if self._carrier is None else self._carrier.car
        self._pool: torch.cuda.MemPool | None = None
        self._lent = contextlib.ExitStack()
        if self.car and self.device.type == "cuda" and self.unique_name.startswith("tp:"):
            self._lend_pool_to_graphs(self.car, pool_bytes(config))

    def all_reduce(self, input_: Tensor) -> Tensor:
        # vLLM's operator promises the compiler a new tensor with the input's strides.
        if (call := self._for_sum(input_)) is None:
            in_place = self.device.type == "cpu"
            return super().all_reduce(input_.clone() if in_place else input_)
        total = call(_ops.car_allreduce, input_)
        return total if input_.is_contiguous() else torch.empty_like(input_).copy_(total)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        if (call := self._for_gather(input_, dim)) is None:
            return super().all_gather(input_, dim)
        return call(_ops.car_allgather, input_, self.world_size, dim=dim)

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        inputs = [input_] if isinstance(input_, Tensor) else input_
        calls = [call for each in inputs if (call := self._for_gather(each, dim, sizes))]
        if len(calls) < len(inputs):
            return super().all_gatherv(input_, dim, sizes)
        outputs = [
            call(_ops.car_allgather, each, self.world_size, dim=dim, splits=sizes)
            for each, call in zip(inputs, calls, strict=True)
        ]
        return outputs[0] if isinstance(input_, Tensor) else outputs

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        if (call := self._for_sum(input_)) is None:
            return super().reduce_scatter(input_, dim)
        return call(_ops.car_reducescatter, input_, self.world_size, dim=dim)

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        if (call := self._for_sum(input_)) is None:
            return super().reduce_scatterv(input_, dim, sizes)
        return call(_ops.car_reducescatter, input_, self.world_size, dim=dim, splits=sizes)

    def reduce_scatterv_into_output(
        self, input_: Tensor, output: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        if self._for_sum(input_) is None:
            return super().reduce_scatterv_into_output(input_, output, dim, sizes)
        return output.copy_(self.reduce_scatterv(input_, dim, sizes))

    # Sequence-parallel models try these two first. Given None, they call those above.
    def custom_all_gather(self, input_: Tensor) -> Tensor | None:
        theirs = self.device.type == "cuda" and self._for_gather(input_, 0) is None
        return super().custom_all_gather(input_) if theirs else None

    def custom_reduce_scatter(self, input_: Tensor) -> Tensor | None:
        theirs = self.device.type == "cuda" and self._for_sum(input_) is None
        return super().custom_reduce_scatter(input_) if theirs else None

    def suspend(self) -> None:
        self._suspend_ours()
        super().suspend()

    def resume(self) -> None:
        super().resume()
        self._resume_ours()

    def checkpoint_prepare(self) -> None:
        self._suspend_ours()
        super().checkpoint_prepare()

    def checkpoint_restore(self) -> None:
        super().checkpoint_restore()
        self._resume_ours()

    def destroy(self) -> None:
        carriers.pop(self.unique_name, None)
        self._lent.close()
        self._pool = None
        try:
            if self._carrier is not None:
                self._carrier.close()
        finally:
            super().destroy()

    def _lend_pool_to_graphs(self, car: mylib.Communicator, size: int) -> None:
        if size == 0:
            return
        self._pool = car.memory_pool(size)
        type(current_platform)._global_graph_pool = self._pool.id
        self._lent.callback(setattr, type(current_platform), "_global_graph_pool", None)
        # vLLM's custom allreduce would ask for IPC handles, which the pool's memory lacks.
        if self.ca_comm is not None:
            self._lent.callback(setattr, self.ca_comm, "disabled", self.ca_comm.disabled)
            self.ca_comm.disabled = True

    def _suspend_ours(self) -> None:
        if self._carrier is not None:
            self._carrier.suspend()

    def _resume_ours(self) -> None:
        if self._carrier is not None:
            self._carrier.resume()

    def _for_sum(self, input_: Tensor) -> _Call | None:
        """Returns None if the call is vLLM's."""
        if self._carrier is None or input_.device.type != self.device.type:
            return None
        codec = self._carrier.codec_for_sum(input_.numel(), input_.dtype)
        return None if codec is None else functools.partial(self._carrier.call, codec=codec)

    def _for_gather(self, input_: Tensor, dim: int, sizes: list[int] | None = None) -> _Call | None:
        """Returns None if the call is vLLM's."""
        if self._carrier is None or input_.device.type != self.device.type:
            return None
        shape = list(input_.shape)
        shape[dim] = shape[dim] * self.world_size if sizes is None else sum(sizes)
        is_ours = self._carrier.takes(math.prod(shape) * input_.element_size())
        return self._carrier.call if is_ours else None
