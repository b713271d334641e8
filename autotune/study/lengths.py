"""Describes a length in tokens, as a number or a distribution."""

import math
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from autotune.study.arrays import Array
from autotune.study.values import Count, Invalid, Section, plain_number

MOST_TOKENS = 2_000_000
Tokens = Annotated[Count, Field(le=MOST_TOKENS)]


class Lengths(Section):
    """A distribution of lengths: uniform from `min` to `max`, or log-normal clipped to them."""

    min: Tokens | None = None
    max: Tokens | None = None
    mean: Tokens | None = None
    std: Annotated[float, Field(ge=0, le=MOST_TOKENS), BeforeValidator(plain_number)] = 0

    @model_validator(mode="before")
    @classmethod
    def _by_number(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Lengths) else {"mean": value}

    @model_validator(mode="after")
    def _is_a_distribution(self) -> Self:
        whole = self.mean or (self.min and self.max and not self.std)
        if not whole or (self.min or 1) > (self.max or MOST_TOKENS):
            fix = "write a number, {min: A, max: B} or {mean: M, std: S}"
            raise Invalid("this is no distribution of lengths", fix)
        return self

    @property
    def is_always_one(self) -> bool:
        return self.max == 1 or (self.mean == 1 and not self.std and (self.min or 1) == 1)

    def draw(self, random: np.random.Generator, count: int) -> Array:
        low, high = self.min or 1, self.max or MOST_TOKENS
        if self.mean is None:
            return random.integers(low, high + 1, count)
        variance = math.log1p((self.std / self.mean) ** 2)
        drawn = random.lognormal(math.log(self.mean) - variance / 2, math.sqrt(variance), count)
        return np.asarray(np.clip(drawn.round(), low, high).astype(int))

    def __str__(self) -> str:
        if self.mean is None:
            return f"{self.min} to {self.max}"
        text = f"{self.mean} (std {self.std:g})" if self.std else str(self.mean)
        if self.max:
            return f"{text} within {self.min or 1} to {self.max}"
        return f"{text} from {self.min}" if self.min else text
