"""Linear layers whose output or input features are spread evenly over the ranks."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from mylib._codec import check_codec
from mylib._native import private
from mylib.nn import _products  # noqa: F401
from mylib.nn._parallelize import note_copies
from mylib.nn._sharded import Sharded, check_source, generator_for
from mylib.nn._split import split_of

_LAYOUT = ["split_dimension", "out_features", "in_features", "offset", "count"]


def _autocast(tensor: Tensor | None) -> Tensor | None:
    """torch's own does not reach into an operator's gradient."""
    if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    kind = tensor.device.type
    enabled = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    return tensor.to(torch.get_autocast_dtype(kind)) if enabled else tensor


class _ParallelLinear(Sharded):
    _SPLIT: ClassVar[int]
    """The dimension of the weight."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self,
        shape: list[int],
        bias: bool,
        multiple_of: int,
        group_name: str,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
        dtensor: bool | DeviceMesh,
        source: nn.Linear | None,
    ) -> None:
        if min(shape) < 0:
            raise ValueError("in_features and out_features cannot be negative")
        total = shape[self._SPLIT]
        if not isinstance(multiple_of, int) or multiple_of < 1 or total % multiple_of:
            raise ValueError(f"multiple_of must divide the {total} features, and is {multiple_of}")
        split = split_of(total, multiple_of, group_name, device, dtensor)
        super().__init__(split)
        self.out_features, self.in_features = shape
        self.feature_offset = split.offset
        shape[self._SPLIT] = split.count

        def parameter(name: str, sizes: list[int]) -> nn.Parameter:
            values = torch.empty(sizes, device=split.device, dtype=dtype)
            whole, dim = getattr(source, name, None), self._split_dims().get(name)
            if whole is not None:
                part = whole if dim is None else whole.narrow(dim, split.offset, split.count)
                values.copy_(part.detach())
            return nn.Parameter(
                split.distributed(values, dim), whole is None or whole.requires_grad
            )

        self.weight = parameter("weight", shape)
        self.register_parameter("bias", parameter("bias", shape[:1]) if bias else None)
        if source is None:
            _ParallelLinear.reset_parameters(self)
        else:
            self.train(source.training)
            note_copies(source, self, stacklevel=6)

    def reset_parameters(self) -> None:
        """Draws values as `nn.Linear` does for the whole layer. A row-parallel bias is zero."""
        bound = 1 / math.sqrt(self.in_features) if self.in_features else 0.0

        def draw(values: Tensor) -> None:
            generator = generator_for(self.feature_offset, values.device)
            values.uniform_(-bound, bound, generator=generator)

        self._initialize("weight", draw)
        self._initialize("bias", draw)
        if "bias" not in self._split_dims():
            # All ranks must have the same, whatever their seeds.
            self._initialize("bias", nn.init.zeros_)

    @classmethod
    def _made_from(
        cls, module: nn.Linear, device: torch.device | str | None, **options: Any
    ) -> Any:
        check_source(module, nn.Linear)
        make: Any = cls
        return make(
            *(module.in_features, module.out_features, module.bias is not None),
            device=module.weight.device if device is None else device,
            dtype=module.weight.dtype,
            _source=module,
            **options,
        )

    def _operands(self, input: Tensor, features: int) -> list[Any]:
        if input.shape[-1:] != (features,):
            self._refuse(f"input must have {features} features, and has shape {list(input.shape)}")
        own = (input, self._local(self.weight), self._local(self.bias))
        operands: list[Any] = [_autocast(each) for each in own]
        if (input.device, operands[0].dtype) != (self.weight.device, operands[1].dtype):
            self._refuse(
                f"input must be {self.weight.dtype} on {self.weight.device}, as the weight is, "
                f"and is {input.dtype} on {input.device}"
            )
        return operands

    def _split_dims(self) -> dict[str, int]:
        return {"weight": 0, "bias": 0} if self._SPLIT == 0 else {"weight": 1}

    def _offset(self) -> int:
        return self.feature_offset

    def _layout(self) -> list[int]:
        whole = [self._SPLIT, self.out_features, self.in_features]
        return [*whole, self.feature_offset, self._count()]

    def _describe(self, layout: list[int]) -> dict[str, Any]:
        return dict(zip(_LAYOUT, layout, strict=False))

    def extra_repr(self) -> str:
        kept = f"{self.feature_offset}:{self.feature_offset + self._count()}"
        which = ["outputs", "inputs"][self._SPLIT]
        return (
            f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, {which}={kept}"
        )


class ColumnParallelLinear(_ParallelLinear):
    """A `torch.nn.Linear` of which each rank keeps some output features, and returns those.

    Args:
        gather_output: Return all features instead.
        multiple_of: Each rank's count of features is one, as for whole attention heads.
        dtensor: True, or a mesh of one dimension, makes the parameters DTensors.
    """

    _SPLIT = 0

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        gather_output: bool = False,
        multiple_of: int = 1,
        group_name: str = "",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        dtensor: bool | DeviceMesh = False,
        _source: nn.Linear | None = None,
    ) -> None:
        shape = [out_features, in_features]
        super().__init__(shape, bias, multiple_of, group_name, device, dtype, dtensor, _source)
        self.gather_output = gather_output

    @classmethod
    def from_module(
        cls,
        module: nn.Linear,
        *,
        gather_output: bool = False,
        multiple_of: int = 1,
        group_name: str = "",
        device: torch.device | str | None = None,
        dtensor: bool | DeviceMesh = False,
    ) -> "ColumnParallelLinear":
        """Copies this rank's part."""
        return cls._made_from(
            module,
            device,
            gather_output=gather_output,
            multiple_of=multiple_of,
            group_name=group_name,
            dtensor=dtensor,
        )

    def forward(self, input: Tensor) -> Tensor:
        after = self.out_features - self.feature_offset - self._count()
        padding = [self.feature_offset, after] if self.gather_output else []
        operands = self._operands(input, self.in_features)
        return private.column_linear.default(*operands, padding, self.group_name)


class RowParallelLinear(_ParallelLinear):
    """A `torch.nn.Linear` of which each rank keeps some input features, and takes those. All ranks
    keep the whole bias, and return the whole output.

    Args:
        input_is_parallel: If false, take all features instead.
        multiple_of, dtensor: As in `ColumnParallelLinear`.
    """

    _SPLIT = 1

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        input_is_parallel: bool = True,
        multiple_of: int = 1,
        codec: str = "none",
        group_name: str = "",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        dtensor: bool | DeviceMesh = False,
        _source: nn.Linear | None = None,
    ) -> None:
        check_codec(codec)
        shape = [out_features, in_features]
        super().__init__(shape, bias, multiple_of, group_name, device, dtype, dtensor, _source)
        self.input_is_parallel, self.codec = input_is_parallel, codec

    @classmethod
    def from_module(
        cls,
        module: nn.Linear,
        *,
        input_is_parallel: bool = True,
        multiple_of: int = 1,
        codec: str = "none",
        group_name: str = "",
        device: torch.device | str | None = None,
        dtensor: bool | DeviceMesh = False,
    ) -> "RowParallelLinear":
        """Copies this rank's part."""
        options = {"input_is_parallel": input_is_parallel, "multiple_of": multiple_of}
        return cls._made_from(
            module, device, **options, codec=codec, group_name=group_name, dtensor=dtensor
        )

    def forward(self, input: Tensor) -> Tensor:
        whole = not self.input_is_parallel
        operands = self._operands(input, self.in_features if whole else self._count())
        offset = self.feature_offset if whole else None
        return private.row_linear.default(*operands, offset, self.codec, self.group_name)
