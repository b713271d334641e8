"""Gets a deployment's answers to rows. Those that took time are kept, so that a kill loses none."""

import contextlib
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from uuid import uuid4

import numpy as np

from autotune.data.rows import Rows
from autotune.load.payloads import OnDemand
from autotune.load.sequences import steps
from autotune.load.transport import Payloads
from autotune.log import LIVE_ONLY, activity, log
from autotune.measure.session import Session
from autotune.serving.server import RequestRefused

ROWS_AT_ONCE, ROWS_FOR_EACH_IN_FLIGHT = 64, 16
KEPT_S = 24 * 3600  # older answers are not used: what the model depends on may have changed
TOLD_EVERY_S = 10


@contextlib.contextmanager
def kept_if_killed(folder: Path | None, fresh: bool) -> Iterator[None]:
    """Remove the kept answers once the block has ended or failed, so that each run scores anew."""

    def remove() -> None:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)

    if fresh:
        remove()
    try:
        yield
    except Exception:
        remove()
        raise
    remove()


def ask(
    session: Session, model: str, rows: Rows, chosen: Sequence[int], concurrency: list[int]
) -> list[bytes]:
    """Send the chosen rows and return raw answers. Rows beyond `concurrency` use its last value."""
    encode = session.load.wire.encode
    payloads: Payloads = OnDemand(len(chosen), lambda at: encode(model, rows.request(chosen[at])))
    if rows.sequences is not None:
        numbers = rows.sequences[list(chosen)]
        anew = (np.diff(numbers, prepend=-1) != 0) | (np.diff(chosen, prepend=0) != 1)
        payloads = steps(payloads, np.cumsum(anew))
    levels = concurrency + concurrency[-1:] * (len(chosen) - len(concurrency))
    try:
        return session.answers(payloads, levels)
    except RequestRefused as refusal:
        refusal.row = chosen[refusal.row or 0]
        refusal.place = rows.place(refusal.row)
        raise


@dataclass(frozen=True)
class Asker:
    """Sends one set's rows to a deployment, `level` at a time."""

    session: Session
    model: str
    rows: Rows
    level: int
    kept: Path | None = None  # the folder for this variant's answers to this set

    def blocks(
        self, wanted: range, stops: Sequence[int] = ()
    ) -> Iterator[tuple[range, list[bytes]]]:
        """Yield some of the rows at a time, with their raw answers, which take many times the
        memory of the numbers in them. A block ends at each of `stops`, and splits no sequence."""
        step, starts = max(ROWS_AT_ONCE, ROWS_FOR_EACH_IN_FLIGHT * self.level), self.rows.starts()
        cuts = np.append(starts, len(self.rows))[np.searchsorted(starts, wanted[::step])].tolist()
        ends = sorted(n for n in {*cuts, *stops, wanted.stop} if wanted.start <= n <= wanted.stop)
        told_at, what = self.session.clock.now(), f"{wanted.stop:,} rows of {self.rows.source}"
        activity.debug("scoring %s", what)
        for start, end in pairwise(ends):
            yield (block := range(start, end)), self._answers(block)
            activity.debug("scored %s of %s", f"{end:,}", what, extra=LIVE_ONLY)
            if (now := self.session.clock.now()) > told_at + TOLD_EVERY_S and end < wanted.stop:
                log.info("%s: scored %s of %s", self.session.config.label, f"{end:,}", what)
                told_at = now

    def _answers(self, block: range) -> list[bytes]:
        if self.kept is None:
            return ask(self.session, self.model, self.rows, block, [self.level])
        path = self.kept / f"{block.start}-{block.stop}"
        with contextlib.suppress(OSError, ValueError, EOFError), path.open("rb") as file:
            if time.time() - path.stat().st_mtime < KEPT_S:
                ends, data = np.load(file), file.read()
                if ends[-1] == len(data):
                    return [data[start:end] for start, end in pairwise(ends)]
        answers = ask(self.session, self.model, self.rows, block, [self.level])
        with contextlib.suppress(OSError):  # with no room to keep them, the run goes on
            self.kept.mkdir(parents=True, exist_ok=True)
            with (partial := self.kept / uuid4().hex).open("wb") as file:
                np.save(file, np.cumsum([0, *map(len, answers)]))
                file.writelines(answers)
            partial.replace(path)
        return answers
