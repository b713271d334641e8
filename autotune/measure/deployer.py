"""Puts configs on the server, and loads nothing that is already there."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from autotune.measure.session import Load, Session
from autotune.records import MAIN, Artifact, Clock, Config, Variant, digest
from autotune.serving.launched import LaunchedDeployment
from autotune.serving.server import Folder, Servable, Server
from autotune.study.arrays import Array
from autotune.variants.cache import Built

SAMPLED = 32  # responses whose sizes stand for all of them
# The least that Triton's local cache takes for itself, and for each tensor beside its values.
CACHE_HEADER_BYTES, CACHE_ENTRY_BYTES = 256, 48


class Deployer:
    """Deploys configs of the variants in `built`, which lists each member before its callers."""

    def __init__(self, server: Server, load: Load, built: dict[str, dict[Variant, Built]]) -> None:
        self._server, self.load, self.built = server, load, built
        self._stack, self._keeping = ExitStack(), False
        self._session: Session | None = None
        self._cache_bytes = 0

    def artifact(self, config: Config) -> Artifact | None:
        """Describe the files that would serve a config, or return None if one is not built."""
        parts = config.parts
        if any(part.variant not in self.built[name] for name, part in parts.items()):
            return None
        found = {n: _artifact(own[parts[n].variant], parts[n]) for n, own in self.built.items()}
        return found.pop(MAIN).but(members=found)

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Keep deployments up after use within this context, in case the next use can share one."""
        self._keeping = True
        try:
            yield
        finally:
            self._keeping = False
            self.take_down()

    @contextmanager
    def deployed(self, config: Config, cold: bool = False) -> Iterator[Session]:
        """Deploy a config. With `cold`, it is loaded from nothing, to time its cold start."""
        sound = False
        try:
            self._session = self._bring_up(config, cold)
            yield self._session
            sound = True
        finally:
            if not (sound and self._keeping):
                self.take_down()

    def _bring_up(self, config: Config, cold: bool) -> Session:
        last = self._session
        if last and last.config == config and not (cold and last.deployment.cold_start_s is None):
            return last
        members = [self._folder(name, config) for name in self.built if name != MAIN]
        main = self._folder(MAIN, config)
        request, cached = self.load.mix.payloads[0], config.response_cache
        alike = last and last.config.but(instance_count=config.instance_count) == config
        up = last.deployment if last and alike and not (cold or cached) else None
        if last and isinstance(up, LaunchedDeployment) and up.resize(main.config_pbtxt, request):
            resized = Session(up, config, self.load, Clock())
            resized.load_s = last.load_s  # a load from nothing would take at least about that
            return resized
        cache_bytes = self._sized_cache(config) if cached else 0
        began = time.monotonic()
        self.take_down()
        servable = Servable(main, request, config.uses_gpu, members, cache_bytes)
        deployment = self._stack.enter_context(self._server.deploy(servable))
        session = Session(deployment, config, self.load, Clock())
        session.load_s = time.monotonic() - began
        return session

    def _folder(self, name: str, config: Config) -> Folder:
        part = config.parts[name]
        built = self.built[name][part.variant]
        files = {path: built.folder / path for path in built.files}
        files |= _written(built, built.texts(part))
        return Folder(built.config.name if name == MAIN else name, files, built.config_pbtxt(part))

    def _sized_cache(self, config: Config) -> int:
        """Return a cache size that holds at most half of the workload's responses, so that cycling
        through the inputs gives no hits beyond `workload.repeats`."""
        if not self._cache_bytes:
            session = self._session = self._session or self._bring_up(config.unbatched, cold=False)
            payloads = self.load.mix.payloads
            answers = map(self.load.wire.decode, session.answers(payloads[:SAMPLED], [1] * SAMPLED))
            sizes = (sum(map(_entry_bytes, answer.values())) for answer in answers)
            self._cache_bytes = CACHE_HEADER_BYTES + sum(sizes) * len(payloads) // SAMPLED // 2
        return self._cache_bytes

    def take_down(self) -> None:
        self._session = None
        self._stack.close()


def _artifact(built: Built, config: Config) -> Artifact:
    return Artifact(
        variant_key=built.key,
        files=built.files,
        requirements=built.requirements,
        config_pbtxt=built.config_pbtxt(config),
        texts=built.texts(config),
    )


def _written(built: Built, texts: dict[str, str]) -> dict[str, Path]:
    """Write a config's texts beside its variant, to be pruned with it; return their paths."""
    paths = {name: built.folder.with_name(digest(text)[:20]) for name, text in texts.items()}
    for name, path in paths.items():
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_text(texts[name], encoding="utf-8")
        partial.replace(path)
    return paths


def _entry_bytes(tensor: Array) -> int:
    data = sum(map(len, tensor.flat)) if tensor.dtype.kind == "O" else tensor.nbytes
    return data + CACHE_ENTRY_BYTES
