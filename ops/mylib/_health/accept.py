"""python -m mylib accept: the doctor's checks, then results, stress and speed, in one report."""

import argparse
import contextlib
import sys
from pathlib import Path

from mylib import _alternatives, _commands, _stored, _timing
from mylib._health import links, running
from mylib._health.operators import check_operators, sizes_for
from mylib._health.report import Report, check_is_report
from mylib._health.stress import check_under_stress
from mylib._soak.rounds import soak
from mylib.testing import Context

# For all that --seconds does not cover, on a slow machine.
_SPARE_SECONDS = 900
# At these sizes, the link decides a call's time.
_LARGE_SIZES = [4 * _timing.MIB, 32 * _timing.MIB]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--report",
        type=_commands.path,
        default="mylib-report.json",
        metavar="FILE",
        help="(default: mylib-report.json)",
    )
    parser.add_argument(
        "--seconds", type=_commands.positive, default=200, help="of stress and soak (default: 200)"
    )
    parser.add_argument(
        "--timeout",
        type=_commands.positive,
        help="in seconds, for all (default: 900 more than that)",
    )
    running.add_arguments(parser)


def main(options: argparse.Namespace) -> int:
    path: Path = options.report
    if _commands.is_publisher():
        _check_may_replace(path)

    def publish(report: Report) -> None:
        try:
            report.write(path)
        finally:
            # The terminal may be gone.
            with contextlib.suppress(OSError):
                print(report.text(), flush=True)
        with contextlib.suppress(OSError):
            print(f"Wrote {path}", flush=True)

    checks = links.CHECKS | {
        "operators": check_operators,
        "stress": check_under_stress,
        "soak": check_random_calls,
        "alternatives": try_alternatives,
        running.TIMES: take_times,
    }
    seconds = options.timeout or options.seconds + _SPARE_SECONDS
    return running.run(checks, options, seconds, publish)


def _check_may_replace(path: Path) -> None:
    _commands.check_writable(path)
    try:
        if _stored.has_content(path):
            check_is_report(path)
    except ValueError as error:
        raise _commands.UsageError(f"--report replaces only a report, but {error}") from None


def check_random_calls(context: Context, options: argparse.Namespace) -> Report:
    report = Report()
    lines = soak(context, sys.maxsize, seed=0, seconds=options.seconds / 2).splitlines()
    report.note("Random calls", "All right", lines[0])
    for number, line in enumerate(line for line in lines if line.startswith("No ")):
        report.note("Random calls", f"Left out ({number + 1})", line)
    return report


def try_alternatives(context: Context, options: argparse.Namespace) -> Report:
    report = Report()
    if context.device.type == "cpu" or context.world_size == 1:
        return report
    measured = _alternatives.measure(context, options.tuning, _alternatives.ALL, _LARGE_SIZES)
    for size, times in measured.items():
        section = f"Microseconds for an eager sum of {_timing.size_name(size)}, by its route"
        for name, time in times.items():
            report.note(section, name, f"{time:.1f}")
        if advice := _alternatives.advice(size, times):
            report.warn(*advice)
    return report


def take_times(context: Context, options: argparse.Namespace) -> Report:
    from mylib._bench import measure

    sizes = sizes_for(context)
    run = measure.measure(context, measure.Settings(tuning=options.tuning), sizes)
    report, section = Report(), "Microseconds for a bfloat16 sum"
    report.note(section, "Method", "; ".join(run.notes))
    for size in sizes:
        points = (point for point in run.points if point.size == size)
        times = (f"{point.library} {point.microseconds:.1f} ({point.kernel})" for point in points)
        report.note(section, _timing.size_name(size), ", ".join(times))
    return report
