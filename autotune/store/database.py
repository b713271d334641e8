"""Transactions that outlast a database's bad minute."""

import time
from collections.abc import Callable
from typing import TypeVar

import sqlalchemy as sa

from autotune.errors import AutotuneError
from autotune.store.connect import shown
from autotune.store.tables import VERSION_TABLE

T = TypeVar("T")
PATIENCE_S = 300
RETRY_S = 2.0


class Database:
    def __init__(self, url: sa.URL, engine: sa.Engine) -> None:
        self.url, self.engine = url, engine
        self.on_outage: Callable[[str], None] | None = None  # once this is set, they are waited out
        self.waited_s = 0.0

    def transact(self, work: Callable[[sa.Connection], T], alone: bool = False) -> T:
        """A commit may have succeeded unheard, so `work` must be safe to do twice. With `alone`,
        no other such transaction runs meanwhile."""
        began, failed = time.monotonic(), False
        try:
            while True:
                try:
                    with self.engine.begin() as connection:
                        if alone:
                            connection.exec_driver_sql(
                                f"UPDATE {VERSION_TABLE} SET version_num = version_num"
                            )
                        return work(connection)
                except sa.exc.DBAPIError as error:
                    words = " ".join(str(error.orig).split())
                    passing = error.connection_invalidated or isinstance(
                        error, sa.exc.OperationalError
                    )
                    if not (self.on_outage and passing) or time.monotonic() > began + PATIENCE_S:
                        fix = "check the database and the disk space; the same command carries on"
                        raise AutotuneError(
                            shown(self.url), f"the store failed: {words}", fix
                        ) from None
                    if not failed:
                        self.on_outage(
                            f"the store failed, so waiting up to {PATIENCE_S} s: {words}"
                        )
                    failed = True
                    time.sleep(RETRY_S)
        finally:
            self.waited_s += (time.monotonic() - began) * failed
