"""A plug-in's environment variables. The name of each begins with that of its switch."""

import dataclasses
import os

CODECS = ("none", "bf16", "fp8", "int8", "int6", "int4", "fp16", "lossless")


@dataclasses.dataclass(frozen=True)
class Settings:
    codec: str
    codec_min_bytes: int
    max_bytes: int | None
    fuse: bool


def asked_for(switch: str) -> bool:
    """True for a bad value too, which `read` then reports."""
    return os.environ.get(switch, "") not in ("", "0")


def read(switch: str) -> Settings:
    flag(switch, default=False)
    if (codec := os.environ.get(f"{switch}_CODEC") or "none") not in CODECS:
        raise ValueError(f"{switch}_CODEC must be one of {', '.join(CODECS)}, not {codec!r}")
    return Settings(
        codec=codec,
        codec_min_bytes=size(f"{switch}_CODEC_MIN_BYTES") or 0,
        max_bytes=size(f"{switch}_MAX_BYTES"),
        fuse=flag(f"{switch}_FUSE", default=True),
    )


def flag(name: str, default: bool) -> bool:
    if (text := os.environ.get(name, "")) not in ("", "0", "1"):
        raise ValueError(f"{name} must be 0 or 1, not {text!r}")
    return text == "1" if text else default


def size(name: str) -> int | None:
    if (text := os.environ.get(name, "")) and not text.isdecimal():
        raise ValueError(f"{name} must be a whole number of bytes, not {text!r}")
    return int(text) if text else None
