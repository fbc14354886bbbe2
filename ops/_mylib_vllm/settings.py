"""The environment variables."""

import os

SWITCH = "MYLIB_VLLM"
CODEC = "MYLIB_VLLM_CODEC"
CODECS = ("none", "bf16", "fp8", "int8", "int6", "int4", "fp16", "lossless")


def asked_for() -> bool:
    """True for a bad value too, which `check` then reports."""
    return os.environ.get(SWITCH, "") not in ("", "0")


def codec() -> str:
    return os.environ.get(CODEC) or "none"


def check() -> None:
    if (switch := os.environ.get(SWITCH, "")) not in ("", "0", "1"):
        raise ValueError(f"{SWITCH} must be 0 or 1, not {switch!r}")
    if codec() not in CODECS:
        raise ValueError(f"{CODEC} must be one of {', '.join(CODECS)}, not {codec()!r}")
