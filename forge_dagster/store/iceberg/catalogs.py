"""Chooses and configures the Iceberg catalog: SQL in a SQLite file, SQL beside a PostgreSQL ledger, or REST."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from forge_dagster.core.errors import InvalidError
from forge_dagster.core.table_names import folder_of, iceberg_identifier
from forge_dagster.store.iceberg.addresses import Addresses
from forge_dagster.store.iceberg.catalog import Catalog
from forge_dagster.store.iceberg.files import IcebergFiles
from forge_dagster.store.iceberg.sql_catalog import SqlCatalog
from forge_dagster.store.ledger.postgres import get_sqlalchemy_engine
from forge_dagster.store.warehouse.base import Warehouse
from forge_dagster.store.warehouse.s3 import S3

if TYPE_CHECKING:
    from forge_dagster.config.storage_settings import RestCatalog, SharedStore

#: In seconds, for each request to a REST catalog.
TIMEOUT = 60
_REST_NAME_ESCAPES = str.maketrans({"@": "__v", "#": "_x23", "?": "_x3f"})


@dataclass(frozen=True)
class CatalogConfig:
    """How to open a catalog, and where its tables and their files go."""

    open: Callable[[], Catalog]
    files: IcebergFiles
    addresses: Addresses
    #: What the user can do if the catalog cannot be used.
    recovery_hint: str
    #: The folder that holds the tables' locations. None for a REST catalog, which chooses them itself.
    folder: str | None
    #: Whether every file of a table has to lie within that table's location.
    self_contained: bool = False
    #: Tokens and client secrets, which no message may show.
    credentials: tuple[str, ...] = ()

    @property
    def is_rest(self) -> bool:
        return self.folder is None

    def identifier(self, table: str) -> tuple[str, str]:
        """Return the namespace and name of a FORGE table in this catalog."""
        namespace, name = iceberg_identifier(table)
        if self.is_rest:
            # Many REST catalogs take only small letters, digits and _, and put the name into the table's location.
            name = name.lower().translate(_REST_NAME_ESCAPES)
        return namespace, name

    def location(self, table: str) -> str | None:
        """Return the Iceberg location of a FORGE table, or None if the catalog chooses it."""
        return None if self.is_rest else f"{self.folder}/{folder_of(table)}"


def catalog_config_for(
    warehouse: Warehouse, branch_prefix: Path, catalog_file: Path, shared: "SharedStore | None", s3: S3 | None
) -> CatalogConfig:
    """Choose the catalog of a store. The arguments are the `Store` attributes of the same meaning.

    A data branch always gets a SQL catalog, so that nothing of it shows in a REST catalog that others use.
    """
    files = IcebergFiles(s3)
    is_production = not branch_prefix.parts
    folder = "/".join([warehouse.location, *branch_prefix.parts])
    addresses = Addresses(files, folder)
    if shared and shared.catalog and is_production:
        return _rest_config(shared.catalog, files, addresses)

    if shared:
        name, engine = branch_prefix.name or "forge", get_sqlalchemy_engine(shared.ledger)
        hint = ""
    else:
        name, engine = "forge", sa.create_engine(sa.URL.create("sqlite", database=str(catalog_file)))
        hint = f"If {catalog_file} is damaged, delete it: it is made from the ledger."
    return CatalogConfig(
        open=partial(SqlCatalog, name, engine, folder, files),
        files=files,
        addresses=addresses,
        recovery_hint=hint,
        folder=folder,
        self_contained=is_production and folder.startswith("s3://"),
    )


def _rest_config(settings: "RestCatalog", files: IcebergFiles, addresses: Addresses) -> CatalogConfig:
    # Imported on use, since pyiceberg is slow to import.
    from forge_dagster.store.iceberg import fileio, rest_catalog

    credentials = _read_credentials(settings)
    properties: dict[str, Any] = settings.model_dump(include={"warehouse", "prefix", "scope"}, exclude_none=True)
    properties |= {"uri": settings.url, **credentials, **fileio.file_io_properties(files.s3)}
    if settings.token_url:
        properties["oauth2-server-uri"] = settings.token_url
    if not credentials:
        # pyiceberg would otherwise send the token "None".
        properties["auth"] = {"type": "noop"}
    return CatalogConfig(
        open=partial(rest_catalog.RestCatalog, TIMEOUT, properties, files),
        files=files,
        addresses=addresses,
        recovery_hint=f"Check the catalog {settings.url}" + (" and its token_url." if settings.token_url else "."),
        folder=None,
        self_contained=True,
        # An OAuth client's secret follows the first colon.
        credentials=tuple(value.partition(":")[2] or value for value in credentials.values()),
    )


def _read_credentials(settings: "RestCatalog") -> dict[str, str]:
    """Read pyiceberg's `token` and `credential` properties from the environment variables that forge.yaml names."""
    credentials = {}
    for name, variable in (("token", settings.token_env), ("credential", settings.credential_env)):
        if not variable:
            continue
        if not os.environ.get(variable):
            message = f"The catalog needs the environment variable {variable}."
            raise InvalidError(message, settings.at(), "Set it.", fields={"variable": variable})
        credentials[name] = os.environ[variable].strip()
    return credentials
