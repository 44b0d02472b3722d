"""How the rows of two states of a dataset differ."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import ident, idents
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import TableState
from forge_dagster.pipeline.masking import mask_if
from forge_dagster.release.report import ColumnDiff, DatasetDiff, SampleRow, SettingChange, ValueChange
from forge_dagster.sql import changes
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.value_comparison import added_and_removed_rows, comparable_text_sql, nearly_equal_sql

SAMPLE_SIZE = 3


@dataclass(frozen=True)
class RowComparison:
    """`hides` tells whether a column's values are masked. `shapes` holds the columns that are WKB."""

    engine: Engine
    old: TableState
    new: TableState
    hides: Callable[[str], bool] = lambda _: False
    shapes: Collection[str] = ()

    @cached_property
    def _former(self) -> dict[str, str]:
        """For each column that both have, its name in the old state."""
        return {name: found for name in self.new.columns if (found := find_name(name, self.old.columns))}

    @cached_property
    def _comparable(self) -> dict[str, tuple[str, str, str]]:
        """For each of those, SQL for its old and its new value in one type, and that type."""
        found = {}
        for name, former in self._former.items():
            was, now = self.old.columns[former], self.new.columns[name]
            old, new = f"o.{ident(former)}", f"n.{ident(name)}"
            found[name] = (
                (old, new, now)
                if was == now
                else (f"{old}::TEXT", comparable_text_sql(self.engine, new, now, was), TEXT)
            )
        return found

    def _sides(self, names: Sequence[str]) -> tuple[str, str]:
        old, new = (
            f"SELECT {', '.join(f'{self._comparable[name][side]} AS {ident(name)}' for name in names)} "
            f"FROM ({self.engine.scan(state)}) {alias}"
            for side, (state, alias) in enumerate(((self.old, "o"), (self.new, "n")))
        )
        return old, new

    def diff(self, name: str, key: Sequence[str]) -> DatasetDiff:
        """The key is used if both sides have it, and it is unique on both."""
        retyped = not self.old.has_columns(self.new.columns)
        found = DatasetDiff(
            name, "changed", self.old.rows, self.new.rows, schema_changed=retyped, schema=self._schema()
        )
        keys = [column for each in key if (column := find_name(each, self._former))]
        repeats = (f"FROM ({rows}) GROUP BY {idents(keys)} HAVING count(*) > 1" for rows in self._sides(keys))
        if keys and len(keys) == len(key) and not any(self.engine.exists(f"SELECT 1 {each}") for each in repeats):
            return self._by_key(replace(found, key=keys))
        added, removed = self.unmatched(list(self._former))
        counts = self.engine.count(added), self.engine.count(removed)
        samples = self.sample(added), self.sample(removed)
        return replace(found, added=counts[0], removed=counts[1], added_sample=samples[0], removed_sample=samples[1])

    def one_sided(self, name: str) -> DatasetDiff:
        """Of a dataset that is new or removed, for which the other state has no columns."""
        old, new = self.old.rows, self.new.rows
        found = DatasetDiff(name, "new", old, new, added=new, removed=old, schema_changed=True, schema=self._schema())
        if self.new.fields:
            return replace(found, added_sample=self.sample(self.engine.scan(self.new)))
        return replace(found, status="removed", removed_sample=self.sample(self.engine.scan(self.old)))

    def unmatched(self, names: Sequence[str]) -> tuple[str, str]:
        """Queries for the added and the removed rows, as multisets in those of these columns that both have."""
        if not (names := [name for name in names if name in self._former]):
            return self.engine.scan(self.new), self.engine.scan(self.old)
        (old, new), columns = self._sides(names), {name: self._comparable[name][2] for name in names}
        return added_and_removed_rows(
            self.engine, f"FROM {self.engine.materialize(changes.difference_sql(old, new, columns))}", columns
        )

    def sample(self, rows: str, order: Sequence[str] = ()) -> list[SampleRow]:
        picks = ", ".join(
            f"{self._text(name, ident(name), type_)} AS {ident(name)}" for name, type_ in self.engine.describe(rows)
        )
        first = f"FROM ({rows}) ORDER BY {idents(order) or 'ALL'} LIMIT {SAMPLE_SIZE}"
        return [self._masked(row) for row in self.engine.sample(f"SELECT {picks} FROM ({first})", SAMPLE_SIZE)]

    def _text(self, name: str, value: str, type_: str | None) -> str:
        return f"ST_AsText(ST_GeomFromWKB({value}))" if name in self.shapes and type_ == "BLOB" else f"{value}::TEXT"

    def _masked(self, row: Mapping[str, str | None]) -> SampleRow:
        return {name: mask_if(value, self.hides(name)) for name, value in row.items()}

    def _schema(self) -> list[SettingChange]:
        old, new = self.old.columns, self.new.columns
        retyped = [
            SettingChange(name, old.get(name), new.get(name)) for name in new | old if old.get(name) != new.get(name)
        ]
        order = [", ".join(name for name in one if name in other) for one, other in ((old, new), (new, old))]
        return retyped + ([SettingChange("(order)", *order)] if order[0] != order[1] else [])

    def _by_key(self, found: DatasetDiff) -> DatasetDiff:
        """One pass counts everything. Only what differs is then read again, for its samples."""
        engine, keys = self.engine, found.key
        match = " AND ".join(nearly_equal_sql(*self._comparable[name][:2], TEXT) for name in keys)
        sides = (
            f"(SELECT *, true AS _forge_{alias} FROM ({engine.scan(state)})) {alias}"
            for state, alias in ((self.old, "o"), (self.new, "n"))
        )
        joined = f"FROM {' FULL JOIN '.join(sides)} ON {match}"
        both = "_forge_o AND _forge_n"
        differs = {
            name: f"NOT ({nearly_equal_sql(*each)})" for name, each in self._comparable.items() if name not in keys
        }
        gained = {name: f"n.{ident(name)} IS NOT NULL" for name in self.new.columns if name not in self._former}
        lost = {name: f"o.{ident(name)} IS NOT NULL" for name in self.old.columns if name not in self._former.values()}
        conditions = {name: f"{both} AND {each}" for name, each in (differs | gained | lost).items()}
        totals = ["_forge_o IS NULL", "_forge_n IS NULL", f"{both} AND ({' OR '.join(differs.values()) or 'false'})"]
        counts = ", ".join(f"count(*) FILTER ({each})" for each in (*totals, *conditions.values()))
        [(added, removed, changed, *by_column)] = engine.rows(f"SELECT {counts} {joined}")
        counted = {name: count for name, count in zip(conditions, by_column, strict=True) if count}
        examples = self._changes(keys, joined, {name: conditions[name] for name in counted}) if counted else {}
        columns = [ColumnDiff(name, count, examples[name]) for name, count in counted.items()]
        samples = [
            self.sample(f"SELECT {idents(state.columns, alias)} {joined} WHERE {condition}", keys) if count else []
            for state, alias, condition, count in (
                (self.new, "n", totals[0], added),
                (self.old, "o", totals[1], removed),
            )
        ]
        found = replace(found, added=added, removed=removed, changed=changed, columns=columns)
        return replace(found, added_sample=samples[0], removed_sample=samples[1])

    def _changes(self, keys: Sequence[str], joined: str, conditions: Mapping[str, str]) -> dict[str, list[ValueChange]]:
        """For each column, the first rows that meet its condition."""
        engine, old, new = self.engine, self.old.columns, self.new.columns
        order = [f"k{number}" for number in range(len(keys))]
        picks = [f"n.{ident(key)} AS {alias}" for key, alias in zip(keys, order, strict=True)]
        for number, (name, condition) in enumerate(conditions.items()):
            former = self._former.get(name, name)
            before, after = (
                f"o.{ident(former)}" if former in old else "NULL",
                f"n.{ident(name)}" if name in new else "NULL",
            )
            picks += [f"{condition} AS is{number}", f"{before} AS o{number}", f"{after} AS n{number}"]
        flags = ", ".join(f"is{number}" for number in range(len(conditions)))
        rows = engine.materialize(f"FROM (SELECT {', '.join(picks)} {joined}) WHERE greatest({flags})")
        found = {}
        for number, name in enumerate(conditions):
            values = self._text(name, f"o{number}", old.get(name)), self._text(name, f"n{number}", new.get(name))
            texts = ", ".join([*values, *(f"{alias}::TEXT" for alias in order)])
            first = engine.rows(
                f"SELECT {texts} FROM {rows} WHERE is{number} ORDER BY {', '.join(order)} LIMIT {SAMPLE_SIZE}"
            )
            hidden = self.hides(name)
            found[name] = [
                ValueChange(self._masked(dict(zip(keys, key, strict=True))), mask_if(was, hidden), mask_if(now, hidden))
                for was, now, *key in first
            ]
        return found
