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


@dataclass(frozen=True)
class RowScope:
    """The columns by which a source's erased rows are recognised."""

    source: str
    columns: tuple[str, ...]
    #: If set, the rows stay because they are about something else as well, and lose only these columns.
    blanked: tuple[str, ...] | None = None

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
        names = [find_name(name, values) for name in self.scope.columns]
        if not any(names):
            return "false"
        return f"coalesce({self.has_text_sql(tuple_sql([values[name] if name else 'NULL' for name in names]))}, false)"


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

    def bad_row_sql(self, text: str) -> str:
        """Return the condition that a row in quarantine may be an erased one.

        It is a JSON object if its cells are known. In any other, each piece between two delimiters is tried.
        """
        columns = {name for each in self.selectors for name in each.scope.columns}
        fields = {name: f"({text} ->> {literal(f'$.{ident(name)}')})" for name in columns}
        pieces = rf"""FROM unnest(regexp_split_to_array({text}, '[,;|\t"\r\n]')) pieces(piece)"""
        has_piece = " OR ".join(each.has_text_sql("trim(piece)") for each in self.selectors) or "false"
        has_cells = f"starts_with({text}, '{{') AND json_valid({text})"
        is_erased = self._any_sql(lambda _: True, [fields]).replace(text, f"if({has_cells}, {text}, NULL::{TEXT})")
        return f"({is_erased} OR NOT ({has_cells}) AND EXISTS ({pieces} WHERE {has_piece}))"
