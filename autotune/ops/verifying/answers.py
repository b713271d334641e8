"""Checks that a served model gives the answers that were recorded when it was scored."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autotune.errors import BadInput
from autotune.export.manifest import Manifest
from autotune.measure.examples import Tensors, ask_each, differing_output, unpacked
from autotune.model.files import sha256
from autotune.model.source import EXAMPLES
from autotune.records import MEASURE
from autotune.records.verification import Check
from autotune.serving.server import ConfigFailed, Deployment

ROUNDING = 1e-3  # a larger difference passes up to the tolerance, but is pointed out


@dataclass(frozen=True)
class Examples:
    """The requests that an export holds for one model, with its answers if it repeats them."""

    model: str
    requests: list[Tensors]
    sequences: list[int] | None
    answers: list[Tensors] | None

    def ask(self, deployment: Deployment, model: str | None = None) -> list[Tensors]:
        """Send the requests one at a time, to their own model or another, or raise ConfigFailed."""
        name, patience_s = model or self.model, deployment.patience_s
        try:
            return ask_each(deployment, name, self.requests, self.sequences, patience_s)
        except ValueError as error:
            raise ConfigFailed("crash", f"its answer cannot be read: {error}") from None


def exported_examples(folder: Path, manifest: Manifest) -> list[Examples]:
    """Return an export's examples, its own model's first. A file that has changed gives none."""
    path = folder / EXAMPLES
    if not path.is_file() or sha256(path) != manifest.files.get(EXAMPLES):
        return []
    try:
        return [
            Examples(
                each["model"],
                list(map(unpacked, each["requests"])),
                each["sequences"],
                each["answers"] and list(map(unpacked, each["answers"])),
            )
            for each in json.loads(path.read_text())
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise BadInput(path, f"it is damaged: {error}", "export the model again") from None


def distance(answer: Tensors, right: Tensors) -> float:
    """Return the largest difference in a floating-point output, as a share of its right norm."""
    shares = [0.0]
    for name, theirs in right.items():
        ours = answer.get(name)
        if ours is not None and ours.shape == theirs.shape and theirs.dtype.kind == "f":
            a, b = (np.nan_to_num(x.astype(float), posinf=0, neginf=0) for x in (ours, theirs))
            if norm := np.linalg.norm(b):
                shares.append(float(np.linalg.norm(a - b) / norm))
    return max(shares)


def share_words(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{share:.1%}"


def check_answers(examples: Sequence[Examples], deployment: Deployment) -> Check:
    sent, wrong, farthest, faults = 0, 0, 0.0, dict[str, None]()
    for own in examples:
        try:
            answers = _best_of_two(own, deployment)
        except ConfigFailed as error:
            words = f"{own.model} fails a request that it answered when it was scored: {error}"
            return Check(name="answers", outcome="differs", words=words)
        for answer, right in zip(answers, own.answers or (), strict=False):
            sent, farthest = sent + 1, max(farthest, distance(answer, right))
            if output := differing_output(answer, right):
                wrong += 1
                faults[f"'{output}' of {own.model}"] = None
    if not sent:
        words = "it answers; but its answers varied when it was scored, so none were recorded"
        return Check(name="answers", outcome="unchecked", words=words)
    figures = {"examples": sent, "differing": wrong, "largest_difference": round(farthest, 6)}
    by = f", by up to {share_words(farthest)}" if farthest > ROUNDING else ""
    if wrong:
        words = f"{wrong} of {sent} examples get another answer{by}, in {' and '.join(faults)}"
        return Check(name="answers", outcome="differs", words=words, figures=figures)
    words = f"all {sent} examples get the answers that were recorded"
    if by:
        words += f", to within {share_words(farthest)} ({MEASURE.example_tolerance:.0%} is allowed)"
    return Check(name="answers", outcome="ok", words=words, figures=figures)


def _best_of_two(own: Examples, deployment: Deployment) -> list[Tensors]:
    """Ask again if an answer differs, since a batch shared with other traffic can sway it."""
    answers = own.ask(deployment)
    if not own.answers or not any(map(differing_output, answers, own.answers)):
        return answers
    tries = zip(answers, own.ask(deployment), own.answers, strict=True)
    return [second if differing_output(first, right) else first for first, second, right in tries]
