"""Finds a source's database, and keeps its password out of every error."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import quote, quote_plus

import sqlalchemy as sa

from forge_dagster.core.digest import digest
from forge_dagster.core.errors import ErrorCode, ForgeError, Location, require_extra
from forge_dagster.ingest.fetch_spec import SECRET_OPTION, URL_EXAMPLE, DatabaseSettings, parse_url
from forge_dagster.ingest.fetching.reader import FetchError

POSTGRES, SQLITE = "postgresql", "sqlite"
MYSQL_FAMILY = ("mysql", "mariadb")
_CONNECT_TIMEOUT_SECONDS = "30"


@dataclass(frozen=True)
class Database:
    """The address of a database, with the driver and the options that FORGE reads it with."""

    url: sa.URL
    #: How messages name it. This never holds the password.
    label: str
    #: Where it is declared.
    location: Location
    #: A digest that differs for another server, database or file, but not for another user or password.
    identity: str

    @classmethod
    def of(cls, settings: DatabaseSettings, root: Path) -> Self:
        """Return the database that the settings name. An SQLite file is relative to `root`."""
        location = settings.at("url_env" if settings.url_env else "url")
        label = f"The database in {settings.url_env}" if settings.url_env else f"The database {settings.url}"
        url = _url_of(settings, location)
        backend = POSTGRES if url.get_backend_name() == "postgres" else url.get_backend_name()
        identity = digest(backend, url.host, url.port, url.database, url.query.get("host"))
        timeout = {"connect_timeout": url.query.get("connect_timeout", _CONNECT_TIMEOUT_SECONDS)}
        if backend == POSTGRES:
            url = url.set(drivername="postgresql+psycopg").update_query_dict(timeout)
        elif url.drivername in MYSQL_FAMILY:
            url = url.set(drivername="mysql+pymysql").update_query_dict(timeout)
        elif url.drivername in (SQLITE, "sqlite+pysqlite") and "uri" not in url.query:
            url = _read_only_sqlite_url(url, root, location)
        return cls(url, label, location, identity)

    @property
    def backend(self) -> str:
        return self.url.get_backend_name()

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        """Yield a connection whose transaction is never committed."""
        with self.reporting_errors("cannot be reached"):
            connection = self._create_engine().connect()
        try:
            yield connection
        except BaseException:
            # Some drivers would read the rest of a result before they close.
            connection.invalidate()
            raise
        finally:
            connection.close()

    def _create_engine(self) -> sa.Engine:
        extra = {"postgresql+psycopg": "postgres", "mysql+pymysql": "mysql"}.get(self.url.drivername)
        if extra:
            with require_extra(extra, self.label):
                return sa.create_engine(self.url, poolclass=sa.NullPool)
        try:
            return sa.create_engine(self.url, poolclass=sa.NullPool)
        except (ImportError, sa.exc.NoSuchModuleError):
            raise FetchError(
                f'{self.label} needs the driver "{self.url.drivername}", which is not installed.',
                self.location,
                "Check the start of the URL, or install the SQLAlchemy driver for it in FORGE's environment.",
                code=ErrorCode.MISSING_EXTRA,
            ) from None

    @contextmanager
    def reporting_errors(self, what_happened: str, *, may_quote_values: bool = False) -> Iterator[None]:
        """Turn whatever a driver raises into a FetchError. Drivers have no class of errors in common."""
        try:
            yield
        except ForgeError:
            raise
        except Exception as error:
            cause = str(getattr(error, "orig", None) or error).strip().partition("\n")[0].rstrip(".")
            failure = FetchError(f"{self.label} {what_happened}: {self._without_secrets(cause)}.", self.location)
            if may_quote_values:
                failure.redacted = f"{self.label} {what_happened}."
            raise failure from None

    def _without_secrets(self, text: str) -> str:
        options = self.url.normalized_query
        secrets = [value for name in options if SECRET_OPTION.search(name) for value in options[name]]
        for secret in filter(None, [self.url.password, *secrets]):
            spellings = sorted({secret, quote(secret, safe=""), quote_plus(secret)}, key=len, reverse=True)
            text = re.sub("|".join(map(re.escape, spellings)), "***", text)
        return text


def _url_of(settings: DatabaseSettings, location: Location) -> sa.URL:
    name = settings.url_env or ""
    text = settings.url or os.environ.get(name)
    if not text:
        hint = f"Set it to the database's URL, such as {URL_EXAMPLE}."
        raise FetchError(f"The environment variable {name} is not set.", location, hint)
    url = parse_url(text)
    # With an @ in the password, the rest of it would be taken for the host, and be shown in the driver's error.
    if url is None or "@" in (url.host or "") or (url.password and "@" in (url.database or "")):
        hint = f"Write it as in {URL_EXAMPLE}, with %40 for an @ in the password."
        raise FetchError(f"{name} does not hold a database URL.", location, hint)
    return url


def _read_only_sqlite_url(url: sa.URL, root: Path, location: Location) -> sa.URL:
    """Return the URL that opens a file without ever creating or changing it."""
    file = root / (url.database or "")
    if not file.is_file():
        hint = "A path after sqlite:/// is relative to the project, and one after sqlite://// is absolute."
        raise FetchError(f"There is no database file {file}.", location, hint, code=ErrorCode.NOT_FOUND)
    return url.set(database=file.as_uri()).update_query_dict({"mode": "ro", "uri": "true"})
