"""Lets a dlt resource serve as a source's function, as it is.

FORGE iterates over the resource, and runs no dlt pipeline. In place of one, it provides the state in which dlt keeps
its incremental cursors, and commits that with the delivery. Nothing here imports dlt unless the project has.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from forge_dagster.core.errors import ErrorCode
from forge_dagster.core.wording import format_list
from forge_dagster.ingest.fetching.reader import FetchError
from forge_dagster.ingest.spec import Source


@contextmanager
def environment(root: Path) -> Iterator[None]:
    """Turn dlt's telemetry off, and let it find .dlt/secrets.toml in the project from any working folder."""
    settings = {"RUNTIME__DLTHUB_TELEMETRY": "false", "DLT_PROJECT_DIR": str(root)}
    added = {name: value for name, value in settings.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


class DltState:
    """The state of dlt's resources. `stored` is its text in dlt's own JSON, or None while it is empty."""

    def __init__(self, stored: str | None) -> None:
        self.stored = stored
        self._state: Any = {}

    @contextmanager
    def provided(self) -> Iterator[None]:
        """Let the resources in the block read and change the state."""
        if "dlt" not in sys.modules:
            yield
            return
        from dlt.common.configuration.container import Container
        from dlt.common.json import json
        from dlt.common.pipeline import StateInjectableContext

        self._state = json.typed_loads(self.stored) if self.stored else {}
        with Container().injectable_context(StateInjectableContext(state=self._state)):
            yield
        self.stored = json.typed_dumps(self._state) if self._state else None

    def clear(self) -> None:
        self._state.clear()


def is_source_function(function: object) -> bool:
    """Return whether this is a function with @dlt.source. Its parameters are for dlt's configuration to fill."""
    if "dlt" not in sys.modules:
        return False
    from dlt.extract import SourceFactory

    return isinstance(function, SourceFactory)


def selected_resource(value: object) -> Any:
    """Return a dlt resource, or the one that a dlt source selects. For anything else, return None."""
    if "dlt" not in sys.modules:
        return None
    from dlt.extract import DltResource, DltSource

    if not isinstance(value, DltSource):
        return value if isinstance(value, DltResource) else None
    names = list(value.selected_resources)
    if len(names) != 1:
        raise FetchError(
            f"A source is one table, but this dlt source has the resources {format_list(names, 12) or 'none'}.",
            hint='Declare a source for each, with a function that returns it as in crm().with_resources("contacts").',
        )
    return value.selected_resources[names[0]]


def replaces_all(resource: Any) -> bool:
    """Return whether a resource yields all of its rows each time, to replace the earlier ones."""
    return bool(_write_disposition(resource) == "replace")


def require_key(resource: Any, source: Source) -> None:
    """Raise if a resource yields new versions of rows, which would stand beside the old ones in this source."""
    if _write_disposition(resource) == "merge" and not source.key:
        columns = resource.compute_table_schema().get("columns", {})
        key = ", ".join(name for name, column in columns.items() if column.get("primary_key")) or "..."
        raise FetchError(
            f"The dlt resource {resource.name} merges rows, but the source has no key.",
            source.at(),
            f"Add key: [{key}].",
            code=ErrorCode.INVALID_SETTING,
        )


def _write_disposition(resource: Any) -> Any:
    declared = resource.write_disposition
    return declared.get("disposition") if isinstance(declared, dict) else declared
