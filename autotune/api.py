"""The Python API. `autotune` itself has its names, and they are only ever added to."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import pandas as pd

from autotune.errors import AutotuneError
from autotune.ops.home import Home, find_home
from autotune.records.run import Run
from autotune.records.trial import Trial
from autotune.report.records import records
from autotune.study.reader import read_study
from autotune.study.spec import StudyFile
from autotune.tuning.progress import Progress
from autotune.workflows.export import ExportOptions, TrialChoice, export
from autotune.workflows.report import report
from autotune.workflows.tune import RunOptions, tune

Where = str | PathLike[str]


@dataclass(frozen=True)
class Result:
    """A run in the store. Get one from `Study.run` or `load_result`."""

    _run: Run = field(repr=False)
    _home: Home = field(repr=False)

    def __repr__(self) -> str:
        return f"<Result of {self._run.study!r}, run {self.run}>"

    @property
    def run(self) -> int:
        return self._run.run

    @property
    def conditions(self) -> dict[str, Any]:
        return self._run.conditions.model_dump(mode="json")

    @property
    def warnings(self) -> list[str]:
        return list(self._run.warnings)

    def front(self) -> pd.DataFrame:
        """The winner first. Empty when no config meets the study."""
        return self._frame(self._run.front)

    def trials(self) -> pd.DataFrame:
        """Trial 0 is the baseline."""
        with self._home.store() as store:
            return self._frame(store.trials(self._run))

    def export(self, repository: Where, *, trial: int | None = None, verify: bool = True) -> Path:
        """Writes the winner, or another trial, and returns its folder."""
        choice = TrialChoice(self.run, None if trial is None else int(trial))
        done = export(
            self._run.study, Path(repository), self._home, choice, ExportOptions(verify=verify)
        )
        for words in done.warnings:
            warnings.warn(words, stacklevel=2)
        return done.folder

    def report(self, path: Where) -> Path:
        try:
            return report(self._run.study, self.run, Path(path), self._home)[1]
        except OSError as error:
            raise AutotuneError.of(error) from None

    def _frame(self, trials: Sequence[Trial]) -> pd.DataFrame:
        columns, rows = records(self._run, trials)
        figures = (
            c
            for c in columns
            if re.search(r"_(ms|mb|s|rps|low|high|score|delta)$|_per_m|joules", c)
        )
        return pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(figures, float))


@dataclass(frozen=True)
class Study:
    """Get one from `load_study`."""

    _file: StudyFile = field(repr=False)

    @property
    def name(self) -> str:
        return self._file.study.name

    def run(self, *, store: Where | None = None, fresh: bool = False) -> Result:
        """Tunes, or carries on an unfinished run, and prints nothing."""
        home = find_home(fspath(store) if store else None)
        return Result(tune(self._file, home, Progress(), RunOptions(fresh)), home)


def load_study(path: Where, overrides: Sequence[str] = ()) -> Study:
    """Each override is KEY=VALUE, as for --set."""
    return Study(read_study(Path(path), [overrides] if isinstance(overrides, str) else overrides))


def load_result(name: str, *, run: int | None = None, store: Where | None = None) -> Result:
    """By default the study's latest finished run."""
    home = find_home(fspath(store) if store else None)
    with home.store() as opened:
        return Result(opened.find(name, run), home)
