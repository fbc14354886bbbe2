"""What has been released keeps working, and what users have stored still opens."""

import json
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

import mylib
from mylib import _tuning
from mylib._bench import results
from mylib._health import report
from mylib.testing import Ranks, on_ranks

STORED = Path(__file__).with_name("released")


def surfaces(ctx):
    # It registers FBGEMM's operators, so it has a process of its own.
    import surface

    return surface.released(), surface.today()


def test_operators_signatures_flags_and_variables():
    with Ranks(1, placement="cpu") as ranks:
        released, today = ranks.run(surfaces)[0]
    assert sorted(released - today) == [], "these were released, and must stay"
    assert sorted(today - released) == [], "to release these, run test/python/surface.py"


def test_a_tuning_file():
    ranges = [(65536, "push_one_shot"), (524288, "push_two_shot"), (16777216, "pull_two_shot")]
    ranges = [_tuning.Range(*each) for each in ranges]
    assert _tuning.read(STORED / "tuning-1.json") == [
        _tuning.Tuning("cuda", "8 x NVIDIA H100 80GB HBM3, peer memory", ranges, 16777216)
    ]
    ranges = [_tuning.Range(16384, "push_one_shot"), _tuning.Range(8388608, "push_in_turns", 2)]
    assert _tuning.read(STORED / "tuning-2.json") == [
        _tuning.Tuning("cuda", "4 x NVIDIA L40S, peer memory over PCIe", ranges, None, True)
    ]


def test_a_benchmarks_results(tmp_path):
    results.write(again := tmp_path / "again.json", results.read(STORED / "bench-1.json"))
    assert json.loads(again.read_bytes()) == json.loads((STORED / "bench-1.json").read_bytes())


def test_a_report():
    report.check_is_report(STORED / "report-1.json")
    stored = json.loads((STORED / "report-1.json").read_bytes())
    findings = [report.Finding(**finding) for finding in stored["findings"]]
    assert json.loads(report.Report(stored["facts"], findings, stored["complete"]).json()) == stored


def with_state(ctx):
    """The stored ones were saved from these."""
    linear = torch.nn.Linear(2, 4, device=ctx.device)
    layers = {
        "column": mylib.nn.ColumnParallelLinear(2, 4, device=ctx.device),
        "row": mylib.nn.RowParallelLinear(4, 2, device=ctx.device),
        "embedding": mylib.nn.VocabParallelEmbedding(5, 2, device=ctx.device),
        "bag": mylib.nn.ShardedEmbeddingBag(5, 2, device=ctx.device),
    }
    hook = mylib.ddp.CodecState(DistributedDataParallel(linear))
    return {"layers": torch.nn.ModuleDict(layers), "hook": hook}


@on_ranks(2)
def test_state_dicts(ctx):
    for name, holder in with_state(ctx).items():
        stored = torch.load(STORED / f"{name}-1-rank{ctx.rank}.pt")
        holder.load_state_dict(stored)
        torch.testing.assert_close(holder.state_dict(), stored, rtol=0, atol=0, check_device=False)


def test_quantized_weights():
    """Each stored weight comes with the values that it stood for when it was stored."""
    for format, packed, scale, values in torch.load(STORED / "weights-1.pt"):
        assert torch.equal(mylib.dequantize_weight(packed, scale, format), values.float())
        identity = torch.eye(values.shape[1], dtype=values.dtype)
        product = torch.ops.mylib.car_local_linear(
            identity, packed, None, scale, weight_format=format
        )
        assert torch.equal(product.T, values)


def quantized_layers(ctx):
    """The stored ones were saved from these. Each rank's weight stands for its rank plus one."""
    options = {"bias": False, "device": ctx.device}
    fp8 = mylib.nn.ColumnParallelLinear(2, 4, weight_format="fp8", granularity="block", **options)
    int4 = mylib.nn.RowParallelLinear(4, 2, weight_format="int4", dtype=torch.float16, **options)
    return torch.nn.Sequential(fp8, int4)


@on_ranks(2)
def test_the_state_dicts_of_quantized_layers(ctx):
    layers = quantized_layers(ctx)
    layers.load_state_dict(torch.load(STORED / f"quantized-layers-1-rank{ctx.rank}.pt"))
    assert layers(torch.ones(2, dtype=torch.float16, device=ctx.device)).tolist() == [20, 20]
