"""The manual's Python snippets run, and its commands are ones that the tools take."""

import os
import re
import shlex
from collections import OrderedDict
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import mylib
from mylib import __main__, _tuning
from mylib.testing import Ranks

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def run_snippets(ctx, folder):
    """Returns how many it has run of each page."""
    os.chdir(folder)
    torch.manual_seed(0)
    counts = {}

    def run(page, **names):
        counts[page] = counts.get(page, 0) + 1
        names |= {"torch": torch, "mylib": mylib}
        exec(snippets(page, "python")[counts[page] - 1], names)
        return names

    x = torch.randn(4, 64, device=ctx.device)
    assert_close(run("codecs.md", x=x)["y"], 2 * x, rtol=0, atol=0.1)
    assert 0 < run("codecs.md", x=x)["error"].abs().max() < 0.5

    table, indices = (
        torch.randn(200, 8, device=ctx.device),
        torch.tensor([3, 150], device=ctx.device),
    )
    rows = run("tables.md", table=table, indices=indices, rank=ctx.rank)["rows"]
    assert_close(rows, table[indices])
    tables = table[:100], table[100:]
    own = {"lengths": torch.ones_like(indices), "indices": indices // 2 + ctx.rank}
    found = run("batches.md", **own, table=tables[ctx.rank])
    assert_close(found["sums"], table[[1 + ctx.rank, 175 + ctx.rank]].view(1, 16))
    assert_close(run("collectives.md", x=x, world_size=ctx.world_size)["whole"], 2 * x)

    gate_up, down = x[:4] / 8, x[:2].T
    found = run("linear.md", x=x, gate_up=gate_up, down=down, residual=x, norm_weight=x[0])
    gates, values = (x @ gate_up.T).chunk(2, 1)
    expected = x + 2 * (nn.functional.silu(gates) * values) @ down.T
    assert_close(found["residual"], expected, rtol=1e-4, atol=1e-4)
    wide = x.repeat(1, 2).half()
    found = run("weights.md", x=wide, weight=wide)
    assert 0 < found["error"].abs().max() < 0.3
    assert_close(
        found["y"], (2 * wide.float() @ (wide + found["error"]).T).half(), rtol=0, atol=0.3
    )

    found = run("fusions.md", x=x, residual=x, norm_weight=x[0])
    assert_close(found["normed"], torch.rms_norm(3 * x, [64], x[0], eps=1e-5))
    operands = {"input": x, "residual": x + 1, "weight": x[0], "eps": 1e-5, "bias": x[1]}
    found = run(
        "fusions.md",
        **operands,
        codec="none",
        weight_offset=0.0,
        car_allreduce=torch.ops.mylib.car_allreduce,
        rsqrt=torch.rsqrt,
        mean=lambda rows: rows.mean(-1, keepdim=True),
    )
    assert_close(torch.ops.mylib.car_allreduce_rmsnorm(**operands), (found["normed"], found["h"]))
    found = run("quantized-norms.md", x=x, residual=x, norm_weight=x[0])
    assert (found["codes"].shape, found["scales"].shape) == ((4, 64), (128, 4))
    rows = torch.tensor([[3, 0]] * 4, device=ctx.device)
    experts = {"expert_out": x, "rows": rows, "weights": x[:, :2]}
    summed = run("experts.md", **experts, residual=x, norm_weight=x[0])["residual"]
    found = run("experts.md", **experts, routed_scale=1, chosen=[0, 1], t=2, shared=0 * x)
    assert_close(summed[2], 2 * found["own"] + x[2])
    first, second = nn.Linear(64, 8, device=ctx.device), nn.Linear(8, 4, device=ctx.device)
    assert_close(run("layers.md", x=x, first=first, second=second)["y"], second(first(x).relu()))

    bag = nn.EmbeddingBag(6, 8, mode="sum", device=ctx.device)
    with torch.device(ctx.device):
        layer = run("layers.md", bag=bag, rows=6, dim=8, rank=ctx.rank)["layer"]
    indices = torch.tensor([[0, 5]], device=ctx.device)
    assert_close(layer(indices), bag(indices), rtol=0, atol=0.5)

    model = nn.Sequential(OrderedDict(up=first, act=nn.Tanh(), down=second))
    model(x).square().sum().backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert_close(run("layers.md", model=model, x=x)["norm"], norm)

    run("fbgemm.md")
    assert torch.ops.fbgemm.nccl_get_unique_id().shape == (128,)

    # The ranks have their process group already.
    ctx.comm.close()
    assert_close(run("operators.md", x=x)["y"], 2 * x)
    if ctx.device.type == "cuda":
        with mylib.init() as comm:
            found = run("operators.md", comm=comm)
            found["graph"].replay()
            assert_close(found["y"], 2 * found["x"] @ found["x"].T, rtol=1e-4, atol=1e-2)
    else:
        counts["operators.md"] += 1  # A memory pool needs a GPU.
    with mylib.init(device=ctx.device) as comm:
        run("operators.md", comm=comm)
        assert_close(torch.ops.mylib.car_allreduce(x), 2 * x)
    with mock.patch.object(dist, "init_process_group"):
        assert_close(run("README.md", x=x)["y"], 2 * x, rtol=0, atol=0.1)
    return counts


def test_every_python_snippet(tmp_path):
    with Ranks(2) as ranks:
        counts = ranks.run(run_snippets, tmp_path)[0]
    assert counts == {page: count for page in PAGES if (count := len(snippets(page, "python")))}


def test_the_tuning_file_reads(tmp_path):
    (path := tmp_path / "tuning.json").write_text(*snippets("tuning.md", "json"))
    (group,) = _tuning.read(path)
    assert group.hardware == "8 x NVIDIA H100 80GB HBM3, peer memory"


def test_every_command_is_known():
    text = "\n".join(snippet for page in PAGES for snippet in snippets(page, "sh"))
    ours = re.findall(r"-m (?:-- )?mylib ([^[\n]*)", text)
    for line in ours:
        assert __main__.make_parser().parse_args(shlex.split(line, comments=True)).main
    steps = set(re.findall(r"^\./run (\S+)", text, re.MULTILINE))
    assert ours
    assert steps <= set(re.findall(r"^    \./run (\S+)", (ROOT / "run").read_text(), re.MULTILINE))
