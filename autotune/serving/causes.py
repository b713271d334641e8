"""Reads a server's words. No other package does: they branch on the cause that is found here."""

import re
from typing import Literal

Cause = Literal[
    "disk_full",
    "killed",
    "port_taken",
    "dead",
    "missing_model",
    "unauthorized",
    "not_found",
    "cut_answer",
]
KILLED = "was killed, as happens when memory runs out"
PATTERNS: dict[Cause, str] = {
    "disk_full": "No space left on device|Disk quota exceeded",
    "killed": KILLED,
    "port_taken": "(?i)already (in use|allocated)|couldn't bind",
    "dead": "not healthy|cannot connect",
    "unauthorized": "^HTTP 40[13]",
    "not_found": "^HTTP 404",
    "missing_model": "(?i)model.* is not (ready|found)|unknown model|not available",
    "cut_answer": "ignore_eos",
}


def causes_in(words: str) -> list[Cause]:
    """List the known causes that a server's or a build's words show, the gravest first."""
    return [cause for cause, pattern in PATTERNS.items() if re.search(pattern, words)]
