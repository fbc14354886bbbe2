import os

import pytest

import mylib.testing

# The tests expect the planner's own choices.
os.environ["MYLIB_TUNING"] = ""


def pytest_report_header():
    return "placement: " + ", ".join(f"W={n} {mylib.testing.placement(n)}" for n in (2, 8))


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=5, help="how many ranks test_signals.py kills")
    parser.addoption("--ptx", help="the folder that test_ptx.py must find PTX in")
    parser.addoption("--slow", action="store_true", help="also run the tests marked as slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="is slow; pass --slow"))
