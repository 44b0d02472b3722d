"""Unfolds the JSON text of a column that is declared as a struct, a list or a map.

The text may come from a JSON file, a Parquet column or a CSV cell. Python parses it, since it keeps every digit, and
writes it again with the declared names and with each plain value as text. DuckDB then reads that without loss:

    {"zipCode": 1067, "sum": 0.10}    becomes    {"zip_code": "1067", "sum": "0.10"}

The converter gives those texts their types. A field that is not declared is added to its struct, as an undeclared
column is to the table.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from forge_dagster.core import datatypes
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ColumnError, Location
from forge_dagster.core.quoting import literal
from forge_dagster.ingest.readers import limits
from forge_dagster.ingest.readers.cells import LINE, BadRows, FileColumn, OpenOptions, ParsedFile, RowSpool
from forge_dagster.ingest.readers.json_parser import parse_json
from forge_dagster.ingest.readers.json_values import infer_type, to_json, value_kind
from forge_dagster.ingest.readers.names import declared_spellings
from forge_dagster.sql.engine import Engine, path_list_sql

_JSON_NAMES = {"struct": "an object", "map": "an object", "list": "a list"}


def unfold_declared(engine: Engine, parsed: ParsedFile, options: OpenOptions) -> ParsedFile:
    """Return the file with nested cells in place of the JSON text of such declared columns."""
    shapes = {
        column: _Shape(type_, (column.name,), options.settings.nulls)
        for column in parsed.columns
        if column.cell_type in (TEXT, "JSON")
        and datatypes.nested_parts(type_ := options.declared_types.get(column.name, TEXT))[0]
    }
    if not shapes or options.for_shortcut:
        return replace(parsed, rows=(), unnumbered=None) if shapes else parsed

    copy = engine.temporary_folder() / "cells.parquet"
    engine.execute(f"COPY ({parsed.query}) TO {literal(str(copy))} (FORMAT parquet)")
    spool, bad_rows = RowSpool(engine), BadRows(engine, options)
    for line, *texts in _read_cells(copy, [LINE, *(column.cell for column in shapes)]):
        try:
            # The first cell says that the row stays.
            spool.add(line, ["ok", *(shape.rewrite(text) for shape, text in zip(shapes.values(), texts, strict=True))])
        except _MisfitError as misfit:
            row = json.dumps(
                {column.name: text for column, text in zip(shapes, texts, strict=True)}, ensure_ascii=False
            )
            bad_rows.add_or_raise(misfit.at(Location(options.label, line)), row)
            spool.add(line, [None])

    columns = {column: _unfolded(column, shape) for column, shape in shapes.items()}
    cells = ", ".join(
        f"from_json(texts.c{position}, {literal(json.dumps(column.cell_type))}) AS {column.cell}"
        for position, column in enumerate(columns.values(), 1)
    )
    query = (
        f"SELECT cells.* REPLACE ({cells}) FROM read_parquet({path_list_sql([copy])}, hive_partitioning = false) cells "
        f"POSITIONAL JOIN ({spool.query(len(shapes) + 1)}) texts WHERE texts.c0 IS NOT NULL"
    )
    return replace(
        parsed,
        query=query,
        columns=[columns.get(column, column) for column in parsed.columns],
        bad_rows_sql=" UNION ALL ".join(filter(None, [parsed.bad_rows_sql, bad_rows.query()])) or None,
        parquet_path=None,
    )


def _read_cells(path: Path, names: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        for batch in file.iter_batches(batch_size=4096, columns=list(names)):
            yield from zip(*(batch[name].to_pylist() for name in names), strict=True)


def _unfolded(column: FileColumn, shape: "_Shape") -> FileColumn:
    return replace(column, cell_type=shape.type(as_text=True), inferred_type=shape.type(as_text=False))


class _MisfitError(Exception):
    """A value does not have the declared shape. `fault` completes a sentence about it, and quotes none of it."""

    def __init__(self, path: tuple[str, ...], fault: str) -> None:
        self._path, self._fault = path, fault

    def at(self, location: Location) -> ColumnError:
        message = f'The value of "{".".join(self._path)}" {self._fault}.'
        hint = "Mend the value, declare it as text, or list it in read: {nulls: [...]}."
        return ColumnError(self._path[0], message, location, hint)


class _Shape:
    """One place in a declared type, and the undeclared fields that have turned up there."""

    def __init__(self, type_: str | None, path: tuple[str, ...], nulls: Collection[str]) -> None:
        #: None for a field that is not declared.
        self._declared_type = type_
        self._path = path
        self._nulls = nulls
        self._kind, parts = datatypes.nested_parts(type_ or TEXT)
        self._declared_names = [name for name, _ in parts]
        self._parts = {
            name: _Shape(part, (*path, name) if self._kind == "struct" else path, nulls) for name, part in parts
        }
        #: The names of the fields, by the keys of an object as they are written. Most objects have the same keys.
        self._names_by_keys: dict[tuple[str, ...], list[str]] = {}
        self._value_kinds: set[type | None] = set()

    def type(self, *, as_text: bool) -> str:
        """Return the type with the fields that were added, or with `as_text` the same with text for all leaves."""
        if not self._kind:
            return TEXT if as_text else self._declared_type or infer_type(self._value_kinds) or TEXT
        # A field that has had only nulls is added once a value tells its type.
        parts = [(name, part) for name, part in self._parts.items() if part._declared_type or part._value_kinds]
        return datatypes.nested_type(self._kind, [(name, part.type(as_text=as_text)) for name, part in parts])

    def rewrite(self, text: str | None) -> str | None:
        if text is None or text.strip() in ("", *self._nulls):
            return None
        try:
            value = parse_json(text)
        except (ValueError, ArithmeticError, RecursionError):
            raise _MisfitError(self._path, f"is not {_JSON_NAMES[self._kind]} in valid JSON") from None
        try:
            rewritten = json.dumps(self._with_text_leaves(value), ensure_ascii=False)
            rewritten.encode()
        except RecursionError:
            raise _MisfitError(self._path, f"nests deeper than the limit of {limits.MAX_DEPTH} levels") from None
        except UnicodeEncodeError:
            raise _MisfitError(self._path, "holds half of a character") from None
        return rewritten

    def _with_text_leaves(self, value: Any) -> Any:
        if value is None or (isinstance(value, str) and value.strip() in self._nulls):
            return None
        if not self._kind:
            if self._declared_type is None:
                self._value_kinds.add(value_kind(value))
            return value if isinstance(value, str) else to_json(value)
        if self._kind == "list" and isinstance(value, list):
            return [self._parts["element"]._with_text_leaves(item) for item in value]
        if self._kind == "list" or not isinstance(value, dict):
            raise _MisfitError(self._path, f"is not {_JSON_NAMES[self._kind]}")
        if self._kind == "map":
            return {key: self._parts["value"]._with_text_leaves(item) for key, item in value.items()}
        names = self._names_by_keys.get(tuple(value)) or self._field_names(tuple(value))
        return {
            name: self._parts[name]._with_text_leaves(item) for name, item in zip(names, value.values(), strict=True)
        }

    def _field_names(self, keys: tuple[str, ...]) -> list[str]:
        """Return the field for each key of an object, and add those that are new."""
        spellings = {name.lower(): name for name in self._parts}
        names = [spellings.setdefault(name.lower(), name) for name in declared_spellings(keys, self._declared_names)]
        if len(set(names)) < len(names) or not all(names):
            raise _MisfitError(self._path, "has an empty key, or two that differ only in case")
        if len(spellings) > limits.MAX_COLUMNS:
            raise _MisfitError(self._path, f"has more fields than the limit of {limits.MAX_COLUMNS:,}")
        for name in names:
            if name not in self._parts:
                self._parts[name] = _Shape(None, (*self._path, name), self._nulls)
        if len(self._names_by_keys) < 1000:
            self._names_by_keys[keys] = names
        return names
