"""TorchRec's sharders, with mylib's exchanges. See docs/torchrec.md."""

from typing import Any

from torchrec.distributed import embedding, embeddingbag

from mylib.torchrec._serving import Codecs, serve
from mylib.torchrec._sums import PooledSums, ScatteredSums, SequenceRows

__all__ = ["EmbeddingBagCollectionSharder", "EmbeddingCollectionSharder"]


class EmbeddingBagCollectionSharder(embeddingbag.EmbeddingBagCollectionSharder):
    """`codec` encodes the pooled sums, and `grad_codec` their gradients."""

    def __init__(
        self, codec: str = "none", grad_codec: str = "none", **torchrec_options: Any
    ) -> None:
        super().__init__(**torchrec_options)
        self._mylib_codecs = Codecs.checked(codec, grad_codec, self.qcomm_codecs_registry)

    def shard(self, *args: Any, **options: Any) -> Any:
        module = super().shard(*args, **options)
        served = {
            "TwPooledEmbeddingSharding": PooledSums,
            "CwPooledEmbeddingSharding": PooledSums,
            "RwPooledEmbeddingSharding": ScatteredSums,
        }
        serve(module, module._embedding_shardings, served, self._mylib_codecs)
        return module


class EmbeddingCollectionSharder(embedding.EmbeddingCollectionSharder):
    """`codec` encodes the rows that are looked up, and `grad_codec` their gradients."""

    def __init__(
        self, codec: str = "none", grad_codec: str = "none", **torchrec_options: Any
    ) -> None:
        super().__init__(**torchrec_options)
        self._mylib_codecs = Codecs.checked(codec, grad_codec, self.qcomm_codecs_registry)

    def shard(self, *args: Any, **options: Any) -> Any:
        module = super().shard(*args, **options)
        served = {f"{kind}SequenceEmbeddingSharding": SequenceRows for kind in ("Tw", "Cw", "Rw")}
        serve(module, module._sharding_type_to_sharding.values(), served, self._mylib_codecs)
        return module
