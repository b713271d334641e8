"""Finds known causes in a server's messages, so that no other package branches on their words."""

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
KILLED, UNHEALTHY = "was killed, as happens when memory runs out", "not healthy"
PATTERNS: dict[Cause, str] = {
    "disk_full": "No space left on device|Disk quota exceeded",
    "killed": KILLED,
    "port_taken": "(?i)already (in use|allocated)|couldn't bind",
    "dead": f"{UNHEALTHY}|cannot connect",
    "unauthorized": "^HTTP 40[13]",
    "not_found": "^HTTP 404",
    "missing_model": "(?i)model.* is not (ready|found)|unknown model|not available",
    "cut_answer": "ignore_eos",
}


def causes_in(words: str) -> list[Cause]:
    """List the known causes that a server's or a build's message shows, the gravest first."""
    return [cause for cause, pattern in PATTERNS.items() if re.search(pattern, words)]
