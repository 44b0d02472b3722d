"""Updates a step's tables from the changes of its inputs, and falls back to a full build where that is not possible."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.tables import States, TableState
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.distribution import DistributedJob
from forge_dagster.sql.engine import SqlError
from forge_dagster.sql.writer import DriftError


def update_or_rebuild_all(
    context: BuildContext,
    inputs: Sequence[str],
    update: Callable[[], States | DistributedJob],
    rebuild: Callable[[], States | DistributedJob],
) -> StagedResult | DistributedJob:
    """Call `update` if the step has been built before. If it has not, or `update` gives up, call `rebuild`.

    `update` gives up by raising NotIncrementalError. The result then says why the build was full.
    """
    cause = ""
    if context.previous_inputs is not None:
        try:
            with context.engine.scratch():
                context.require_same_columns(inputs)
                updated = update()
            return updated if isinstance(updated, DistributedJob) else StagedResult(updated, incremental=True)
        except (NotIncrementalError, DriftError) as obstacle:
            cause = str(obstacle)
        except SqlError as error:
            # An update combines old rows with new ones. That may fail even though each state alone is sound.
            reads_masked_column = any(map(context.masked_columns.in_table, (*inputs, *context.inlined_views)))
            message = error.redacted if reads_masked_column and error.redacted else error.problems[0].message
            cause = f"an error in its change ({message.rstrip('.')})"
        finally:
            context.forget_changes()
    rebuilt = rebuild()
    if isinstance(rebuilt, DistributedJob):
        return replace(rebuilt, full_build_cause=cause)
    return StagedResult(rebuilt, full_build_cause=cause)


def update_or_rebuild(
    context: BuildContext,
    table: str,
    inputs: Sequence[str],
    update: Callable[[TableState], TableState],
    rebuild: Callable[[], TableState | DistributedJob],
) -> StagedResult | DistributedJob:
    """Do the same as `update_or_rebuild_all` for a step with one table. `update` receives its previous state."""

    def rebuild_table() -> States | DistributedJob:
        rebuilt = rebuild()
        return rebuilt if isinstance(rebuilt, DistributedJob) else {table: rebuilt}

    if table not in context.states:
        context = replace(context, previous_inputs=None)
    return update_or_rebuild_all(context, inputs, lambda: {table: update(context.states[table])}, rebuild_table)
