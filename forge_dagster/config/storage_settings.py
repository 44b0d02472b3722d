"""The part of forge.yaml that says where things lie. The working folder's counts, since it leads to the release."""

import re
from pathlib import PurePath
from typing import Annotated, Literal, Self
from urllib.parse import parse_qs, urlsplit

from pydantic import AfterValidator, model_validator

from forge_dagster.config.spec import Spec


def _server(schemes: tuple[str, ...], example: str, secret: str, is_base: bool = True) -> AfterValidator:
    """No message repeats the address, which may hold a password. One that paths are added to loses a final slash."""

    def vet(url: str) -> str:
        try:
            parts = urlsplit(url)
            is_sound = parts.scheme in schemes and bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_sound = False
        if not is_sound:
            raise ValueError(f"This is no such address as {example}.")
        if parts.password is not None or any("password" in name for name in parse_qs(parts.query)):
            raise ValueError(f"This address holds a secret. Take it out, and {secret}.")
        return url.rstrip("/") if is_base else url

    return AfterValidator(vet)


_TOKEN_SERVER = _server(("http", "https"), "https://login.example.org/token", "use credential_env", is_base=False)


def _in_bucket(url: str) -> str:
    if not re.fullmatch(r"s3://[a-z0-9][a-z0-9.-]+(/[^/*?\[]+)*/?", url):
        raise ValueError("This is no such address as s3://bucket/folder.")
    return url.rstrip("/")


def _shared_folder(place: str) -> str:
    if "://" in place:
        return _in_bucket(place)
    if not PurePath(place).is_absolute():
        raise ValueError("A shared warehouse is s3://bucket/folder, or the absolute path of a folder.")
    return str(PurePath(place))


class S3Settings(Spec):
    endpoint: Annotated[str, _server(("http", "https"), "https://s3.eu-west-1.amazonaws.com", "set the AWS_ variables")]
    region: str
    credentials: Literal["keys", "chain"] = "keys"
    """keys: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and perhaps AWS_SESSION_TOKEN.
    chain: AWS's standard search, which goes on to profiles, web identity and the role of the container or machine.
    """


class RestCatalog(Spec):
    url: Annotated[str, _server(("http", "https"), "https://catalog.example.org/iceberg", "use credential_env")]
    warehouse: str | None = None
    """The name by which the catalog knows the warehouse."""
    prefix: str | None = None
    """The part of its paths after /v1/, for a catalog that does not tell it."""
    token_env: str | None = None
    """The environment variable that holds a bearer token."""
    credential_env: str | None = None
    """The environment variable that holds an OAuth client's ID:SECRET."""
    scope: str | None = None
    """The OAuth scope to ask for."""
    token_url: Annotated[str, _TOKEN_SERVER] | None = None
    """Where the OAuth client gets its tokens. By default from the catalog, at /v1/oauth/tokens."""

    @model_validator(mode="after")
    def _has_client(self) -> Self:
        if self.token_url and not self.credential_env:
            raise ValueError("token_url needs an OAuth client. Add credential_env, the variable with its ID:SECRET.")
        return self


class SharedStore(Spec):
    """In place of the folder .forge/."""

    ledger: Annotated[str, _server(("postgresql", "postgres"), "postgresql://user@host/database", "set PGPASSWORD")]
    """A PostgreSQL database, in which FORGE keeps to the schema forge."""
    warehouse: Annotated[str, AfterValidator(_shared_folder)]
    """s3://bucket/folder, or a folder that every machine has under this path."""
    catalog: RestCatalog | None = None
    """By default it is an SQL catalog beside the ledger."""


class StorageSettings(Spec):
    store: SharedStore | None = None
    landing: Annotated[str, AfterValidator(_in_bucket)] | None = None
    """s3://bucket/folder, to which the sources' paths are then relative."""
    s3: S3Settings | None = None

    @property
    def places(self) -> list[str]:
        """Each that may be in a bucket."""
        return [self.landing or "", self.store.warehouse if self.store else ""]

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        if not self.s3 and (url := next((each for each in self.places if each.startswith("s3://")), None)):
            raise ValueError(f"{url} needs a server. Add s3: {{endpoint: ..., region: ...}}.")
        return self
