"""The kinds of Iceberg catalog: SQL in a file or beside the ledger, and REST."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from pyiceberg.catalog import Catalog
from pyiceberg.catalog.sql import SqlCatalog

from forge_dagster.errors import InvalidError
from forge_dagster.store.fileio import properties_of
from forge_dagster.tables import folder_of, qualified

if TYPE_CHECKING:
    from forge_dagster.specs.site import RestCatalog
    from forge_dagster.store.store import Store

#: In seconds, for each request to a REST catalog.
TIMEOUT = 60


@dataclass(frozen=True)
class CatalogPlace:
    """`folder` is where the tables' own files go. A REST catalog has none, since it chooses that itself."""

    open: Callable[[], Catalog]
    way_out: str
    folder: str | None
    secrets: tuple[str, ...] = ()

    def identifier(self, table: str) -> tuple[str, str]:
        """Many REST catalogs take only small letters, digits and _."""
        namespace, name = qualified(table)
        return namespace, name if self.folder else re.sub("@", "__v", name.lower())

    def location(self, table: str) -> str | None:
        return self.folder and f"{self.folder}/{folder_of(table)}"


def catalog_of(store: "Store") -> CatalogPlace:
    """A data branch's is always SQL, so that nothing of it shows in a catalog that others use."""
    files, shared = properties_of(store.s3), store.shared
    if shared and shared.catalog and not store.staging.parts:
        return _rest(shared.catalog, files)
    folder = "/".join([store.warehouse.url, *store.staging.parts])
    if not shared:
        uri = sa.URL.create("sqlite", database=str(store.catalog_file)).render_as_string()
        way_out = f"If {store.catalog_file} is damaged, delete it: it is made from the ledger."
        return CatalogPlace(partial(SqlCatalog, "forge", uri=uri, warehouse=folder, **files), way_out, folder)
    from forge_dagster.store.postgres import address, engine_of

    def beside_ledger() -> Catalog:
        catalog = SqlCatalog(store.staging.name or "forge", uri=address(shared.ledger), warehouse=folder, **files)
        # Each would otherwise keep a connection open.
        catalog.engine.dispose()
        catalog.engine = engine_of(shared.ledger)
        return catalog

    return CatalogPlace(beside_ledger, "", folder)


def _rest(settings: "RestCatalog", files: dict[str, str]) -> CatalogPlace:
    from pyiceberg.catalog import rest
    from requests import Session

    class Impatient(rest.RestCatalog):
        """pyiceberg has no setting for a timeout, and would wait for ever."""

        def _create_session(self) -> Session:
            session: Any = super()._create_session()
            session.request = partial(session.request, timeout=TIMEOUT)
            return session  # type: ignore[no-any-return]

    variables = {"token": settings.token_env, "credential": settings.credential_env}
    for variable in (each for each in variables.values() if each and not os.environ.get(each)):
        raise InvalidError(f"The catalog needs the environment variable {variable}.", settings.at(), "Set it.")
    secrets = {name: os.environ[variable].strip() for name, variable in variables.items() if variable}
    given = settings.model_dump(include={"warehouse", "prefix", "scope"}, exclude_none=True)
    opening = partial(Impatient, "forge", uri=settings.url, **given, **secrets, **files)
    hidden = tuple(each.rpartition(":")[2] or each for each in secrets.values())
    return CatalogPlace(opening, f"Check the catalog {settings.url}.", None, hidden)
