"""Embeddings whose rows are spread evenly over the ranks."""

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from mylib.nn._table import ShardedTable, check_table


class VocabParallelEmbedding(ShardedTable):
    """A `torch.nn.Embedding` of which each rank keeps some rows.

    A dense one starts with normal values. One in another `format` starts with zeros, for a state
    dict to be loaded into, and has no gradient. `dtensor=True`, or a mesh of one dimension, makes
    the weight a DTensor.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        format: str = "dense",
        out_dtype: torch.dtype | None = None,
        group_name: str = "",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        dtensor: bool | DeviceMesh = False,
        _source: nn.Embedding | None = None,
    ) -> None:
        super().__init__(
            num_embeddings,
            embedding_dim,
            padding_idx,
            sparse,
            format,
            out_dtype,
            group_name,
            device,
            dtype,
            dtensor,
            _source,
        )

    @classmethod
    def from_module(
        cls,
        module: nn.Embedding,
        *,
        format: str = "dense",
        out_dtype: torch.dtype | None = None,
        group_name: str = "",
        device: torch.device | str | None = None,
        dtensor: bool | DeviceMesh = False,
    ) -> "VocabParallelEmbedding":
        """Copies this rank's rows, and quantizes them to `format`."""
        check_table(module, nn.Embedding)
        return cls(
            module.num_embeddings,
            module.embedding_dim,
            padding_idx=module.padding_idx,
            sparse=module.sparse,
            format=format,
            out_dtype=out_dtype,
            group_name=group_name,
            device=module.weight.device if device is None else device,
            dtensor=dtensor,
            _source=module,
        )

    def forward(self, input: Tensor) -> Tensor:
        return self._look_up(input, None, None)


class ShardedEmbeddingBag(ShardedTable):
    """A `torch.nn.EmbeddingBag` of which each rank keeps some rows. They start as in
    `VocabParallelEmbedding`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        sparse: bool = False,
        format: str = "dense",
        out_dtype: torch.dtype | None = None,
        codec: str = "none",
        group_name: str = "",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        dtensor: bool | DeviceMesh = False,
        _source: nn.EmbeddingBag | None = None,
    ) -> None:
        if mode not in ("sum", "mean"):
            raise ValueError(f"mode {mode!r} is not supported; use 'sum' or 'mean'")
        super().__init__(
            num_embeddings,
            embedding_dim,
            padding_idx,
            sparse,
            format,
            out_dtype,
            group_name,
            device,
            dtype,
            dtensor,
            _source,
        )
        self.mode, self.include_last_offset, self.codec = mode, include_last_offset, codec

    @classmethod
    def from_module(
        cls,
        module: nn.EmbeddingBag,
        *,
        format: str = "dense",
        out_dtype: torch.dtype | None = None,
        codec: str = "none",
        group_name: str = "",
        device: torch.device | str | None = None,
        dtensor: bool | DeviceMesh = False,
    ) -> "ShardedEmbeddingBag":
        """Copies this rank's rows, and quantizes them to `format`."""
        check_table(module, nn.EmbeddingBag)
        return cls(
            module.num_embeddings,
            module.embedding_dim,
            mode=module.mode,
            include_last_offset=module.include_last_offset,
            padding_idx=module.padding_idx,
            sparse=module.sparse,
            format=format,
            out_dtype=out_dtype,
            codec=codec,
            group_name=group_name,
            device=module.weight.device if device is None else device,
            dtensor=dtensor,
            _source=module,
        )

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Takes one dimension of indices with offsets, or else a bag in each row."""
        weights, last = per_sample_weights, self.include_last_offset
        if input.dim() != (2 if offsets is None else 1):
            self._refuse("input must have one dimension with offsets, or two without")
        if weights is not None and weights.shape != input.shape:
            self._refuse(f"per_sample_weights must have the shape of input, {list(input.shape)}")
        if offsets is None:
            offsets = torch.arange(input.shape[0] + 1, device=input.device) * input.shape[1]
            input, last = input.flatten(), True
            weights = None if weights is None else weights.flatten()
        return self._look_up(input, offsets, weights, self.mode, last, self.codec)
