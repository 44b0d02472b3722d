"""The columns of a source, and those of its raw table.

A source has the columns of its deliveries that are not withdrawn, each in the narrowest type that holds all of their
values. The raw table also keeps the rows of withdrawn deliveries, so it may have more columns, and wider types:

    delivery 1             {"n": 7}
    delivery 2, withdrawn  {"n": 1.5, "extra": true}
    raw table              n DOUBLE, extra BOOLEAN
    source                 n BIGINT

A value that counts is always converted to the source's type first, and to the raw table's after that. So converting
it back is exact. Where the two tables differ, the raw state's notes hold the source's columns.
"""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace

from forge_dagster.core.datatypes import TEXT, common_type
from forge_dagster.core.errors import ColumnError, Location
from forge_dagster.core.quoting import ident
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import Field, TableState
from forge_dagster.ingest.queries import RAW_COLUMNS
from forge_dagster.sql.casts.values import strict_cast
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.writer import empty_state

#: Types by column name. A column that has had no value so far has no type.
ColumnTypes = dict[str, str | None]
_SOURCE_COLUMNS, _SOURCE_FIELDS = "source_columns", "source_fields"


def widen_columns(known: Mapping[str, str | None], arriving: Mapping[str, str | None], label: str) -> ColumnTypes:
    """The source's columns once the file `label` has brought these. Raises if no type holds old and new values."""
    columns = dict(known)
    for written, type_ in arriving.items():
        name = find_name(written, columns) or written
        before = columns.get(name)
        columns[name] = common_type(before, type_) if before and type_ else before or type_
        if before and columns[name] is None:
            message = f'Column "{name}" is {type_} here, and was {before} in earlier deliveries.'
            raise ColumnError(
                name, message, Location(label), "Mend the file, or declare the column's type in forge.yaml."
            )
    return columns


def widen_columns_or_text(known: Mapping[str, str | None], arriving: Mapping[str, str | None]) -> ColumnTypes:
    """The raw table's columns once a file has brought these. Types that have no common one become text."""
    columns = dict(known)
    for name, type_ in arriving.items():
        try:
            columns = widen_columns(columns, {name: type_}, "")
        except ColumnError as clash:
            columns[clash.column] = TEXT
    return columns


def default_to_text(columns: Mapping[str, str | None]) -> dict[str, str]:
    return {name: type_ or TEXT for name, type_ in columns.items()}


def type_of(name: str, columns: Mapping[str, str | None]) -> str | None:
    """A column's type, ignoring case. None if it is absent or has had no value."""
    return columns.get(find_name(name, columns) or name)


@dataclass(frozen=True)
class ColumnLayout:
    """The columns of a source and of its raw table after some deliveries."""

    source: ColumnTypes
    raw: ColumnTypes

    @classmethod
    def of(cls, raw: TableState) -> "ColumnLayout":
        """The source's columns are empty if every delivery is withdrawn."""
        return cls(dict(raw.notes.get(_SOURCE_COLUMNS, raw.notes["columns"])), dict(raw.notes["columns"]))

    def with_file(
        self, arriving: ColumnTypes, declared: Mapping[str, str], label: str, is_withdrawn: bool
    ) -> "ColumnLayout":
        """With one more file. Raises if the file counts and its types clash with the source's."""
        if is_withdrawn:
            return ColumnLayout(self.source, widen_columns_or_text(widen_columns_or_text(self.raw, arriving), declared))
        source = widen_columns(widen_columns(self.source, arriving, label), declared, label)
        return ColumnLayout(source, widen_columns_or_text(self.raw, source))

    def stored_value_sql(self, name: str, value: str, held: str, counts: bool) -> str:
        """SQL for a value of the type `held` as the raw table stores it."""
        if counts and (narrow := type_of(name, self.source)):
            value, held = strict_cast(value, held, narrow, name), narrow
        return strict_cast(value, held, self.raw[name] or TEXT, name)


def has_narrower_source(raw: TableState) -> bool:
    return _SOURCE_COLUMNS in raw.notes


def source_fields(raw: TableState) -> tuple[Field, ...]:
    """The fields of the source's table. If every delivery is withdrawn, the empty source keeps the raw table's."""
    noted = tuple(Field(*field) for field in raw.notes.get(_SOURCE_FIELDS, ()))
    return noted or tuple(field for field in raw.fields if field.name not in RAW_COLUMNS)


def with_source_columns(raw: TableState, columns: ColumnTypes, previous: TableState | None) -> TableState:
    """Note the source's columns in a raw state, if they differ from its own.

    The source's field ids are drawn from the raw table's, so that the two tables can share files when they agree.
    """
    if list(columns.items()) == list(raw.notes["columns"].items()):
        return raw
    known = replace(raw, fields=(*raw.fields, *(source_fields(previous) if previous else ())))
    own = empty_state(default_to_text(columns), known)
    notes = {_SOURCE_COLUMNS: columns, _SOURCE_FIELDS: [list(astuple(field)) for field in own.fields]}
    return replace(raw, last_field_id=own.last_field_id, notes={**raw.notes, **notes})


def scan_as_source(engine: Engine, raw: TableState) -> str:
    """The query for the raw rows in the source's columns and types. Callers leave out the withdrawn ones."""
    if not has_narrower_source(raw):
        return engine.scan(raw)
    picks = [f"TRY_CAST({ident(field.name)} AS {field.type}) AS {ident(field.name)}" for field in source_fields(raw)]
    return f"SELECT {', '.join([*picks, *RAW_COLUMNS])} FROM ({engine.scan(raw)})"
