"""Opens a database, and brings its tables up to this release."""

from pathlib import Path
from typing import Any

import sqlalchemy as sa

from autotune.errors import BadInput
from autotune.store.tables import REVISION, VERSION_TABLE

URL_FIX = "give a SQLAlchemy URL such as sqlite:///results.db, or a file's path"


def parse_url(text: str) -> sa.URL:
    try:
        return sa.make_url(text) if "://" in text else sa.URL.create("sqlite", database=text)
    except (sa.exc.ArgumentError, ValueError):
        raise BadInput("--store", "this is not a database URL", URL_FIX) from None


def sqlite_file(url: sa.URL) -> Path | None:
    return Path(url.database) if url.get_backend_name() == "sqlite" and url.database else None


def connect(url: sa.URL) -> sa.Engine:
    """Errors name the URL as `str` gives it, without its password."""
    try:
        engine = sa.create_engine(url, pool_pre_ping=True)
    except (sa.exc.ArgumentError, ImportError) as error:
        fix = f"install its driver, or {URL_FIX}"
        raise BadInput(url, f"this kind of database is not available: {error}", fix) from None
    if url.get_backend_name() == "sqlite":
        _make_transactional(engine)
    try:
        with engine.begin() as connection:
            _migrate(connection, url)
    except sa.exc.DBAPIError as error:
        engine.dispose()
        fix = "check that it is a database, within reach and writable; or name another with --store"
        raise BadInput(url, f"cannot open the store: {error.orig}", fix) from None
    return engine


def _make_transactional(engine: sa.Engine) -> None:
    """The driver would commit each CREATE TABLE apart, so a kill could leave half a schema."""

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        connection.isolation_level = None
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA busy_timeout = 30000")

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN")


def _migrate(connection: sa.Connection, url: sa.URL) -> None:
    found = None
    if sa.inspect(connection).has_table(VERSION_TABLE):
        found = connection.scalar(
            sa.select(sa.column("version_num")).select_from(sa.table(VERSION_TABLE))
        )
    if found == REVISION:
        return
    if found is not None and found > REVISION:
        cause = f"a newer autotune wrote this store (format {found}; this one reads {REVISION})"
        raise BadInput(url, cause, "upgrade autotune")

    from alembic import command, config  # slow to import, and seldom needed

    settings = config.Config(attributes={"connection": connection})
    scripts = str(Path(__file__).with_name("migrations"))
    settings.set_main_option("script_location", scripts.replace("%", "%%"))
    command.upgrade(settings, "head")
