"""vLLM's device communicator, with the tensor-parallel group's collectives on our operators."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none
from vllm.utils.import_utils import resolve_obj_by_qualname

import mylib
from _mylib_vllm import settings
from _mylib_vllm.config import logger
from _mylib_vllm.opening import open_or_fall_back
from _mylib_vllm.platform import VllmPlatform

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_SUMMABLE = (*_FLOATS, torch.int32, torch.int64)

_ops = torch.ops.mylib
VllmCommunicator: Any = resolve_obj_by_qualname(VllmPlatform.get_device_communicator_cls())


def _codecs() -> dict[torch.dtype, str]:
    """A sum in another dtype than the model's is not of activations, but of counts or variances."""
    config = get_current_vllm_config_or_none()
    model = None if config is None else config.model_config
    encoded = _FLOATS if model is None else (model.dtype,)
    return {dtype: settings.codec() if dtype in encoded else "none" for dtype in _SUMMABLE}


class MylibCommunicator(VllmCommunicator):
    """The base is set up in full: it is the fallback, and models reach into its attributes."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.car: mylib.Communicator | None = None
        self._codecs = _codecs()
        if self.unique_name.partition(":")[0] == "tp" and self.world_size > 1:
            self.car = open_or_fall_back(self.cpu_group, self.device, self.unique_name)
        else:
            logger.info("mylib leaves group %s to vLLM", self.unique_name)

    def all_reduce(self, input_: Tensor) -> Tensor:
        # vLLM's operator promises the compiler a new tensor with the input's strides.
        if (name := self._name_for(input_, summed=True)) is None:
            in_place = self.device.type == "cpu"
            return super().all_reduce(input_.clone() if in_place else input_)
        total = _ops.car_allreduce(input_, codec=self._codecs[input_.dtype], group_name=name)
        return total if input_.is_contiguous() else torch.empty_like(input_).copy_(total)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        if (name := self._name_for(input_)) is None:
            return super().all_gather(input_, dim)
        return _ops.car_allgather(input_, self.world_size, dim=dim, group_name=name)

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        inputs = [input_] if isinstance(input_, Tensor) else input_
        names = [self._name_for(each) for each in inputs]
        if None in names:
            return super().all_gatherv(input_, dim, sizes)
        outputs = [
            _ops.car_allgather(each, self.world_size, dim=dim, splits=sizes, group_name=name)
            for each, name in zip(inputs, names, strict=True)
        ]
        return outputs[0] if isinstance(input_, Tensor) else outputs

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        if (name := self._name_for(input_, summed=True)) is None:
            return super().reduce_scatter(input_, dim)
        return self._scatter(input_, dim, None, name)

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        if (name := self._name_for(input_, summed=True)) is None:
            return super().reduce_scatterv(input_, dim, sizes)
        return self._scatter(input_, dim, sizes, name)

    def reduce_scatterv_into_output(
        self, input_: Tensor, output: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        if (name := self._name_for(input_, summed=True)) is None:
            return super().reduce_scatterv_into_output(input_, output, dim, sizes)
        return output.copy_(self._scatter(input_, dim, sizes, name))

    # Sequence-parallel models try these two first. Given None, they call those above.
    def custom_all_gather(self, input_: Tensor) -> Tensor | None:
        theirs = self.car is None and self.device.type == "cuda"
        return super().custom_all_gather(input_) if theirs else None

    def custom_reduce_scatter(self, input_: Tensor) -> Tensor | None:
        theirs = self.car is None and self.device.type == "cuda"
        return super().custom_reduce_scatter(input_) if theirs else None

    def checkpoint_prepare(self) -> None:
        if self.car is not None:
            raise NotImplementedError(
                f"mylib does not support process checkpoints; unset {settings.SWITCH}"
            )
        super().checkpoint_prepare()

    def destroy(self) -> None:
        try:
            if self.car is not None:
                self.car.close()
        finally:
            super().destroy()

    def _scatter(self, input_: Tensor, dim: int, sizes: list[int] | None, name: str) -> Tensor:
        codec = self._codecs[input_.dtype]
        return _ops.car_reducescatter(
            input_, self.world_size, dim=dim, splits=sizes, codec=codec, group_name=name
        )

    def _name_for(self, input_: Tensor, summed: bool = False) -> str | None:
        """The operators' `group_name`, or None if the call is vLLM's. All ranks decide alike."""
        if self.car is None:
            return None
        if input_.device.type == self.device.type and (not summed or input_.dtype in _SUMMABLE):
            return self.car.name
        logger.warning_once(
            "mylib leaves %s of %s tensors of %s to vLLM",
            "sums" if summed else "gathers",
            input_.device.type,
            input_.dtype,
        )
        return None
