"""The doctor's results, as data and as text."""

import textwrap
from dataclasses import asdict, dataclass
from typing import Any, Literal

from ray_notebook.host.units import plural

Verdict = Literal["ok", "skipped", "warning", "fault"]

_SCHEMA = 1
_WIDTH = 110


@dataclass(frozen=True)
class Check:
    """One result of the doctor: a verdict on one subject, and a fix if something is wrong."""

    name: str
    verdict: Verdict
    message: str
    """What was found. For a warning or a fault, that is the cause."""
    fix: str = ""

    @classmethod
    def of_message(cls, name: str, verdict: Verdict, message: str) -> "Check":
        """Return the check for one of our messages, whose last sentence is the next step."""
        cause, _, fix = message.rpartition(". ")
        return cls(name, verdict, f"{cause}.", fix) if cause else cls(name, verdict, message, "Correct it.")

    def sentence(self) -> str:
        """Return the message followed by the fix."""
        return f"{self.message} {self.fix}".strip()


@dataclass(frozen=True, repr=False)
class Report:
    """All results of one call of the doctor. Its repr is the table that users see."""

    checks: tuple[Check, ...]

    @property
    def ok(self) -> bool:
        """Return whether there is no fault. Warnings do not count."""
        return all(check.verdict != "fault" for check in self.checks)

    def to_dict(self) -> dict[str, Any]:
        """Return the report in the form that `--json` prints."""
        return {"schema": _SCHEMA, "ok": self.ok, "checks": [asdict(check) for check in self.checks]}

    def __repr__(self) -> str:
        width = max((len(check.name) for check in self.checks), default=0)
        lines = []
        for check in self.checks:
            verdict = check.verdict.upper() if check.verdict == "fault" else check.verdict
            lead = f"{verdict:<8} {check.name:<{width}}  "
            lines += _wrap(check.message, lead)
            if check.fix:
                lines += _wrap(f"Fix: {check.fix}", " " * len(lead))
        verdicts = [check.verdict for check in self.checks]
        counts = [plural(verdicts.count(kind), kind) for kind in ("fault", "warning") if kind in verdicts]
        return "\n".join([*lines, "", f"Found {' and '.join(counts)}." if counts else "Nothing is wrong."])


def _wrap(text: str, lead: str) -> list[str]:
    # A command that is broken over two lines cannot be copied, so quoted ones stay whole.
    parts = text.split("`")
    parts[1::2] = [part.replace(" ", "\0") for part in parts[1::2]]
    wrapper = textwrap.TextWrapper(_WIDTH, lead, " " * len(lead), break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in wrapper.wrap("`".join(parts))]
