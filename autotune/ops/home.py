"""The folder where autotune keeps its state, and the locks on it."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.errors import AutotuneError
from autotune.hardware.locks import holding_all
from autotune.records import digest
from autotune.store.address import for_commands, parse_url, sqlite_file
from autotune.store.store import Store
from autotune.study.site import state_folder

if TYPE_CHECKING:  # slow to import, and reading a run needs none of it
    from autotune.kinds.kind import ModelKind


@dataclass(frozen=True)
class Home:
    """The folder of the cache, logs and reports, and the store's address."""

    folder: Path
    store_url: str | None = None
    patient: bool = False  # a store that is down is waited for

    @property
    def variants(self) -> Path:
        return self.folder / "variants"

    @property
    def conversions(self) -> Path:
        return self.folder / "converted"

    @property
    def replaced(self) -> Path:
        return self.folder / "replaced"

    @property
    def flags(self) -> list[str]:
        """List the flags with which another command finds this store, less any password."""
        if not self.store_url:
            return []
        url = parse_url(self.store_url)
        return ["--store", self.store_url if sqlite_file(url) else for_commands(url)]

    @property
    def is_shared(self) -> bool:
        """Say whether the store is a database server, which other machines can reach."""
        return parse_url(self.store_url or "").get_backend_name() != "sqlite"

    def store(self, create: bool = False) -> Store:
        return Store(self.store_url or str(self.folder / "autotune.db"), create, self.patient)

    @contextmanager
    def using_cache(self, alone: bool = False) -> Iterator[None]:
        """Lock the variant cache. A prune must be `alone`, since another command may have built
        what no store refers to yet."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "cache.lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
            except BlockingIOError:
                cause = "another command is using its variants"
                raise AutotuneError(self.folder, cause, "prune when that has ended") from None
            yield

    @contextmanager
    def measuring(self, job: "ModelKind", wait_s: float = 0) -> Iterator[None]:
        """Lock a study's devices and the cache, so that no other command's load skews figures."""
        with holding_all(job.devices, job.study.name, wait_s), self.using_cache():
            yield


def find_home(store_url: str | None = None) -> Home:
    return Home(state_folder(), store_url or os.environ.get("AUTOTUNE_STORE") or None)


def file_name(study: str) -> str:
    """Return a name for a study's files that is safe, and differs from any other study's."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", study)[:80]
    return name if name == study else f"{name}-{digest(study)[:6]}"
