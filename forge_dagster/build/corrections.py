"""Finds the tables that an earlier release of FORGE may have built wrongly, so that the next build mends them.

Each correction is a reason and a test on what the store holds. An entry of an earlier release is put to the tests
once, when it is first found in force, and the ledger keeps the answer. A test may err towards a needless build, but
should pass over the tables of ordinary projects.

To add a correction, append it to `ALL` and raise `CORRECTIONS` in `store/records.py`.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from forge_dagster.core.datatypes import FLOATS, TIMES
from forge_dagster.core.errors import ForgeError, NotIncrementalError, OutageError
from forge_dagster.core.quoting import ident
from forge_dagster.core.tables import TableState
from forge_dagster.ingest.recipes import SourceRecipe
from forge_dagster.ingest.rereading import needs_rereading
from forge_dagster.ingest.withdrawal import WITHDRAWN, deliveries_in, without_withdrawn
from forge_dagster.lineage.provenance import Provenance
from forge_dagster.lineage.recipes import recipe_of
from forge_dagster.pipeline.recipe import SqlRecipe
from forge_dagster.sql.casts.dates import is_before_year_one
from forge_dagster.sql.engine import Engine, empty_table_sql
from forge_dagster.sql.lookalikes import has_lookalikes
from forge_dagster.store.ledger.ledger import Head
from forge_dagster.store.records import Entry
from forge_dagster.store.store import Store
from forge_dagster.transforms.incremental.analysis import build_relation
from forge_dagster.transforms.incremental.relation import InputRelation, RelationContext


class Subject(NamedTuple):
    """A table under test, as its last build up to `head` made it."""

    engine: Engine
    store: Store
    head: Head
    made: Provenance


def _keeps_a_withdrawn_effect(subject: Subject) -> bool:
    """A withdrawn delivery kept its columns and types, or revived an unreadable one, or doubled another."""
    engine, store, head, made = subject
    name = made.table.removeprefix("raw.")
    own, raw = head.states.get(name), head.states.get(f"raw.{name}")
    recipe = recipe_of(own) if own and raw else None
    if own is None or raw is None or not isinstance(recipe, SourceRecipe) or WITHDRAWN not in own.notes:
        return False
    if made.table != name:
        return needs_rereading(engine, store, name, recipe.source, raw, own.notes[WITHDRAWN])
    counted = deliveries_in(store.ledger, name, raw, own)
    return without_withdrawn(counted, ()) != counted


def _may_have_lost_a_change(subject: Subject) -> bool:
    """A change between values that compare equal was taken for none."""
    made = subject.made
    if made.table.startswith("raw.") or made.ledger.last_build(made.table, made.entry.id - 1) is None:
        return False
    inputs = {table: made.ledger.state(pin.state) for table, pin in made.entry.inputs.items()}
    if any(_has_negative_zero(subject.engine, state) for state in (made.state, *inputs.values())):
        return True
    if made.entry.mode != "incremental" or not isinstance(made.recipe, SqlRecipe):
        return False
    context, rows = (
        RelationContext(subject.engine),
        {table: empty_table_sql(state.columns) for table, state in inputs.items()},
    )
    try:
        root = build_relation(
            context, made.recipe.query, {t: InputRelation(context, each, each, None) for t, each in rows.items()}
        )
    except NotIncrementalError:
        return False
    return any(
        re.search(r"\b(INTERVAL|VARIANT)\b", type_) for each in root.descendants() for type_ in each.columns.values()
    )


def _has_negative_zero(engine: Engine, state: TableState) -> bool:
    conditions = (
        f"{ident(name)} = 0 AND signbit({ident(name)})"
        if type_ in FLOATS
        else rf"regexp_matches({ident(name)}::TEXT, '-0\.0\b')"
        for name, type_ in state.columns.items()
        if has_lookalikes(type_)
    )
    return _has_row(engine, state, conditions)


def _has_a_misread_date(subject: Subject) -> bool:
    """Text became a date before Christ, a date with a short year, an endless one, or the time 24:00."""
    made, conditions = subject.made, []
    kind = made.state.notes.get("recipe", {}).get("kind")
    is_from_files = made.table.startswith("raw.") or kind == "lookup"
    if kind and not is_from_files:
        return False
    for name, type_ in made.state.columns.items():
        value = ident(name)
        if type_ in TIMES:
            conditions.append(is_before_year_one(value))
        if type_ in TIMES and is_from_files:
            # The year 1 is left out: many systems write it for a missing date.
            conditions.append(f"isinf({value}) OR year({value}) BETWEEN 2 AND 999")
        if type_ == "TIME" and is_from_files:
            conditions.append(f"{value} = TIME '24:00:00'")
    return _has_row(subject.engine, made.state, conditions)


def _quotes_an_error(subject: Subject) -> bool:
    """A check on marked columns failed with an error, from which only the values that could be found were cut."""
    checks = subject.head.in_force[subject.made.table].checks
    return any(each.basis["masks"] and each.detail.startswith("This could not be checked: ") for each in checks)


def _has_row(engine: Engine, state: TableState, conditions: Iterable[str]) -> bool:
    condition = " OR ".join(f"({each})" for each in conditions)
    return bool(condition) and engine.exists(f"FROM ({engine.scan(state)}) WHERE {condition}")


#: Each reason completes "an earlier release of FORGE ...". The list only grows at its end.
ALL: list[tuple[str, Callable[[Subject], bool]]] = [
    ("left the effect of a withdrawn delivery", _keeps_a_withdrawn_effect),
    ("may have missed a change between equal values, such as 30 days and 1 month", _may_have_lost_a_change),
    ("may have misread a date, such as one of the year 0000", _has_a_misread_date),
    ("may have quoted marked values in the verdict of a check", _quotes_an_error),
]


def examine(store: Store, head: Head, entries: Iterable[Entry]) -> None:
    """Put these entries to the tests that they have not had, and note the answers in the ledger and the head."""
    with Engine(store.warehouse) as engine:
        for entry in entries:
            made = Provenance.at(store.ledger, entry.dataset, head.entry)
            assert made is not None
            try:
                with engine.scratch():
                    subject = Subject(engine, store, head, made)
                    reason = next((why for why, applies in ALL[entry.corrections :] if applies(subject)), None)
            except OutageError:
                raise
            except ForgeError:
                # A damaged table must not stop the others. It is tested again once it can be read.
                continue
            outdated = entry.outdated or (reason and f"an earlier release of FORGE {reason}")
            head.in_force[entry.dataset] = examined = replace(entry, corrections=len(ALL), outdated=outdated)
            # Whoever may only read the ledger gets the answer all the same.
            with suppress(OutageError):
                store.ledger.record_corrections(examined)
