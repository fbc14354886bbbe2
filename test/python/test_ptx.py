"""What one GPU cannot show by running: the scope of each access to memory that others touch."""

import collections
import re
from pathlib import Path

import pytest

import ptx

FILES_OF_THE_PROTOCOL = [
    *("control_kernels", "message_kernels", "peer_exchange", "sum_kernels", "fused_norm"),
    *("streamed_two_shot", "push_embedding", "flagged_embedding", "streamed_bags"),
    *("push_moves", "streamed_moves", "push_in_turns", "probe_kernels", "skinny_kernel"),
    *("block_kernels", "expert_sums", "expert_norms"),
    *("counted_moves", "fused_pooled", "fused_lookup"),
]


@pytest.fixture(scope="module")
def texts(pytestconfig):
    given = pytestconfig.getoption("ptx")
    files = sorted(Path(given or pytestconfig.rootpath / "build/run/ptx").glob("*.ptx"))
    assert files or not given
    if not files:
        pytest.skip("there is no PTX; ./run test keeps it, if nvcc and GoogleTest are installed")
    yield {file.name: file.read_text() for file in files}
    ptx.parse.cache_clear()
    ptx.trace.cache_clear()


def text_of(texts, name):
    return next(text for file, text in texts.items() if file.startswith(f"{name}."))


def faults_in(text):
    instructions = ptx.parse(text)
    accesses = ptx.trace(text)
    releasing = {each.function for each, _ in accesses if {"release", "sys"} <= set(each.parts)}
    # The fences for a barrier's set-up and for tensor copies concern only shared memory.
    fences = [i for i in instructions if i.parts[0] in ("fence", "membar")]
    faults = [i for i in fences if not {"sys", "mbarrier_init", "proxy"}.intersection(i.parts)]
    for each, targets in accesses:
        # A rank may fill its own heap with plain stores, and then release a flag.
        staged = each.parts[0] == "st" and targets == {"own heap"} and each.function in releasing
        staged = staged and not {"relaxed", "release"}.intersection(each.parts)
        if "nc" in each.parts or each.parts[0] == "ldu":
            faults.append(each)
        elif "sys" in each.parts:
            # One that cannot be traced shows that others might be missed.
            if not targets and "5GroupE" in each.function:
                faults.append(each)
        elif targets & ptx.SHARED and not staged:
            faults.append(each)
    return faults


def test_peer_memory_is_reached_at_system_scope_and_no_load_is_non_coherent(texts):
    assert all(".sys" in text_of(texts, name) for name in FILES_OF_THE_PROTOCOL)
    for name, text in texts.items():
        assert faults_in(text) == [], name


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("sum_kernels", "@p ld.relaxed.sys.global", "@p ld.global"),
        ("push_embedding", "@p st.relaxed.sys.global", "@p st.global"),
        ("fused_norm", "@p ld.relaxed.sys.global", "@p ld.global"),
        ("sum_kernels", "st.release.sys", "st.release.gpu"),
        ("peer_exchange", "ld.acquire.sys", "ld.acquire.gpu"),
        ("peer_exchange", "@p ld.relaxed.sys.global", "@p ld.global.nc"),
        ("flagged_embedding", "fence.acq_rel.sys", "fence.acq_rel.gpu"),
    ],
)
def test_a_weakened_access_is_found(texts, name, right, wrong):
    text = text_of(texts, name)
    found, weakened = len(faults_in(text.replace(right, wrong))), text.count(right)
    # The others are to the rank's own State.
    assert found > weakened / 2


def orderings_in(text):
    """By function. A header is a vector, and a flag is one word."""
    found = collections.defaultdict(set)
    instructions = ptx.parse(text)
    for each, targets in ptx.trace(text):
        for ordering in {"acquire", "release"}.intersection(each.parts):
            if targets & ptx.SHARED:
                found[each.function].add(f"{ordering} {'header' if 'v2' in each.parts else 'flag'}")
    for each in instructions:
        if each.parts[0] == "fence" or each.parts == ["griddepcontrol", "wait"]:
            found[each.function].add(each.parts[-1] if each.parts[0] != "fence" else "fence")
    return found


# The fence is that before a header in host memory.
HEADERS = {"fence", "acquire header"}
FLAGS = {*HEADERS, "release flag", "acquire flag"}
ORDERINGS = {
    "pushOneShotKernel": {*HEADERS, "wait"},
    "pushTwoShotKernel": {*HEADERS, "wait"},
    "shortTwoShotKernel": {*HEADERS, "wait"},
    "skinnyGemmKernel": {"fence", "wait"},
    "pushEmbeddingKernel": {*HEADERS, "wait"},
    "pullOneShotKernel": {*FLAGS, "wait"},
    "pullTwoShotKernel": {*FLAGS, "wait"},
    "streamedTwoShotKernel": {*FLAGS, "wait"},
    "pushInTurnsKernel": {*FLAGS, "wait"},
    "streamedBagsKernel": {*FLAGS, "wait"},
    "flaggedEmbeddingKernel": {*FLAGS, "wait"},
    "pushMovesKernel": {*HEADERS, "wait"},
    "streamedMovesKernel": {*FLAGS, "wait"},
    "mixedMovesKernel": {*FLAGS, "wait"},
    "countedMovesKernel": {*FLAGS, "wait"},
    "pooledKernel": {*FLAGS, "wait"},
    "pooledLookupKernel": {*FLAGS, "wait"},
    "openMessagesKernel": {"fence", "release flag"},
    "closeMessagesKernel": {"release flag"},
    "allToAllKernel": FLAGS,
    "meetKernel": HEADERS,
    "enterNcclKernel": {*HEADERS, "release flag"},
    "leaveNcclKernel": {"release flag"},
    "6report": {"release flag", "fence"},
    "9isAborted": {"acquire flag"},
    "13checkDeadline": {"acquire flag"},
}


def test_each_kernel_has_the_orderings_that_the_argument_needs(texts):
    seen = set()
    for text in texts.values():
        found = orderings_in(text)
        for function in {each.function for each in ptx.parse(text)}:
            for name in (name for name in ORDERINGS if name in function):
                seen.add(name)
                # Code for GPUs before Hopper is never launched early.
                excused = {"wait"} if re.search(r"\.target sm_8\d\b", text) else set()
                assert ORDERINGS[name] - excused <= found[function], function
    assert seen == set(ORDERINGS)


def test_the_hooks_are_left_out(texts):
    assert not any("A stall for tests" in text for text in texts.values())
