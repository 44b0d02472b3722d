"""pyiceberg's REST catalog, adapted to a client that brings its own access to the files."""

from functools import partial
from typing import Any

from pyiceberg.catalog import rest
from pyiceberg.io import PY_IO_IMPL, FileIO
from pyiceberg.typedef import EMPTY_DICT, Properties
from requests import Session

from forge_dagster.store.iceberg.fileio import WarehouseFileIO

#: Client settings that a server's configuration may not change. They choose code to load, whom to ask for
#: credentials, and whether a table's older snapshots are seen.
_OWN_SETTINGS = (PY_IO_IMPL, rest.AUTH, rest.SSL, rest.SIGV4, rest.OAUTH2_SERVER_URI, rest.SNAPSHOT_LOADING_MODE)


class RestCatalog(rest.RestCatalog):
    """pyiceberg has settings for none of this, so these override its private methods."""

    def __init__(self, name: str, timeout: float, **properties: Any) -> None:
        """`timeout` is in seconds, for each request."""
        self._timeout, self._given = timeout, dict(properties)
        super().__init__(name, **properties)

    def _fetch_config(self) -> None:
        super()._fetch_config()
        theirs = {name: value for name, value in self.properties.items() if name not in _OWN_SETTINGS}
        self.properties = theirs | {name: value for name, value in self._given.items() if name in _OWN_SETTINGS}

    def _config_headers(self, session: Session) -> None:
        """This is the first thing done to a new session, before it asks for an OAuth token."""
        super()._config_headers(session)
        session.request = partial(session.request, timeout=self._timeout)  # type: ignore[method-assign]
        # A catalog that cannot vend storage credentials refuses a request that asks for them.
        del session.headers["X-Iceberg-Access-Delegation"]

    def _warn_oauth_tokens_deprecation(self) -> None:
        """pyiceberg's warning names a setting that FORGE's users do not have."""

    def _refresh_token(self) -> None:
        """In a new session, since the old one would send its expired token along with the request for the next."""
        self._session.close()
        self._session = self._create_session()

    def _load_file_io(self, properties: Properties = EMPTY_DICT, location: str | None = None) -> FileIO:
        """FORGE's own, whatever the server or the table's properties name."""
        return WarehouseFileIO(self._given)
