"""pyiceberg's client of a REST catalog, adapted so that it brings its own access to the files."""

from functools import partial
from typing import Any

from pyiceberg.catalog import rest
from pyiceberg.io import PY_IO_IMPL, FileIO
from pyiceberg.typedef import EMPTY_DICT, Properties
from requests import Session

from forge_dagster.store.iceberg.fileio import WarehouseFileIO

#: Client settings that a server's configuration may not change. They choose code to load, whom to ask for
#: credentials, and whether a table's older snapshots are seen.
_CLIENT_ONLY_SETTINGS = (
    PY_IO_IMPL,
    rest.AUTH,
    rest.SSL,
    rest.SIGV4,
    rest.OAUTH2_SERVER_URI,
    rest.SNAPSHOT_LOADING_MODE,
)


class RestClient(rest.RestCatalog):
    """A REST catalog with timeouts, whose server cannot change how files are accessed or credentials are fetched.

    pyiceberg has settings for none of this, so the class overrides its private methods.
    """

    def __init__(self, name: str, timeout: float, **properties: Any) -> None:
        """Connect to the catalog. `timeout` is in seconds, for each request."""
        self._timeout = timeout
        self._client_properties = dict(properties)
        super().__init__(name, **properties)

    def _fetch_config(self) -> None:
        """Take the server's configuration, except for the settings that only the client may choose."""
        super()._fetch_config()
        from_server = {name: value for name, value in self.properties.items() if name not in _CLIENT_ONLY_SETTINGS}
        from_client = {name: value for name, value in self._client_properties.items() if name in _CLIENT_ONLY_SETTINGS}
        self.properties = from_server | from_client

    def _config_headers(self, session: Session) -> None:
        """Also set the timeout, since this is the first thing done to a new session, before it asks for a token."""
        super()._config_headers(session)
        session.request = partial(session.request, timeout=self._timeout)  # type: ignore[method-assign]
        # A catalog that cannot vend storage credentials refuses a request that asks for them.
        del session.headers["X-Iceberg-Access-Delegation"]

    def _warn_oauth_tokens_deprecation(self) -> None:
        """Stay silent. pyiceberg's warning names a setting that FORGE's users do not have."""

    def _refresh_token(self) -> None:
        """Get a token in a new session, since the old one would send its expired token along with the request."""
        self._session.close()
        self._session = self._create_session()

    def _load_file_io(self, properties: Properties = EMPTY_DICT, location: str | None = None) -> FileIO:
        """Return FORGE's own FileIO, whatever the server or the table's properties name."""
        return WarehouseFileIO(self._client_properties)
