"""The benchmarks behind docs/performance.md. `python -m bench` lists them."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
"""The root of the repository."""
