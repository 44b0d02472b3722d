"""The settings of a fetched source, as forge.yaml declares them."""

import re
from contextlib import suppress
from datetime import timedelta
from typing import Annotated, Self

import sqlalchemy as sa
from pydantic import AfterValidator, Field, model_validator

from forge_dagster.config.spec import Spec, parse_duration
from forge_dagster.core.digest import digest

#: The names of a URL's options that hold a secret.
SECRET_OPTION = re.compile("passw|pwd|secret|token|odbc_connect", re.IGNORECASE)
URL_EXAMPLE = "postgresql://user@host/database"


def parse_url(text: str) -> sa.URL | None:
    """Return a SQLAlchemy URL, or None if the text is not one. SQLAlchemy's own error may quote the password."""
    with suppress(sa.exc.ArgumentError, ValueError):
        return sa.make_url(text.strip())
    return None


def _url_without_secret(text: str) -> str:
    url = parse_url(text)
    if url is None:
        raise ValueError(f"This is not a database URL such as {URL_EXAMPLE} or sqlite:///erp.db.")
    if url.password is not None or any(map(SECRET_OPTION.search, url.query)):
        raise ValueError("This URL holds a password. Put it into an environment variable, and name that with url_env.")
    return text


def _variable_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", text, re.ASCII):
        raise ValueError("url_env takes the name of an environment variable, such as ERP_URL, and not the URL itself.")
    return text


def parse_lookback(text: str) -> timedelta | int:
    """Parse a duration such as 10m, or for a cursor that is a number, a whole number."""
    return int(text) if text.isdecimal() else parse_duration(text)


def _lookback(text: str) -> str:
    parse_lookback(text)
    return text


class DatabaseSettings(Spec):
    """A table or a query in a database."""

    url: Annotated[str, AfterValidator(_url_without_secret)] | None = None
    """A SQLAlchemy URL without a password. An SQLite file is relative to the project."""
    url_env: Annotated[str, AfterValidator(_variable_name)] | None = None
    """The environment variable that holds the URL."""
    table: str | None = Field(None, min_length=1)
    """A table or view, perhaps with its schema. Put a name that has a dot in double quotes."""
    query: str | None = Field(None, min_length=1)
    """A SELECT in the database's own SQL."""
    cursor: str | None = Field(None, min_length=1)
    """A column that grows whenever a row is added or changed. A fetch then reads only such rows."""
    lookback: Annotated[str, AfterValidator(_lookback)] | None = None
    """How far before the cursor's last value each fetch starts, for rows that are committed late: 10m, or 1000."""

    @property
    def origin(self) -> str:
        """A short name for what is read. Another table or query has another."""
        return self.table or f"query-{digest((self.query or '').split())[:8]}"

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if (self.url is None) == (self.url_env is None):
            raise ValueError("A database needs either url or url_env.")
        if (self.table is None) == (self.query is None):
            raise ValueError("A database source needs either table or query.")
        if self.lookback and not self.cursor:
            raise ValueError("lookback needs a cursor. Add the column that tells when a row was changed.")
        return self


def _function_reference(text: str) -> str:
    module, _, name = text.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        raise ValueError(f'"{text}" is not a module and a function. Write it as in connectors.helpdesk:tickets.')
    return text


def cron_schedule(every: str) -> str:
    """Return the cron expression for a duration that divides an hour or a day, or for a day or a week."""
    minutes = parse_duration(every) / timedelta(minutes=1)
    schedules: dict[float, str] = {
        **{count: f"*/{count} * * * *" for count in range(1, 60) if 60 % count == 0},
        **{count * 60: f"0 */{count} * * *" for count in range(1, 24) if 24 % count == 0},
        24 * 60: "0 0 * * *",
        7 * 24 * 60: "0 0 * * 1",
    }
    if minutes not in schedules:
        raise ValueError(
            f"No schedule repeats every {every}. Take minutes that divide an hour, hours that divide a day, 1d or 1w."
        )
    return schedules[minutes]


def _interval(text: str) -> str:
    cron_schedule(text)
    return text


FunctionReference = Annotated[str, AfterValidator(_function_reference)]
Interval = Annotated[str, AfterValidator(_interval)]
