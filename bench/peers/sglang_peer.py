"""SGLang's custom allreduce and its fused norm, with each of their kernels and several grids."""

import functools
import itertools
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bench.common import KIB, MIB
from bench.peers import peer_build
from bench.peers.guard import Guarded
from mylib._bench import symmetric
from mylib.testing import Context

SGLANG = "SGLang"
IN_PLACE = "in place"
NORM_WIDTH = 4096
# SGLang pushes no larger messages at any world size.
PUSHED_BYTES = 16 * MIB
SEMAPHORE_BYTES = 2 * MIB
# SGLang pulls with this share of a GPU's multiprocessors.
PULLING_SHARE = 64 / 132

_LIBRARY = "sglang_peer"


def build() -> bool:
    """Returns whether this optional peer is there. If it is not, this prints the remedy."""
    if peer_build.is_built(_LIBRARY):
        return True
    sglang, ffi = map(peer_build.folder_of, ("sglang", "tvm_ffi"))
    if sglang is None or ffi is None or not shutil.which("nvcc"):
        remedy = "pip install --no-deps sglang==1.0.1 apache-tvm-ffi==0.1.11"
        print(f"SGLang is left out. It needs nvcc, a Hopper GPU, and: {remedy}")
        return False
    folders = [sglang / "kernels/jit/include", sglang / "kernels/jit/csrc", ffi / "include"]
    hopper = ["-DSGL_CUDA_ARCH=900", "-gencode=arch=compute_90a,code=sm_90a"]
    peer_build.compile_library(_LIBRARY, ["-std=c++20", *hopper, *(f"-I{f}" for f in folders)])
    return True


def _threads_for(work: int, blocks: int) -> int:
    return next((threads for threads in (128, 256, 512) if threads * blocks >= work), 1024)


