"""A run's progress: live on a terminal, and plain log lines elsewhere."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.live import Live
from rich.logging import RichHandler

from autotune.cli.output import console
from autotune.log import activity, log
from autotune.records import DEPLOYED, Trial
from autotune.report.text import change, facts, figure, printable
from autotune.tuning.progress import Progress, Status

LIMIT_WORDS = (
    "each trial finds a config's limit, the most traffic that it can carry; the best configs are "
    "then confirmed at a safe rate below it, which is their throughput"
)


def _clock(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"


def _rate(trial: Trial) -> str:
    if trial.throughput_rps:
        return f"{figure(trial.throughput_rps)} requests/s confirmed"
    return f"limit about {figure(trial.limit_rps)} requests/s"


def _time_words(left_s: float) -> str:
    if left_s < 0:
        return f"{_clock(-left_s)} past the budget, to confirm its results"
    return f"{_clock(left_s)} of the budget left"


def _name(trial: Trial) -> str:
    if trial.trial == DEPLOYED:
        return f"the deployed model ({trial.config})"
    return f"trial {trial.trial}{', the baseline' if trial.is_baseline else ''} ({trial.config})"


def _outcome(trial: Trial) -> str:
    if not trial.feasible:
        return f"{_name(trial)}: infeasible: {' '.join(str(trial.reason).split())[:300]}"
    quality = trial.quality
    delta = "" if quality.delta is None else f", {quality.metric} {change(quality.delta)}"
    return f"{_name(trial)}: {_rate(trial)}{delta}"


class ConsoleProgress(Progress, logging.Handler):
    """Shows the current trial, and what the `activity` logger says is being done to it."""

    def __init__(self, live: Live | None, lines: logging.Handler) -> None:
        super().__init__()
        self._live, self._lines = live, lines
        self._status, self._at = Status(None, None, None), time.monotonic()
        self._has_begun = False

    def emit(self, record: logging.LogRecord) -> None:
        trial, best, left_s = self._status.trial, self._status.best, self._status.seconds_left
        if self._live:
            doing = record.getMessage()
            rows = {"now": f"{_name(trial)}: {doing}" if trial else doing}
            rows["best"] = f"{_name(best)}: {_rate(best)}" if best else "none yet"
            if left_s is not None:
                rows["time"] = _time_words(left_s + self._at - time.monotonic())
            self._live.update(facts(rows), refresh=True)
        elif trial is None and not hasattr(record, "live_only"):
            self._lines.emit(record)

    def began(self, status: Status) -> None:
        self._status, self._at = status, time.monotonic()
        if status.trial and not self._has_begun:
            self._has_begun = True
            log.info("%s", LIMIT_WORDS)
        if status.trial and not (self._live or status.comparing):
            doing = "probing again" if status.trial.status == "confirmed" else "confirming"
            log.info("%s: %s", _name(status.trial), doing if status.trial.probes else "measuring")

    def ended(self, status: Status) -> None:
        assert status.trial is not None
        words = _outcome(status.trial)
        if status.comparing and status.trial.feasible:
            visit = status.trial.visits[-1]
            found = f"limit about {figure(visit.limit_rps)} requests/s in round {visit.round}"
            speed = status.trial.speed
            if speed and speed.readings_rps[-1] != visit.speed_rps:
                found = "timed again, to see whether the machine's speed drifts"
            words = f"{_name(status.trial)}: {found}"
        if status.seconds_left is None:
            words += f"; by {status.trial.worker}"
        elif not self._live:
            best = f"trial {status.best.trial}" if status.best else "none"
            words += f"; best so far: {best}; {_time_words(status.seconds_left)}"
        log.info("%s", words)


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@contextmanager
def console_progress(verbose: bool = False) -> Iterator[Progress]:
    """Show progress and notes on stderr during the block; with `verbose`, each decision too."""
    errors, live = console(stderr=True), None
    shown: logging.Handler = logging.StreamHandler(sys.stderr)
    shown.setFormatter(_Printable("%(asctime)s %(message)s", "%H:%M:%S"))
    with ExitStack() as stack:
        if errors.is_interactive:
            live = Live(console=errors, auto_refresh=False, transient=True, redirect_stdout=False)
            stack.enter_context(live)
            shown = RichHandler(
                console=errors, show_level=False, show_path=False, log_time_format="%X"
            )
            shown.setFormatter(_Printable())
        shown.setLevel(logging.DEBUG if verbose else logging.INFO)
        shown.addFilter(lambda record: record.name == log.name)
        progress = ConsoleProgress(live, shown)
        for logger, each in ((log, shown), (activity, progress)):
            logger.addHandler(each)
            stack.callback(logger.removeHandler, each)
        yield progress
