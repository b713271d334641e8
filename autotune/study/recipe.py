"""Defines `search_space.servers.NAME`: how to start an LLM server, and how to set its knobs."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from autotune.errors import suggest
from autotune.study.server import SECRET_HEADER
from autotune.study.values import Invalid, Lowercase, Section

# A placeholder; or, in double braces, a word that stands for itself in single ones. `{{value}}` has
# always been a value in braces.
PLACEHOLDER = re.compile(r"\{(?P<literal>\{(?!value\})[a-z_]+\})\}|(?<!\$)\{(?P<name>[a-z_]+)\}")
# The placeholders that a config fills in, and those known only when its server starts.
OF_A_CONFIG = ("model", "name", "value", "knobs", "threads", "output", "tensor_parallel")
OF_A_START = ("folder", "scratch", "host", "port", "gpus", "gpu_numbers", "id")
OF_TEXT = re.compile(r"(?i)(^|_)(bos|eos|pad|stop|unk)_token$")
SECRET_FIX = "export it where autotune runs, and the server inherits it"


def _template(text: str) -> str:
    for _, name in PLACEHOLDER.findall(text):
        if name and name not in (known := (*OF_A_CONFIG, *OF_A_START)):
            fix = f"write {{{{{name}}}}} for the word itself in braces, or {suggest(name, known)}"
            raise Invalid(f"{{{name}}} stands for nothing", fix)
    if "\0" in text:
        raise Invalid("this holds a NUL character", "remove it")
    return text


def _arguments(value: Any) -> Any:
    is_list = isinstance(value, list | tuple)
    if not is_list or not all(isinstance(word, str | int | float) for word in value):
        fix = """write a list such as [--port, "{port}"], with each {...} in quotes"""
        raise Invalid("no shell runs it, so each argument must stand by itself", fix)
    if any(re.fullmatch(r"--(api[-_]key|hf[-_]token)(=.*)?", str(word)) for word in value):
        raise Invalid("a secret among the arguments would be stored with each run", SECRET_FIX)
    return value


def _is_harmless(name: str, value: str) -> bool:
    """Say whether a variable that is named like a secret is only a switch, or counts tokens."""
    if not name.upper().endswith("TOKEN"):
        return value.lower() in ("", "0", "1", "true", "false")
    return bool(
        re.fullmatch(r"[0-9]{0,8}|\{value\}|true|false", value.lower()) or OF_TEXT.search(name)
    )


def _variables(variables: dict[str, str]) -> dict[str, str]:
    for name, value in variables.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise Invalid("a variable's name is malformed", "write each as NAME: VALUE")
        if SECRET_HEADER.fullmatch(name.rpartition("_")[2]) and not _is_harmless(name, value):
            raise Invalid(f"the value of {name} would be stored with each run", SECRET_FIX)
    return variables


def _file_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise Invalid(f"'{name}' cannot name a file here", "use letters, digits and _.-")
    return name


Device = Annotated[Literal["cpu", "gpu"], BeforeValidator(lambda name: str(name).lower())]
Template = Annotated[str, AfterValidator(_template)]
Command = Annotated[tuple[Template, ...], BeforeValidator(_arguments)]
Variables = Annotated[dict[str, Template], AfterValidator(_variables)]


class Effect(Section):
    """What setting a knob adds to a server's launch."""

    arguments: Command = ()
    environment: Variables = Field(default_factory=dict)  # joined to any old value by a space
    files: dict[Annotated[str, AfterValidator(_file_name)], Template] = Field(default_factory=dict)
    engine: dict[str, Template] = Field(default_factory=dict)  # for Triton's model.json
    build: Command = ()  # for a precision, the command that makes {output} from {model}

    @model_validator(mode="before")
    @classmethod
    def _by_arguments(cls, value: Any) -> Any:
        return {"arguments": value} if isinstance(value, list | tuple | str) else value


class PresetKnob(Effect, title="Knob"):
    """A knob of an LLM server. If `values` lists its choices, each adds its own effect too."""

    values: dict[Lowercase, Effect] = Field(default_factory=dict)
    default: str | None = None  # for tuned configs, where the study lists no values

    def effects(self, value: str) -> list[Effect]:
        return [self, self.values[value.lower()]] if self.values else [self]


class Recipe(Section):
    commands: tuple[Annotated[Command, Field(min_length=1)], ...] = ()
    environment: Variables = Field(default_factory=dict)
    ready: Annotated[str, Field(pattern=r"^/[!-~]*$")] = "/health"
    stop: Command = ()
    version: Command = ()
    help: tuple[Annotated[Command, Field(min_length=1)], ...] = ()  # for each of `commands`
    forcing: str = "{}"  # more fields for a request whose length is forced, as JSON
    image: str | None = None
    model: str | None = None
    devices: tuple[Device, ...] = ("gpu",)
    memory_share_of: Literal["device", "free"] = "device"
    context_of: Literal["request", "slots"] = "request"
    needs_whole_steps: bool = False
    knobs: dict[str, PresetKnob] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        try:
            dict(json.loads(self.forcing).items())
        except (AttributeError, ValueError):
            raise Invalid("'forcing' is not a JSON object", """write '{"key": true}'""") from None
        if self.help and len(self.help) != len(self.commands):
            raise Invalid("'help' needs one command for each of 'commands'", "or write 'help: []'")
        return self

    @property
    def knobs_command(self) -> int:
        """Return the place among `commands` of the one that takes the knobs' arguments."""
        return next((n for n, command in enumerate(self.commands) if "{knobs}" in command), -1)

    def at(self, folder: Path) -> Self:
        """Return a copy in which programs given by relative paths are taken from that folder."""

        def placed(command: tuple[str, ...]) -> tuple[str, ...]:
            relative = command and "/" in command[0] and "{" not in command[0]
            return (str(folder.absolute() / command[0]), *command[1:]) if relative else command

        several = {key: tuple(map(placed, getattr(self, key))) for key in ("commands", "help")}
        single = {"stop": placed(self.stop), "version": placed(self.version)}
        return self.model_copy(update=several | single)
