"""Tries a preset's flags against the installed server's own help, before any server is started."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from autotune.errors import BadInput
from autotune.serving.openai import printed
from autotune.study.recipe import Recipe

FLAG = re.compile(r"(?<![\w-])--[A-Za-z][\w-]*")


@dataclass(frozen=True)
class Help:
    """The flags that one of a server's commands lists."""

    command: str
    flags: frozenset[str]

    def lacks(self, arguments: Iterable[str]) -> list[str]:
        """List the flags among these arguments that it does not have."""
        found = (match[0] for word in arguments if (match := FLAG.match(word)))
        return [flag for flag in found if flag not in self.flags]


@cache
def _help(command: tuple[str, ...], environment: tuple[tuple[str, str], ...]) -> Help:
    text = "\n".join(printed(command, dict(environment)))
    return Help(" ".join(command), frozenset(FLAG.findall(text)))


def knobs_help(name: str, recipe: Recipe, place: str) -> tuple[Help | None, Sequence[str]]:
    """Refuse a server that lacks a flag of its own commands. Return the help of the command that
    takes the knobs, if it gives any, and notes."""
    helps = [_help(command, tuple(recipe.environment.items())) for command in recipe.help]
    notes = [
        f"{name}'s flags are not checked, since '{h.command}' lists none"
        for h in helps
        if not h.flags
    ]
    for own, command in zip(helps, recipe.commands, strict=False):
        if own.flags and (lacking := own.lacks(command)):
            cause = f"'{own.command}' does not list {', '.join(lacking)}, which the preset passes"
            raise BadInput(place, cause, "install another version, or give its 'commands' there")
    taking = helps[recipe.knobs_command] if helps else None
    return taking if taking and taking.flags else None, notes
