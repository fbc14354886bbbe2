"""The manual's examples run, and its links lead somewhere."""

import itertools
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


@pytest.mark.parametrize("page", ["drop-in.md", "compiler.md", "torchrec.md"])
def test_the_diffs_come_from_code_that_runs(page):
    sources = [*ROOT.glob("docs/examples/*.py"), *ROOT.glob("test/python/*.py")]
    run = {line.strip() for source in sources for line in source.read_text().splitlines()}
    diffs = re.findall(r"```diff\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    shown = {line[1:].strip() for diff in diffs for line in diff.splitlines() if line[:1] != "-"}
    assert diffs
    assert shown <= run


def prose_of(page):
    """The page without its fenced code, where a # starts no heading and brackets make no link."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """The anchors that GitHub gives to the page's headings."""
    anchors = set()
    for heading in re.findall(r"^#{1,6} +(.*?)(?: +#+)? *$", prose_of(page), re.MULTILINE):
        shown = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", heading)
        slug = re.sub(r"[^\w\- ]", "", shown.lower()).replace(" ", "-")
        candidates = itertools.chain([slug], (f"{slug}-{n}" for n in itertools.count(1)))
        anchors.add(next(each for each in candidates if each not in anchors))
    return anchors


def broken_links(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists():
            return False
        return not anchor or target.suffix != ".md" or anchor in anchors_of(target)

    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page))
    return [link for link in links if not leads_somewhere(link)]


def test_links():
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    broken = [f"{page.name} links to {link}" for page in pages for link in broken_links(page)]
    assert not broken, "\n".join(broken)


def test_broken_links_are_found(tmp_path):
    (tmp_path / "other.md").write_text(
        '# The "car" backend\n## `car_linear`, 2.0 & [more](page.md)\n## Limits\n### Limits\n'
        "```sh\n# comment\n```\n"
    )
    anchors = ["the-car-backend", "car_linear-20--more", "limits", "limits-1"]
    good = ["other.md", "#own-heading", *(f"other.md#{anchor}" for anchor in anchors)]
    bad = ["absent.md", "#limits", "other.md#own-heading", "other.md#limits-2", "other.md#comment"]
    page = tmp_path / "page.md"
    page.write_text("# Own heading\n" + "".join(f"[text]({link})\n" for link in good + bad))
    assert broken_links(page) == bad


def test_the_tutorial_shows_the_code_that_the_tests_build():
    built = "".join(file.read_text() for file in ROOT.glob("docs/examples/add_allreduce.*"))
    shown = re.findall(r"```cpp\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    assert len(shown) == 3
    assert [code for code in shown if code not in built] == []
