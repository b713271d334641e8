"""Scores a variant through the server: row by row, and then with real batches forming."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from autotune.measure.answering import Asker, ask
from autotune.measure.session import Session
from autotune.measure.sheet import Sheet, Sheets
from autotune.quality.judge import Judge
from autotune.quality.movement import answer_alike, moved_outputs, movement, verdict_of
from autotune.quality.outputs import Answers
from autotune.quality.setup import settle
from autotune.quality.verdict import MetricFailed, more_rows_may_decide, surely_fails
from autotune.records import MEASURE, SEARCH, BatchedCheck, Config, Quality
from autotune.serving.server import ConfigFailed

ROUNDING_SHARE = 0.01  # of an output's norm; at one precision, rounding moves it by less
FEWEST_MORE_SHARE = 0.25  # fewer more rows than this are not worth two loads


class Scorer:
    """Scores variants against the first, the baseline. With no judge, it has a workload's rows."""

    def __init__(self, sheets: Sheets, judge: Judge | None, more_s: float = 0) -> None:
        self.sheets, self.judge, self._more_s = sheets, judge, more_s
        self.sheets.varying = judge.varying_outputs if judge else ()
        self.name, self.rows = sheets.model, sheets.rows
        self.first_rows = judge.first_rows if judge else len(self.rows)
        self._scores: dict[object, Quality] = {}

    def rehearse(self, session: Session, tried_rows: int) -> None:
        """Score the baseline for a few seconds, to find what does not fit. Rows with NaN are tried,
        not refused: some models take it as a missing value."""
        if odd := self.rows.not_finite()[:tried_rows]:
            self._answers_to(session, [*odd, *range(min(tried_rows, len(self.rows)))], 1)
        sheet, tried = self.sheets.anew(session.config), self.rows.cut(tried_rows)
        count = self.first_rows if self.judge else tried
        for _ in self._filling(session, sheet, count, [tried], MEASURE.rehearsal_s):
            pass
        if self.judge:
            done = min(sheet.rows.count, sheet.corpus.count if self.rows.paired else count)
            self._settle(session, self.sheets.answers(sheet).take(slice(done)))

    def seconds(self, session: Session) -> float:
        """Estimate how long `alone` takes, by timing ever more rows. The first are not timed, since
        first calls are slow. With few rows, the answer is not worth its cost, and is 0."""
        level, starts = self._level(session), np.append(self.rows.starts(), len(self.rows))
        count, taken_s, requests = level, 0.0, self.sheets.requests(self.first_rows)
        most = min(requests / 8, len(self.rows))
        while taken_s < SEARCH.scoring_sample_s and (count := 2 * count) <= most:
            rows, began = range(starts[np.searchsorted(starts, count)]), session.clock.now()
            self._answers_to(session, rows, level)
            each_s = (session.clock.now() - began) / len(rows)
            taken_s = 0 if count == 2 * level else each_s * len(rows)
        return each_s * requests if taken_s else 0.0

    def _level(self, session: Session) -> int:
        """Return how many rows are in flight while a variant is scored."""
        config = session.config
        if not session.load.traits.scored_under_load:
            return session.saturating_concurrency if config.most_merged == 1 else 1
        slots = config.batch_rows * config.instance_count
        return max(1, min(slots, MEASURE.most_scored_at_once, len(self.rows) // 2))

    def alone(self, session: Session, kept: Path | None = None) -> Quality:
        """Score a variant with no requests merging, so that anyone can repeat the score. A model
        with the trait `scored_under_load` is scored under concurrent load instead."""
        sheet = self.sheets.anew(session.config, kept)
        is_first, judge, level = sheet is self.sheets.baseline, self.judge, self._level(session)
        is_loaded = session.load.traits.scored_under_load
        metrics = (judge.metric, *judge.report) if judge and is_first and is_loaded else ()
        found = self.further(session, self.first_rows)
        if any(metric.against_baseline for metric in metrics):
            self._find_floor(session, sheet, max(1, level // MEASURE.rescoring_load_divisor))
            found = self.further(session, self.first_rows)
        if is_loaded:
            return found.but(batched=_as_batched(found, level, found.rows or len(self.rows)))
        return found

    def _find_floor(self, session: Session, baseline: Sheet, level: int) -> None:
        """Have the baseline answer again under a lighter load, to learn how far it differs from
        itself. If its first answers are all but the same, it is taken not to differ at all, which
        can only make a verdict stricter."""
        assert self.judge
        rows = range(self.first_rows)
        few = rows[: self.rows.cut(math.ceil(MEASURE.rescored_share * len(rows)))]
        raw = ask(session, self.name, self.rows, few, [level])
        if self.judge.repeats(self.sheets.read(session, few, raw), self.sheets.answers(baseline)):
            return
        if rest := rows[len(few) :]:
            raw += ask(session, self.name, self.rows, rest, [level])
        self.judge = self.judge.held_to(self.sheets.read(session, rows, raw))

    def further(self, session: Session, count: int) -> Quality:
        """Go on scoring a variant up to so many rows, unless it surely fails before."""
        sheet = self.sheets.find(session.config)
        assert sheet
        is_first = sheet is self.sheets.baseline
        early = MEASURE.early_fail_rows if self.judge and not is_first else ()
        if early and session.load.traits.scored_under_load:
            early += MEASURE.early_fail_prompts
        looks = {self.rows.cut(n) for n in early if n <= count / 2} - {count}
        for done in self._filling(session, sheet, count, sorted(looks)):
            with contextlib.suppress(MetricFailed):  # these rows may lack a class
                if done in looks and surely_fails(found := self._assessed(sheet)):
                    return found
        if self.judge is None:
            self._check_padding(sheet)
            return Quality()
        if is_first and not self.judge.scorings:
            self._settle(session, self.sheets.answers(sheet))
        try:
            found = self._scores[sheet.config.answers] = self._assessed(sheet)
        except MetricFailed as error:
            raise ConfigFailed("quality", str(error)) from None
        return found

    def _check_padding(self, sheet: Sheet) -> None:
        """Raise if a config that changes its requests' padding answers unlike the baseline. It is
        tried unasked, so it must be safe in a study that has no metric."""
        first, config = self.sheets.baseline, sheet.config
        if first is None or sheet is first or not any(p.repads for p in config.parts.values()):
            return
        ours, theirs = (self.sheets.answers(each).outputs for each in (sheet, first))
        is_exact = (config.precision, config.name) == (first.config.precision, first.config.name)
        for name, rows in ours.items():
            found = movement(rows, theirs[name])
            if verdict_of(found) == "fail" or (is_exact and (found.drift or 0) > ROUNDING_SHARE):
                raise ConfigFailed("quality", f"the output '{name}' depends on a request's padding")

    def extend_baseline(self, session: Session, count: int) -> None:
        assert self.sheets.baseline
        for _ in self._filling(session, self.sheets.baseline, count):
            pass

    def rows_wanted(self, config: Config, found: Quality) -> int | None:
        """Return how many rows in all might decide a variant that is undecided, as far as the set
        and the time have them."""
        sheet, first = self.sheets.find(config), self.sheets.baseline
        if not (sheet and first and self.judge and more_rows_may_decide(found)):
            return None
        count, total = sheet.rows.count, len(self.rows)
        wanted = max(2 * count, math.ceil(1.5 * (found.rows_to_decide or 0)))
        each_s = sheet.seconds / count + first.seconds / first.rows.count
        wanted = min(wanted, total, self.first_rows + int(self._more_s / each_s))
        is_worth_it = count < wanted >= min(total, (1 + FEWEST_MORE_SHARE) * count)
        return self.rows.cut(wanted) if is_worth_it and not self.judge.earlier else None

    def _filling(
        self,
        session: Session,
        sheet: Sheet,
        count: int,
        stops: Sequence[int] = (),
        most_s: float = math.inf,
    ) -> Iterator[int]:
        """Add answers to a sheet up to so many rows, and yield its count after each block. Each set
        of requests is given up after `most_s`."""
        for name, rows, spool, wanted in self.sheets.due(sheet, count):
            kept, began = sheet.kept and sheet.kept / name, session.clock.now()
            asker, before_s = (
                Asker(session, self.name, rows, self._level(session), kept),
                sheet.seconds,
            )
            for block, answers in asker.blocks(range(spool.count, wanted), stops):
                spool.add(self.sheets.gathered(session, rows, block, answers, sheet))
                sheet.seconds = before_s + session.clock.now() - began
                if spool is sheet.rows:
                    yield spool.count
                if sheet.seconds - before_s > most_s:
                    break

    def _settle(self, session: Session, baseline: Answers) -> None:
        assert self.judge
        moved = list[str]()
        if self.judge.other_outputs:
            rows = range(min(len(baseline), self.rows.cut(MEASURE.repeated_rows)))
            moved += moved_outputs(self._answers_to(session, rows, 1), baseline)
        self.judge = settle(self.judge, baseline, moved)
        self.sheets.varying = self.judge.varying_outputs

    def _assessed(self, sheet: Sheet, answers: Answers | None = None) -> Quality:
        """Judge a variant's answers, by default all that its sheet has."""
        judge, first = self.judge, self.sheets.baseline
        assert judge and first
        is_baseline = answers is None and sheet is first
        answers, baseline = answers or self.sheets.answers(sheet), self.sheets.answers(first)
        is_exact = is_baseline or (
            self._computes_alike(sheet.config, first.config, baseline)
            and answer_alike(answers, baseline, judge.read_outputs)
        )
        found = judge.assess(answers, baseline, is_exact)
        if len(answers) > self.first_rows:  # so that all variants' scores are of the same rows
            found = found.but(
                score=(self._scores[first.config.answers].score or 0) + (found.delta or 0)
            )
        return found

    def _computes_alike(self, config: Config, baseline: Config, answers: Answers) -> bool:
        """Say whether answers that equal the baseline's on some rows would do so on any: those of
        its own variant, or scores from the same weights at the same precision."""
        assert self.judge
        if self.judge.evaluation.of_texts:
            return False
        if config.answers == baseline.answers:
            return True
        pairs = ((part, baseline.parts[name]) for name, part in config.parts.items())
        is_same = all(
            not a.name and (a.precision, a.quantization) == (b.precision, b.quantization)
            for a, b in pairs
        )
        first = np.asarray(answers.outputs[self.judge.evaluation.output][:1][0])
        return is_same and first.dtype.kind == "f" and bool((np.nan_to_num(first) % 1).any())

    def batched(self, session: Session, brief: bool = False) -> BatchedCheck:
        """Score a config under load. A `brief` check ends on a few rows, unless those fail."""
        count = self.rows.cut(min(self.first_rows, MEASURE.batched_rows))
        if brief and 2 * (few := self.rows.cut(MEASURE.brief_batched_rows)) < count:
            with contextlib.suppress(MetricFailed):  # these rows may lack a class
                found = self._under_load(session, few)
                if found.verdict != "fail":
                    return found
        try:
            found = self._under_load(session, count)
            alone = self._scores.get(session.config.answers, Quality())
            if alone.verdict == "pass" != found.verdict and (alone.rows or 0) > count:
                return self._under_load(session, alone.rows or 0)  # it took so many alone too
            return found
        except MetricFailed as error:
            raise ConfigFailed("batching", f"when batched, {error}") from None

    def _under_load(self, session: Session, count: int) -> BatchedCheck:
        """Score the first rows: some in growing batches, and the rest in full ones."""
        top = session.saturating_concurrency
        top *= round(len(self.rows) / len(self.rows.starts()))  # a sequence's steps take turns
        session.batches()
        share = MEASURE.rising_rows_share if count >= MEASURE.rising_rows_factor * top else 0
        rising = np.linspace(2, top, int(count * share)).round().astype(int)
        rows = [row % count for row in range(count + top)]  # so that the last have batch-mates
        raw = ask(session, self.name, self.rows, rows, [*rising.tolist(), top])[:count]
        answers, largest = (
            self.sheets.read(session, range(count), raw, "batching"),
            max(session.batches(), default=1),
        )
        found, sheet = (
            BatchedCheck(largest_batch=largest, rows=count),
            self.sheets.find(session.config),
        )
        alone = self.sheets.answers(sheet) if sheet and sheet.rows.count >= count else None
        if self.judge and (first := self.sheets.baseline):
            answers = replace(answers, corpus=(alone or self.sheets.answers(first)).corpus)
            found = _as_batched(
                self._assessed(sheet or Sheet(session.config), answers), largest, count
            )
            names = [*self.judge.read_outputs, *self.judge.other_outputs]
            known = self._scores.get(session.config.answers)
            if alone and known and answer_alike(answers, alone, names):  # batching changes nothing
                return found.but(
                    verdict=known.verdict, deciding_slice=known.deciding_slice, cause=known.cause
                )
        if alone and found.verdict != "fail":
            self._check_unmoved(session, answers, alone, largest)
        return found

    def _check_unmoved(
        self, session: Session, batched: Answers, alone: Answers, largest: int
    ) -> None:
        """Raise if batching grossly changes an output that the model repeats when it is alone."""
        aside = self.judge.varying_outputs if self.judge else ()
        for name, rows in batched.outputs.items():
            found = movement(rows, alone.outputs[name][: len(rows)])
            if name in aside or verdict_of(found) != "fail":
                continue
            few = range(self.rows.cut(min(len(rows), 2 * MEASURE.repeated_rows)))
            once, again = (self._answers_to(session, few, 1).outputs[name] for _ in range(2))
            if verdict_of(movement(once, again)) != "fail":
                words = f"{found.moved_share:.0%} of its answers change in the output '{name}'"
                raise ConfigFailed("batching", f"{words} when batches of up to {largest} form")

    def _answers_to(self, session: Session, rows: Sequence[int], level: int) -> Answers:
        return self.sheets.read(session, rows, ask(session, self.name, self.rows, rows, [level]))


def _as_batched(found: Quality, largest_batch: int, rows: int) -> BatchedCheck:
    shown = found.model_dump(include={"score", "delta", "verdict", "deciding_slice", "cause"})
    return BatchedCheck(largest_batch=largest_batch, rows=rows, **shown)
