"""Compares the rows of two states of a dataset, and takes masked samples of what differs.

With a usable key, rows are matched by it, and changed values are counted for each column. Without one, the states are
compared as multisets, so a changed row counts as one removed and one added. In the SQL, the old state has the alias `o`
and the new one `n`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from forge_dagster.core.caching import cached_property
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import ident, idents
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import INTERNAL_PREFIX, TableState
from forge_dagster.pipeline.masking import mask_if
from forge_dagster.release.report import ColumnDiff, DatasetDiff, SampleRow, SettingChange, ValueChange
from forge_dagster.sql import changes
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.value_comparison import added_and_removed_rows, comparable_text_sql, nearly_equal_sql

SAMPLE_SIZE = 3
#: In the full join of the two states, each of these is true where its side has the row, and NULL elsewhere.
_IN_OLD, _IN_NEW = f"{INTERNAL_PREFIX}o", f"{INTERNAL_PREFIX}n"


class _ValuePair(NamedTuple):
    """SQL for a column's old and new value, in one type."""

    old: str
    new: str
    type: str


@dataclass(frozen=True)
class RowComparison:
    """Compares two states of one table. Their columns may differ in name, order and type."""

    engine: Engine
    old: TableState
    new: TableState
    #: Tells by a column's name whether its values are masked in samples.
    is_masked: Callable[[str], bool] = lambda _: False
    #: The columns that hold WKB, which samples show as WKT.
    geometries: Collection[str] = ()

    def diff(self, name: str, key: Sequence[str]) -> DatasetDiff:
        """Compare the states. Rows are matched by `key` if both sides have its columns, and it is unique on both."""
        diff = DatasetDiff(
            name,
            "changed",
            self.old.rows,
            self.new.rows,
            schema_changed=not self.old.has_columns(self.new.columns),
            schema=self._schema_changes(),
        )
        if key_columns := self._usable_key(key):
            return self._compare_by_key(replace(diff, key=key_columns))
        added, removed = self.added_and_removed(list(self._old_names))
        return replace(
            diff,
            added=self.engine.count(added),
            removed=self.engine.count(removed),
            added_sample=self._sample(added),
            removed_sample=self._sample(removed),
        )

    def diff_of_one_side(self, name: str) -> DatasetDiff:
        """Describe a dataset that is new or removed. The state of the side that lacks it must have no columns."""
        old, new = self.old, self.new
        diff = DatasetDiff(
            name,
            "new",
            old.rows,
            new.rows,
            added=new.rows,
            removed=old.rows,
            schema_changed=True,
            schema=self._schema_changes(),
        )
        if new.fields:
            return replace(diff, added_sample=self._sample(self.engine.scan(new)))
        return replace(diff, status="removed", removed_sample=self._sample(self.engine.scan(old)))

    def added_and_removed(self, columns: Sequence[str]) -> tuple[str, str]:
        """Return queries for the added and the removed rows, in those of `columns` that both sides have."""
        shared = [name for name in columns if name in self._old_names]
        if not shared:
            return self.engine.scan(self.new), self.engine.scan(self.old)
        old_rows, new_rows = self._comparable_rows_sql(shared)
        types = {name: self._value_pairs[name].type for name in shared}
        change = self.engine.materialize(changes.difference_sql(old_rows, new_rows, types))
        return added_and_removed_rows(self.engine, f"FROM {change}", types)

    # Columns

    @cached_property
    def _old_names(self) -> dict[str, str]:
        """For each column that both states have, its name in the old state, which may differ in case."""
        return {name: old_name for name in self.new.columns if (old_name := find_name(name, self.old.columns))}

    @cached_property
    def _value_pairs(self) -> dict[str, _ValuePair]:
        """How to compare each column that both states have. One whose type has changed is compared as text."""
        pairs = {}
        for name, old_name in self._old_names.items():
            old_type, new_type = self.old.columns[old_name], self.new.columns[name]
            old, new = f"o.{ident(old_name)}", f"n.{ident(name)}"
            if old_type == new_type:
                pairs[name] = _ValuePair(old, new, new_type)
            else:
                new_text = comparable_text_sql(self.engine, new, new_type, old_type)
                pairs[name] = _ValuePair(f"{old}::TEXT", new_text, TEXT)
        return pairs

    def _comparable_rows_sql(self, columns: Sequence[str]) -> tuple[str, str]:
        """Return queries for the old and the new rows that give these columns the same names and types."""
        old_values = ", ".join(f"{self._value_pairs[name].old} AS {ident(name)}" for name in columns)
        new_values = ", ".join(f"{self._value_pairs[name].new} AS {ident(name)}" for name in columns)
        return (
            f"SELECT {old_values} FROM ({self.engine.scan(self.old)}) o",
            f"SELECT {new_values} FROM ({self.engine.scan(self.new)}) n",
        )

    def _schema_changes(self) -> list[SettingChange]:
        """Return the columns that were added, removed or given another type, and a change of their order."""
        old, new = self.old.columns, self.new.columns
        differing = [name for name in new | old if old.get(name) != new.get(name)]
        schema_changes = [SettingChange(name, old.get(name), new.get(name)) for name in differing]
        old_order = ", ".join(name for name in old if name in new)
        new_order = ", ".join(name for name in new if name in old)
        if old_order != new_order:
            schema_changes.append(SettingChange("(order)", old_order, new_order))
        return schema_changes

    # Matching by key

    def _usable_key(self, key: Sequence[str]) -> list[str]:
        """Return the key's columns as the new state spells them, or none if the key cannot match the rows."""
        columns = [column for name in key if (column := find_name(name, self._old_names))]
        if not columns or len(columns) != len(key):
            return []
        for rows in self._comparable_rows_sql(columns):
            if self.engine.exists(f"SELECT 1 FROM ({rows}) GROUP BY {idents(columns)} HAVING count(*) > 1"):
                return []
        return columns

    def _compare_by_key(self, diff: DatasetDiff) -> DatasetDiff:
        """Fill in the counts and samples of a diff that has a key.

        One pass over the join counts everything. Only what differs is then read again, for its samples.

            SELECT count(*) FILTER (<only in n>), count(*) FILTER (<only in o>), count(*) FILTER (<any value differs>),
                   count(*) FILTER (o.city IS DISTINCT FROM n.city), ...
            FROM old o FULL JOIN new n ON o.id IS NOT DISTINCT FROM n.id
        """
        key = diff.key
        joined = self._full_join_sql(key)
        is_added, is_removed, in_both = f"{_IN_OLD} IS NULL", f"{_IN_NEW} IS NULL", f"{_IN_OLD} AND {_IN_NEW}"
        differs = {
            name: f"NOT ({nearly_equal_sql(pair.old, pair.new, pair.type)})"
            for name, pair in self._value_pairs.items()
            if name not in key
        }
        is_changed = f"{in_both} AND ({' OR '.join(differs.values()) or 'false'})"
        by_column = {name: f"{in_both} AND {sql}" for name, sql in (differs | self._one_sided_values_sql()).items()}

        conditions = (is_added, is_removed, is_changed, *by_column.values())
        aggregates = ", ".join(f"count(*) FILTER ({condition})" for condition in conditions)
        [(added, removed, changed, *column_counts)] = self.engine.rows(f"SELECT {aggregates} {joined}")
        counts = {name: count for name, count in zip(by_column, column_counts, strict=True) if count}

        diff = replace(diff, added=added, removed=removed, changed=changed)
        if counts:
            samples = self._sample_value_changes(key, joined, {name: by_column[name] for name in counts})
            diff = replace(diff, columns=[ColumnDiff(name, count, samples[name]) for name, count in counts.items()])
        if added:
            rows = f"SELECT {idents(self.new.columns, 'n')} {joined} WHERE {is_added}"
            diff = replace(diff, added_sample=self._sample(rows, key))
        if removed:
            rows = f"SELECT {idents(self.old.columns, 'o')} {joined} WHERE {is_removed}"
            diff = replace(diff, removed_sample=self._sample(rows, key))
        return diff

    def _full_join_sql(self, key: Sequence[str]) -> str:
        pairs = [self._value_pairs[name] for name in key]
        same_key = " AND ".join(f"{pair.old} IS NOT DISTINCT FROM {pair.new}" for pair in pairs)
        old = f"(SELECT *, true AS {_IN_OLD} FROM ({self.engine.scan(self.old)})) o"
        new = f"(SELECT *, true AS {_IN_NEW} FROM ({self.engine.scan(self.new)})) n"
        return f"FROM {old} FULL JOIN {new} ON {same_key}"

    def _one_sided_values_sql(self) -> dict[str, str]:
        """Return, for each column that only one state has, the condition that a row has a value in it."""
        added = [name for name in self.new.columns if name not in self._old_names]
        dropped = [name for name in self.old.columns if name not in self._old_names.values()]
        return {
            **{name: f"n.{ident(name)} IS NOT NULL" for name in added},
            **{name: f"o.{ident(name)} IS NOT NULL" for name in dropped},
        }

    # Samples

    def _sample_value_changes(
        self, key: Sequence[str], joined: str, conditions: Mapping[str, str]
    ) -> dict[str, list[ValueChange]]:
        """Return, for each column, its old and new value in the first rows of the join that meet its condition."""
        old_types, new_types = self.old.columns, self.new.columns
        key_aliases = [f"k{number}" for number in range(len(key))]
        select_list = [f"n.{ident(column)} AS {alias}" for column, alias in zip(key, key_aliases, strict=True)]
        for number, (name, condition) in enumerate(conditions.items()):
            old_name = self._old_names.get(name, name)
            old = f"o.{ident(old_name)}" if old_name in old_types else "NULL"
            new = f"n.{ident(name)}" if name in new_types else "NULL"
            select_list += [f"{condition} AS is{number}", f"{old} AS o{number}", f"{new} AS n{number}"]
        flags = ", ".join(f"is{number}" for number in range(len(conditions)))
        differing = self.engine.materialize(f"FROM (SELECT {', '.join(select_list)} {joined}) WHERE greatest({flags})")

        key_texts = ", ".join(f"{alias}::TEXT" for alias in key_aliases)
        samples = {}
        for number, name in enumerate(conditions):
            old = self._text_sql(name, f"o{number}", old_types.get(name))
            new = self._text_sql(name, f"n{number}", new_types.get(name))
            rows = self.engine.rows(
                f"SELECT {old}, {new}, {key_texts} FROM {differing} "
                f"WHERE is{number} ORDER BY {', '.join(key_aliases)} LIMIT {SAMPLE_SIZE}"
            )
            is_masked = self.is_masked(name)
            samples[name] = [
                ValueChange(
                    key=self._mask(dict(zip(key, key_values, strict=True))),
                    before=mask_if(before, is_masked),
                    after=mask_if(after, is_masked),
                )
                for before, after, *key_values in rows
            ]
        return samples

    def _sample(self, rows: str, order: Sequence[str] = ()) -> list[SampleRow]:
        """Return the first rows of a query as masked text, sorted by the columns `order` or else by all."""
        columns = self.engine.describe(rows)
        texts = ", ".join(f"{self._text_sql(name, ident(name), type_)} AS {ident(name)}" for name, type_ in columns)
        first = f"FROM ({rows}) ORDER BY {idents(order) or 'ALL'} LIMIT {SAMPLE_SIZE}"
        return [self._mask(row) for row in self.engine.sample(f"SELECT {texts} FROM ({first})", SAMPLE_SIZE)]

    def _text_sql(self, column: str, value: str, type_: str | None) -> str:
        if column in self.geometries and type_ == "BLOB":
            return f"ST_AsText(ST_GeomFromWKB({value}))"
        return f"{value}::TEXT"

    def _mask(self, row: Mapping[str, str | None]) -> SampleRow:
        return {name: mask_if(value, self.is_masked(name)) for name, value in row.items()}
