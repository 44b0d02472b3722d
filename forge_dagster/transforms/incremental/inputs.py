"""The relation of a table that a query reads during an update: its two versions, its change and its slices."""

from collections.abc import Collection
from contextlib import nullcontext
from typing import NamedTuple

from forge_dagster.core.caching import cached_property
from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.quoting import idents
from forge_dagster.core.tables import WEIGHT, TableState
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.pipeline.slices import Keys, SharedChange, Version
from forge_dagster.sql import changes
from forge_dagster.sql.selectivity import most_selective
from forge_dagster.sql.time_limit import TimeLimit
from forge_dagster.transforms.incremental.relation import InputRelation, KeySet, RelationContext, Rows

#: A smaller table is scanned about as fast as a slice of it is found.
LARGE_INPUT_ROWS = 50_000
#: A table is a dimension of a query if another of its inputs has this many times as many rows.
_DIMENSION_RATIO = 8
#: A slice is worth cutting if it has at most this share of its table's rows.
_MAX_SHARE = 0.1
#: The same, if one scan of the table costs half as much as the whole full build.
_MAX_SHARE_IF_COSTLY = 0.04


class TooCostlyError(NotIncrementalError):
    """An update has turned out to cost more than a full build."""


class Budget(NamedTuple):
    """What an update may spend before a full build is the cheaper way."""

    limit: TimeLimit
    #: How many values (rows times columns) can be scanned in the time of a full build.
    values_in_full_build: float


def columns_read(state: TableState, names: Collection[str] | None) -> dict[str, str]:
    """Return the columns of a table that have one of these names, in lower case. None stands for all."""
    columns = state.columns
    # A table needs a column even if only its rows are counted.
    read = [name for name in columns if names is None or name.lower() in names] or list(columns)[:1]
    return {name: columns[name] for name in read}


def bind_input(build: BuildContext, table: str, names: Collection[str] | None) -> None:
    """Bind the current rows of a table in the engine, with the columns that have one of these names."""
    state = build.states[table]
    rows = build.partitions.get(table) or build.engine.scan(state.only_columns(columns_read(state, names)))
    build.engine.bind(table, rows)


class StoredInput(InputRelation):
    """An input with its rows. It has only the columns that the query may read, but its tables may have the others."""

    def __init__(
        self,
        context: RelationContext,
        build: BuildContext,
        name: str,
        names: Collection[str] | None,
        budget: Budget | None,
        largest_input_rows: int,
    ) -> None:
        """`names` are those in the query, if it reads no other columns. Without a `budget`, any cost will do."""
        states = build.input_states(name)
        super().__init__(context, name, columns_read(states.new, names), states.has_changed)
        self.is_large = build.always_incremental or states.new.rows >= LARGE_INPUT_ROWS
        self._build = build
        self._states = states
        self._budget = budget
        self._is_dimension = budget is None or states.new.rows * _DIMENSION_RATIO <= largest_input_rows
        self._shared_work = budget.limit.uncounted if budget else nullcontext

    def _rows_sql(self, version: Rows) -> str:
        if version == "empty":
            return super()._rows_sql(version)
        return self.engine.scan(getattr(self._states, version).only_columns(self.columns))

    @cached_property
    def _shared_change(self) -> SharedChange:
        with self._shared_work():
            change = self._build.shared_change(self.name)
        may_cancel = change.added and change.removed and len(self.columns) < len(self._states.new.columns)
        return self._in_own_columns(change) if may_cancel and self._is_dimension else change

    def _in_own_columns(self, change: SharedChange) -> SharedChange:
        """Leave out the updates that change only columns which the query does not read.

        A customer's new address makes no difference to revenue by segment, but finding her orders would cost a scan.
        """
        engine, rows = self.engine, f"SELECT {idents([*self.columns, WEIGHT])} FROM {change.change}"
        net = engine.materialize(changes.net_sql([rows], self.columns))
        if engine.count(f"FROM {net}") == engine.count(rows):
            return change
        return SharedChange.from_table(engine, net, engine.materialize)

    @cached_property
    def change_table(self) -> str:
        return self._shared_change.change

    @cached_property
    def signed_rows(self) -> list[tuple[int, str]]:
        if not self.has_changed:
            return []
        _, added, removed = self._shared_change
        return [(sign, f"FROM {table}") for sign, table in ((1, added), (-1, removed)) if table]

    def rows_with_keys(self, version: Version, keys: KeySet) -> str:
        table = self.table_with_keys(version, keys) if self.is_large else None
        return keys.filter(self.own_columns(f"FROM {table}") if table else self.rows(version))

    def table_with_keys(self, version: Version, keys: KeySet) -> str | None:
        column = self._most_selective_column(keys)
        values, budget = Keys(keys.table, keys.columns[column]), self._budget
        is_costly = budget is not None and self._states.new.rows * len(self.columns) > budget.values_in_full_build / 2
        share = None if budget is None else _MAX_SHARE_IF_COSTLY if is_costly else _MAX_SHARE
        with self._shared_work():
            tables = self._build.slices.slice(self.engine, self._states, column, values, self.columns, share)
        if is_costly and not tables:
            raise TooCostlyError(f"a change that reaches much of {self.name}")
        return tables[version] if tables else None

    def _most_selective_column(self, keys: KeySet) -> str:
        """Return the key column to cut a slice by. DuckDB skips rows much faster by one column than by several."""
        if len(keys.columns) == 1:
            return next(iter(keys.columns))
        return most_selective(self.engine, self._states.new, keys.table, keys.columns)[0]
