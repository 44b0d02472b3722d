"""Feeds a test's rows to a transform in several batches, and compares each increment with a full build."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from forge_dagster.core import datatypes
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.tables import TableState
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.pipeline.step import Transform
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.writer import TableWriter
from forge_dagster.transforms.python_step import PythonStep
from forge_dagster.transforms.unit_tests.compare import row_diff

_ROW = "_forge_row"


def check_incremental_builds(step: Transform, given: BuildContext) -> str:
    """What went wrong, or nothing. `given` holds the test's inputs."""
    if isinstance(step, PythonStep) and not (step.source.declaration.per or step.source.declaration.stateful):
        return ""
    engine = given.engine
    last: dict[str, TableState] | None = None
    for event, inputs in _batches(given):
        if last and all(last[table].version == state.version for table, state in inputs.items()):
            continue
        with engine.scratch():
            try:
                full = step.stage_locally(replace(given, states=inputs)).tables[step.name]
            except ForgeError:
                # Part of the rows, or an altered one, need not be valid input.
                continue
            result = full
            if last:
                try:
                    staged = step.stage_locally(replace(given, states={**last, **inputs}, previous_inputs=last))
                except ForgeError as error:
                    return f"After {event}, the incremental build fails, but a full one does not.\n{error}"
                result = staged.tables[step.name]
                expected, found = (engine.arrow(engine.scan(state)).to_pylist() for state in (full, result))
                if diff := row_diff(expected, found, ("full", "incremental")):
                    return f"After {event}, the incremental result differs from a full build. {_hint(step)}\n{diff}"
        last = {**inputs, step.name: result}
    return ""


def _hint(step: Transform) -> str:
    if not isinstance(step, PythonStep):
        return "Does the query leave an order open?"
    if step.source.declaration.stateful:
        return "Does the function handle rows whose _change is -1?"
    return "The function breaks the promise of per."


def _batches(given: BuildContext) -> Iterator[tuple[str, Mapping[str, TableState]]]:
    """The states that the inputs go through. Where there are several, the first also changes alone."""
    engine, states = given.engine, dict(given.states)
    numbered = {
        table: engine.materialize(f"SELECT *, row_number() OVER () AS {_ROW} FROM ({given.rows_sql(table)})")
        for table in states
    }

    def put(table: str, keep: str, update: bool = False) -> None:
        change = _altered(engine, given.states[table]) if update else ""
        kept = keep.format(last=f"max({_ROW}) OVER ()")
        rows = f"SELECT * EXCLUDE ({_ROW}) {change} FROM {numbered[table]} QUALIFY {kept}"
        states[table] = TableWriter(engine, table).rewrite(rows, states[table])

    events = [
        ("the first rows", f"{_ROW} * 2 <= {{last}} + 1", False),
        ("adding the other rows", f"{_ROW} <= {{last}}", False),
        ("updating a row", f"{_ROW} <= {{last}}", True),
        ("deleting a row", f"{_ROW} < {{last}}", True),
        ("restoring both", f"{_ROW} <= {{last}}", False),
    ]
    for number, (event, keep, update) in enumerate(events):
        for place, table in enumerate(given.states):
            put(table, keep, update)
            if number and not place:
                yield f"{event} of {table}", dict(states)
        yield event, dict(states)


def _altered(engine: Engine, state: TableState) -> str:
    """A REPLACE clause that gives the first row a value that no other has, so that no tie arises.

    It takes the last number or time that has values, since keys tend to come first, and else the last text.
    """
    steps = {
        "DATE": "+ 1",
        "TIMESTAMP": "+ INTERVAL 1 DAY",
        datatypes.INSTANT: "+ INTERVAL 1 DAY",
        datatypes.TEXT: "|| 'x'",
    }
    last_first = reversed(state.columns.items())
    for name, type_ in sorted(last_first, key=lambda column: column[1] == datatypes.TEXT):
        if step := "+ 1" if datatypes.is_number(type_) else steps.get(type_):
            top = f"SELECT max({ident(name)}) AS top FROM ({engine.scan(state)})"
            beyond = f"SELECT TRY_CAST(TRY(top {step}) AS {type_})::TEXT FROM ({top})"
            if (value := engine.value(beyond)) is not None:
                return f"REPLACE (if({_ROW} = 1, CAST({literal(value)} AS {type_}), {ident(name)}) AS {ident(name)})"
    return ""
