"""Has Spin check test/model, and find each of its seeded bugs."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

MODELS = Path(__file__).parents[1] / "model"
WRONG_SUM, HANG = "assertion violated", "invalid end state"

pytestmark = pytest.mark.skipif(not shutil.which("spin"), reason="needs Spin (Debian: spin)")


def check(folder, macros, optimization, model="protocol"):
    for command in (
        ["spin", *(f"-D{macro}" for macro in macros.split()), "-a", MODELS / f"{model}.pml"],
        ["cc", "-w", optimization, "-DSAFETY", "-DCOLLAPSE", "-o", "pan", "pan.c"],
        ["./pan", "-n", "-w22"],
    ):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return done.stdout


# Each takes in the runs in which nothing happens to any rank.
FAULTS = ["DEATH IMPATIENCE VICTIM=0"]
SLOW_FAULTS = ["DEATH", "IMPATIENCE"]
BUGS = {
    "SINGLE_SLOT": WRONG_SUM,
    "SINGLE_HEADER": HANG,
    "ORDERED_TAGS": WRONG_SUM,
    "RELAXED_FLAGS": WRONG_SUM,
    "NO_HEADER_WAIT": WRONG_SUM,
    "NO_EMPTYING": WRONG_SUM,
    "NO_OPENING_BARRIER": WRONG_SUM,
    "NO_CLOSING_BARRIER": WRONG_SUM,
    "NO_ABORT_CHECK IMPATIENCE": WRONG_SUM,
    "NO_ABORTS IMPATIENCE": HANG,
    "NO_LIVENESS DEATH": HANG,
}


@pytest.fixture(scope="module")
def searches(tmp_path_factory, pytestconfig):
    """They run side by side. Only those that find nothing are long enough to optimize."""
    faults = FAULTS + (SLOW_FAULTS if pytestconfig.getoption("--slow") else [])
    levels = dict.fromkeys(faults, "-O1") | dict.fromkeys(BUGS, "-O0")
    with ThreadPoolExecutor(4) as pool:
        return {
            macros: pool.submit(check, tmp_path_factory.mktemp("spin"), macros, level)
            for macros, level in levels.items()
        }


@pytest.mark.parametrize(
    "fault", FAULTS + [pytest.param(each, marks=pytest.mark.slow) for each in SLOW_FAULTS]
)
def test_no_wrong_sum_and_no_hang(searches, fault):
    report = searches[fault].result()
    assert "errors: 0" in report, report
    assert "Search not completed" not in report, report
    assert "depth too small" not in report, report


@pytest.mark.parametrize("bug", BUGS)
def test_a_seeded_bug_is_found(searches, bug):
    assert f"pan:1: {BUGS[bug]}" in searches[bug].result()


SMALL_MODELS = {
    "roll_call": {"AT_ONCE": HANG},
    "turns": dict.fromkeys(["RELAXED_FLAGS", "NO_HEADER_WAIT", "NO_MIDDLE_BARRIER"], WRONG_SUM),
}


@pytest.mark.parametrize("model", SMALL_MODELS)
def test_a_small_model_holds_and_each_of_its_seeded_bugs_is_found(tmp_path, model):
    report = check(tmp_path, "", "-O0", model)
    assert "errors: 0" in report, report
    assert "Search not completed" not in report, report
    for bug, finding in SMALL_MODELS[model].items():
        assert f"pan:1: {finding}" in check(tmp_path, bug, "-O0", model), bug
