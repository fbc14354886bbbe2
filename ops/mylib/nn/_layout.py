"""The `_extra_state` of a plain layer, which keeps a shard from being taken for another."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

VERSION = 1


class Layout(Tensor):
    """The format's version, and numbers that say which part of its weight a rank has.

    Torch's distributed checkpoints take plain tensors for replicas, and load them in place. This
    class refuses both where the layouts differ. It is stored as a plain tensor.
    """

    _guarded: list[int] | None = None
    """The values that loading must not change."""

    @staticmethod
    def of(numbers: Sequence[int]) -> Tensor:
        values = [VERSION, *numbers]
        plain = torch.tensor(values, device="cpu")
        # A tracer's tensors cannot change their class.
        if type(plain) is not Tensor:
            return plain
        layout = plain.as_subclass(Layout)
        layout._guarded = values
        return layout

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.copy_ and len(args) > 1:
            _before_copy(*args[:2])
        result = super().__torch_function__(func, types, args, kwargs)
        if func is Tensor.detach:
            result._guarded = args[0]._guarded
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __create_write_items__(self, fqn: str, value: object) -> list[Any]:
        from mylib.nn import _checkpoint

        return [_checkpoint.write_item(fqn, self.as_subclass(Tensor))]


def _before_copy(target: Tensor, source: Any) -> None:
    if type(target) is Tensor:
        # An asynchronous checkpoint saves such a copy, which must refuse as the original would.
        target.__class__ = Layout
    is_load = type(source) is Tensor and source.dtype == target.dtype
    if is_load and (guarded := getattr(target, "_guarded", None)) not in (None, source.tolist()):
        raise RuntimeError(
            f"the checkpoint has the layout {source.tolist()} for a layer of mylib.nn that has "
            f"{guarded}, so it holds another rank's shard; make the layers with dtensor=True, or "
            "save each rank's state under a key of its own"
        )
