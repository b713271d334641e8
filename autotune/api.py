"""The Python API. The package `autotune` exports these names, and they are only ever added to."""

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
from autotune.records import Run, Trial
from autotune.report.records import records
from autotune.study.reader import read_study
from autotune.study.spec import StudyFile
from autotune.tuning.progress import Progress
from autotune.workflows.export import ExportOptions, TrialChoice, export
from autotune.workflows.report import report
from autotune.workflows.tune import RunOptions, tune

Where = str | PathLike[str]
FLOAT_COLUMN = re.compile(r"_(ms|mb|s|rps|low|high|score|delta)$|_per_m|joules")


@dataclass(frozen=True)
class Result:
    """One run of a study, from the store. Get one from `Study.run` or `load_result`."""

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
        """Return the Pareto front, the winner first. It is empty if no config meets the study."""
        return self._frame(self._run.front)

    def trials(self) -> pd.DataFrame:
        """Return every trial of the run, one to a row. Trial 0 is the baseline."""
        with self._home.store() as store:
            return self._frame(store.trials(self._run))

    def export(self, repository: Where, *, trial: int | None = None, verify: bool = True) -> Path:
        """Write the winner, or another trial, into a model repository, and return its folder."""
        choice = TrialChoice(self.run, None if trial is None else int(trial))
        options = ExportOptions(verify=verify)
        done = export(self._run.study, Path(repository), self._home, choice, options)
        for words in done.warnings:
            warnings.warn(words, stacklevel=2)
        return done.folder

    def report(self, path: Where) -> Path:
        """Write the run as one HTML page, and return its path."""
        try:
            return report(self._run.study, self.run, Path(path), self._home)[1]
        except OSError as error:
            raise AutotuneError.of(error) from None

    def _frame(self, trials: Sequence[Trial]) -> pd.DataFrame:
        columns, rows = records(self._run, trials)
        figures = filter(FLOAT_COLUMN.search, columns)
        return pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(figures, float))


@dataclass(frozen=True)
class Study:
    """A study that has been read and can be run. Get one from `load_study`."""

    _file: StudyFile = field(repr=False)

    @property
    def name(self) -> str:
        return self._file.study.name

    def run(self, *, store: Where | None = None, fresh: bool = False) -> Result:
        """Tune the model, or carry on an unfinished run. Nothing is printed."""
        home = find_home(fspath(store) if store else None)
        return Result(tune(self._file, home, Progress(), RunOptions(fresh)), home)


def load_study(path: Where, overrides: Sequence[str] = ()) -> Study:
    """Read a study's YAML file. Each override is KEY=VALUE, as for --set."""
    return Study(read_study(Path(path), [overrides] if isinstance(overrides, str) else overrides))


def load_result(name: str, *, run: int | None = None, store: Where | None = None) -> Result:
    """Load a run of the named study from the store, by default its latest finished one."""
    home = find_home(fspath(store) if store else None)
    with home.store() as opened:
        return Result(opened.find(name, run), home)
