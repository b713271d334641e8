"""Opens Optuna's own tables, which lie in the same database as ours."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import sqlalchemy as sa

from autotune.store.connect import connect_limits
from autotune.store.database import Database


def study_name(study: str, run: int) -> str:
    return f"{study}, run {run}"


@contextmanager
def optuna_storage(database: Database) -> Iterator[Any]:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    url, limits = database.url.render_as_string(hide_password=False), connect_limits(database.url)
    storage = optuna.storages.RDBStorage(url, {"pool_pre_ping": True, "connect_args": limits})
    try:
        yield storage
    finally:
        storage.remove_session()
        storage.engine.dispose()


def forget(database: Database, names: Sequence[str]) -> None:
    if not names or not sa.inspect(database.engine).has_table("studies"):
        return
    with optuna_storage(database) as storage:
        for name in names:
            with suppress(KeyError):
                storage.delete_study(storage.get_study_id_from_name(name))
