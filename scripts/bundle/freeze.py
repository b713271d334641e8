"""Reads the output of `pip freeze`, which says what packages a host has."""

import contextlib
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from autotune.data.text import open_text
from autotune.errors import BadInput

# Each package's version under its normalised name. None stands for a version that is not known.
Freeze = dict[str, Version | None]

FIX = "give the output of 'python -m pip freeze' on the host: one NAME==VERSION on each line"
COMMENT = re.compile(r"(^|\s)#.*")
# An editable package has no dependable name or version, so it counts as absent and is packed.
IGNORED = re.compile(r"(-e|--editable|-f|--find-links|-i|--(extra-)?index-url)[\s=]")


def read_freeze(path: Path) -> Freeze:
    """Return the packages that a file lists, or raise BadInput at the first line that is wrong."""
    try:
        with open_text(path) as file:
            lines = file.read().splitlines()
    except OSError as error:
        raise BadInput(path, error.strerror or str(error), FIX) from None
    packages: Freeze = {}
    for number, whole in enumerate(lines, 1):
        line, place = COMMENT.sub("", whole).strip(), f"{path}:{number}"
        if not line or IGNORED.match(line):
            continue
        name, version = _read_line(line, place)
        earlier = packages.get(name)
        if earlier and version and earlier != version:
            cause = f"{name} is listed at both {earlier} and {version}"
            raise BadInput(place, cause, "keep only the version that the host has")
        packages[name] = version or earlier
    if not packages:
        raise BadInput(path, "it lists no package", f"{FIX}. For a bare Python, leave out --have")
    return packages


def _read_line(line: str, place: str) -> tuple[str, Version | None]:
    try:
        requirement = Requirement(line)
    except InvalidRequirement:
        raise BadInput(place, f"{line[:80]!r} is not a line of pip freeze", FIX) from None
    name, specifiers = canonicalize_name(requirement.name), list(requirement.specifier)
    is_exact = all(
        each.operator in ("==", "===") and "*" not in each.version for each in specifiers
    )
    if requirement.marker or len(specifiers) > 1 or not is_exact:
        raise BadInput(place, f"{line!r} says what is wanted, and not what is installed", FIX)
    with contextlib.suppress(InvalidVersion, InvalidWheelFilename):
        if specifiers:
            return name, Version(specifiers[0].version)
        if requirement.url:
            file = unquote(urlsplit(requirement.url).path).rpartition("/")[2]
            return name, parse_wheel_filename(file)[1]
    return name, None
