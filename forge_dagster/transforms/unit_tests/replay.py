"""Checks that a transform's incremental builds give the same result as its full builds, on the rows of a unit test.

The rows are fed to it in several batches, which add, update, delete and restore some of them.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from forge_dagster.core import datatypes
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.tables import States, TableState
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.pipeline.step import Transform
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.writer import TableWriter
from forge_dagster.transforms.python_step import PythonStep
from forge_dagster.transforms.unit_tests.compare import row_diff
from forge_dagster.transforms.unit_tests.rows import fetch_rows

#: The column that numbers a test's rows from 1, and SQL for the last number.
_ROW = "_forge_row"
_LAST_ROW = f"max({_ROW}) OVER ()"


class _Batch(NamedTuple):
    #: Completes "After ...".
    description: str
    #: The condition for the rows that an input has afterwards.
    keeps: str
    alters_first_row: bool = False


_BATCHES = (
    _Batch("the first rows", f"{_ROW} * 2 <= {_LAST_ROW} + 1"),
    _Batch("adding the other rows", f"{_ROW} <= {_LAST_ROW}"),
    _Batch("updating a row", f"{_ROW} <= {_LAST_ROW}", alters_first_row=True),
    _Batch("deleting a row", f"{_ROW} < {_LAST_ROW}", alters_first_row=True),
    _Batch("restoring both", f"{_ROW} <= {_LAST_ROW}"),
)
#: For the types besides numbers, the SQL that turns a value into a greater one.
_INCREMENTS = {
    "DATE": "+ 1",
    "TIMESTAMP": "+ INTERVAL 1 DAY",
    datatypes.INSTANT: "+ INTERVAL 1 DAY",
    datatypes.TEXT: "|| 'x'",
}


def check_incremental_builds(step: Transform, context: BuildContext) -> str:
    """Return a message about the first incremental build that goes wrong, or "". The context has the test's inputs."""
    if isinstance(step, PythonStep) and not (step.source.declaration.per or step.source.declaration.stateful):
        return ""
    engine = context.engine
    # The inputs and the result of the last build.
    last: States | None = None
    for description, inputs in _input_states(context):
        if last and all(last[table].version == state.version for table, state in inputs.items()):
            continue
        with engine.scratch():
            try:
                full = step.stage_locally(replace(context, states=inputs)).tables[step.name]
            except ForgeError:
                # Some of the rows, or an altered one, need not be valid input.
                continue
            if last is None:
                last = {**inputs, step.name: full}
                continue
            try:
                staged = step.stage_locally(replace(context, states={**last, **inputs}, previous_inputs=last))
            except ForgeError as error:
                return f"After {description}, the incremental build fails, but a full one does not.\n{error}"
            incremental = staged.tables[step.name]
            expected, actual = fetch_rows(engine, engine.scan(full)), fetch_rows(engine, engine.scan(incremental))
        if diff := row_diff(expected, actual, ("full", "incremental")):
            return f"After {description}, the incremental result differs from a full build. {_hint(step)}\n{diff}"
        last = {**inputs, step.name: incremental}
    return ""


def _hint(step: Transform) -> str:
    if not isinstance(step, PythonStep):
        return "Does the query leave an order open?"
    if step.source.declaration.stateful:
        return "Does the function handle rows whose _change is -1?"
    return "The function breaks the promise of per."


def _input_states(context: BuildContext) -> Iterator[tuple[str, States]]:
    """Yield the states that the inputs go through, each with a description. The first input also changes alone."""
    engine, states = context.engine, dict(context.states)
    numbered = {
        table: engine.materialize(f"SELECT *, row_number() OVER () AS {_ROW} FROM ({context.rows_sql(table)})")
        for table in states
    }
    for batch in _BATCHES:
        for position, (table, given) in enumerate(context.states.items()):
            alteration = _alter_first_row_sql(engine, given) if batch.alters_first_row else ""
            rows = f"SELECT * EXCLUDE ({_ROW}) {alteration} FROM {numbered[table]} QUALIFY {batch.keeps}"
            states[table] = TableWriter(engine, table).rewrite(rows, states[table])
            if position == 0 and batch is not _BATCHES[0]:
                yield f"{batch.description} of {table}", dict(states)
        yield batch.description, dict(states)


def _alter_first_row_sql(engine: Engine, state: TableState) -> str:
    """Return a clause such as `REPLACE (if(_forge_row = 1, CAST('21' AS INTEGER), amount) AS amount)`, or "".

    The new value is greater than all others, so that no tie arises. Keys tend to come first, so this takes the last
    column with numbers or times, and otherwise the last one with text.
    """
    last_first = reversed(state.columns.items())
    for name, type_ in sorted(last_first, key=lambda column: column[1] == datatypes.TEXT):
        increment = "+ 1" if datatypes.is_number(type_) else _INCREMENTS.get(type_)
        if increment is None:
            continue
        greatest = f"SELECT max({ident(name)}) AS top FROM ({engine.scan(state)})"
        value = engine.value(f"SELECT TRY_CAST(TRY(top {increment}) AS {type_})::TEXT FROM ({greatest})")
        if value is not None:
            return f"REPLACE (if({_ROW} = 1, CAST({literal(value)} AS {type_}), {ident(name)}) AS {ident(name)})"
    return ""
