"""Lists the benchmarks, or runs one: python -m bench [NAME [ARGUMENT ...]]

A benchmark is a module of this package that has a function `main`, and its name is the module's.
If it takes arguments, it also has `add_arguments(parser)`, and `main` gets them as keywords.
"""

import argparse
import importlib
import sys
from types import ModuleType

# The summaries are here so that the list needs neither torch nor an optional package.
BENCHMARKS = {
    "allreduce.gpu": "GPU: the allreduce beside SGLang's, vLLM's, FlashInfer's and symm_mem's",
    "allreduce.in_use": "GPU: short graphs, eager calls, a late peer, and GEMMs beside a wait",
    "allreduce.hand_over": "GPU: the default route of large sums, beside our kernels and NCCL",
    "allreduce.host_time": "GPU: how long an eager call keeps the host",
    "allreduce.cpu_gloo": "CPU: the allreduce beside gloo's",
    "allreduce.cpu_mpi": "CPU: the C++ allreduce beside Open MPI's",
    "allreduce.large_messages": "GPU or CPU: messages far larger than the workspace",
    "allreduce.beside_wheel": "GPU or CPU: the installed library beside another wheel",
    "allreduce.plot": "Draws docs/performance.svg from the manual's figures",
    "codecs.quality": "CPU: each codec's error, and GPT-2's perplexity with it",
    "codecs.speed": "GPU: the allreduce with each codec, on three transports",
    "codecs.lossless": "GPU: the lossless codec over host memory, on real activations",
    "codecs.kernels": "GPU: encoding and decoding beside a copy",
    "codecs.hierarchical": "GPU: the hierarchical route, on two simulated hosts",
    "codecs.plot": "Draws docs/codecs.svg from the manual's figures",
    "tables.gpu": "GPU: sharded lookups and the sparse allreduce beside PyTorch's",
    "tables.bandwidth": "GPU: the bandwidth of quantized bags beside a copy's",
    "tables.batches": "GPU or CPU: ranks' own batches beside the calls that TorchRec makes",
    "tables.cpu": "CPU: quantized bags beside PyTorch's with gloo",
    "fusions.norm": "GPU: the allreduce with RMSNorm beside FlashInfer's and SGLang's",
    "fusions.quantized_norm": "GPU: the norm in FP4 and MX formats beside a compiled quantization",
    "fusions.experts": "GPU: experts, allreduce and norm beside FlashInfer's and SGLang's",
    "fusions.linear": "GPU: car_linear beside torch.mm and an allreduce",
    "fusions.decode_step": "GPU: Llama 8B's layers on real ranks, beside cuBLAS and fused norms",
    "fusions.decode_mirror": "GPU: one rank's decode step at TP = 8, beside cuBLAS and fused norms",
    "collectives": "GPU: allgather, reduce-scatter and all-to-all",
    "programs.vllm_engine": "GPU: tokens a second of your vLLM, with the plug-in off and on",
    "programs.hugging_face": 'CPU: Hugging Face decoding on the "car" backend and on gloo',
    "programs.backend_time": 'GPU or CPU: the host time of a call on the "car" backend',
    "programs.ddp_hook": "GPU or CPU: a DDP step with the int8 hook and with PyTorch's bf16 hook",
    "programs.ddp_overlap": 'GPU: a DDP step that overlaps its allreduces, on "car" and "nccl"',
    "programs.fine_tune": "CPU: the loss of a fine-tuning run with each DDP codec",
}

# The remedy for each package that may be missing.
REMEDIES = {
    "mylib": "pip install .",
    "torch": "pip install .",
    "matplotlib": "pip install matplotlib",
    "torchao": "pip install torchao",
    "transformers": "pip install transformers accelerate",
}


def load(name: str) -> ModuleType:
    """Imports a benchmark. If it needs a package that is missing, this exits with the remedy."""
    try:
        return importlib.import_module(f"bench.{name}")
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in REMEDIES:
            raise
        sys.exit(f"This benchmark needs {package} ({error}). Run: {REMEDIES[package]}")


def parser_of(name: str) -> argparse.ArgumentParser:
    benchmark = load(name)
    parser = argparse.ArgumentParser(f"python -m bench {name}", description=benchmark.__doc__)
    if hasattr(benchmark, "add_arguments"):
        benchmark.add_arguments(parser)
    return parser


def main() -> None:
    width = max(map(len, BENCHMARKS))
    lines = [f"  {name:{width}}  {summary}" for name, summary in BENCHMARKS.items()]
    parser = argparse.ArgumentParser(
        "python -m bench",
        description="Runs one of the benchmarks whose figures are in docs/performance.md.",
        epilog="\n".join(["benchmarks:", *lines]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", nargs="?", help="one of the benchmarks below")
    parser.add_argument(
        "arguments", nargs=argparse.REMAINDER, help="its arguments, which NAME --help describes"
    )
    chosen = parser.parse_args()
    if chosen.name is None:
        parser.print_help()
    elif chosen.name not in BENCHMARKS:
        parser.error(f"there is no benchmark {chosen.name!r}; python -m bench lists them")
    else:
        options = parser_of(chosen.name).parse_args(chosen.arguments)
        load(chosen.name).main(**vars(options))


if __name__ == "__main__":
    main()
