"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


def printed_by(example, *arguments, env=None):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, ROOT / "docs/examples" / example, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_first_program():
    assert "the sum is 3.0, by Plan(route='custom'" in printed_by("first.py")


def test_the_drop_in_program(tmp_path):
    # Hugging Face takes a GPU for each rank if it sees any.
    env = os.environ | ({} if torch.cuda.device_count() >= 2 else {"CUDA_VISIBLE_DEVICES": ""})
    lines = printed_by("drop_in.py", tmp_path, env=env).splitlines()
    assert lines == [f"{part} is right" for part in ("DDP", "FSDP2", "Hugging Face", "The mesh")]


@pytest.mark.parametrize("page", ["drop-in.md", "compiler.md"])
def test_the_diffs_come_from_code_that_runs(page):
    sources = [*ROOT.glob("docs/examples/*.py"), *ROOT.glob("test/python/*.py")]
    run = {line.strip() for source in sources for line in source.read_text().splitlines()}
    diffs = re.findall(r"```diff\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    shown = {line[1:].strip() for diff in diffs for line in diff.splitlines() if line[:1] != "-"}
    assert diffs
    assert shown <= run


def test_links():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
