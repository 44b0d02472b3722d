"""Builds a table from a query over a step's inputs: from their changes where that can be shown right."""

from collections.abc import Sequence
from functools import partial

from forge_dagster.engine.session import SqlError
from forge_dagster.engine.writer import DriftError, Writer, stored_columns
from forge_dagster.incremental.relation import NotIncrementalError
from forge_dagster.incremental.update import Moved, Update
from forge_dagster.steps.base import Staged, Work


def plan_update(work: Work, query: str, inputs: Sequence[str]) -> Update:
    moved = {
        name: Moved(work.old_rows(name), work.rows(name), partial(work.change, name) if work.has_moved(name) else None)
        for name in inputs
    }
    return Update(work.engine, query, moved)


def derive(work: Work, table: str, query: str, inputs: Sequence[str], pivots: bool = False) -> Staged:
    """`pivots` says that the query's columns come from the data, which DuckDB does not allow in a view."""
    engine, writer, previous = work.engine, Writer(work.engine, table), work.states.get(table)
    for name in inputs:
        engine.bind(name, work.rows(name))
    cause = ""
    if previous and work.since is not None:
        try:
            with engine.scratch():
                work.require_same_columns(inputs)
                update = plan_update(work, query, inputs)
                work.require_small_changes(inputs)
                columns = engine.describe(query)
                if not previous.has_columns(stored_columns(columns)):
                    raise NotIncrementalError("a change of its columns")
                return Staged(
                    {table: update.apply(writer, previous, [type_ for _, type_ in columns])}, incremental=True
                )
        except (NotIncrementalError, DriftError) as obstacle:
            cause = str(obstacle)
        except SqlError as error:
            # Old and new inputs meet in the terms of a change, where they may fail though each state is sound.
            cause = f"an error in its change ({error.problems[0].what.rstrip('.')})"
    result = engine.table(query) if pivots else engine.view(query)
    return Staged({table: writer.rewrite(f"FROM {result}", previous)}, cause=cause)
