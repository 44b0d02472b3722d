"""Splits the rows of tables among tasks, and puts the tasks' results together.

A table without a hash is split into ranges of its files, which each task reads for itself. A table with a hash is
shuffled. Its rows travel as Parquet, so that no value is ever converted to a type of Spark's.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path

from forge_dagster.core.quoting import idents, literal
from forge_dagster.core.tables import INTERNAL_PREFIX, DataFile, States, TableState
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.pipeline.distribution import PartitionSpec
from forge_dagster.sql.engine import ROW_POSITION, Engine, path_list_sql

_TASK_COLUMN = f"{INTERNAL_PREFIX}task"


@dataclass(frozen=True)
class RowRange:
    """Consecutive rows of a table: from position `start` in the first of the files up to `end` in the last."""

    files: tuple[DataFile, ...] = ()
    start: int = 0
    end: int = 0

    def rows_sql(self, engine: Engine, state: TableState) -> str:
        def scan(files: Sequence[DataFile], condition: str) -> str:
            rows = engine.scan(replace(state, files=tuple(files)), positions=True)
            return f"SELECT {idents(state.columns)} FROM ({rows}) WHERE {condition}"

        from_start, until_end = f"{ROW_POSITION} >= {self.start}", f"{ROW_POSITION} < {self.end}"
        if not self.files:
            return engine.scan(replace(state, files=()))
        if len(self.files) == 1:
            return scan(self.files, f"{from_start} AND {until_end}")
        first, *middle, last = self.files
        parts = [scan([first], from_start), *([scan(middle, "true")] if middle else []), scan([last], until_end)]
        return " UNION ALL ".join(parts)


def split_rows(state: TableState, count: int) -> list[RowRange]:
    """Return `count` ranges of about the same length, which together hold each row once."""
    length = max(ceil(sum(file.rows for file in state.files) / count), 1)
    ranges = [RowRange()] * count
    rows_before = 0
    for file in state.files:
        for index in range(rows_before // length, ceil((rows_before + file.rows) / length)):
            offset = index * length - rows_before
            so_far = ranges[index]
            start = so_far.start if so_far.files else max(offset, 0)
            ranges[index] = RowRange((*so_far.files, file), start, min(offset + length, file.rows))
        rows_before += file.rows
    return ranges


def shuffle_out(context: BuildContext, spec: PartitionSpec, row_range: RowRange, tasks: int) -> list[tuple[int, bytes]]:
    """Split a range of rows by their hash. Return Parquet files, each with the number of the task that it is for."""
    engine, folder = context.engine, context.engine.temporary_folder()
    rows = spec.prepare(context, row_range.rows_sql(engine, spec.state))
    # Hashed twice, or each task's own hash tables would fill only a fraction of their buckets.
    addressed = f"SELECT *, hash(hash({spec.hash_sql}), 0) % {tasks} AS {_TASK_COLUMN} FROM ({rows})"
    engine.execute(f"COPY ({addressed}) TO {literal(folder)} (FORMAT parquet, PARTITION_BY {_TASK_COLUMN})")
    return [(int(file.parent.name.partition("=")[2]), file.read_bytes()) for file in folder.glob("*/*")]


def with_partitions(
    context: BuildContext,
    inputs: Mapping[str, PartitionSpec],
    task: int,
    tasks: int,
    received: Iterable[tuple[str, bytes]],
) -> BuildContext:
    """Return the context for one task, with its partition of each input. `received` holds the shuffled files."""
    engine, folder = context.engine, context.engine.temporary_folder()
    files: dict[str, list[Path]] = {name: [] for name in inputs}
    for number, (name, content) in enumerate(received):
        path = folder / f"{number}.parquet"
        path.write_bytes(content)
        files[name].append(path)

    partitions = {}
    for name, spec in inputs.items():
        if files[name]:
            partitions[name] = f"FROM read_parquet({path_list_sql(files[name])}, hive_partitioning = false)"
        else:
            row_range = RowRange() if spec.hash_sql else split_rows(spec.state, tasks)[task]
            partitions[name] = spec.prepare(context, row_range.rows_sql(engine, spec.state))
    return replace(context, partitions=partitions)


def union_parts(parts: Sequence[States]) -> States | None:
    """Return each table with the files of all tasks. Return None if their columns differ, or no task has a table."""
    tables = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        states = [part[name] for part in parts if name in part]
        if any(state.fields != states[0].fields for state in states):
            return None
        files = tuple(file for state in states for file in state.files)
        tables[name] = TableState(states[0].fields, states[0].last_field_id, files)
    return tables or None
