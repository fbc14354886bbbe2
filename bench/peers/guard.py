"""Ends the waits of a peer's kernels, which have no deadline and can hang on a shared GPU."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bench.common import MIB

PATIENCE_SECONDS = 2.5


class Guarded:
    """A peer whose calls can be run through `guarded`."""

    def __init__(self, signals: Sequence[Tensor], clear: Callable[[], None]) -> None:
        """Collective. The kernels poll `signals`, and `clear` gives those their first values."""
        self._filler = torch.full((2 * MIB,), 0x3F, dtype=torch.uint8).pin_memory()
        self._parts = [part for each in signals for part in each.view(torch.uint8).split(2 * MIB)]
        self._clear = clear
        self._side = torch.cuda.Stream()
        self.hung: set[str] = set()
        """The forms that have hung, each with its case. They are not run again in that case."""
        self._reset()

    def guarded(self, name: str, measure: Callable[[], float]) -> Callable[[], float]:
        """Collective to call. Gives infinity in place of the time of a form that hangs."""

        def run() -> float:
            if name in self.hung:
                return math.inf
            finished = threading.Event()
            with ThreadPoolExecutor(1) as watcher:
                was_rescued = watcher.submit(self._rescue_unless, finished)
                try:
                    time = measure()
                finally:
                    finished.set()
            has_hung = torch.tensor(int(was_rescued.result()))
            dist.all_reduce(has_hung)
            if has_hung:
                self.hung.add(name)
                self._reset()
            return math.inf if has_hung else time

        return run

    def result_of(self, name: str, call: Callable[[], Any]) -> Any:
        """Collective. Gives None if the call hangs."""
        results = []

        def run() -> float:
            results.append(call())
            torch.cuda.synchronize()
            return 0

        return results[0] if self.guarded(name, run)() == 0 else None

    def _rescue_unless(self, finished: threading.Event) -> bool:
        """A copy needs no multiprocessor. It makes all slots look full, and sets semaphores."""
        if finished.wait(PATIENCE_SECONDS):
            return False
        with torch.cuda.stream(self._side):
            while not finished.is_set():
                for part in self._parts:
                    part.copy_(self._filler[: len(part)], non_blocking=True)
                self._side.synchronize()
        return True

    def _reset(self) -> None:
        torch.cuda.synchronize()
        dist.barrier()
        self._clear()
        torch.cuda.synchronize()
        dist.barrier()
