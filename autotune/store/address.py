"""Reads a store's address as people write it, and shows it without its secrets."""

import re
from pathlib import Path
from urllib.parse import quote

import sqlalchemy as sa

from autotune.errors import BadInput

PLACE = "--store or AUTOTUNE_STORE"
URL_FIX = "give a SQLAlchemy URL such as sqlite:///results.db, or a file's path"
SECRET = re.compile(
    r"(?i)pass(word|wd|phrase)|pwd|secret|token|credential|odbc_connect|(api|private|access).?key$"
)
SCHEME = re.compile(r"(?i)(jdbc:|(postgres(ql)?|mysql|mariadb|mssql|oracle|sqlite)(\+\w+)?(:|//))")
LIBPQ_START = re.compile(
    r"(?i)(\w+\s*=.*\s)?(host(addr)?|port|dbname|user|password|passfile|service|ssl\w+)\s*="
)
LIBPQ_PAIR = re.compile(
    r"(\w+)\s*=\s*(?:'((?:[^'\\]|\\.)*)'|((?:[^\s'\\]|\\.)(?:[^\s\\]|\\.)*))(?:\s+|$)"
)
OTHER_PAIRS = re.compile(
    r"(?i)(^|[;\s])(driver|server|data source|dsn|database|uid|pwd|password)\s*="
)
QUERY = re.compile(r"/[^/?@]*\?\w+=")  # where a URL's query begins, after the database's name


def parse_url(text: str) -> sa.URL:
    """Read a database URL, a libpq connection string, or the path of a SQLite file. An error never
    repeats the text, which may hold a password."""
    bare = re.sub(r"""^(["'])(.*)\1$""", r"\2", text.strip())  # an env file may keep its quotes
    if LIBPQ_START.match(bare) and not re.search(r";\s*[\w ]+=", bare):
        return _from_libpq(bare)
    if OTHER_PAIRS.search(bare) and "://" not in bare:
        fix = "write it as a URL, such as postgresql://USER@HOST/DATABASE"
        raise BadInput(PLACE, "this is a connection string of a form that is not read", fix)
    if "://" not in bare or bare.lower().startswith("jdbc:"):
        if SCHEME.match(bare) or re.match(r"[^/:@]+:[^@]+@[^@]+", bare):
            fix = "write postgresql://USER@HOST/DATABASE or sqlite:///FILE; or begin a path with ./"
            raise BadInput(PLACE, "this looks like a database URL, but does not begin as one", fix)
        return sa.URL.create("sqlite", database=text)
    try:
        url = sa.make_url(_with_password_quoted(bare))
    except (sa.exc.ArgumentError, ValueError):
        raise BadInput(PLACE, "this is not a database URL", URL_FIX) from None
    if url.get_backend_name() == "sqlite" and url.host:
        raise BadInput(PLACE, "a SQLite URL has three slashes before its path", URL_FIX)
    name = url.drivername.lower()
    return url.set(drivername="postgresql+psycopg" if name in ("postgres", "postgresql") else name)


def _with_password_quoted(url: str) -> str:
    """Escape a raw @ in a password. The host follows the last one before the query."""
    scheme, _, rest = url.partition("://")
    if scheme.lower().startswith("sqlite"):
        return url
    query = QUERY.search(rest)
    end = query.end() if query else len(rest)
    login, at, _ = rest[:end].rpartition("@")
    user, colon, password = login.partition(":")
    if not (at and colon):  # any @ that is left is a query's, and must not be taken for a login's
        return f"{scheme}://{rest[:end]}{rest[end:].replace('@', '%40')}"
    host = rest[len(login) + 1 :].replace("@", "%40")
    return f"{scheme}://{user.replace('@', '%40')}:{quote(password, safe='%')}@{host}"


def _from_libpq(text: str) -> sa.URL:
    pairs, at = {}, 0
    while at < len(text):
        if not (pair := LIBPQ_PAIR.match(text, at)):
            fix = "write KEY=VALUE pairs, with 'quotes' around a value that has spaces; or a URL"
            raise BadInput(PLACE, "this is not a whole libpq connection string", fix)
        pairs[pair[1].lower()], at = re.sub(r"\\(.)", r"\1", pair[2] or pair[3] or ""), pair.end()
    user, password, database = (pairs.pop(key, None) for key in ("user", "password", "dbname"))
    if password and not user:  # a URL has no place for it before the host
        pairs["password"], password = password, None
    host, port = None, None
    if re.fullmatch(r"[\w.-]+", pairs.get("host", "")) and pairs.get("port", "0").isdecimal():
        host, port = pairs.pop("host"), int(pairs.pop("port", 0)) or None
    return sa.URL.create("postgresql+psycopg", user, password, host, port, database, pairs)


def shown(url: sa.URL) -> str:
    """Return a database URL as text without its password, which may also be in its query."""
    return str(_without_secret_keys(url))


def for_commands(url: sa.URL) -> str:
    """Return a URL that a command can be given. The driver then finds the password by itself, in
    PGPASSWORD or ~/.pgpass, where a row of stars in its place would be refused."""
    bare = _without_secret_keys(url)
    return str(
        sa.URL.create(
            bare.drivername, bare.username, None, bare.host, bare.port, bare.database, bare.query
        )
    )


def _without_secret_keys(url: sa.URL) -> sa.URL:
    hidden = [key for key, value in url.query.items() if SECRET.search(key) or _has_secret(value)]
    return url.difference_update_query(hidden)


def _has_secret(value: str | tuple[str, ...]) -> bool:
    return bool(re.search(r"(?i)(password|pwd)\s*=|://.*:.*@", str(value)))


def without_secrets(words: str, url: sa.URL) -> str:
    """Return a driver's message without any secret of the URL that it repeats."""
    kept = _without_secret_keys(url).query
    values = (url.normalized_query[key] for key in url.query if key not in kept)
    for secret in filter(None, (url.password, *(each for value in values for each in value))):
        words = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", words)
    return words


def sqlite_file(url: sa.URL) -> Path | None:
    return Path(url.database) if url.get_backend_name() == "sqlite" and url.database else None
