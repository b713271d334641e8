"""Puts configs on the server, and loads nothing that is already there."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from autotune.measure.rig import Load, Rig
from autotune.model.knobs import render
from autotune.serving.server import Server
from autotune.study.words import Artifact, Config, Variant
from autotune.variants.cache import Built


class Deployer:
    def __init__(self, server: Server, load: Load, built: dict[Variant, Built]) -> None:
        self._server, self.load, self.built = server, load, built
        self._stack, self._keeping = ExitStack(), False
        self._rig: Rig | None = None

    def artifact(self, config: Config) -> Artifact:
        built = self.built[config.variant]
        return Artifact(
            variant_key=built.key,
            files=built.files,
            requirements=built.requirements,
            config_pbtxt=render(built.config, config),
        )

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
    def deployed(self, config: Config, cold: bool = False) -> Iterator[Rig]:
        """With `cold`, one that was loaded from nothing, and so has a cold start to tell."""
        sound = False
        try:
            self._rig = self._bring_up(config, cold)
            yield self._rig
            sound = True
        finally:
            if not (sound and self._keeping):
                self._take_down()

    def _bring_up(self, config: Config, cold: bool) -> Rig:
        rig = self._rig
        if rig and rig.config == config and not (cold and rig.deployment.cold_start_s is None):
            return rig
        text, request = self.artifact(config).config_pbtxt, self.load.payloads[0]
        same_but_instances = rig and rig.config.but(instance_count=config.instance_count) == config
        if rig and same_but_instances and not cold and rig.deployment.resize(text, request):
            return Rig(rig.deployment, config, self.load)
        self._take_down()
        built = self.built[config.variant]
        files = {path: built.folder / path for path in built.files}
        deploying = self._server.deploy(built.config.name, files, text, request, config.on_gpu)
        return Rig(self._stack.enter_context(deploying), config, self.load)

    def _take_down(self) -> None:
        self._rig = None
        self._stack.close()
