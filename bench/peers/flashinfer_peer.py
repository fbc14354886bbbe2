"""FlashInfer's allreduce (TensorRT-LLM's), in each of its forms."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from bench.common import KIB, MIB
from bench.peers import peer_build
from bench.peers.guard import Guarded
from mylib._bench import symmetric
from mylib.testing import Context

# For all ranks' copies together. It is beyond where FlashInfer's own rule stops.
ONE_SHOT_BYTES = 64 * MIB
# On an eighth of a GPU its one-shot has hung from 1 MiB on. From 256 KiB, two-shot is faster.
CROWDED_ONE_SHOT_BYTES = 8 * 128 * KIB
SHARED_EXPERT_TOKENS = 64

Result = TypeVar("Result")

build = functools.partial(peer_build.build, "flashinfer_peer")


def silu_mul(x: Tensor) -> Tensor:
    """Each row of `x` has its gates, and then its values."""
    result = x.new_empty(len(x), x.shape[1] // 2)
    peer_build.EntryPoint("flashinfer_peer", "siluMul")(
        [x.data_ptr(), result.data_ptr()], *result.shape
    )
    return result


def _in_rows(x: Tensor, share: int) -> Tensor:
    """Rows so wide that each gets one block, of the size that FlashInfer picks for rows of 4096.
    Those it would give clusters of blocks, which MPS may have no room for."""
    multiprocessors = torch.cuda.get_device_properties().multi_processor_count
    width = 1024
    while width < 4096 and x.numel() // share // width > multiprocessors:
        width *= 2
    return x.view(-1, width)


class FlashInfer(Guarded):
    def __init__(self, context: Context, largest: int) -> None:
        """Collective. `largest` is in bytes."""
        self._context = context
        self._launch = peer_build.EntryPoint("flashinfer_peer", "allreduce")
        # These are two-shot's data and flags, and one-shot's three sets of slots.
        self._shared = [
            symmetric.empty(size // 2, torch.bfloat16, context.device)[0]
            for size in (2 * largest, MIB, 3 * ONE_SHOT_BYTES)
        ]
        self._state = torch.empty(5, dtype=torch.int32, device=context.device)
        addresses = [address for part in self._shared for address in symmetric.addresses(part)]
        self._workspace = torch.tensor([*addresses, self._state.data_ptr()]).cuda()
        super().__init__(self._shared[1:], self._empty)

    def _empty(self) -> None:
        for part, value in zip(self._shared, (0.0, 0.0, -0.0), strict=True):
            part.fill_(value)
        self._state.copy_(torch.tensor([0, 0, 0, ONE_SHOT_BYTES, 0]))

    def allreduces(self, x: Tensor) -> dict[str, Callable[[], Tensor]]:
        output = torch.empty_like(x)
        others = [output, None, None, None, None]
        return {
            name: call
            for shot, share in [("one-shot", 1), ("two-shot", self._context.world_size)]
            for name, call in self._variants(_in_rows(x, share), others, 0.0, output).items()
            if name.startswith(shot)
        }

    def norms(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> dict[str, Callable[[], tuple[Tensor, Tensor]]]:
        """Each returns normed and residual_out."""
        outputs = torch.empty_like(x), torch.empty_like(x)
        return self._variants(x, [None, residual, weight, *outputs], eps, outputs)

    def experts(
        self, experts: Sequence[Tensor], residual: Tensor, weight: Tensor, eps: float
    ) -> dict[str, Callable[[], tuple[Tensor, Tensor]]]:
        """`experts` are the tensors of car_moe_allreduce. There is only a one-shot."""
        outputs = torch.empty_like(residual), torch.empty_like(residual)
        entry, context = peer_build.EntryPoint("flashinfer_peer", "experts"), self._context

        def call() -> tuple[Tensor, Tensor]:
            tensors = [self._workspace, *experts, residual, weight, *outputs]
            sizes = *residual.shape, experts[1].shape[1]
            entry([t.data_ptr() for t in tensors], context.rank, context.world_size, *sizes, eps)
            return outputs

        # On a shared GPU, its clusters of 8 blocks may find no room, and it has no deadline.
        is_small = context.world_size <= 2 and len(residual) <= SHARED_EXPERT_TOKENS
        has_room = is_small or context.placement == "own-gpu"
        return {"experts": call} if has_room and self._fits_one_shot(residual) else {}

    def _fits_one_shot(self, x: Tensor) -> bool:
        context = self._context
        is_crowded = context.world_size >= 8 and context.placement != "own-gpu"
        most = CROWDED_ONE_SHOT_BYTES if is_crowded else ONE_SHOT_BYTES
        return x.nbytes * context.world_size <= most

    def _variants(
        self, x: Tensor, others: Sequence[Tensor | None], eps: float, result: Result
    ) -> dict[str, Callable[[], Result]]:
        context = self._context

        def call(*choices: bool) -> Result:
            tensors = [self._workspace, x, *others]
            pointers = [0 if each is None else each.data_ptr() for each in tensors]
            self._launch(pointers, context.rank, context.world_size, *x.shape, eps, *choices)
            return result

        shots = {"two-shot": False} | ({"one-shot": True} if self._fits_one_shot(x) else {})
        sums = {"bf16 sums": False, "fp32 sums": True}
        # On a shared GPU, admitting the next kernel before the wait for peers can deadlock.
        early = {"": False} | ({", early": True} if context.placement == "own-gpu" else {})
        return {
            f"{shot}, {kind}{when}": functools.partial(call, shots[shot], sums[kind], early[when])
            for shot, kind, when in itertools.product(shots, sums, early)
        }
