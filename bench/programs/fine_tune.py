"""What the DDP hook's codecs cost in loss: distilgpt2, fine-tuned on two CPU ranks.

Without a codec it trains until the held-out loss has fallen by a tenth. Each other run takes the
same steps, on the same batches.
"""

import argparse
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import mylib
from bench import common
from mylib.testing import Context, Ranks

MODEL = "distilbert/distilgpt2"
WINDOW, HELD_OUT, BATCH = 128, 32, 2
LEARNING_RATE = 1e-4
STEPS_A_POINT = 5
FALL = 0.1
# The codec, whether it has error feedback, and the most that it may add to the loss.
RUNS = {
    "int8": ("int8", False, 0.01),
    "int4 with feedback": ("int4", True, 0.02),
    "int4": ("int4", False, None),
}


def windows_of(text: str) -> Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    # Joins the lines, and drops the marks of italics.
    tokens = tokenizer.encode(" ".join(text.replace("_", "").split()), verbose=False)
    windows = torch.tensor(tokens).unfold(0, WINDOW, WINDOW)
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]


@torch.no_grad()
def held_out_loss(context: Context, model: Any, windows: Tensor) -> float:
    own = windows.chunk(context.world_size)[context.rank].split(BATCH)
    loss = torch.stack([model(batch, labels=batch).loss for batch in own]).mean()
    dist.all_reduce(loss)
    return float(loss) / context.world_size


def train(
    context: Context, windows: Tensor, codec: str, feedback: bool, points: int | None
) -> list[float]:
    """Returns `points` held-out losses, or as many as the fall takes."""
    # Left in evaluation mode, so that no dropout blurs the comparison.
    whole = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    group = dist.new_group(backend="car")
    model = DistributedDataParallel(whole, process_group=group, gradient_as_bucket_view=True)
    if codec != "none":
        state = mylib.ddp.CodecState(model, codec, error_feedback=feedback)
        model.register_comm_hook(state, mylib.ddp.codec_hook)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    held_out, batches = windows[:HELD_OUT], windows[HELD_OUT:].split(BATCH * context.world_size)
    losses = [held_out_loss(context, whole, held_out)]
    for step, batch in enumerate(batches[:-1], start=1):
        own = batch.chunk(context.world_size)[context.rank]
        optimizer.zero_grad()
        model(own, labels=own).loss.backward()
        optimizer.step()
        if step % STEPS_A_POINT == 0:
            losses.append(held_out_loss(context, whole, held_out))
            if len(losses) == points if points else losses[-1] <= (1 - FALL) * losses[0]:
                dist.destroy_process_group(group)
                return losses
    raise ValueError(f"the text ended before the loss had fallen enough: {losses}")


def draw(curves: dict[str, list[float]], path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, (absolute, relative) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    figure.suptitle("distilgpt2 on two CPU ranks")
    steps = [STEPS_A_POINT * point for point in range(len(curves["none"]))]
    for name, losses in curves.items():
        absolute.plot(steps, losses, marker="o", markersize=3, label=name)
        pairs = zip(losses, curves["none"], strict=True)
        relative.plot(steps, [100 * (a / b - 1) for a, b in pairs], marker="o", markersize=3)
    absolute.set(xlabel="Step", ylabel="Held-out loss")
    relative.set(xlabel="Step", ylabel="% above no codec")
    absolute.legend()
    figure.savefig(path, metadata={"Date": None})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", type=Path, help="a file of English prose")
    parser.add_argument("--plot", type=Path, help="an SVG file for the curves")


def main(text: Path, plot: Path | None) -> None:
    windows = windows_of(text.read_text())
    with Ranks(2, placement="cpu") as ranks:
        exact = ranks.run(train, windows, "none", False, None, timeout=3600)[0]
        steps = STEPS_A_POINT * (len(exact) - 1)
        print(f"Without a codec: from {exact[0]:.4f} to {exact[-1]:.4f} in {steps} steps\n")
        curves = {"none": exact} | {
            name: ranks.run(train, windows, codec, feedback, len(exact), timeout=3600)[0]
            for name, (codec, feedback, _) in RUNS.items()
        }
    rows = []
    for name, (_, _, limit) in RUNS.items():
        change = curves[name][-1] / exact[-1] - 1
        verdict = "" if limit is None else f"{limit:.0%}: {'met' if change <= limit else 'MISSED'}"
        rows.append((name, f"{curves[name][-1]:.4f}", f"{change:+.2%}", verdict))
    common.print_table(["Codec", "Held-out loss", "Change", "Limit"], rows)
    if plot:
        draw(curves, plot)
