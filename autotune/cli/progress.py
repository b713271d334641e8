"""A run's progress: live on a terminal, and plain log lines elsewhere."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.live import Live

from autotune.cli.output import console
from autotune.ops.progress import Status
from autotune.records.trial import Trial
from autotune.report.text import change, facts, figure, plain


def _clock(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"


def _rate(trial: Trial) -> str:
    if trial.throughput_rps:
        return f"{figure(trial.throughput_rps)} requests/s confirmed"
    return f"limit about {figure(trial.limit_rps)} requests/s"


def _name(trial: Trial) -> str:
    if trial.trial < 0:
        return f"the deployed model ({trial.config})"
    return f"trial {trial.trial}{'' if trial.trial else ', the baseline'} ({trial.config})"


def _outcome(trial: Trial) -> str:
    if not trial.feasible:
        return f"{_name(trial)}: infeasible: {' '.join(str(trial.reason).split())[:300]}"
    quality = trial.quality
    delta = "" if quality.delta is None else f", {quality.metric} {change(quality.delta)}"
    return f"{_name(trial)}: {_rate(trial)}{delta}"


class ConsoleProgress:
    def __init__(self, live: Live | None) -> None:
        self._live = live
        self._console = live.console if live else console(stderr=True)
        self._last: object = None

    def show(self, status: Status) -> None:
        trial, best = status.trial, status.best
        if self._live:
            rows = {
                "now": f"{_name(trial)}: {status.activity}" if trial else status.activity,
                "best": f"{_name(best)}: {_rate(best)}" if best else "none yet",
                "time left": f"at most {_clock(status.seconds_left or 0)}",
            }
            self._live.update(facts(rows), refresh=True)
        elif trial is None:
            self.note(status.activity)
        elif trial is not self._last:
            doing = {"measured": "confirming", "confirmed": "probing again"}[trial.status]
            self.note(f"{_name(trial)}: {doing if trial.probes else 'measuring'}")
        self._last = trial

    def ended(self, status: Status) -> None:
        assert status.trial is not None
        words = _outcome(status.trial)
        if status.seconds_left is None:
            words += f"; by {status.trial.worker}"
        elif not self._live:
            best = f"trial {status.best.trial}" if status.best else "none"
            words += f"; best so far: {best}; at most {_clock(status.seconds_left)} left"
        self.note(words)

    def note(self, words: str) -> None:
        stamp = "" if self._live else time.strftime("%H:%M:%S ")
        self._console.print(plain(stamp + words), soft_wrap=True)


@contextmanager
def console_progress() -> Iterator[ConsoleProgress]:
    errors = console(stderr=True)
    if not errors.is_interactive:
        yield ConsoleProgress(None)
        return
    with Live(console=errors, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield ConsoleProgress(live)
