"""Defines a study's `quality` section. docs/quality.md explains each key."""

import math
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from autotune.study import values
from autotune.study.lengths import Tokens
from autotune.study.values import Count, File, Finite, Invalid, Section

Names = Annotated[tuple[str, ...], BeforeValidator(values.listed)]


class MaxDrop(Section):
    amount: float
    relative: bool

    @model_validator(mode="before")
    @classmethod
    def _parse(cls, value: Any) -> Any:
        if isinstance(value, MaxDrop):
            return value
        relative = isinstance(value, str) and value.strip().endswith("%")
        amount = values.plain_number(value.strip().removesuffix("%") if relative else value)
        if not isinstance(amount, int | float) or not 0 <= amount < math.inf:
            fix = "write 0.01 for a drop in the metric's units, or 1% for a relative one"
            raise Invalid(f"{value} is not a drop", fix)
        return {"amount": amount / 100 if relative else amount, "relative": relative}

    def allowed(self, baseline_score: float) -> float:
        return self.amount * abs(baseline_score) if self.relative else self.amount


class Detection(Section):
    """Where a detector's outputs hold its boxes, and how they are written."""

    boxes: str | None = None
    scores: str | None = None
    classes: str | None = None
    count: str | None = None
    format: Annotated[str, values.one_of("xyxy", "yxyx", "xywh", "cxcywh")] = "xyxy"
    units: Annotated[str, values.one_of("input", "image", "share")] = "input"
    min_confidence: Annotated[Finite, Field(ge=0, le=1)] = 0.25


class QualitySpec(Section):
    data: File
    labels: str | None = None
    output: str | None = None
    metric: str | None = None
    higher_is_better: bool | None = None
    report: Names = ()
    max_drop: MaxDrop = MaxDrop.model_validate("1%")
    classes: Names = ()
    slice_by: str | None = None
    hold_slices: bool = False
    max_tokens: Tokens | None = None
    min_score: Finite | None = None
    min_rows: Annotated[Count, Field(ge=2)] | None = None
    group_by: str | None = None
    ignore_outputs: Names = ()
    pooling: Annotated[str, values.one_of("mean", "cls", "last", "max")] | None = None
    normalize: bool = True
    pairs: Names = ()
    corpus: File | None = None
    corpus_id: str | None = None
    corpus_text: str | None = None
    qrels: File | None = None
    annotations: File | None = None
    detection: Detection | None = None

    @model_validator(mode="after")
    def _has_what_its_keys_need(self) -> Self:
        if self.hold_slices and not self.slice_by:
            raise Invalid("there are no slices to hold to the bar", "name a column in slice_by")
        if self.pairs and len(self.pairs) != 2:
            raise Invalid("'pairs' names two columns", "write it like [sentence1, sentence2]")
        if self.pairs and self.corpus:
            raise Invalid("rows are either pairs, or queries of a corpus", "keep one of the two")
        if (self.corpus_id or self.corpus_text or self.qrels) and not self.corpus:
            raise Invalid(
                "corpus_id, corpus_text and qrels are about a corpus", "add 'corpus: FILE'"
            )
        if sum(map(bool, (self.labels, self.qrels, self.annotations))) > 1:
            raise Invalid("labels, qrels and annotations each give the right answers", "keep one")
        return self

    @property
    def has_labels(self) -> bool:
        return bool(self.labels or self.qrels or self.annotations)

    @property
    def unused_keys(self) -> set[str]:
        """Return the keys that are at their defaults, of those that version 0.1.0 lacks."""
        fields = type(self).model_fields
        later = list(fields)[list(fields).index("min_score") :]
        return {key for key in later if getattr(self, key) == fields[key].default}
