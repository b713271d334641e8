"""Takes one model through the GPU benchmark: build, tune, report, export, replay and bare loop."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from scripts.benchmarks import gpu_studies
from scripts.benchmarks.gpu_commands import Commands, StepFailed
from scripts.benchmarks.gpu_deadline import REPLAY_S, Slot, budget_minutes

REPLAY_SEED = 7  # a run draws its own schedules from seeds of a million and more


@dataclass
class Outcome:
    """What is known of one model so far. Each step has its JSON, or the reason that it failed."""

    steps: dict[str, dict] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    study: dict | None = None

    @property
    def trials(self) -> list[dict]:
        """Return the trials that were stored, whether or not the run finished."""
        return self.steps.get("trials", {}).get("trials", [])

    @property
    def baseline(self) -> dict | None:
        """Return the trial of the model as it was given."""
        stored = next((trial for trial in self.trials if trial["trial"] == 0), None)
        return self.steps.get("run", {}).get("baseline") or stored

    @property
    def winner(self) -> dict | None:
        """Return the run's winner, or the trial with the highest limit if it did not finish."""
        if "run" in self.steps:
            return next(iter(self.steps["run"]["front"]), None)
        feasible = [trial for trial in self.trials if trial["status"] != "infeasible"]
        return max(feasible, key=lambda trial: trial["limit_rps"] or 0, default=None)


@dataclass(frozen=True)
class Job:
    """One model's benchmark. `publish` writes the results so far, and follows every step."""

    model: str
    device: str
    banking77: Path
    work: Path
    output: Path
    commands: Commands
    outcome: Outcome
    publish: Callable[[], None]

    def complete(self, slot: Slot) -> None:
        """Do each step that the earlier ones leave possible."""
        built = self._step(
            "build",
            lambda: self.commands.torch(
                slot.stop_study_at, "build", banking77=self.banking77, **self._place()
            ),
        )
        if built is None:
            return
        minutes = budget_minutes(time.monotonic(), slot, built["startup_s"])
        self.outcome.study = gpu_studies.study(self.model, self.device, minutes)
        study = gpu_studies.write_study(self.work, self.outcome.study)
        result = self._autotune("run", slot.stop_study_at, study)
        stop_at = slot.stop_commands_at
        # A run that did not finish is found only by its number.
        runs = [result] if result else (self._autotune("list", stop_at) or {}).get("runs", [])
        numbers = [run["run"] for run in runs if run["study"] == self.model]
        if not numbers:
            self.commands.note(f"{self.model}: no stored run was found to report")
            return
        run = ("--run", numbers[-1])
        self._autotune("trials", stop_at, self.model, *run)
        self._autotune(
            "report", stop_at, self.model, *run, "-o", self.output / f"{self.model}.html"
        )
        winner = self.outcome.winner
        if winner and winner["status"] == "confirmed":
            self._check_winner(winner, study, (*run, "--trial", winner["trial"]), stop_at)
        elif result:
            self.outcome.failures["run"] = "no config met the study"

    def _check_winner(self, winner: dict, study: Path, trial: tuple, stop_at: float) -> None:
        self._autotune("export", stop_at, self.model, self.work / "exported", *trial)
        replay = ("--rate", winner["throughput_rps"], "--seconds", REPLAY_S, "--seed", REPLAY_SEED)
        self._autotune("measure", stop_at, study, *trial, *replay)
        stored = self.outcome.steps.get("run") or self.outcome.steps["trials"]
        gpu = stored["conditions"]["hardware"].get("gpu") or {}
        alike = {key: winner["config"][key] for key in ("precision", "provider")}
        alike["gpu"] = gpu.get("uuid")
        self._step("bare", lambda: self.commands.torch(stop_at, "bare", **alike, **self._place()))

    def _place(self) -> dict[str, object]:
        return {"model": self.model, "work": self.work, "device": self.device}

    def _autotune(self, command: str, stop_at: float, *arguments: object) -> dict | None:
        return self._step(command, lambda: self.commands.autotune(stop_at, command, *arguments))

    def _step(self, name: str, work: Callable[[], dict]) -> dict | None:
        """Do one step, and record its result or its failure. Return None if it failed."""
        self.commands.note(f"{self.model}: {name}")
        began = time.monotonic()
        try:
            self.outcome.steps[name] = work()
        except StepFailed as error:
            self.outcome.failures[name] = str(error)
            self.commands.note(f"{self.model}: {name} failed: {error}")
        except KeyboardInterrupt:
            self.outcome.failures[name] = "it was interrupted"
            raise
        finally:
            self.outcome.seconds[name] = round(time.monotonic() - began, 1)
            self.publish()
        return self.outcome.steps.get(name)
