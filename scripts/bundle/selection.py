"""Decides which packages go into a bundle, and which the host is relied on for."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from autotune.errors import BadInput
from scripts.bundle.freeze import Freeze

NEVER_PACKED = {"torch"}
# Only a narrow or very recent range of these will do, so an unknown version probably will not.
PACKED_IF_VERSION_UNKNOWN = {"greenlet", "grpcio", "ml-dtypes", "protobuf", "typing-extensions"}
# Only its programs are used. Its requirements, such as numpy 1, are those of its Python API.
TRITON = "nvidia-pytriton"


@dataclass(frozen=True)
class Wheel:
    """A downloaded package, and what it requires."""

    path: Path
    version: Version
    requires: tuple[Requirement, ...] = ()


@dataclass
class Selection:
    """The wheels to pack, and the versions that the host must have of the other packages."""

    packed: dict[str, Wheel] = field(default_factory=dict)
    from_host: dict[str, SpecifierSet] = field(default_factory=dict)


# Takes requirements, and returns by name wheels that meet them and their own requirements.
Resolver = Callable[[Sequence[Requirement]], Mapping[str, Wheel]]


def for_python(
    requirements: Iterable[Requirement], python: str, extras: Iterable[str] = ()
) -> list[Requirement]:
    """Return the requirements that apply to that version of Python, without their markers."""
    host = {"python_version": python, "python_full_version": f"{python}.0"}
    cases = [host | {"extra": extra} for extra in ("", *extras)]
    return [
        Requirement(str(each).partition(";")[0])
        for each in requirements
        if each.marker is None or any(map(each.marker.evaluate, cases))
    ]


def select(
    wanted: Sequence[Requirement], have: Freeze, python: str, resolve: Resolver
) -> Selection:
    """Choose wheels for all that is wanted, less what the host has at a version that will do.

    pip reads markers for the Python that runs it, so it may leave out a package that the host's
    Python needs. Such a package is asked for by name, and pip resolves again.
    """
    asked: list[Requirement] = []
    wheels: Mapping[str, Wheel] = {}
    while True:
        selection, unmet = _follow(wanted, have, python, wheels)
        if not unmet:
            return selection
        if all(each in asked for each in unmet):
            cause = f"pip gave no wheel for {', '.join(map(str, unmet))}"
            raise BadInput("constraints.txt", cause, "pin a version that meets that requirement")
        asked += [each for each in unmet if each not in asked]
        wheels = resolve(asked)


def _follow(
    wanted: Sequence[Requirement], have: Freeze, python: str, wheels: Mapping[str, Wheel]
) -> tuple[Selection, list[Requirement]]:
    """Follow requirements through the wheels. Return the selection, and what no wheel meets."""
    selection, pending = Selection(), list(wanted)
    seen: list[Requirement] = []
    unmet: list[Requirement] = []
    while pending:
        requirement = pending.pop()
        if requirement in seen:
            continue
        seen.append(requirement)
        name = canonicalize_name(requirement.name)
        if provider := _provider(requirement, have):
            earlier = selection.from_host.get(provider, SpecifierSet())
            selection.from_host[provider] = earlier & requirement.specifier
        elif (wheel := wheels.get(name)) and _allows(requirement, wheel.version):
            selection.packed[name] = wheel
            if name != TRITON:
                pending += for_python(wheel.requires, python, requirement.extras)
        else:
            unmet.append(requirement)
    # A packed package hides the host's, so it must also meet the requirements that the host's met.
    for hidden in selection.packed.keys() & selection.from_host.keys():
        requirement = Requirement(f"{hidden}{selection.from_host.pop(hidden)}")
        if not _allows(requirement, selection.packed[hidden].version):
            unmet.append(requirement)
    return selection, unmet


def _provider(requirement: Requirement, have: Freeze) -> str | None:
    """Return the name of the host's package that meets a requirement, if it has one."""
    name = canonicalize_name(requirement.name)
    if name in NEVER_PACKED:
        return name
    if requirement.extras:  # a freeze does not say which extras a package was installed with
        return None
    # ONNX Runtime's GPU build provides the same module, and must not be hidden by the other.
    for candidate in (f"{name}-gpu", name):
        if candidate in have:
            version = have[candidate]
            if version is None:
                return None if name in PACKED_IF_VERSION_UNKNOWN else candidate
            return candidate if _allows(requirement, version) else None
    return None


def _allows(requirement: Requirement, version: Version) -> bool:
    return requirement.specifier.contains(version, prereleases=True)
