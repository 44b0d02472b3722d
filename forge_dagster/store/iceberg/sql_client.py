"""pyiceberg's client of a SQL catalog, on FORGE's own connection to the database."""

import sqlalchemy as sa
from pyiceberg.catalog.sql import SqlCatalog


class SqlClient(SqlCatalog):
    """Uses a given SQLAlchemy engine, where pyiceberg would make its own from a URL."""

    def __init__(self, name: str, engine: sa.Engine, **properties: str) -> None:
        self._given_engine = engine
        super().__init__(name, uri=engine.url.render_as_string(), **properties)

    def _init_catalog(self) -> None:
        self.engine = self._given_engine
        super()._init_catalog()
