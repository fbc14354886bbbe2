"""vLLM's custom allreduce, as FlashInfer ships it, with each of its kernels and several grids."""

import functools
import itertools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from bench.common import MIB
from bench.peers import peer_build
from mylib._bench import symmetric
from mylib.testing import Context

MAX_BLOCKS = 36

build = functools.partial(peer_build.build, "vllm_peer")


class Vllm:
    def __init__(self, context: Context, registered: Tensor) -> None:
        """Collective. Inputs start where `registered` does, which `symmetric.empty` has made."""
        self._context = context
        self._launch = peer_build.EntryPoint("vllm_peer", "allreduce")
        self._inputs = torch.tensor((symmetric.addresses(registered) * 4)[:8]).cuda()
        # Its flags, and then a rank's slice of the result.
        size = MIB + registered.nbytes // context.world_size
        self._workspace = symmetric.empty(size, torch.uint8, context.device)[0].zero_()
        self._workspaces = symmetric.addresses(self._workspace)
        torch.cuda.synchronize()
        dist.barrier()

    def allreduces(self, x: Tensor) -> dict[str, Callable[[], Tensor]]:
        context, output, vectors = self._context, torch.empty_like(x), x.nbytes // 16

        most = min(MAX_BLOCKS, torch.cuda.get_device_properties().multi_processor_count)

        def call(one_shot: bool, threads: int) -> Tensor:
            work = vectors if one_shot else vectors // context.world_size
            blocks = min(most, -(-work // threads))
            pointers = [self._inputs.data_ptr(), output.data_ptr(), *self._workspaces]
            place = context.rank, context.world_size
            self._launch(pointers, *place, vectors, one_shot, blocks, threads)
            return output

        shots = {"one-shot": True, "two-shot": False}
        return {
            f"{shot}, {threads} threads": functools.partial(call, shots[shot], threads)
            for shot, threads in itertools.product(shots, [128, 512] if x.nbytes < MIB else [512])
        }
