"""Each layer of the C++ code includes only those before it."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = ["format", "plan", "link", "compute", "exchange", "collective", "fused", "communicator"]


def includes_in(folder):
    return {
        (file.name, included)
        for file in folder.iterdir()
        if file.suffix in (".h", ".cpp", ".cu", ".cuh")
        for included in re.findall(r'^#include ["<](\w+)/', file.read_text(), re.MULTILINE)
    }


def test_every_folder_is_a_layer():
    assert {each.name for each in (ROOT / "src").iterdir() if each.is_dir()} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_uses_no_later_one_and_no_torch(layer):
    found, forbidden = includes_in(ROOT / "src" / layer), LAYERS[LAYERS.index(layer) + 1 :]
    assert layer in {included for _, included in found}
    assert [each for each in found if each[1] in [*forbidden, "torch", "c10", "ATen"]] == []


@pytest.mark.parametrize("folder", ["include/car", "ops"])
def test_the_public_headers_and_the_operators_use_no_layer(folder):
    found = includes_in(ROOT / folder)
    assert "car" in {included for _, included in found}
    assert [each for each in found if each[1] in LAYERS] == []
