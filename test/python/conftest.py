import mylib.testing


def pytest_report_header():
    return "placement: " + ", ".join(f"W={n} {mylib.testing.placement(n)}" for n in (2, 8))
