"""A communication hook for DistributedDataParallel that sends gradients with a codec."""

# DDP compares the hook's annotations with classes, so they must not become strings.

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from mylib import _backend, _codec, _feedback
from mylib._backend.reduction import Reduction
from mylib._backend.work import in_turn

__all__ = ["CodecState", "codec_hook"]

_VERSION = 1


class CodecState:
    """The state of `codec_hook`, for one model. The model's group may have any backend.

    Collective.

    Args:
        codec: "bf16", "fp16", "fp8", "int8", "int6" or "int4".
        error_feedback: Adds what the codec has lost to the next step's gradients. It takes a
            float32 copy of the parameters. A step with a non-finite gradient clears it.
        scaler: The run's gradient scaler. Error feedback then follows changes of the loss scale.
    """

    def __init__(
        self,
        model: DistributedDataParallel,
        codec: str = "int8",
        *,
        error_feedback: bool = True,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        if not isinstance(model, DistributedDataParallel):
            raise ValueError(f"model must be a DistributedDataParallel, not {type(model).__name__}")
        _codec.check_lossy(codec)
        if not isinstance(error_feedback, bool):
            raise ValueError(f"error_feedback must be a bool, not {error_feedback!r}")
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise ValueError(f"scaler must be a torch.amp.GradScaler, not {type(scaler).__name__}")
        parameters = {
            name: parameter
            for name, parameter in model.module.named_parameters()
            if parameter.requires_grad and name not in model.parameters_to_ignore
        }
        self._codec = codec
        # By its rank in the world, since a distributed checkpoint may hold several DDP groups.
        rank = dist.get_rank() if dist.is_initialized() else model.process_group.rank()
        self._key = f"rank{rank}"
        self._channel = _backend.channel_of(model.process_group, model.device.type)
        self._channel.require(model.device, "mylib.ddp.codec_hook")
        self._residuals = (
            _feedback.Residuals(parameters, model.device, scaler) if error_feedback else None
        )

    def state_dict(self) -> dict[str, Any]:
        """This rank's residuals, not copied. Each rank has its own, under a key of its own."""
        own = {} if self._residuals is None else self._residuals.by_name()
        return {
            "version": _VERSION,
            "world_size": self._channel.world_size,
            "residuals": {self._key: own},
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Changes nothing unless all of it fits. The codec may differ from the saved run's."""
        if not isinstance(state_dict, Mapping) or "version" not in state_dict:
            raise ValueError("state_dict must come from CodecState.state_dict")
        if (version := state_dict["version"]) != _VERSION:
            raise ValueError(
                f"state_dict has version {version!r}, and this mylib reads {_VERSION}; upgrade it"
            )
        if (saved := state_dict.get("world_size")) != self._channel.world_size:
            raise ValueError(
                f"state_dict is of {saved} ranks, not {self._channel.world_size}; go on without "
                "it, which loses one step's rounding error"
            )
        by_rank = state_dict.get("residuals")
        if not isinstance(by_rank, Mapping) or not isinstance(by_rank.get(self._key), Mapping):
            raise ValueError(
                f"state_dict has no residuals of {self._key}; each rank must save its own"
            )
        own = by_rank[self._key]
        if self._residuals is not None:
            self._residuals.load(own)
        elif own:
            raise ValueError("state_dict has residuals, which need error_feedback=True")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has no hook, so that of its state is just the `state_dict`."""
        return dict, (self.state_dict(),)


def codec_hook(state: CodecState, bucket: dist.GradBucket) -> Future[Tensor]:
    """For `model.register_comm_hook(CodecState(model), codec_hook)`. Averages, as DDP does."""
    if not isinstance(state, CodecState):
        raise ValueError(f"state must be a mylib.ddp.CodecState, not {type(state).__name__}")
    channel, gradients = state._channel, bucket.buffer()
    channel.require(gradients.device, "mylib.ddp.codec_hook")
    inputs = [gradients]
    checks = [] if state._residuals is None else [state._residuals.enter(bucket)]
    if gradients.is_sparse:
        call = channel.operators.allreduce(gradients, Reduction("avg"))
    elif state._residuals is None:
        call = channel.operators.allreduce(gradients, Reduction("avg", state._codec))
    else:
        residual = state._residuals.of_bucket(bucket)
        call = functools.partial(_feedback.average, channel, gradients, residual, state._codec)
        inputs.append(residual)
    work = channel.issue("mylib::codec_hook", in_turn([call, *checks]), [gradients], inputs, True)
    return work._plain_future().then(lambda done: done.value()[0])
