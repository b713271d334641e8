"""A log file for each run, with every decision and the last output of any server that failed."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from autotune.log import log, server_output
from autotune.ops.home import Home, file_name

KEPT_LOGS = 30  # of each study


class _LogFile(logging.FileHandler):
    """A log file that is made at its first line, so that a study refused at once leaves none."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a full disk is reported where it stops the run
            Path(self.baseFilename).parent.mkdir(parents=True, exist_ok=True)
            super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        pass


@contextmanager
def run_log(home: Home, study: str) -> Iterator[None]:
    """Log to a new file during the block, and name that file in any error that ends it."""
    folder = home.folder / "logs" / file_name(study)
    path = folder / f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{os.getpid()}.log"
    for old in sorted(folder.glob("*.log"), reverse=True)[KEPT_LOGS - 1 :]:
        old.unlink(missing_ok=True)
    handler = _LogFile(path, encoding="utf-8", errors="backslashreplace", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log.addHandler(handler)
    try:
        yield
    except BaseException as error:
        if path.exists():
            server_output.debug("the run ended early", exc_info=True)  # for the file alone
            vars(error)["log"] = str(path)
        raise
    finally:
        log.removeHandler(handler)
        with suppress(OSError):
            handler.close()
