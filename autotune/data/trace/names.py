"""Tells from a column's name what a trace holds in it, and in which unit."""

import re

SECONDS = {
    "ns|nanos|nanosec(ond)?s?": 1e-9,
    "us|µs|μs|micros|microsec(ond)?s?": 1e-6,
    "ms|msec|millis|millisec(ond)?s?": 1e-3,
    "s|secs?|seconds?": 1.0,
    "m|mins?|minutes?": 60.0,
    "h|hrs?|hours?": 3600.0,
    "d|days?": 86_400.0,
}
TIME = re.compile(r"time|arriv|stamp|^(ts?|epoch|offset|minute|hour|second)s?\b|\b(date|day|at)\b")
SURE_TIME = re.compile(r"arriv|stamp")
GAP = re.compile(
    r"inter ?arriv|\b(gaps?|iat|deltas?|dt|intervals?|between)\b|since (the )?(prev|last)"
)
DURATION = re.compile(
    r"latency|duration|timeout|runtime|uptime|to first"
    r"|\b(took|taken|spent|ttf[tb]|tpot|rtt|p\d\d)\b"
    r"|(response|resp|request|req|service|process(ing)?|exec(ution)?|wait(ing)?|queue|compute|total"
    r"|infer(ence)?|upstream|connect|cpu|gpu|load|elapsed) ?time"
)
RATE = re.compile(
    r"\b([rqt]p[smh]|throughput)\b|\brate of\b|^((req(uest)?s?|arrivals?|query|traffic) )?rate$"
    r"|\b(req(uest)?s?|queries|calls|hits|ops|inferences|arrivals) per (s|sec|m|min|h)"
)
COUNT = re.compile(
    r"^((num|number of|n|total|sum) )?(req(uest)?s?|count|hits|calls|queries|invocations|arrivals)"
    r"( count)?$|^increase |^doc count$"
)
COUNTER = re.compile(r"\b(total|counter|cumulative)\b|^nv inference (count|request success)")
LABEL = re.compile(r"\b(id|no|index|row|status|code|port|bytes|size|tokens?|length|len|version)\b")
LENGTH = r"(num )?({}) ?(tokens?|length|len)"
PROMPT = re.compile(LENGTH.format("context|prompt|input|request|prefill"))
OUTPUT = re.compile(LENGTH.format("generated|output|completion|response|decode"))


def words(name: str) -> str:
    """Return a name as lower-case words, so that ResponseTime and response_time are alike."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(r"/ ?(?=(s|sec|second|m|min|minute|h|hour)\b)", " per ", spaced)
    spaced = re.sub(r"\bi?rate ?\(", "rate of ", spaced)  # as Prometheus writes it
    return " ".join(re.findall(r"[^\W_]+", spaced))


def unit_s(name: str) -> float | None:
    """Return the seconds in the unit that a name ends in, as in arrival_ms or 'time (s)'."""
    last = re.sub(r" of (the )?(day|week|hour)$", "", words(name)).rpartition(" ")[2]
    return next((s for unit, s in SECONDS.items() if re.fullmatch(unit, last)), None)


def per_s(name: str) -> float:
    """Return the seconds that a rate of this name is for: 60 for rpm, or for 'requests/min'."""
    if found := re.search(r"\bper (\w+)|\b[rqt]p([mh])\b", words(name)):
        return unit_s(found[1] or found[2]) or 1.0
    return 1.0


def is_unit(cell: str) -> bool:
    text = words(cell)
    is_time_unit = " " not in text and unit_s(cell) is not None
    return is_time_unit or text == "utc" or bool(re.fullmatch(r"(\w+ )?per \w+", text))


def is_known(name: str) -> bool:
    """Say whether a name is that of a column of times, gaps or rates."""
    text = words(name)
    is_time = TIME.search(text) and not DURATION.search(text)
    return bool(is_time or GAP.search(text) or RATE.search(text))
