"""One line of the doctor's report."""

from typing import Literal, NamedTuple


class DiagnosticResult(NamedTuple):
    level: Literal["ok", "warning", "problem"]  # a problem prevents operation; a warning degrades it
    subject: str
    text: str
    fix: str = ""
