"""What the checks have found, as text and as a file. docs/checking.md has the format."""

import dataclasses
from pathlib import Path
from typing import Any

from mylib import _stored

_FORMAT = "mylib report", 1
_KEYS = ["healthy", "complete", "findings", "facts"]
_PROBLEM, _WARNING = "problem", "warning"
REPORT_A_BUG = "Attach the report of `python -m mylib accept` to a bug."


@dataclasses.dataclass(frozen=True)
class Finding:
    severity: str
    what: str
    remedy: str
    check: str


@dataclasses.dataclass
class Report:
    facts: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    """By section and label."""
    findings: list[Finding] = dataclasses.field(default_factory=list)
    complete: bool = True
    check: str = ""
    """The one that is under way, to which new findings belong."""

    @property
    def is_healthy(self) -> bool:
        return all(finding.severity != _PROBLEM for finding in self.findings)

    def note(self, section: str, label: str, fact: object) -> None:
        self.facts.setdefault(section, {})[label] = str(fact)

    def problem(self, what: str, remedy: str) -> None:
        """Results may be wrong, or may not come."""
        self.findings.append(Finding(_PROBLEM, what, remedy, self.check))

    def warn(self, what: str, remedy: str) -> None:
        """Results are right, but slow or not all to be had."""
        self.findings.append(Finding(_WARNING, what, remedy, self.check))

    def add(self, other: "Report") -> None:
        """Ranks often find the same. Of two facts with one label, the first is kept."""
        for section, facts in other.facts.items():
            for label, fact in facts.items():
                self.facts.setdefault(section, {}).setdefault(label, fact)
        theirs = [dataclasses.replace(finding, check=self.check) for finding in other.findings]
        self.findings = list(dict.fromkeys(self.findings + theirs))

    def text(self) -> str:
        lines = []
        for section, facts in self.facts.items():
            width = max(map(len, facts))
            lines += [section, *(f"  {label:{width}}  {fact}" for label, fact in facts.items()), ""]
        for finding in self.findings:
            lines += [f"{finding.severity.capitalize()}: {finding.what}", f"  {finding.remedy}", ""]
        return "\n".join([*lines, "No problem was found." if self.is_healthy else "NOT HEALTHY."])

    def json(self) -> str:
        return _stored.text_of(*_FORMAT, self._content())

    def write(self, path: Path) -> None:
        _stored.write(path, *_FORMAT, self._content())

    def _content(self) -> dict[str, Any]:
        content = {"healthy": self.is_healthy} | dataclasses.asdict(self)
        return {key: content[key] for key in _KEYS}


def check_is_report(path: Path) -> None:
    """Raises ValueError."""
    _stored.read(path, *_FORMAT, _KEYS)
