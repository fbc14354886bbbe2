"""Sends what the owners have looked up to the samples' ranks, in place of TorchRec's output
distributions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.distributed.types import NoWait

from mylib._communicator import Communicator
from mylib._moves import Adjoint
from mylib._native import public
from mylib.torchrec._serving import Codecs

# Each takes a tensor, and the keywords `codec` and `group_name`.
Exchange = Callable[..., Tensor]


class _OutputDist(torch.nn.Module):
    def __init__(
        self, sharding: Any, fallback: torch.nn.Module, comm: Communicator, codecs: Codecs
    ) -> None:
        super().__init__()
        self._fallback, self._comm, self._codecs = fallback, comm, codecs

    def forward(self, local: Tensor, context: Any = None) -> Any:
        if context is not None and context.variable_batch_per_feature:
            return self._fallback(local, context)
        ranks = self._comm.world_size
        batches = (context and context.batch_size_per_rank) or [len(local) // ranks] * ranks
        return NoWait(self._send(local, context, list(batches)))

    def _send(self, local: Tensor, context: Any, batches: list[int]) -> Tensor:
        raise NotImplementedError

    def _exchanged(self, local: Tensor, there: Exchange, back: Exchange) -> Tensor:
        def run() -> Tensor:
            return there(local, codec=self._codecs.forward, group_name=self._comm.name)

        def run_back(grad: Tensor) -> Tensor:
            result = back(grad, codec=self._codecs.backward, group_name=self._comm.name)
            return result.div_(self._comm.world_size) if get_gradient_division() else result

        return Adjoint.apply(run, run_back, local)


class PooledSums(_OutputDist):
    """For table-wise and column-wise plans."""

    def __init__(self, sharding: Any, fallback: Any, comm: Communicator, codecs: Codecs) -> None:
        super().__init__(sharding, fallback, comm, codecs)
        dims = sharding._emb_dim_per_rank_per_feature()
        self._dims = [dim for of_rank in dims for dim in of_rank]
        self._owners = [owner for owner, of_rank in enumerate(dims) for _ in of_rank]
        # A column-wise plan's callback would put each table's shards side by side.
        order = sharding._embedding_order if fallback._callbacks else range(len(self._dims))
        self._places = sorted(range(len(order)), key=order.__getitem__)

    def _send(self, local: Tensor, context: Any, batches: list[int]) -> Tensor:
        def there(sums: Tensor, **options: Any) -> Tensor:
            return public.car_pooled_alltoall(
                sums, batches, self._owners, self._dims, features=self._places, **options
            )

        return self._exchanged(
            local, there, lambda grad, **options: there(grad, reverse=True, **options)
        )


class ScatteredSums(_OutputDist):
    """For row-wise plans."""

    def _send(self, local: Tensor, context: Any, batches: list[int]) -> Tensor:
        def along_batch(operator: Any) -> Exchange:
            return lambda x, **options: operator(x, len(batches), splits=batches, **options)

        return self._exchanged(
            local, along_batch(public.car_reducescatter), along_batch(public.car_allgather)
        )


class SequenceRows(_OutputDist):
    """For the unpooled rows of any plan. They go back the way that their indices came."""

    def _send(self, local: Tensor, context: Any, batches: list[int]) -> Tensor:
        lengths, sent, received = (
            context.lengths_after_input_dist,
            context.output_splits,
            context.input_splits,
        )
        senders = torch.repeat_interleave(torch.tensor(batches)).to(local.device)
        of_rows = senders.repeat(len(lengths)).repeat_interleave(
            lengths.flatten(), output_size=len(local)
        )
        rows = self._exchanged(
            local.index_select(0, of_rows.argsort(stable=True)),
            lambda x, **options: public.car_alltoall(x, received, sent, **options),
            lambda x, **options: public.car_alltoall(x, sent, received, **options),
        )
        unbucketing = context.unbucketize_permute_tensor
        return rows if unbucketing is None else rows.index_select(0, unbucketing)
