"""Ordinary PyTorch programs on the "car" backend, each checked against one process.

Run with: torchrun --standalone --nproc-per-node=2 drop_in.py FOLDER
"""

import copy
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, LlamaConfig

import mylib

folder = Path(sys.argv[1])
device = torch.device("cpu")
if torch.cuda.is_available():
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))

dist.init_process_group("car")
rank, world_size = dist.get_rank(), dist.get_world_size()


def check(part: str, result: Tensor, expected: Tensor, tolerance: float) -> None:
    assert (result - expected).norm() <= tolerance * expected.norm(), part
    if rank == 0:
        print(f"{part} is right")


torch.manual_seed(0)
net = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8)).to(device)
batches = torch.randn(world_size, 16, 64).to(device)
(gradient,) = torch.autograd.grad(net(batches).square().mean(), net[0].weight)

model = DistributedDataParallel(copy.deepcopy(net))
state = mylib.ddp.CodecState(model, "int8")
model.register_comm_hook(state, mylib.ddp.codec_hook)
model(batches[rank]).square().mean().backward()
torch.save(state.state_dict(), folder / f"hook-{rank}.pt")
state.load_state_dict(torch.load(folder / f"hook-{rank}.pt"))
check("DDP", model.module[0].weight.grad, gradient, 0.02)

model = fully_shard(copy.deepcopy(net))
mylib.fsdp.set_codec(model, "int8")
model(batches[rank]).square().mean().backward()
check("FSDP2", model[0].weight.grad.full_tensor(), gradient, 0.02)

sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 8, "vocab_size": 256}
whole = AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=2, **sizes))
whole.save_pretrained(folder / "llama")
dist.barrier()
model = AutoModelForCausalLM.from_pretrained(folder / "llama", tp_plan="auto")
tokens = torch.arange(12, device=device).view(2, 6)
with torch.no_grad():
    check("Hugging Face", model(tokens).logits, whole.to(device)(tokens).logits, 1e-5)

dist.destroy_process_group()

# A second world, whose options pass to the groups of a mesh.
options = mylib.BackendOptions(codec="bf16", timeout=60, deterministic=True)
store = dist.FileStore(str(folder / "store"), world_size)
dist.init_process_group("car", pg_options=options, store=store, rank=rank, world_size=world_size)
mesh = init_device_mesh(device.type, (1, world_size), mesh_dim_names=("replicas", "shards"))
group = dist.new_group(list(range(world_size)))
for each in (group, mesh.get_group("shards")):
    dist.all_reduce(total := batches[rank].clone(), group=each)
    assert torch.equal(total, total.bfloat16().float())
check("The mesh", total, batches.sum(0), 0.01)
dist.destroy_process_group()
