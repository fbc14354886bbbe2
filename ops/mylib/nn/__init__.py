"""Tensor-parallel layers. All ranks hold the same loss, and get the unsharded layer's gradients."""

from mylib.nn._clip import clip_grad_norm_
from mylib.nn._embedding import ShardedEmbeddingBag, VocabParallelEmbedding
from mylib.nn._linear import ColumnParallelLinear, RowParallelLinear
from mylib.nn._parallelize import parallelize

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "ShardedEmbeddingBag",
    "VocabParallelEmbedding",
    "clip_grad_norm_",
    "parallelize",
]
