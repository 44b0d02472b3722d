"""The kinds of Iceberg catalog: SQL in a file or beside the ledger, and REST."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from pyiceberg.catalog import Catalog
from pyiceberg.catalog.sql import SqlCatalog

from forge_dagster.core.errors import InvalidError
from forge_dagster.core.table_names import folder_of, iceberg_identifier
from forge_dagster.store.iceberg.fileio import WarehouseFileIO, file_io_properties

if TYPE_CHECKING:
    from forge_dagster.config.storage_settings import RestCatalog
    from forge_dagster.store.store import Store

#: In seconds, for each request to a REST catalog.
TIMEOUT = 60
_REST_SPELLING = str.maketrans({"@": "__v", "#": "_x23", "?": "_x3f"})


@dataclass(frozen=True)
class CatalogConfig:
    """How to open a catalog, and where its tables and their files go.

    Attributes:
        way_out: What to do if the catalog cannot be used.
        folder: Where the tables' locations lie. None for a REST catalog, which chooses them itself.
        self_contained: Whether every file of a table has to lie within that table's location.
        secrets: What no message may show.
    """

    open: Callable[[], Catalog]
    files: WarehouseFileIO
    recovery_hint: str
    folder: str | None
    self_contained: bool = False
    secrets: tuple[str, ...] = ()

    def identifier(self, table: str) -> tuple[str, str]:
        """Many REST catalogs take only small letters, digits and _, and they put the name into the table's location."""
        namespace, name = iceberg_identifier(table)
        return namespace, name if self.folder else name.lower().translate(_REST_SPELLING)

    def location(self, table: str) -> str | None:
        return self.folder and f"{self.folder}/{folder_of(table)}"


def catalog_config_for(store: "Store") -> CatalogConfig:
    """A data branch's is always SQL, so that nothing of it shows in a catalog that others use."""
    files, shared = file_io_properties(store.s3), store.shared_settings
    is_production = not store.branch_prefix.parts
    if shared and shared.catalog and is_production:
        return _rest(shared.catalog, files)
    folder = "/".join([store.warehouse.location, *store.branch_prefix.parts])
    if not shared:
        engine = sa.create_engine(sa.URL.create("sqlite", database=str(store.catalog_file)))
        way_out = f"If {store.catalog_file} is damaged, delete it: it is made from the ledger."
        opening = partial(_SqlCatalog, "forge", engine, warehouse=folder, **files)
        return CatalogConfig(opening, WarehouseFileIO(files), way_out, folder)
    from forge_dagster.store.ledger.postgres import get_sqlalchemy_engine

    engine, name = get_sqlalchemy_engine(shared.ledger), store.branch_prefix.name or "forge"
    opening = partial(_SqlCatalog, name, engine, warehouse=folder, **files)
    return CatalogConfig(
        opening, WarehouseFileIO(files), "", folder, self_contained=is_production and folder.startswith("s3://")
    )


class _SqlCatalog(SqlCatalog):
    """An SQL catalog that uses a given engine, where pyiceberg would make its own from an address."""

    def __init__(self, name: str, engine: sa.Engine, **properties: str) -> None:
        self._given_engine = engine
        super().__init__(name, uri=engine.url.render_as_string(), **properties)

    def _init_catalog(self) -> None:
        self.engine = self._given_engine
        super()._init_catalog()


def _rest(settings: "RestCatalog", files: dict[str, str]) -> CatalogConfig:
    from forge_dagster.store.iceberg import rest_catalog

    variables = {"token": settings.token_env, "credential": settings.credential_env}
    for variable in (each for each in variables.values() if each and not os.environ.get(each)):
        raise InvalidError(f"The catalog needs the environment variable {variable}.", settings.at(), "Set it.")
    secrets = {name: os.environ[variable].strip() for name, variable in variables.items() if variable}
    given: dict[str, Any] = settings.model_dump(include={"warehouse", "prefix", "scope"}, exclude_none=True)
    if settings.token_url:
        given["oauth2-server-uri"] = settings.token_url
    if not secrets:
        # pyiceberg would otherwise send the token "None".
        given["auth"] = {"type": "noop"}
    opening = partial(rest_catalog.RestCatalog, "forge", TIMEOUT, uri=settings.url, **given, **secrets, **files)
    # An OAuth client's secret follows the first colon.
    hidden = tuple(each.partition(":")[2] or each for each in secrets.values())
    way_out = f"Check the catalog {settings.url}" + (" and its token_url." if settings.token_url else ".")
    return CatalogConfig(opening, WarehouseFileIO(files), way_out, folder=None, self_contained=True, secrets=hidden)
