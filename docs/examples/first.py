"""Run with: torchrun --standalone --nproc-per-node=2 first.py"""

import os

import torch
import torch.distributed as dist

import mylib

dist.init_process_group("gloo")
use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = f"cuda:{os.environ['LOCAL_RANK']}" if use_gpus else "cpu"

with mylib.init(device=device) as comm:
    x = torch.full((4, 1024), comm.rank + 1.0, device=device)
    y = torch.ops.mylib.car_allreduce(x)
    comm.check()  # waits for a GPU, and raises if the call failed
    if comm.rank == 0:
        print(f"the sum is {y[0, 0].item()}, by {comm.explain(x)}")

dist.destroy_process_group()
