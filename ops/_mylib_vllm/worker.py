"""vLLM's GPU worker, which here raises a failed call before that step's tokens leave it.

A failed GPU call only fills its output with NaN, from which vLLM would sample tokens. The host has
run ahead by then, and a graph's replay passes through none of our code.
"""

from typing import Any

from vllm.distributed import get_tp_group
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu_worker import Worker

from _mylib_engines.carrier import Carrier
from _mylib_vllm import layers, require_platform
from _mylib_vllm.opening import carriers


def _tensor_parallel() -> Carrier | None:
    """Only this group's ranks all get the same steps and commands."""
    return carriers.get(get_tp_group().unique_name)


def _raise_any_failure(output: Any, is_pipelined: bool) -> None:
    for carrier in list(carriers.values()):
        # The step's tokens have reached the host, and so its calls have ended.
        carrier.car.check(wait=False)
    if is_pipelined and any((getattr(output, "num_nans_in_logits", None) or {}).values()):
        raise RuntimeError(
            "the logits hold NaN, as they do after a mylib call has failed in an earlier pipeline "
            "stage; the log of that stage's workers names the cause"
        )


class _CheckedOutput(AsyncModelRunnerOutput):
    def __init__(self, pending: Any, is_pipelined: bool) -> None:
        self._pending, self._is_pipelined = pending, is_pipelined

    def get_output(self) -> Any:
        output = self._pending.get_output()
        _raise_any_failure(output, self._is_pipelined)
        return output

    def get_kv_connector_output(self) -> Any:
        return self._pending.get_kv_connector_output()


class MylibWorker(Worker):
    def __init__(self, *args: Any, **options: Any) -> None:
        # On another host, the configuration may have arrived without the environment.
        require_platform()
        super().__init__(*args, **options)

    def load_model(self, *args: Any, **options: Any) -> None:
        super().load_model(*args, **options)
        layers.adapt(self.get_model(), self.vllm_config)

    def execute_model(self, scheduler_output: Any, *args: Any, **options: Any) -> Any:
        output = super().execute_model(scheduler_output, *args, **options)
        if (carrier := _tensor_parallel()) and scheduler_output.total_num_scheduled_tokens > 0:
            carrier.end_step()
            # A pooling model's output was copied before that call, and so says nothing of it.
            if isinstance(output, ModelRunnerOutput | AsyncModelRunnerOutput):
                carrier.car.check()
        return self._checked(output)

    def sample_tokens(self, *args: Any, **options: Any) -> Any:
        return self._checked(super().sample_tokens(*args, **options))

    def sleep(self, *args: Any, **options: Any) -> None:
        super().sleep(*args, **options)
        if carrier := _tensor_parallel():
            carrier.sleep()

    def wake_up(self, *args: Any, **options: Any) -> None:
        if carrier := _tensor_parallel():
            carrier.resume()
        super().wake_up(*args, **options)

    def _checked(self, output: Any) -> Any:
        is_pipelined = self.vllm_config.parallel_config.pipeline_parallel_size > 1
        if isinstance(output, AsyncModelRunnerOutput):
            return _CheckedOutput(output, is_pipelined)
        _raise_any_failure(output, is_pipelined)
        return output
