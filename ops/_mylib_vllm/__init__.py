"""The entry points that vLLM calls. See docs/vllm.md.

Every vLLM process imports this module, whether or not it is to use mylib. So it lies outside the
`mylib` package, and imports neither that nor torch.
"""

from _mylib_vllm import settings


def platform_class() -> str | None:
    """vLLM would only log an error from here. So importing the class is what checks the values."""
    return "_mylib_vllm.platform.MylibPlatform" if settings.asked_for() else None


def check_platform() -> None:
    """A general plug-in, since vLLM does not always ask the platform plug-ins."""
    if settings.asked_for():
        require_platform()


def require_platform() -> None:
    from vllm.platforms import current_platform

    if not type(current_platform).__module__.startswith(f"{__name__}."):
        raise RuntimeError(
            f"mylib is asked for, but this process runs on {type(current_platform).__name__}; "
            f"set {settings.SWITCH}=1 in every process before it imports vLLM, and unset "
            "VLLM_TARGET_DEVICE=cpu, with which vLLM skips its platform plug-ins"
        )
