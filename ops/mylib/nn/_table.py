"""What the embedding layers share: a rank's rows, and their state dict."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from mylib import _communicator
from mylib._formats import quantize_table, row_bytes
from mylib._native import private
from mylib.nn._lookup import lookup

_STATE_VERSION = 1
# A state dict has a place in this list, so it only grows.
_FORMATS = ["dense", "fused8", "fused4", "fused2", "tbe8", "tbe4", "tbe2"]
_LAYOUT = ["format", "num_embeddings", "embedding_dim", "row_offset", "rows"]


class ShardedTable(nn.Module):
    weight: Tensor

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None,
        sparse: bool,
        format: str,
        out_dtype: torch.dtype | None,
        group_name: str,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
        source: nn.Embedding | nn.EmbeddingBag | None,
    ) -> None:
        super().__init__()
        if min(num_embeddings, embedding_dim) < 0:
            raise ValueError("num_embeddings and embedding_dim cannot be negative")
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx {padding_idx} is not within {num_embeddings} rows")
        place = torch.get_default_device() if device is None else torch.device(device)
        if place.type not in ("cpu", "cuda"):
            raise ValueError(f"device must be that of a communicator, not '{place}'")
        if dtype is not None and format != "dense":
            raise ValueError(f"dtype is for dense tables; with format {format!r}, pass out_dtype")
        comm = _communicator.find(group_name, place)
        begin, end = (num_embeddings * r // comm.world_size for r in (comm.rank, comm.rank + 1))
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.row_offset = begin
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.sparse, self.format, self.group_name = sparse, format, group_name
        self.out_dtype = out_dtype

        if source is not None:
            rows = quantize_table(source.weight.detach()[begin:end], format).to(place, copy=True)
        elif format == "dense":
            rows = self._random_rows(end - begin, place, dtype)
        else:
            shape = (end - begin, row_bytes(format, embedding_dim))
            rows = torch.zeros(shape, dtype=torch.uint8, device=place)
        if format == "dense":
            self.weight = nn.Parameter(rows, source is None or source.weight.requires_grad)
        else:
            self.register_buffer("weight", rows)
        if source is not None:
            self.train(source.training)
        self.register_load_state_dict_pre_hook(_check_layout)

    def _random_rows(self, count: int, device: torch.device, dtype: torch.dtype | None) -> Tensor:
        # Ranks often share a seed, and must not get the same rows.
        seed = int(torch.randint(2**62, (), device="cpu")) + self.row_offset
        generator = torch.Generator(device).manual_seed(seed)
        rows = torch.randn(
            count, self.embedding_dim, generator=generator, device=device, dtype=dtype
        )
        if self.padding_idx is not None and 0 <= self.padding_idx - self.row_offset < count:
            rows[self.padding_idx - self.row_offset] = 0
        return rows

    def _look_up(
        self, indices: Tensor, offsets: Tensor | None, weights: Tensor | None, *for_bags: Any
    ) -> Tensor:
        # The compiler cannot trace a sparse gradient, and must see that in order to step aside.
        in_the_open = self.sparse and not torch.compiler.is_exporting()
        function: Any = lookup if in_the_open else private.layer_lookup.default
        return function(
            *(self.weight, indices, offsets, weights),
            *(self.row_offset, self.num_embeddings, self.embedding_dim, self.format),
            *(self.padding_idx, self.sparse, self.out_dtype, self.group_name, *for_bags),
        )

    def _refuse(self, message: str) -> NoReturn:
        private.refuse(_communicator.find(self.group_name, self.weight.device)._handle)
        raise ValueError(message)

    def get_extra_state(self) -> Tensor:
        """The state dict's version, and which rows of what table it holds."""
        table = [_FORMATS.index(self.format), self.num_embeddings, self.embedding_dim]
        return torch.tensor(
            [_STATE_VERSION, *table, self.row_offset, len(self.weight)], device="cpu"
        )

    def set_extra_state(self, state: Tensor) -> None:
        """It was compared before the weight was loaded."""

    def extra_repr(self) -> str:
        rows = f"{self.row_offset}:{self.row_offset + len(self.weight)}"
        return f"{self.num_embeddings}, {self.embedding_dim}, rows={rows}, format={self.format!r}"


def _check_layout(layer: ShardedTable, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Another rank's shard has the right shape, and would load without a word."""
    if (stored := state.get(f"{prefix}_extra_state")) is None:
        return
    if not isinstance(stored, Tensor) or stored.flatten()[:1].tolist() != [_STATE_VERSION]:
        raise RuntimeError(f"{prefix}_extra_state is damaged, or from a later release of mylib")

    def describe(numbers: Tensor) -> dict[str, Any]:
        layout = dict(zip(_LAYOUT, numbers.flatten().tolist()[1:], strict=False))
        return layout | {"format": dict(enumerate(_FORMATS)).get(layout.get("format", -1))}

    if (theirs := describe(stored)) != (ours := describe(layer.get_extra_state())):
        raise RuntimeError(
            f"{prefix}weight was saved with {theirs}, but this layer has {ours}; "
            "load each rank's own state dict, into a layer that was made in the same way"
        )


def check_source(module: Any, kind: type[nn.Embedding | nn.EmbeddingBag]) -> None:
    if not isinstance(module, kind):
        raise ValueError(f"module must be a torch.nn.{kind.__name__}, not {type(module).__name__}")
    if type(module).forward is not kind.forward:
        raise ValueError(
            f"module has a forward of its own, which a sharded {kind.__name__} would lose"
        )
    if module.max_norm is not None or module.scale_grad_by_freq:
        raise ValueError("module has max_norm or scale_grad_by_freq, which cannot be sharded")
