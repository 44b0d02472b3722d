"""Keeps erased rows out of a source, whichever file or fetch brings them again."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import find_name
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.keyed_hashes import keyed_hash_sql, text_table, tuple_sql
from forge_dagster.store.store import Store

#: A shorter value, such as the key 1, may as well be a quantity in somebody else's row.
_MIN_TELLING_PIECE = 5


@dataclass(frozen=True)
class RowScope:
    """The columns by which a source's erased rows are recognised."""

    source: str
    columns: tuple[str, ...]
    #: If set, the rows stay because they are about something else as well, and lose only these columns.
    blanked: tuple[str, ...] | None = None

    def text_sql(self, values: Mapping[str, str]) -> str:
        """Return SQL for these columns of a row as one text, given the SQL for each column that the row has."""
        names = [find_name(name, values) for name in self.columns]
        return tuple_sql([values[name] if name else "NULL" for name in names])

    def to_dict(self) -> dict[str, Any]:
        return {"source": self.source, "columns": self.columns, "blanked": self.blanked}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        blanked = stored["blanked"]
        return cls(stored["source"], tuple(stored["columns"]), None if blanked is None else tuple(blanked))


@dataclass(frozen=True)
class RowSelector:
    """Picks the rows whose columns, as one `tuple_sql`, are in a table of texts or of their keyed hashes."""

    scope: RowScope
    table: str
    #: Set if the table has hashes.
    secret: str | None = None

    def has_text_sql(self, text: str) -> str:
        return f"{keyed_hash_sql(self.secret, text) if self.secret else text} IN (FROM {self.table})"

    def condition(self, values: Mapping[str, str]) -> str:
        """Return the condition for a row, given the SQL for each of its columns by name."""
        if not any(find_name(name, values) for name in self.scope.columns):
            return "false"
        return f"coalesce({self.has_text_sql(self.scope.text_sql(values))}, false)"


@dataclass(frozen=True)
class RowFilter:
    """All selectors of one source. Its methods take one or more ways to read a row's columns."""

    selectors: Sequence[RowSelector]

    def __bool__(self) -> bool:
        return bool(self.selectors)

    @classmethod
    def stored(cls, engine: Engine, store: Store, source: str) -> Self:
        """Return the filter for what all erasures have removed from a source."""
        own = [(scope, digests) for scope, digests in store.erasures.digests() if scope.get("source") == source]
        secret = store.erasures.secret() if own else None
        return cls([RowSelector(RowScope.from_dict(scope), text_table(engine, each), secret) for scope, each in own])

    def _any_sql(self, is_wanted: Callable[[RowScope], bool], readings: Sequence[Mapping[str, str]]) -> str:
        conditions = (each.condition(row) for each in self.selectors if is_wanted(each.scope) for row in readings)
        return f"({' OR '.join(dict.fromkeys(conditions)) or 'false'})"

    def removes_sql(self, *readings: Mapping[str, str]) -> str:
        return self._any_sql(lambda scope: scope.blanked is None, readings)

    def blanks_sql(self, column: str, *readings: Mapping[str, str]) -> str:
        return self._any_sql(lambda scope: bool(find_name(column, scope.blanked or ())), readings)

    def blanked_columns(self, columns: Collection[str]) -> list[str]:
        """Return those of some columns that some rows lose."""
        return [name for name in columns if any(find_name(name, each.scope.blanked or ()) for each in self.selectors)]

    def bad_row_sql(self, text: str, columns: Mapping[str, str]) -> str:
        """Return the condition that a row in quarantine may be an erased one, given the source's columns in order.

        The row is a JSON object if its cells are known. Any other has too many or too few cells, so they are counted
        both from its start and from its end. A long value counts wherever it stands.
        """
        has_cells = f"starts_with({text}, '{{') AND json_valid({text})"
        cells, line = f"if({has_cells}, {text}, NULL)", f"if({has_cells}, NULL, {text})"
        pieces = rf"""regexp_split_to_array(replace({line}, '"', ''), '[,;|\t\r\n]')"""
        wanted = {name for each in self.selectors for name in each.scope.columns}
        places = {name: place for place, name in enumerate(columns) if find_name(name, wanted)}
        readings = [
            {name: f"({cells} ->> {literal(f'$.{ident(name)}')})" for name in wanted},
            {name: f"{pieces}[{place + 1}]" for name, place in places.items()},
            {name: f"{pieces}[{place - len(columns)}]" for name, place in places.items()},
        ]
        readings += [
            {name: f"TRY_CAST({cell} AS {columns.get(name, TEXT)})" for name, cell in each.items()} for each in readings
        ]
        is_erased_piece = " OR ".join(each.has_text_sql("trim(piece)") for each in self.selectors) or "false"
        long_pieces = f"FROM unnest({pieces}) pieces(piece) WHERE length(piece) >= {_MIN_TELLING_PIECE}"
        return f"({self._any_sql(lambda _: True, readings)} OR EXISTS ({long_pieces} AND ({is_erased_piece})))"
