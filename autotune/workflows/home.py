"""Where state lives."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.store.store import Store


@dataclass(frozen=True)
class Home:
    folder: Path
    store_url: str | None = None

    @property
    def variants(self) -> Path:
        return self.folder / "variants"

    @property
    def replaced(self) -> Path:
        return self.folder / "replaced"

    def store(self, create: bool = False) -> Store:
        return Store(self.store_url or str(self.folder / "autotune.db"), create)

    @contextmanager
    def measuring(self, study: str) -> Iterator[None]:
        """Two commands that measured at once would each find the other's load in its figures."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "measuring.lock").open("a+") as lock:
            lock.seek(0)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                cause = f"{lock.read() or 'another command'} is using the machine"
                raise AutotuneError(self.folder, cause, "wait for it to end") from None
            lock.truncate()
            print(f"process {os.getpid()}, on the study '{study}',", end="", file=lock, flush=True)
            yield


def find_home(store_url: str | None = None) -> Home:
    folder = Path(os.environ.get("AUTOTUNE_HOME") or ".autotune").expanduser().absolute()
    return Home(folder, store_url or os.environ.get("AUTOTUNE_STORE") or None)
