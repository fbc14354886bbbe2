"""A program that generates with SGLang's engine on two CPU ranks, and prints what it serves.

Its arguments are the model's folder and, as JSON, the engine's options. SGLang's child processes
import this file too, and there it watches mylib's calls. If STALL_AT is set, rank 1 stalls ahead of
its call of that number, for STALL_FOR seconds.
"""

import itertools
import json
import os
import sys
import time

import sglang_on_cpu

PROMPT, NEW_TOKENS = [1, 200, 3, 130, 77], 8


def say(kind, value):
    # One write keeps the line whole beside those of other processes.
    os.write(1, f"\n@{kind} {json.dumps(value)}\n".encode())


def generate(folder, options):
    import sglang

    options = sglang_on_cpu.OPTIONS | {"log_level": "info"} | options
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    with sglang.Engine(model_path=folder, **options) as engine:
        for chunk in engine.generate(
            input_ids=PROMPT, sampling_params=sampling, return_logprob=True, stream=True
        ):
            say("served", [each[:2] for each in chunk["meta_info"]["output_token_logprobs"]])


def watch_calls():
    import torch

    from _mylib_engines.carrier import Carrier

    call, numbers = Carrier.call, itertools.count()

    def as_on_a_gpu(carrier, operator, part, *args, **options):
        """A failed call raises nothing, and gives NaN."""
        name = operator.__name__.partition(".")[0]
        if carrier.car.rank == 0:
            say("call", name if part.numel() else "end of step")
        elif str(next(numbers)) == os.environ.get("STALL_AT"):
            time.sleep(float(os.environ["STALL_FOR"]))
        try:
            return call(carrier, operator, part, *args, **options)
        except RuntimeError:
            poison = torch.full_like(part, torch.nan)
            return (poison, poison.clone()) if "norm" in name else poison

    Carrier.call = as_on_a_gpu


if __name__ == "__main__":
    sglang_on_cpu.hide_kernels()
    generate(sys.argv[1], json.loads(sys.argv[2]))
elif __name__ == "__mp_main__":
    sglang_on_cpu.hide_kernels()
    watch_calls()
