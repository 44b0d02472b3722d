"""The columns of a source, and those of its raw table.

A source has the columns of its deliveries that are not withdrawn, each in the narrowest type that holds all of their
values. The raw table also keeps the rows of withdrawn deliveries, so it may have more columns, and wider types:

    delivery 1             {"n": 7}
    delivery 2, withdrawn  {"n": 1.5, "extra": true}
    raw table              n DOUBLE, extra BOOLEAN
    source                 n BIGINT

A value that is not withdrawn is always converted to the source's type first, and to the raw table's after that. So
converting it back is exact. Where the two tables differ, the raw state's notes hold the source's columns.
"""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, replace

from forge_dagster.core.datatypes import TEXT, common_type
from forge_dagster.core.errors import ColumnError, Location
from forge_dagster.core.quoting import ident
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import Field, TableState
from forge_dagster.ingest.notes import COLUMNS_NOTE, SOURCE_COLUMNS_NOTE, SOURCE_FIELDS_NOTE
from forge_dagster.ingest.queries import RAW_COLUMNS
from forge_dagster.sql.casts.values import strict_cast
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.writer import empty_state

#: Types by column name. A column that has had no value so far has no type.
ColumnTypes = dict[str, str | None]


def widen_columns(known: Mapping[str, str | None], arriving: Mapping[str, str | None], label: str = "") -> ColumnTypes:
    """Return the columns once the file `label` has added its own. Raise if no type holds both old and new values."""

    def refuse(name: str, old_type: str, new_type: str) -> str:
        message = f'Column "{name}" is {new_type} here, and was {old_type} in earlier deliveries.'
        hint = "Mend the file, or declare the column's type in forge.yaml."
        if TEXT in (old_type, new_type):
            hint += " If a text such as n/a stands for a missing value, also list it in read: {nulls: [...]}."
        raise ColumnError(name, message, Location(label), hint)

    return _widen(known, arriving, on_clash=refuse)


def _widen_columns_or_text(known: Mapping[str, str | None], arriving: Mapping[str, str | None]) -> ColumnTypes:
    """Return the same as `widen_columns`, but make a column text where that would raise."""
    return _widen(known, arriving, on_clash=lambda *_: TEXT)


def _widen(
    known: Mapping[str, str | None], arriving: Mapping[str, str | None], on_clash: Callable[[str, str, str], str]
) -> ColumnTypes:
    columns = dict(known)
    spellings = {name.lower(): name for name in known}
    for spelling, new_type in arriving.items():
        name = spellings.setdefault(spelling.lower(), spelling)
        old_type = columns.get(name)
        if old_type and new_type:
            columns[name] = common_type(old_type, new_type) or on_clash(name, old_type, new_type)
        else:
            columns[name] = old_type or new_type
    return columns


def default_to_text(columns: Mapping[str, str | None]) -> dict[str, str]:
    return {name: type_ or TEXT for name, type_ in columns.items()}


def type_of(name: str, columns: Mapping[str, str | None]) -> str | None:
    """Return a column's type, ignoring the case of its name. It is None if the column is absent or has had no value."""
    if name in columns:
        return columns[name]
    return columns.get(find_name(name, columns) or name)


@dataclass(frozen=True)
class ColumnLayout:
    """The columns of a source and of its raw table after some deliveries."""

    #: Empty if every delivery is withdrawn.
    source: ColumnTypes
    raw: ColumnTypes

    @classmethod
    def of(cls, raw: TableState) -> "ColumnLayout":
        raw_columns = raw.notes[COLUMNS_NOTE]
        return cls(source=dict(raw.notes.get(SOURCE_COLUMNS_NOTE, raw_columns)), raw=dict(raw_columns))

    def with_file(
        self, arriving: ColumnTypes, declared: Mapping[str, str], label: str, *, is_withdrawn: bool
    ) -> "ColumnLayout":
        """Return the layout after one more file. Raise if its types clash with the source's, unless it is withdrawn."""
        if is_withdrawn:
            raw = _widen_columns_or_text(_widen_columns_or_text(self.raw, arriving), declared)
            return ColumnLayout(self.source, raw)
        source = widen_columns(widen_columns(self.source, arriving, label), declared, label)
        return ColumnLayout(source, _widen_columns_or_text(self.raw, source))

    def stored_value_sql(self, name: str, value: str, value_type: str, *, is_withdrawn: bool) -> str:
        """Return SQL for a value as the raw table stores it in the column `name`."""
        source_type = type_of(name, self.source)
        if source_type and not is_withdrawn:
            value = strict_cast(value, value_type, source_type, name)
            value_type = source_type
        return strict_cast(value, value_type, self.raw[name] or TEXT, name)


def has_narrower_source(raw: TableState) -> bool:
    """Return whether withdrawn deliveries have left the raw table with other columns or types than its source."""
    return SOURCE_COLUMNS_NOTE in raw.notes


def source_fields(raw: TableState) -> tuple[Field, ...]:
    """Return the fields of the source's table. If every delivery is withdrawn, it keeps those of the raw table."""
    noted = tuple(Field(*field) for field in raw.notes.get(SOURCE_FIELDS_NOTE, ()))
    return noted or tuple(field for field in raw.fields if field.name not in RAW_COLUMNS)


def with_source_columns(raw: TableState, columns: ColumnTypes, previous_raw: TableState | None) -> TableState:
    """Return the raw state with the source's columns in its notes, if they differ from its own.

    The source's field ids are drawn from the raw table's, so that the two tables can share files when they agree.
    """
    if list(columns.items()) == list(raw.notes[COLUMNS_NOTE].items()):
        return raw
    earlier_fields = source_fields(previous_raw) if previous_raw else ()
    source = empty_state(default_to_text(columns), replace(raw, fields=(*raw.fields, *earlier_fields)))
    notes = {SOURCE_COLUMNS_NOTE: columns, SOURCE_FIELDS_NOTE: [list(astuple(field)) for field in source.fields]}
    return replace(raw, last_field_id=source.last_field_id, notes={**raw.notes, **notes})


def scan_as_source(engine: Engine, raw: TableState) -> str:
    """Return the query for the raw rows in the source's columns and types. Callers must leave out withdrawn rows."""
    if not has_narrower_source(raw):
        return engine.scan(raw)
    casts = [f"TRY_CAST({ident(field.name)} AS {field.type}) AS {ident(field.name)}" for field in source_fields(raw)]
    return f"SELECT {', '.join([*casts, *RAW_COLUMNS])} FROM ({engine.scan(raw)})"
