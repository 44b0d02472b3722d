"""Finds the tables that an earlier release of FORGE may have built wrongly, so that the next build mends them.

Each correction is a reason and a test on what the store holds. Each published table of an earlier release is tested
once, and the ledger keeps the answer. A test may err towards a needless build, but should leave the tables of ordinary
projects alone.

To add a correction, append it to `ALL` and raise `CORRECTION_COUNT` in `store/records.py`.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from forge_dagster.core.check_codes import CheckCode
from forge_dagster.core.datatypes import FLOATS, TIMES
from forge_dagster.core.errors import ForgeError, NotIncrementalError, OutageError
from forge_dagster.core.quoting import ident
from forge_dagster.core.table_names import Namespace, TableName
from forge_dagster.core.tables import LAST_DECISION_NOTE, TableState
from forge_dagster.ingest.notes import WITHDRAWN_NOTE
from forge_dagster.ingest.recipes import LookupRecipe, SourceRecipe
from forge_dagster.ingest.rereading import needs_rereading
from forge_dagster.ingest.withdrawal import deliveries_in, without_withdrawn
from forge_dagster.lineage.provenance import Provenance
from forge_dagster.lineage.recipes import recipe_of
from forge_dagster.ontology.matching.causes import is_clustered_as_now, would_cluster_differently
from forge_dagster.ontology.matching.graph import MatchGraph
from forge_dagster.ontology.model import side_table
from forge_dagster.pipeline.recipe import DatasetRecipe, SqlRecipe
from forge_dagster.sql.casts.dates import is_before_year_one
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.lookalikes import has_lookalikes
from forge_dagster.store.ledger.ledger import Head
from forge_dagster.store.records import Entry
from forge_dagster.store.store import Store
from forge_dagster.transforms.incremental.analysis import build_relation
from forge_dagster.transforms.incremental.relation import InputRelation, RelationContext


class SuspectTable(NamedTuple):
    """A table that an earlier release built. `build` tells how its last build made it."""

    engine: Engine
    store: Store
    head: Head
    build: Provenance


def _keeps_a_withdrawn_effect(suspect: SuspectTable) -> bool:
    """Return whether a withdrawal left columns or types behind, revived an unreadable delivery, or doubled one."""
    engine, store, head, build = suspect
    table = TableName.parse(build.table)
    if not (table.is_raw or table.is_dataset):
        return False
    source, raw = head.states.get(table.name), head.states.get(table.in_namespace(Namespace.RAW))
    if source is None or raw is None or WITHDRAWN_NOTE not in source.notes:
        return False
    recipe = recipe_of(source)
    if not isinstance(recipe, SourceRecipe):
        return False
    if table.is_raw:
        return needs_rereading(engine, store, table.name, recipe.source, raw, source.notes[WITHDRAWN_NOTE])
    counted = deliveries_in(store.ledger, table.name, raw, source)
    return without_withdrawn(counted, ()) != counted


def _may_have_lost_a_change(suspect: SuspectTable) -> bool:
    """Return whether the table involves values that compare equal although they differ, such as 0.0 and -0.0."""
    build = suspect.build
    if TableName.parse(build.table).is_raw or build.ledger.last_build(build.table, build.entry.id - 1) is None:
        return False
    inputs = {table: build.ledger.state(pin.state) for table, pin in build.entry.inputs.items()}
    if any(_has_negative_zero(suspect.engine, state) for state in (build.state, *inputs.values())):
        return True
    if build.entry.mode != "incremental" or not isinstance(build.recipe, SqlRecipe):
        return False
    context = RelationContext(suspect.engine)
    relations = {table: InputRelation(context, table, state.columns, False) for table, state in inputs.items()}
    try:
        root = build_relation(context, build.recipe.query, relations)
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


def _has_a_misread_date(suspect: SuspectTable) -> bool:
    """Return whether text was read as a date before Christ, with a short year or infinite, or as the time 24:00."""
    build, conditions = suspect.build, []
    is_from_files = TableName.parse(build.table).is_raw or isinstance(build.recipe, LookupRecipe)
    if isinstance(build.recipe, DatasetRecipe) and not is_from_files:
        return False
    for name, type_ in build.state.columns.items():
        value = ident(name)
        if type_ in TIMES:
            conditions.append(is_before_year_one(value))
        if type_ in TIMES and is_from_files:
            # The year 1 is left out: many systems write it for a missing date.
            conditions.append(f"isinf({value}) OR year({value}) BETWEEN 2 AND 999")
        if type_ == "TIME" and is_from_files:
            conditions.append(f"{value} = TIME '24:00:00'")
    return _has_row(suspect.engine, build.state, conditions)


def _quotes_an_error(suspect: SuspectTable) -> bool:
    """Return whether a check on marked columns stored the text of an error, which may quote their values."""
    checks = suspect.head.in_force[suspect.build.table].checks
    return any(each.basis["masks"] and each.code is CheckCode.ERROR for each in checks)


def _may_have_kept_a_match_apart(suspect: SuspectTable) -> bool:
    """Return whether the stored edges and decisions of a type now give other objects than those that are stored."""
    engine, store, head, build = suspect
    table = TableName.parse(build.table)
    aliases = head.states.get(side_table("aliases", table.name))
    if table.namespace is not Namespace.RECORDS or aliases is None or is_clustered_as_now(aliases.notes):
        return False
    decisions = store.ledger.decisions(build.table, build.state.notes[LAST_DECISION_NOTE])
    graph = MatchGraph.stored(engine, table.name, head.states.get, decisions)
    return graph is not None and would_cluster_differently(graph, engine.scan(aliases))


def _has_row(engine: Engine, state: TableState, conditions: Iterable[str]) -> bool:
    condition = " OR ".join(f"({each})" for each in conditions)
    return bool(condition) and engine.exists(f"FROM ({engine.scan(state)}) WHERE {condition}")


#: Each reason completes "an earlier release of FORGE ...". The list only grows at its end.
ALL: list[tuple[str, Callable[[SuspectTable], bool]]] = [
    ("left the effect of a withdrawn delivery", _keeps_a_withdrawn_effect),
    ("may have missed a change between equal values, such as 30 days and 1 month", _may_have_lost_a_change),
    ("may have misread a date, such as one of the year 0000", _has_a_misread_date),
    ("may have quoted marked values in the result of a check", _quotes_an_error),
    ("grouped some matching records wrongly", _may_have_kept_a_match_apart),
]


def apply_corrections(store: Store, head: Head, entries: Iterable[Entry]) -> None:
    """Run the tests that these entries have not had yet, and record the answers in the ledger and in `head`."""
    with Engine(store.warehouse) as engine:
        for entry in entries:
            build = Provenance.at(store.ledger, entry.dataset, head.entry)
            assert build is not None
            try:
                with engine.scratch():
                    suspect = SuspectTable(engine, store, head, build)
                    reason = next((why for why, applies in ALL[entry.corrections :] if applies(suspect)), None)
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
