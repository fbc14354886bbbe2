"""Runs tests on several ranks, with any number of GPUs or none. See docs/testing.md."""

from mylib.testing._placement import placement
from mylib.testing._pytest import on_ranks
from mylib.testing._rank import Context
from mylib.testing._ranks import RankError, Ranks

__all__ = ["Context", "RankError", "Ranks", "on_ranks", "placement"]
