"""A future whose callbacks have the same place among a lane's calls on every rank.

Torch runs a callback when the future completes, or at once if it has. A collective that it makes,
as PowerSGD's do, would then race with those of the main thread. These run at the place in the lane
where they were attached. So do NCCL's in effect, whose futures are complete from the start.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.futures import Future

if TYPE_CHECKING:
    from mylib._backend.cpu_lane import CpuLane


class LaneFuture(Future[Any]):
    def __init__(self, lane: "CpuLane") -> None:
        super().__init__()
        self._lane = lane

    def then(self, callback: Callable[[Future[Any]], Any]) -> Future[Any]:
        attach, after = super().then, LaneFuture(self._lane)
        self._lane.call_back(lambda: after._follow(attach(callback)), self.done())
        return after

    def add_done_callback(self, callback: Callable[[Future[Any]], None]) -> None:
        attach = super().add_done_callback
        self._lane.call_back(lambda: attach(callback), self.done())

    def wait(self) -> Any:
        self._lane.help_until(self.done)
        return super().wait()

    def _follow(self, source: Future[Any]) -> None:
        source.add_done_callback(self._take)

    def _take(self, source: Future[Any]) -> None:
        try:
            value = source.value()
        except Exception as error:
            self.set_exception(error)
        else:
            self.set_result(value)
