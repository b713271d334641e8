"""Holds each variant's answers so far, checked and made ready for a metric."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from autotune.data.rows import Rows
from autotune.load.generating import LOGPROBS, TOP_LOGPROBS
from autotune.measure.session import Session
from autotune.model.signature import Tensor
from autotune.model.source import Model
from autotune.quality.embeddings import pooled
from autotune.quality.evaluation import Evaluation
from autotune.quality.outputs import (
    Answers,
    BadOutputs,
    Outputs,
    gather,
    has_batch_axis,
    without_batch_axis,
)
from autotune.quality.spool import Spool
from autotune.records import Config, Failure
from autotune.serving.server import ConfigFailed, RequestRefused


@dataclass
class Sheet:
    """One variant's answers to the first rows, and to the documents or the second texts."""

    config: Config
    kept: Path | None = None  # where its raw answers are kept until the run ends
    rows: Spool = field(default_factory=Spool)
    corpus: Spool = field(default_factory=Spool)
    seconds: float = 0.0


class Sheets:
    """Holds the sheet of each variant of one model. The first is the baseline's."""

    def __init__(self, model: Model, rows: Rows, evaluation: Evaluation | None) -> None:
        self.model, self.rows, self._evaluation = model.name, rows, evaluation
        self.varying: Collection[str] = ()  # outputs that need not have the baseline's shapes
        self._pooling = evaluation and evaluation.spec.pooling
        self._judged = evaluation.output if evaluation else ""
        self._absent: Outputs = {}  # what stands for each output that a server may leave out
        self._declared = [
            replace(t, shape=(-1, -1)) if self._pooling and t.name == self._judged else t
            for t in model.outputs
        ]
        if TOP_LOGPROBS in rows.columns and evaluation and evaluation.of_texts:
            self._declared.append(Tensor(LOGPROBS, "BYTES", (1,)))
            self._absent = {LOGPROBS: np.array([b""], object)}
        self._sheets: dict[object, Sheet] = {}
        self.baseline: Sheet | None = None

    def find(self, config: Config) -> Sheet | None:
        return self._sheets.get(config.answers)

    def anew(self, config: Config, kept: Path | None = None) -> Sheet:
        """Begin a variant's sheet, in the place of any that a failure left unfinished."""
        sheet = self._sheets[config.answers] = Sheet(config, kept)
        self.baseline = self.baseline or sheet
        return sheet

    def requests(self, count: int) -> int:
        """Return how many requests it takes to score so many rows."""
        corpus = self._evaluation and self._evaluation.corpus
        return count * (2 if self.rows.paired else 1) + len(corpus or ())

    def due(self, sheet: Sheet, count: int) -> Iterator[tuple[str, Rows, Spool, int]]:
        """Yield each set that scoring so many rows takes: with a name, a spool and a count."""
        if self._evaluation and (corpus := self._evaluation.corpus):
            yield "corpus", corpus, sheet.corpus, len(corpus)
        elif self.rows.paired:
            yield "second", self.rows.second, sheet.corpus, count
        yield "rows", self.rows, sheet.rows, count

    def answers(self, sheet: Sheet) -> Answers:
        corpus = self._plain(sheet.corpus.outputs).get(self._judged)
        return Answers(self._plain(sheet.rows.outputs), corpus)

    def read(
        self,
        session: Session,
        chosen: Sequence[int],
        raw: list[bytes],
        failure: Failure = "quality",
    ) -> Answers:
        """Return answers to some of the rows, which belong on no sheet."""
        spool = Spool()
        for start in range(0, len(raw), 256):
            part = slice(start, start + 256)
            spool.add(self.gathered(session, self.rows, chosen[part], raw[part], failure=failure))
        return Answers(self._plain(spool.outputs))

    def _plain(self, outputs: Outputs) -> Outputs:
        """Drop the batch axis of each output, where all of the baseline's rows have one."""
        known = (self.baseline.rows.outputs if self.baseline else {}) or outputs
        batches = {
            t.name for t in self._declared if t.name in known and has_batch_axis(known[t.name], t)
        }
        return {
            n: without_batch_axis(rows) if n in batches else rows for n, rows in outputs.items()
        }

    def gathered(
        self,
        session: Session,
        rows: Rows,
        chosen: Sequence[int],
        raw: list[bytes],
        sheet: Sheet | None = None,
        failure: Failure = "quality",
    ) -> Outputs:
        """Decode, pool and check the answers to the chosen rows of a set, or raise ConfigFailed."""
        first, is_scored = self.baseline, rows is self.rows
        is_first = first is None or sheet is first or not first.rows.count
        declared = [t for t in self._declared if is_scored or t.name == self._judged]
        reference = None
        if first and not is_first and isinstance(chosen, range):
            known = (first.rows if is_scored else first.corpus).outputs
            reference = {name: own[chosen.start :] for name, own in known.items()}
        try:
            decoded = [self._absent | session.load.wire.decode(answer) for answer in raw]
            for row, answer in zip(chosen, decoded, strict=True):
                if self._pooling and self._judged in answer:
                    tokens = answer[self._judged]
                    answer[self._judged] = pooled(tokens, rows.request(row), self._pooling)
            return gather(decoded, declared, reference, self.varying)
        except (BadOutputs, ValueError) as error:
            if isinstance(error, BadOutputs) and error.row is not None and is_first:
                refusal = RequestRefused(failure, str(error))
                refusal.row = chosen[error.row]
                refusal.place = rows.place(refusal.row)
                raise refusal from None
            when = "when batched, " if failure == "batching" else ""
            raise ConfigFailed(failure, f"{when}{error}") from None
