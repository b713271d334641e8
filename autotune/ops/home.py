"""Where state lives."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.errors import AutotuneError
from autotune.hardware.locks import holding_all
from autotune.store.connect import parse_url, shown
from autotune.store.store import Store

if TYPE_CHECKING:  # slow to import, and reading a run needs none of it
    from autotune.kinds.prepared import Prepared


@dataclass(frozen=True)
class Home:
    folder: Path
    store_url: str | None = None
    on_outage: Callable[[str], None] | None = None  # with this, a store that is down is waited for

    @property
    def variants(self) -> Path:
        return self.folder / "variants"

    @property
    def replaced(self) -> Path:
        return self.folder / "replaced"

    @property
    def flags(self) -> list[str]:
        """With which another command finds its store, less any password."""
        url = self.store_url
        return ["--store", shown(parse_url(url)) if "://" in url else url] if url else []

    def store(self, create: bool = False) -> Store:
        return Store(self.store_url or str(self.folder / "autotune.db"), create, self.on_outage)

    @contextmanager
    def using_cache(self, alone: bool = False) -> Iterator[None]:
        """A prune must be alone, since a command may have built what no store refers to yet."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "cache.lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
            except BlockingIOError:
                cause = "another command is using its variants"
                raise AutotuneError(self.folder, cause, "prune when that has ended") from None
            yield

    @contextmanager
    def measuring(
        self, job: "Prepared", wait_s: float = 0, note: Callable[[str], None] = lambda _: None
    ) -> Iterator[None]:
        """Two commands that measured at once would each find the other's load in its figures."""
        with holding_all(job.devices, job.study.name, wait_s, note), self.using_cache():
            yield


def find_home(store_url: str | None = None) -> Home:
    folder = Path(os.environ.get("AUTOTUNE_HOME") or ".autotune").expanduser().absolute()
    return Home(folder, store_url or os.environ.get("AUTOTUNE_STORE") or None)
