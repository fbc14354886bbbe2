"""What the embedding layers share: a rank's rows, and their state dict."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from mylib._formats import quantize_table, row_bytes
from mylib._native import private
from mylib.nn._lookup import lookup
from mylib.nn._parallelize import note_copies
from mylib.nn._sharded import Sharded, check_source, generator_for
from mylib.nn._split import split_of

# A state dict has a place in this list, so it only grows.
_FORMATS = ["dense", "fused8", "fused4", "fused2", "tbe8", "tbe4", "tbe2"]
_LAYOUT = ["format", "num_embeddings", "embedding_dim", "row_offset", "rows"]


class ShardedTable(Sharded):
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
        dtensor: bool | DeviceMesh,
        source: nn.Embedding | nn.EmbeddingBag | None,
    ) -> None:
        if min(num_embeddings, embedding_dim) < 0:
            raise ValueError("num_embeddings and embedding_dim cannot be negative")
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx {padding_idx} is not within {num_embeddings} rows")
        if dtype is not None and format != "dense":
            raise ValueError(f"dtype is for dense tables; with format {format!r}, pass out_dtype")
        split = split_of(num_embeddings, 1, group_name, device, dtensor)
        if sparse and split.mesh is not None:
            raise ValueError("sparse cannot go with dtensor, as a DTensor has no sparse gradient")
        super().__init__(split)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.row_offset = split.offset
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.sparse, self.format, self.out_dtype = sparse, format, out_dtype

        if source is not None and split.device.type != "meta":
            part = source.weight.detach().narrow(0, split.offset, split.count)
            rows = quantize_table(part, format).to(split.device, copy=True)
        elif format == "dense":
            dtype = dtype if source is None else source.weight.dtype
            rows = torch.empty(split.count, embedding_dim, dtype=dtype, device=split.device)
        else:
            shape = (split.count, row_bytes(format, embedding_dim))
            rows = torch.empty(shape, dtype=torch.uint8, device=split.device)
        rows = split.distributed(rows, 0)
        if format == "dense":
            self.weight = nn.Parameter(rows, source is None or source.weight.requires_grad)
        else:
            self.register_buffer("weight", rows)
        if source is None:
            ShardedTable.reset_parameters(self)
        else:
            self.train(source.training)
            note_copies(source, self, stacklevel=5)

    def reset_parameters(self) -> None:
        """Draws normal values for a dense table, and makes any other zero."""

        def draw(rows: Tensor) -> None:
            rows.normal_(generator=generator_for(self.row_offset, rows.device))
            if self.padding_idx is not None and 0 <= self.padding_idx - self.row_offset < len(rows):
                rows[self.padding_idx - self.row_offset] = 0

        self._initialize("weight", draw if self.format == "dense" else nn.init.zeros_)

    def _look_up(
        self, indices: Tensor, offsets: Tensor | None, weights: Tensor | None, *for_bags: Any
    ) -> Tensor:
        # The compiler cannot trace a sparse gradient, and must see that in order to step aside.
        in_the_open = self.sparse and not torch.compiler.is_exporting()
        function: Any = lookup if in_the_open else private.layer_lookup.default
        return function(
            *(self._local(self.weight), indices, offsets, weights),
            *(self.row_offset, self.num_embeddings, self.embedding_dim, self.format),
            *(self.padding_idx, self.sparse, self.out_dtype, self.group_name, *for_bags),
        )

    def _split_dims(self) -> dict[str, int]:
        return {"weight": 0}

    def _offset(self) -> int:
        return self.row_offset

    def _layout(self) -> list[int]:
        table = [_FORMATS.index(self.format), self.num_embeddings, self.embedding_dim]
        return [*table, self.row_offset, self._count()]

    def _describe(self, layout: list[int]) -> dict[str, Any]:
        named = dict(zip(_LAYOUT, layout, strict=False))
        return named | {"format": dict(enumerate(_FORMATS)).get(named.get("format", -1))}

    def extra_repr(self) -> str:
        rows = f"{self.row_offset}:{self.row_offset + self._count()}"
        return f"{self.num_embeddings}, {self.embedding_dim}, rows={rows}, format={self.format!r}"


def check_table(module: Any, kind: type[nn.Embedding | nn.EmbeddingBag]) -> None:
    check_source(module, kind)
    if module.max_norm is not None or module.scale_grad_by_freq:
        raise ValueError("module has max_norm or scale_grad_by_freq, which cannot be sharded")
