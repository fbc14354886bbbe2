"""Tensor-parallel layers. All ranks hold the same loss, and get the unsharded layer's gradients."""

from mylib.nn._embedding import ShardedEmbeddingBag, VocabParallelEmbedding

__all__ = ["ShardedEmbeddingBag", "VocabParallelEmbedding"]
