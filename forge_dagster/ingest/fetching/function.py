"""Reads the rows that a function of the project yields."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from forge_dagster.ingest.fetching import dlt_resource
from forge_dagster.ingest.fetching.reader import AddRows, FetchError, Reading, State
from forge_dagster.ingest.fetching.values import to_array
from forge_dagster.ingest.spec import Source

_BATCH_ROWS = 10_000


class FunctionReader:
    """The `Reader` of a source with `python`. `loading` imports the function, and lets it run within its block."""

    def __init__(self, source: Source, root: Path, loading: Callable[[], AbstractContextManager[Any]]) -> None:
        self._source = source
        self._root = root
        self._loading = loading

    def read(self, state: State | None, add: AddRows) -> Reading:
        is_full = state is None or self._source.mode == "snapshot"
        # A function that is given no state has to yield everything, which a full fetch relies on.
        own_state: dict[str, Any] = {} if is_full or state is None else state["function"]
        dlt_state = dlt_resource.DltState(None if is_full or state is None else state["dlt"])
        with dlt_resource.environment(self._root), self._loading() as function, dlt_state.provided():
            result = _call(function, own_state)
            if (resource := dlt_resource.selected_resource(result)) is not None:
                dlt_resource.require_key(resource, self._source)
                if dlt_resource.replaces_all(resource):
                    is_full = True
                    dlt_state.clear()
            _RowCollector(add).add_all(result)
        return Reading({"function": own_state, "dlt": dlt_state.stored}, is_full)


def _call(function: Any, state: dict[str, Any]) -> Any:
    """Call the function, with the state if it takes an argument. A dlt resource needs no call."""
    if dlt_resource.selected_resource(function) is not None:
        return function
    if not callable(function):
        raise FetchError(f"This is a {type(function).__name__}.", hint="Name a function or a dlt resource.")
    if dlt_resource.is_source_function(function) or not inspect.signature(function).parameters:
        return function()
    return function(state)


class _RowCollector:
    """Hands on whatever a function gives as tables, in the same order."""

    def __init__(self, add: AddRows) -> None:
        self._add = add
        self._columns: dict[str, list[Any]] = {}
        self._row_count = 0

    def add_all(self, result: Any) -> None:
        self._add_item(result)
        self._flush()

    def _add_item(self, item: Any) -> None:
        if isinstance(item, Mapping):
            self._add_row(item)
        elif isinstance(item, BaseModel):
            self._add_row(item.model_dump())
        elif is_dataclass(item) and not isinstance(item, type):
            self._add_row(asdict(item))
        elif hasattr(type(item), "__arrow_c_stream__"):
            self._flush()
            self._add_table(item)
        elif isinstance(item, Iterable) and not isinstance(item, str | bytes):
            for each in item:
                self._add_item(each)
        elif item is not None:
            raise FetchError(
                f"The function gave a {type(item).__name__} where a row was expected.",
                hint="Yield dicts, lists of dicts, or Arrow tables. It cannot be async.",
            )

    def _add_row(self, row: Mapping[Any, Any]) -> None:
        """Add a row's values to their columns at once, since a function may go on to change the same dict."""
        if not row.keys() <= self._columns.keys():
            self._columns |= {name: [None] * self._row_count for name in row if name not in self._columns}
        for name, values in self._columns.items():
            values.append(row.get(name))
        self._row_count += 1
        if self._row_count >= _BATCH_ROWS:
            self._flush()

    def _add_table(self, table: Any) -> None:
        pandas = sys.modules.get("pandas")
        if pandas and isinstance(table, pandas.DataFrame):
            # An index without a name only numbers the rows.
            table = pa.Table.from_pandas(table, preserve_index=any(table.index.names))
        for batch in pa.RecordBatchReader.from_stream(table):
            self._add(pa.Table.from_batches([batch]).replace_schema_metadata())

    def _flush(self) -> None:
        columns, self._columns, self._row_count = self._columns, {}, 0
        self._add(pa.table([to_array(name, values) for name, values in columns.items()], list(map(str, columns))))
