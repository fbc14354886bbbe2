"""vLLM's GPU worker, which here raises a failed call before that step's tokens leave it.

A failed GPU call only fills its output with NaN, from which vLLM would sample tokens. The host has
run ahead by then, and a graph's replay passes through none of our code.
"""

from typing import Any

from vllm.distributed import get_tp_group
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu_worker import Worker

from _mylib_vllm import require_platform


def _raise_any_failure() -> None:
    communicator = get_tp_group().device_communicator
    if communicator is not None and communicator.car is not None:
        # The step's tokens have reached the host, and so its calls have ended.
        communicator.car.check(wait=False)


class _CheckedOutput(AsyncModelRunnerOutput):
    def __init__(self, pending: Any) -> None:
        self._pending = pending

    def get_output(self) -> Any:
        output = self._pending.get_output()
        _raise_any_failure()
        return output

    def get_kv_connector_output(self) -> Any:
        return self._pending.get_kv_connector_output()


def checked(output: Any) -> Any:
    if isinstance(output, AsyncModelRunnerOutput):
        return _CheckedOutput(output)
    _raise_any_failure()
    return output


class MylibWorker(Worker):
    def __init__(self, *args: Any, **options: Any) -> None:
        # On another host, the configuration may have arrived without the environment.
        require_platform()
        super().__init__(*args, **options)

    def execute_model(self, *args: Any, **options: Any) -> Any:
        return checked(super().execute_model(*args, **options))

    def sample_tokens(self, *args: Any, **options: Any) -> Any:
        return checked(super().sample_tokens(*args, **options))
