"""Parses the kinds of value in a study, in the spellings that people use for them."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from autotune.errors import suggest
from autotune.records.knobs import Knob

MOST_STEPS = 32


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


class Invalid(ValueError):
    """Raised for a bad value, with a cause and a fix. The reader adds where it was written."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause)
        self.cause, self.fix = cause, fix


def _number(units: dict[str, float]) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        if isinstance(value, bool):
            raise Invalid(f"{str(value).lower()} is not a number", "write a number")
        if not isinstance(value, str):
            return value
        text = value.lower().replace("_", "")
        match = re.fullmatch(r"\s*([-+]?[\d.]+(?:e[-+]?\d+)?)\s*([a-z%]*)\s*", text)
        try:
            if match:
                number = float(match[1]) * {"": 1, **units}[match[2]]
                return int(number) if number.is_integer() and abs(number) < 2**53 else number
        except (KeyError, ValueError):
            pass
        allowed = f", alone or with a unit ({', '.join(units)})" if units else ""
        raise Invalid(f"'{value}' is not a number", f"write a number such as 2 or 0.5{allowed}")

    return parse


plain_number = _number({})
microseconds = _number({"us": 1, "ms": 1e3, "s": 1e6})


def _beside_study(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return folder / path.expanduser()


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def distinct(values: Iterable[Any]) -> tuple[Any, ...]:
    if not (unique := tuple(dict.fromkeys(values))):
        raise Invalid("the list is empty", "give at least one value, or leave the key out")
    return unique


def _choice(value: Any, valid: tuple[str, ...]) -> str:
    if (word := str(value).strip().lower()) not in valid:
        raise Invalid(f"'{value}' is not supported here", suggest(word, valid))
    return word


def one_of(*valid: str) -> BeforeValidator:
    return BeforeValidator(lambda value: _choice(value, valid))


def _llm_word(value: Any) -> str:
    if not re.fullmatch(r"[a-z0-9][\w.-]{0,19}", word := str(value).strip().lower(), re.ASCII):
        raise Invalid(f"'{value}' is not a name", "use up to 20 letters, digits and _.-")
    return word


def named(*valid: str, many: bool = True) -> BeforeValidator:
    """Return a validator that accepts only `valid` names; for an LLM any, as its presets decide."""

    def read(value: Any, info: ValidationInfo) -> Any:
        is_free = not valid or (info.context or {}).get("llm")
        choose = _llm_word if is_free else partial(_choice, valid=valid)
        return distinct(map(choose, listed(value))) if many else choose(value)

    return BeforeValidator(read)


def several(*valid: str) -> BeforeValidator:
    return BeforeValidator(lambda value: distinct(_choice(each, valid) for each in listed(value)))


def _whole(value: Any, knob: Knob) -> int:
    lowest, highest = knob.limits
    number = microseconds(value) if knob.type == "microseconds" else plain_number(value)
    if not isinstance(number, int | float) or not lowest <= number <= highest or number % 1:
        raise Invalid(f"{value} is out of range", f"use whole numbers from {lowest} to {highest}")
    return int(number)


def _numbers(value: Any, knob: Knob) -> tuple[int, ...]:
    """Expand a whole number, a list of them or {min, max} into a knob's sorted values."""
    if not isinstance(value, dict):
        return distinct(sorted(_whole(each, knob) for each in listed(value)))
    if set(value) != {"min", "max"}:
        raise Invalid("a range has the keys min and max", "write {min: A, max: B}, or a list")
    low, high = _whole(value["min"], knob), _whole(value["max"], knob)
    if low > high:
        raise Invalid(f"min ({low}) is above max ({high})", "swap them")
    if high - low < MOST_STEPS:
        return tuple(range(low, high + 1))
    # Steps widen towards the top, where one more makes less difference.
    shares = ((step / MOST_STEPS) ** 2 for step in range(MOST_STEPS + 1))
    return tuple(sorted({low + round((high - low) * share) for share in shares}))


def _size_lists(value: Any, knob: Knob) -> tuple[tuple[int, ...], ...]:
    """Parse values that are each a list of sizes: [4, 8] is two values, and [[4, 8]] is one."""
    return distinct(tuple(sorted({_whole(n, knob) for n in listed(v)})) for v in listed(value))


def knob_type(knob: Knob) -> Any:
    """Return the type of the key under which a study lists a knob's values."""
    if knob.type == "switch":
        return Annotated[tuple[bool, ...] | None, BeforeValidator(listed), AfterValidator(distinct)]
    if knob.type == "word":
        return Annotated[tuple[str, ...] | None, named()]
    if knob.type == "share":
        shares = BeforeValidator(listed), AfterValidator(distinct)
        return Annotated[tuple[Fraction, ...] | None, *shares]
    if knob.type == "sizes":
        sizes = BeforeValidator(lambda value: _size_lists(value, knob))
        return Annotated[tuple[tuple[int, ...], ...] | None, sizes]
    return Annotated[tuple[int, ...] | None, BeforeValidator(lambda value: _numbers(value, knob))]


Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(plain_number)]
Finite = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(plain_number)]
Count = Annotated[int, Field(gt=0), BeforeValidator(plain_number)]
_in_ms = BeforeValidator(_number({"us": 1e-3, "ms": 1, "s": 1e3}))
Milliseconds = Annotated[float, Field(gt=0, le=3_600_000, allow_inf_nan=False), _in_ms]
Share = Annotated[float, Field(ge=0, le=0.5), BeforeValidator(_number({"%": 0.01}))]
Fraction = Annotated[float, Field(gt=0, lt=1), BeforeValidator(_number({"%": 0.01}))]
Lowercase = Annotated[str, AfterValidator(str.lower)]
File = Annotated[Path, AfterValidator(_beside_study)]