class Sglang(Guarded):
    def __init__(self, context: Context, largest: int) -> None:
        """Collective. `largest` is in bytes."""
        self._context = context
        self._is_shared = context.placement != "own-gpu"
        blocks = torch.tensor(torch.cuda.get_device_properties().multi_processor_count)
        dist.all_reduce(blocks, dist.ReduceOp.MIN)
        self._blocks = int(blocks)
        # The semaphores and the slots, which are zeros between calls, and then the staging area.
        size = SEMAPHORE_BYTES + 2 * context.world_size * self._slot_bytes(largest)
        self._memory = symmetric.empty(size + largest, torch.uint8, context.device)[0]
        self._signals = self._memory[:size]
        self._semaphores = symmetric.addresses(self._memory)
        self._slots = [start + SEMAPHORE_BYTES for start in self._semaphores]
        self._staging = [start + size for start in self._semaphores]
        self._counter = torch.empty(16, dtype=torch.int64, device=context.device)
        # The norm on a grid has a partial sum for each 32 vectors.
        self._partials = self._counter.new_empty(largest // 512 + 1)
        super().__init__([self._signals], self._zero)

    def allreduces(self, x: Tensor, registered: Tensor) -> dict[str, Callable[[], Tensor]]:
        """`registered` is from `symmetric.empty`. A name is the kind of input and the settings."""
        output, vectors, world_size = torch.empty_like(x), x.nbytes // 16, self._context.world_size
        table = torch.tensor(symmetric.addresses(registered)).cuda()
        forms = {}
        for shots, blocks in itertools.product(
            (1, 2), (round(PULLING_SHARE * self._blocks), self._blocks)
        ):
            threads = _threads_for(vectors if shots == 1 else vectors // world_size, self._blocks)
            name, numbers = f"{shots}-shot pull, {blocks} blocks", (shots == 2, blocks, threads)
            for kind, inputs, result in [
                (f"ordinary/{name}", 0, output),
                (f"registered/{name}", table, output)
                if shots == 1
                else (f"registered/{name}, {IN_PLACE}", table, registered[: x.numel()].view_as(x)),
            ]:
                pointers = [x, output, inputs, *self._semaphores, *self._staging]
                forms[kind] = self._bind("pull", result, pointers, vectors, *numbers)
        for shots, (blocks, threads) in itertools.product((1, 2), self._push_grids(x.nbytes)):
            pointers = [x, output, self._counter, *self._slots]
            layout = vectors, self._slot_bytes(x.nbytes)
            forms[f"any/{shots}-shot push, {blocks} x {threads}"] = self._bind(
                "push", output, pointers, *layout, shots == 2, blocks, threads
            )
        return forms

    def norms(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> dict[str, Callable[[], tuple[Tensor, Tensor]]]:
        """Each returns normed and residual_out. There are none for other widths or many rows."""
        tokens, width = x.shape
        # On a shared GPU, the blocks of 1024 threads that wider rows get can hang.
        if width != NORM_WIDTH or 2 * x.nbytes > PUSHED_BYTES:
            return {}
        outputs = torch.empty_like(x), torch.empty_like(x)
        pointers = [x, residual, weight, *outputs, self._partials, self._counter, *self._slots]
        task = outputs, pointers, tokens, width, eps, self._slot_bytes(2 * x.nbytes)
        one_shot = min(_threads_for(x.nbytes // 16, self._blocks), 512 if self._is_shared else 1024)
        forms = {
            f"{shots}-shot on a grid": self._bind(
                "normOnGrid", *task, shots == 2, self._blocks, threads
            )
            for shots, threads in [(1, one_shot), (2, 256)]
        }
        # On a shared GPU, a rank's waiting rows can leave a peer's rows no room.
        if not self._is_shared or tokens <= 2 * self._blocks:
            for shots, cluster in itertools.product((1, 2), (1, 4)):
                name = f"{shots}-shot, {cluster} blocks a row"
                forms[name] = self._bind("normByRows", *task, shots == 2, cluster)
        return forms

    def experts(
        self, experts: Sequence[Tensor], residual: Tensor, weight: Tensor, eps: float
    ) -> dict[str, Callable[[], tuple[Tensor, Tensor]]]:
        """`experts` are the tensors of car_moe_allreduce. The limits are those of `norms`."""
        tokens, width = residual.shape
        if 2 * residual.nbytes > PUSHED_BYTES or (self._is_shared and tokens > 2 * self._blocks):
            return {}
        outputs = torch.empty_like(residual), torch.empty_like(residual)
        pointers = [*experts, residual, weight, *outputs, self._counter, *self._slots]
        task = outputs, pointers, tokens, width, eps, self._slot_bytes(2 * residual.nbytes)
        clusters = (2, 4) if self._is_shared and width > NORM_WIDTH else (1, 2, 4)
        return {
            f"{shots}-shot experts, {cluster} blocks a row": self._bind(
                "experts", *task, shots == 2, cluster
            )
            for shots, cluster in itertools.product((1, 2), clusters)
        }

    def _zero(self) -> None:
        for each in (self._signals, self._counter, self._partials):
            each.zero_()

    @staticmethod
    def _slot_bytes(size: int) -> int:
        return min(max(size, 512 * KIB), PUSHED_BYTES)

    def _push_grids(self, size: int) -> list[tuple[int, int]]:
        """SGLang's own grid, and half of it. Its largest blocks hang on a shared GPU."""
        if size > PUSHED_BYTES:
            return []
        most = 512 if self._is_shared else 1024
        counts = self._blocks, self._blocks // 2
        return [(blocks, min(_threads_for(size // 16, blocks), most)) for blocks in counts]

    def _bind(
        self, function: str, result: Any, pointers: list[Any], *numbers: float
    ) -> Callable[[], Any]:
        entry = peer_build.EntryPoint(_LIBRARY, function)
        place = self._context.rank, self._context.world_size

        def call(*held: Any) -> Any:
            addresses = [each.data_ptr() if isinstance(each, Tensor) else each for each in held]
            entry(addresses, *place, *numbers)
            return result

        return functools.partial(call, *pointers)
