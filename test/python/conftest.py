import os

import mylib.testing

# The tests expect the planner's own choices.
os.environ["MYLIB_TUNING"] = ""


def pytest_report_header():
    return "placement: " + ", ".join(f"W={n} {mylib.testing.placement(n)}" for n in (2, 8))


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=5, help="how many ranks test_signals.py kills")
    parser.addoption("--ptx", help="the folder that test_ptx.py must find PTX in")
