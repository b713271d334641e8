"""Opens a database, and brings its tables up to this release."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from autotune.errors import BadInput, install_command
from autotune.store.address import URL_FIX, shown, sqlite_file, without_secrets
from autotune.store.tables import REVISION, VERSION_TABLE

# Without these, a network that drops packets would hold a command for a quarter of an hour.
LIBPQ = {"connect_timeout": 10, "tcp_user_timeout": 30_000, "keepalives_idle": 20}
DAMAGED_FIX = "restore it from a backup; or move it aside, and the next run begins a new store"
MIGRATING = 0x6175746F  # the number of a PostgreSQL lock
SCRIPTS = Path(__file__).with_name("migrations")


def connect_limits(url: sa.URL) -> dict[str, int]:
    """Return the timeouts to give PostgreSQL's driver, less any that the URL sets itself."""
    own = url.get_driver_name().startswith("psycopg")
    return {key: value for key, value in LIBPQ.items() if own and key not in url.query}


def connect(url: sa.URL, to_tune: bool = True) -> sa.Engine:
    try:
        engine = sa.create_engine(url, pool_pre_ping=True, connect_args=connect_limits(url))
    except (sa.exc.ArgumentError, ImportError) as error:
        fix = f"install its driver, or {URL_FIX}"
        fix = install_command("postgres") if url.get_backend_name() == "postgresql" else fix
        cause = f"this kind of database is not available: {error}"
        raise BadInput(shown(url), without_secrets(cause, url), fix) from None
    if url.get_backend_name() == "sqlite":
        _make_transactional(engine)
    found = None
    try:
        with engine.begin() as connection:
            found = _revision(connection, url)
            _check_whole(connection, url)
        if found != REVISION:
            with engine.execution_options(begin="BEGIN IMMEDIATE").begin() as connection:
                _migrate(connection, url)
    except (sa.exc.DBAPIError, sqlite3.Error) as error:
        if found == "0001" and not to_tune:  # it is read-only, and lacks only the decisions
            return engine
        engine.dispose()
        fix = "check that it is a database, within reach and writable; or name another with --store"
        fix = DAMAGED_FIX if re.search("malformed|already exists", str(error)) else fix
        cause = without_secrets(f"cannot open the store: {getattr(error, 'orig', error)}", url)
        raise BadInput(shown(url), cause, fix) from error
    return engine


def _make_transactional(engine: sa.Engine) -> None:
    """Make SQLite's schema changes transactional, so that a kill cannot leave half a schema."""

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        connection.isolation_level = None
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA busy_timeout = 30000")

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        connection.exec_driver_sql(connection.get_execution_options().get("begin", "BEGIN"))


def _revision(connection: sa.Connection, url: sa.URL) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    query = sa.select(sa.column("version_num", sa.String)).select_from(sa.table(VERSION_TABLE))
    found: str | None = connection.scalar(query)
    if found is not None and found > REVISION:
        cause = f"a newer autotune wrote this store (format {found}; this one reads {REVISION})"
        raise BadInput(shown(url), cause, "upgrade autotune")
    return found


def _check_whole(connection: sa.Connection, url: sa.URL) -> None:
    """Refuse a SQLite file that ends within a page. SQLite would read the rest of it as zeros."""
    file = sqlite_file(url)
    if file and file.is_file():
        page_bytes = connection.exec_driver_sql("PRAGMA page_size").scalar_one()
        if file.stat().st_size % page_bytes:
            cause = "the store is cut short, as by a full disk or a copy that did not finish"
            raise BadInput(shown(url), cause, DAMAGED_FIX)


def _migrate(connection: sa.Connection, url: sa.URL) -> None:
    """Back up and upgrade the store's tables, in one transaction and by one process at a time."""
    if url.get_backend_name() == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(MIGRATING)))
    found = _revision(connection, url)
    if found == REVISION:
        return
    if found is not None:
        _back_up(connection, url, found)
    from alembic import command, config  # slow to import, and seldom needed

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(SCRIPTS).replace("%", "%%"))
    command.upgrade(settings, "head")


def _back_up(connection: sa.Connection, url: sa.URL, revision: str) -> None:
    if file := sqlite_file(url):
        backup = f"{file}.{revision}.backup"
        with closing(sqlite3.connect(file)) as source, closing(sqlite3.connect(backup)) as copy:
            source.backup(copy)
        return
    quote = connection.dialect.identifier_preparer.quote
    for table in sa.inspect(connection).get_table_names():
        if table.startswith("autotune_") and not table.startswith("autotune_backup_"):
            backup = quote(table.replace("autotune_", f"autotune_backup_{revision}_", 1))
            connection.exec_driver_sql(f"CREATE TABLE {backup} AS SELECT * FROM {quote(table)}")
