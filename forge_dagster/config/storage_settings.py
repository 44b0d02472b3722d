"""The settings in forge.yaml that say where the store and the landing files are.

They are always read from the working folder, even once there is a release, because the release is in the store.
"""

import re
from pathlib import PurePath
from typing import Annotated, Literal, Self
from urllib.parse import parse_qs, urlsplit

from pydantic import AfterValidator, model_validator

from forge_dagster.config.spec import Spec


def _server(schemes: tuple[str, ...], example: str, secret: str, is_base: bool = True) -> AfterValidator:
    """Return a validator for a server's URL. No message repeats the URL, since it may contain a password.

    `secret` says where a password belongs instead. If `is_base`, paths get appended, so a final slash is dropped.
    """

    def validate(url: str) -> str:
        try:
            parts = urlsplit(url)
            is_sound = parts.scheme in schemes and bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_sound = False
        if not is_sound:
            raise ValueError(f"This is not an address such as {example}.")
        if parts.password is not None or any("password" in name for name in parse_qs(parts.query)):
            raise ValueError(f"This address holds a secret. Take it out, and {secret}.")
        return url.rstrip("/") if is_base else url

    return AfterValidator(validate)


_TOKEN_SERVER = _server(("http", "https"), "https://login.example.org/token", "use credential_env", is_base=False)


def _in_bucket(url: str) -> str:
    if not re.fullmatch(r"s3://[a-z0-9][a-z0-9.-]+(/[^/*?\[]+)*/?", url):
        raise ValueError("This is not an address such as s3://bucket/folder.")
    return url.rstrip("/")


def _shared_folder(folder: str) -> str:
    if "://" in folder:
        return _in_bucket(folder)
    if not PurePath(folder).is_absolute():
        raise ValueError("A shared warehouse is s3://bucket/folder, or the absolute path of a folder.")
    return str(PurePath(folder))


class S3Settings(Spec):
    """How to reach the S3 server."""

    endpoint: Annotated[str, _server(("http", "https"), "https://s3.eu-west-1.amazonaws.com", "set the AWS_ variables")]
    region: str
    credentials: Literal["keys", "chain"] = "keys"
    """keys: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and perhaps AWS_SESSION_TOKEN.
    chain: AWS's standard search, which goes on to profiles, web identity and the role of the container or machine.
    """


class RestCatalog(Spec):
    """An Iceberg REST catalog."""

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
    """A store on servers, used instead of the folder .forge/."""

    ledger: Annotated[str, _server(("postgresql", "postgres"), "postgresql://user@host/database", "set PGPASSWORD")]
    """A PostgreSQL database, in which FORGE keeps to the schema forge."""
    warehouse: Annotated[str, AfterValidator(_shared_folder)]
    """s3://bucket/folder, or a folder that every machine has under this path."""
    catalog: RestCatalog | None = None
    """By default it is an SQL catalog beside the ledger."""


class StorageSettings(Spec):
    """The keys of forge.yaml that every command needs in order to open the store."""

    store: SharedStore | None = None
    landing: Annotated[str, AfterValidator(_in_bucket)] | None = None
    """s3://bucket/folder, to which the sources' paths are then relative."""
    s3: S3Settings | None = None

    @property
    def places(self) -> list[str]:
        """All paths that may be S3 addresses."""
        return [self.landing or "", self.store.warehouse if self.store else ""]

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        if not self.s3 and (url := next((each for each in self.places if each.startswith("s3://")), None)):
            raise ValueError(f"{url} needs a server. Add s3: {{endpoint: ..., region: ...}}.")
        return self
