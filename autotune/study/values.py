"""The kinds of value in a study, in the spellings that people use for them."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from autotune.errors import suggest

MOST_STEPS = 32


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


class Invalid(ValueError):
    """A value's fault. The reader adds the place."""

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


def distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if not values:
        raise Invalid("the list is empty", "give at least one value, or leave the key out")
    return tuple(dict.fromkeys(values))


def one_of(*valid: str) -> BeforeValidator:
    def choose(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in valid:
            raise Invalid(f"'{value}' is not supported here", suggest(word, valid))
        return word

    return BeforeValidator(choose)


def _llm_word(value: Any) -> str:
    if not re.fullmatch(r"[a-z0-9][\w.-]{0,19}", word := str(value).strip().lower(), re.ASCII):
        raise Invalid(f"'{value}' is not a name", "use up to 20 letters, digits and _.-")
    return word


def named(*valid: str, many: bool = True) -> BeforeValidator:
    """For an LLM, its servers' presets say which names there are."""

    def read(value: Any, info: ValidationInfo) -> Any:
        choose: Any = (
            _llm_word if (info.context or {}).get("llm") or not valid else one_of(*valid).func
        )
        return distinct(tuple(map(choose, listed(value)))) if many else choose(value)

    return BeforeValidator(read)


def several(*valid: str) -> BeforeValidator:
    choose: Any = one_of(*valid).func
    return BeforeValidator(lambda value: distinct(tuple(map(choose, listed(value)))))


def whole(
    lowest: int, highest: int, parse: Callable[[Any], Any] = plain_number
) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        number = parse(value)
        if not isinstance(number, int | float) or not lowest <= number <= highest or number % 1:
            raise Invalid(
                f"{value} is out of range", f"use whole numbers from {lowest} to {highest}"
            )
        return int(number)

    return read


def knob(lowest: int, highest: int, parse: Callable[[Any], Any] = plain_number) -> BeforeValidator:
    """A whole number, a list of them or {min, max}, as the sorted values to choose from."""
    read = whole(lowest, highest, parse)

    def expand(value: Any) -> tuple[int, ...]:
        if not isinstance(value, dict):
            return distinct(tuple(sorted(map(read, listed(value)))))
        if set(value) != {"min", "max"}:
            raise Invalid("a range has the keys min and max", "write {min: A, max: B}, or a list")
        low, high = read(value["min"]), read(value["max"])
        if low > high:
            raise Invalid(f"min ({low}) is above max ({high})", "swap them")
        if high - low < MOST_STEPS:
            return tuple(range(low, high + 1))
        # Steps widen towards the top, where one more makes less difference.
        shares = ((step / MOST_STEPS) ** 2 for step in range(MOST_STEPS + 1))
        return tuple(sorted({low + round((high - low) * share) for share in shares}))

    return BeforeValidator(expand)


Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(plain_number)]
Count = Annotated[int, Field(gt=0), BeforeValidator(plain_number)]
Milliseconds = Annotated[
    float,
    Field(gt=0, le=3_600_000, allow_inf_nan=False),
    BeforeValidator(_number({"us": 1e-3, "ms": 1, "s": 1e3})),
]
Share = Annotated[float, Field(ge=0, le=0.5), BeforeValidator(_number({"%": 0.01}))]
Fraction = Annotated[float, Field(gt=0, lt=1), BeforeValidator(_number({"%": 0.01}))]
File = Annotated[Path, AfterValidator(_beside_study)]
