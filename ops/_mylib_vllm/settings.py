"""The environment variables."""

import dataclasses

from _mylib_engines import settings

SWITCH = "MYLIB_VLLM"
FUSE = "MYLIB_VLLM_FUSE"
LINEAR = "MYLIB_VLLM_LINEAR"
POOL_BYTES = "MYLIB_VLLM_POOL_BYTES"


@dataclasses.dataclass(frozen=True)
class Settings(settings.Settings):
    linear: bool
    pool_bytes: int


def asked_for() -> bool:
    return settings.asked_for(SWITCH)


def read() -> Settings:
    return Settings(
        **vars(settings.read(SWITCH)),
        linear=settings.flag(LINEAR, default=False),
        pool_bytes=settings.size(POOL_BYTES) or 0,
    )
