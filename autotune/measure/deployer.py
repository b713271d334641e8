"""Puts configs on the server, and loads nothing that is already there."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from autotune.measure.session import Load, Session
from autotune.model.knobs import render
from autotune.records.base import digest
from autotune.records.config import Config, Variant
from autotune.records.trial import Artifact, Trial
from autotune.serving.server import Folder, Server
from autotune.study.arrays import Array
from autotune.variants.cache import Built

SAMPLED = 32
# The least that Triton's local cache takes for itself, and for each tensor beside its values.
CACHE_HEADER_BYTES, CACHE_ENTRY_BYTES = 256, 48


class Deployer:
    def __init__(self, server: Server, load: Load, built: dict[Variant, Built]) -> None:
        self._server, self.load, self.built = server, load, built
        self.members: dict[str, dict[Variant, Built]] = {}  # each before any that calls it
        self._stack, self._keeping = ExitStack(), False
        self._rig: Session | None = None
        self._cache_bytes = 0

    def artifact(self, config: Config) -> Artifact:
        members = {
            name: _artifact(built[config.members[name].variant], config.members[name])
            for name, built in self.members.items()
        }
        return _artifact(self.built[config.variant], config).but(members=members)

    def can_serve(self, config: Config) -> bool:
        built = {"": self.built} | self.members
        return all(part.variant in built[name] for name, part in config.parts.items())

    def has(self, trial: Trial) -> bool:
        """The very files that it measured. Another worker's build of an engine is not the same."""
        theirs = trial.artifact and trial.artifact.but(examples=None)
        return self.can_serve(trial.config) and self.artifact(trial.config) == theirs

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Meanwhile a deployment stays up after its use, in case the next can use it too."""
        self._keeping = True
        try:
            yield
        finally:
            self._keeping = False
            self._take_down()

    @contextmanager
    def deployed(self, config: Config, cold: bool = False) -> Iterator[Session]:
        """With `cold`, one that was loaded from nothing, and so has a cold start to tell."""
        sound = False
        try:
            self._rig = self._bring_up(config, cold)
            yield self._rig
            sound = True
        finally:
            if not (sound and self._keeping):
                self._take_down()

    def _bring_up(self, config: Config, cold: bool) -> Session:
        session = self._rig
        if (
            session
            and session.config == config
            and not (cold and session.deployment.cold_start_s is None)
        ):
            return session
        artifact, request = self.artifact(config), self.load.mix.payloads[0]
        text, cached = artifact.config_pbtxt, config.response_cache
        same_but_instances = (
            session and session.config.but(instance_count=config.instance_count) == config
        )
        resizable = same_but_instances and not cold and not cached
        if session and resizable and session.deployment.resize(text, request):
            resized = Session(session.deployment, config, self.load)
            resized.load_s = session.load_s  # a load from nothing would take at least about that
            return resized
        cache_bytes = self._sized_cache(config) if cached else 0
        began = time.monotonic()
        self._take_down()
        built = self.built[config.variant]
        members = [
            Folder(name, _files(self.members[name][config.members[name].variant]), a.config_pbtxt)
            for name, a in artifact.members.items()
        ]
        deploying = self._server.deploy(
            built.config.name,
            _files(built) | _written(built, artifact.texts),
            text,
            request,
            config.uses_gpu,
            members,
            cache_bytes,
        )
        session = Session(self._stack.enter_context(deploying), config, self.load)
        session.load_s = time.monotonic() - began
        return session

    def _sized_cache(self, config: Config) -> int:
        """Too small for half the requests, so that only the stated repeats are ever hits."""
        if not self._cache_bytes:
            session = self._rig = self._rig or self._bring_up(config.unbatched, cold=False)
            payloads = self.load.mix.payloads
            answers = map(self.load.wire.decode, session.answers(payloads[:SAMPLED], [1] * SAMPLED))
            sizes = (sum(map(_entry_bytes, answer.values())) for answer in answers)
            self._cache_bytes = CACHE_HEADER_BYTES + sum(sizes) * len(payloads) // SAMPLED // 2
        return self._cache_bytes

    def _take_down(self) -> None:
        self._rig = None
        self._stack.close()


def _artifact(built: Built, config: Config) -> Artifact:
    return Artifact(
        variant_key=built.key,
        files=built.files,
        requirements=built.requirements,
        config_pbtxt=render(built.config, config),
        texts=built.texts(config),
    )


def _files(built: Built) -> dict[str, Path]:
    return {path: built.folder / path for path in built.files}


def _written(built: Built, texts: dict[str, str]) -> dict[str, Path]:
    """Beside the variant's files, so that they go when it does."""
    paths = {name: built.folder.with_name(digest(text)[:20]) for name, text in texts.items()}
    for name, path in paths.items():
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_text(texts[name], encoding="utf-8")
        partial.replace(path)
    return paths


def _entry_bytes(tensor: Array) -> int:
    data = sum(map(len, tensor.flat)) if tensor.dtype.kind == "O" else tensor.nbytes
    return data + CACHE_ENTRY_BYTES
