"""Runs transactions, and retries them while the database is briefly unavailable."""

import math
import time
from collections.abc import Callable
from json import JSONDecodeError
from typing import TypeVar

import sqlalchemy as sa
from pydantic import ValidationError

from autotune.errors import AutotuneError, BadInput
from autotune.log import log
from autotune.store.address import shown, without_secrets
from autotune.store.connect import DAMAGED_FIX, connect
from autotune.store.tables import VERSION_TABLE

T = TypeVar("T")
PATIENCE_S = 300
RETRY_S = 2.0


class Database:
    def __init__(self, url: sa.URL, opened: sa.URL, patient: bool, to_tune: bool) -> None:
        """Connect to the database at `opened`. While `patient` is set, outages are waited out."""
        self.url, self.patient, self.waited_s = url, patient, 0.0
        self.failed_at = -math.inf
        self.engine = self._patiently(lambda: connect(opened, to_tune))

    def transact(self, work: Callable[[sa.Connection], T], alone: bool = False) -> T:
        """Do `work` in one transaction. It must be safe to do twice, since a commit's reply may be
        lost. Transactions that are `alone` run one at a time."""

        def attempt() -> T:
            try:
                with self.engine.begin() as connection:
                    if alone:
                        lock = f"UPDATE {VERSION_TABLE} SET version_num = version_num"
                        connection.exec_driver_sql(lock)
                    return work(connection)
            except sa.exc.DBAPIError as error:
                words = without_secrets(" ".join(str(error.orig).split()), self.url)
                if "malformed" in words or "Could not decode" in words:
                    raise self.damaged(words) from None
                fix = "check the database and the disk space; the same command carries on"
                raise AutotuneError(shown(self.url), f"the store failed: {words}", fix) from error
            except (JSONDecodeError, UnicodeError, ValidationError):
                raise self.damaged("one of its records cannot be read") from None

        return self._patiently(attempt)

    def damaged(self, words: str) -> BadInput:
        return BadInput(shown(self.url), f"the store is damaged: {words}", DAMAGED_FIX)

    def _patiently(self, attempt: Callable[[], T]) -> T:
        began, failed = time.monotonic(), False
        try:
            while True:
                try:
                    return attempt()
                except AutotuneError as error:
                    cause, self.failed_at = error.__cause__, time.monotonic()
                    lost = isinstance(cause, sa.exc.DBAPIError) and cause.connection_invalidated
                    passing = lost or isinstance(cause, sa.exc.OperationalError)
                    if not (self.patient and passing) or self.failed_at > began + PATIENCE_S:
                        raise
                    if not failed:
                        log.warning("%s; waiting for up to %d s", error.cause, PATIENCE_S)
                    failed = True
                    time.sleep(RETRY_S)
        finally:
            self.waited_s += time.monotonic() - began if failed else 0
