"""Each layer of the C++ code includes only those before it, and each operator has one home."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src"
LAYERS = [
    *("format", "device", "plan", "link", "compute", "exchange"),
    *("algorithms", "operators", "communicator"),
]
# Any operator may be built from the allreduce. Its hierarchical route scatters and gathers.
BUILT_FROM = {
    "batches": ["embedding", "redistribute"],
    "experts": ["allreduce", "norm"],
    "allreduce": ["redistribute"],
    "linear": ["allreduce", "norm"],
}


def includes_of(file):
    return re.findall(r'^#include ["<](\w+/[\w/.]+)', file.read_text(), re.MULTILINE)


def includes_in(folder):
    """Returns pairs of a file below `folder` and a path that it includes."""
    return {
        (file, Path(included))
        for file in folder.rglob("*")
        if file.suffix in (".h", ".cpp", ".cu", ".cuh")
        for included in includes_of(file)
    }


def folders_in(folder):
    return {file.relative_to(folder).parts[0] for file in folder.glob("*/**/*.*")}


def test_every_folder_is_a_layer():
    assert folders_in(SOURCE) == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_uses_no_later_one_and_no_torch(layer):
    found = includes_in(SOURCE / layer)
    forbidden = [*LAYERS[LAYERS.index(layer) + 1 :], "torch", "c10", "ATen"]
    assert layer in {included.parts[0] for _, included in found}
    assert [each for each in found if each[1].parts[0] in forbidden] == []


def test_the_device_library_does_not_pull_in_the_communicator():
    reached = {included for _, included in includes_in(SOURCE / "device")}
    waiting = list(reached)
    while waiting:
        name = waiting.pop()
        file = (ROOT / "include" if name.parts[0] == "car" else SOURCE) / name
        new = set(map(Path, includes_of(file))) - reached
        reached |= new
        waiting += new
    assert {str(each) for each in reached if each.parts[0] == "car"} == {"car/types.h"}


def test_only_the_public_methods_name_an_operators_folder_from_outside():
    strangers = set()
    for file, included in includes_in(SOURCE):
        if included.parts[0] == "operators" and len(included.parts) > 2:
            home = file.parent.name if file.parents[1].name == "operators" else None
            if home is None or included.parts[1] not in (
                home,
                *BUILT_FROM.get(home, ["allreduce"]),
            ):
                strangers.add(str(file.relative_to(SOURCE)))
    assert strangers == {"communicator/communicator.cpp", "communicator/local_linear.cpp"}


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"\.headers\[", {"device/header.cuh", "device/wait.cuh"}),
        (r"\bkEmpty, kEmpty\b", {"device/push.cuh"}),
        (r"\.(flags|rounds)\[(static|blockIdx)", {"device/barrier.cuh"}),
        (r"cudaLaunchKernel|<<<|\blaunchWith\(", {"compute/launch.cuh"}),
    ],
)
def test_each_part_of_the_protocol_is_written_once(pattern, home):
    files = [file for file in SOURCE.rglob("*.*") if re.search(pattern, file.read_text())]
    assert {str(file.relative_to(SOURCE)) for file in files} == home


def test_no_two_kernel_files_share_a_name():
    """nvcc keeps their PTX in one folder, where one would hide the other from test_ptx.py."""
    names = [file.name for file in SOURCE.rglob("*.cu")]
    assert len(names) == len(set(names)) > 0


@pytest.mark.parametrize("folder", ["include/car", "ops"])
def test_the_public_headers_and_the_operators_use_no_layer(folder):
    found = includes_in(ROOT / folder)
    assert "car" in {included.parts[0] for _, included in found}
    assert [each for each in found if each[1].parts[0] in LAYERS] == []
