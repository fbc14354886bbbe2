"""Sends a KeyedJaggedTensor to its tables' owners, in place of TorchRec's KJTAllToAll."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed.dist_data import KJTAllToAllTensorsAwaitable
from torchrec.distributed.sharding.rw_sharding import RwSparseFeaturesDist
from torchrec.distributed.types import Awaitable

from mylib._communicator import Communicator
from mylib._native import public


def tables_of(sharding: Any) -> list[list[Any]]:
    """Each rank's shards, in the order of its lookups."""
    return [
        [table for group in groups for table in group.embedding_tables]
        for groups in sharding._grouped_embedding_configs_per_rank
    ]


def input_dist_of(
    sharding: Any, create: Callable[..., Any], comm: Communicator, *args: Any, **options: Any
) -> torch.nn.Module:
    theirs = create(*args, **options)
    ours = _KeysToOwners(sharding, theirs._dist, comm)
    return _RowsToOwners(theirs, ours) if isinstance(theirs, RwSparseFeaturesDist) else ours


class _KeysToOwners(torch.nn.Module):
    """Its input has a key for each shard, owner by owner. It has no attribute `_dist`, since a
    train pipeline would put TorchRec's own exchange there."""

    def __init__(self, sharding: Any, fallback: torch.nn.Module, comm: Communicator) -> None:
        super().__init__()
        rows = [
            [table.local_rows for table in tables for _ in table.feature_names]
            for tables in tables_of(sharding)
        ]
        self.comm, self._fallback = comm, fallback
        self.num_rows = list(itertools.chain(*rows))
        self.owners = [owner for owner, each in enumerate(rows) for _ in each]
        ends = itertools.accumulate(map(len, rows), initial=0)
        self.keys_of = [slice(*pair) for pair in itertools.pairwise(ends)]

    def forward(self, features: KeyedJaggedTensor) -> Any:
        # With one rank, TorchRec passes the weights on with their gradient.
        if self.comm.world_size == 1:
            return self._fallback(features)
        weights = features.weights_or_none()
        if features.variable_stride_per_key() or (weights is not None and weights.dim() > 1):
            warnings.warn(
                "TorchRec's exchanges serve a batch whose size varies by feature, or whose weights "
                "have several columns",
                stacklevel=1,
            )
            return self._fallback(features)
        return _Sizes(self, features)


class _RowsToOwners(RwSparseFeaturesDist):
    """TorchRec's bucketing of the indices by row, with its `_dist` out of a pipeline's sight."""

    def __init__(self, bucketing: Any, exchange: _KeysToOwners) -> None:
        torch.nn.Module.__init__(self)
        bucketing._dist = exchange
        self._bucketing = bucketing

    def forward(self, features: KeyedJaggedTensor) -> Any:
        return self._bucketing(features)

    @property
    def unbucketize_permute_tensor(self) -> Tensor | None:
        return self._bucketing.unbucketize_permute_tensor


class _Sizes(Awaitable):
    """Gathers each rank's batch size and counts of indices, which FBGEMM needs on the host."""

    def __init__(self, route: _KeysToOwners, features: KeyedJaggedTensor) -> None:
        super().__init__()
        self._route, self._features = route, features
        own = torch.tensor([[features.stride(), *features.length_per_key()]])
        self._sizes = public.car_allgather(
            own.to(features.device(), non_blocking=True),
            route.comm.world_size,
            group_name=route.comm.name,
        )

    def _wait_impl(self) -> "_Bags":
        sizes = self._sizes.tolist()
        self._route.comm.check(wait=False)
        return _Bags(self._route, self._features, [s[0] for s in sizes], [s[1:] for s in sizes])


class _Bags(KJTAllToAllTensorsAwaitable):
    """TorchRec fills a sharding's context from the attributes of this base class."""

    def __init__(
        self,
        route: _KeysToOwners,
        features: KeyedJaggedTensor,
        batches: list[int],
        counts: list[list[int]],
    ) -> None:
        Awaitable.__init__(self)
        self._comm, self._features, self._own = route.comm, features, route.keys_of[route.comm.rank]
        totals = [sum(of_key) for of_key in zip(*counts, strict=True)]
        self._length_per_key = totals[self._own]
        self._input_splits = {"values": [sum(counts[self._comm.rank][k]) for k in route.keys_of]}
        self._output_splits = {"values": [sum(of_rank[self._own]) for of_rank in counts]}
        self._stride_per_rank, self._recat = batches, None
        capacity = max(0, *(sum(totals[keys]) for keys in route.keys_of))
        with torch.no_grad():
            self._received = public.car_jagged_alltoall(
                *(features.lengths().flatten(), features.values(), features.weights_or_none()),
                *(batches, route.owners, route.num_rows, capacity),
                group_name=self._comm.name,
            )

    def _wait_impl(self) -> KeyedJaggedTensor:
        # A GPU has emptied all bags if any rank has a bad one, and those must not be trained on.
        self._comm.check()
        offsets, indices, weights = self._received
        offsets, count = offsets.to(self._features.lengths().dtype), sum(self._length_per_key)
        if int(offsets[-1]) != count:
            raise IndexError("this batch has a bad index or length, which an earlier error named")
        return KeyedJaggedTensor(
            keys=self._features.keys()[self._own],
            values=indices[:count],
            weights=None if self._features.weights_or_none() is None else weights[:count],
            lengths=offsets.diff(),
            offsets=offsets,
            stride=sum(self._stride_per_rank),
            length_per_key=self._length_per_key,
        )
