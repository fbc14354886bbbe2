"""Opens the mylib communicator of a vLLM group, on all of its ranks or on none."""

import torch
import torch.distributed as dist
from vllm import envs
from vllm.distributed.utils import get_distributed_timeout_or_none

import mylib
from _mylib_vllm import settings
from _mylib_vllm.config import logger


def open_or_fall_back(
    group: dist.ProcessGroup, device: torch.device, name: str
) -> mylib.Communicator | None:
    comm, problem = None, None
    try:
        comm = mylib.init(
            group,
            device=device,
            name=f"vllm:{name}",
            timeout=get_distributed_timeout_or_none(),
            deterministic=bool(envs.VLLM_BATCH_INVARIANT),
        )
    except (RuntimeError, ValueError) as error:
        problem = str(error)
    # Ranks on different communicators would wait for each other, and only ours has a deadline.
    problems: list[str | None] = [None] * group.size()
    dist.all_gather_object(problems, problem, group=group)
    if comm is not None and all(each is None for each in problems):
        logger.info(
            "mylib carries group %s (%s), with codec %s", name, comm.hardware, settings.codec()
        )
        return comm
    if comm is not None:
        comm.close()
    reasons = "; ".join(dict.fromkeys(filter(None, problems)))
    logger.warning("Group %s runs without mylib, and so without a codec: %s", name, reasons)
    return None
