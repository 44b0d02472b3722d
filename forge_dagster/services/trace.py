"""`forge trace`: follows one value of an object back to the rows of the files that it came from.

This module checks the request and masks the report. `trace_walk.py` finds the rows, and `trace_rows.py` reads them.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import ErrorCode, ForgeError, InvalidError
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import Namespace, find_name
from forge_dagster.core.wording import suggest
from forge_dagster.lineage.provenance import Provenance
from forge_dagster.ontology.model import PropertyDef, TypeModel
from forge_dagster.ontology.objects.resolution import claims_at_sql, value_origins_sql
from forge_dagster.ontology.published import PublishedType
from forge_dagster.ontology.versions.record_migration import backward_sources, downgrade_sql
from forge_dagster.pipeline.masking import MASK, mask_if
from forge_dagster.services.access.policy import hides_free_text
from forge_dagster.services.point_in_time import TimeLike
from forge_dagster.services.results import Rows, TraceReport
from forge_dagster.services.session import Session, open_session
from forge_dagster.services.trace_rows import RawRows
from forge_dagster.services.trace_walk import TraceWalk

#: How many values of a set are also followed one by one. Each costs as much as a whole trace.
MAX_VALUES_TO_FOLLOW = 20


def trace(
    workspace: Workspace,
    type_: str,
    key: str,
    property_name: str,
    *,
    valid_at: TimeLike | None,
    known_at: TimeLike | None,
    limit: int,
    role: str | None,
) -> TraceReport:
    """Trace one property of one object, and list up to `limit` raw rows for each source."""
    with open_session(workspace, role, valid_at, known_at) as session:
        return trace_value(session, type_, key, property_name, limit=limit, known_at=known_at).report


@dataclass(frozen=True)
class Trace:
    """A trace's report, and the readers of its raw rows by source. Those last as long as the session."""

    report: TraceReport
    sources: dict[str, RawRows]


def trace_value(
    session: Session,
    type_: str,
    key: str,
    property_name: str,
    *,
    limit: int = 0,
    known_at: TimeLike | None = None,
    version: int | None = None,
) -> Trace:
    """Trace one property at the session's times. `known_at` is what the user gave, for errors.

    A property of an earlier `version` leads to those of the newest that it is computed from, and the key is the newest.
    """
    published = session.type_for_lookup(type_, known_at)
    model = published.model
    key = published.canonical_key(key)
    published = published.about_objects([key])
    wanted = model.at_version(version) if version else model
    name = _find_property(wanted, property_name)
    prop, inputs = wanted.get_property(name), backward_sources(model, wanted.number)[name]
    claims = session.engine.materialize(published.object_claims_sql(key))
    if not session.engine.exists(f"FROM {claims}"):
        raise published.unknown_key_error(key)
    instant = literal(session.time.valid)
    resolved = published.resolver.resolve_sql(claims_at_sql(f"FROM {claims}", instant))
    value, elements = _current_value(published, key, prop, downgrade_sql(model, resolved, wanted.number))
    if name in session.policy.mask_of(model.table).properties:
        note = f"The role {session.policy.role} may not see {name}, nor which rows it comes from."
        return Trace(TraceReport(model.name, key, name, MASK, False, [], [], {}, [], [], notes=[note]), {})

    provenance = Provenance.at(session.ledger, model.table, session.time.head.entry)
    assert provenance is not None
    walk = TraceWalk(session)
    if inputs:
        walk.run(published, provenance, claims, inputs, instant)
    sources = {source: RawRows(session, walk, source) for source in walk.places}
    first_rows = [origin for rows in sources.values() for origin in rows.origins(limit)]
    records = _records_by_value(session, model, inputs, resolved) if prop.many else {}
    values: Rows = [{"value": each, "records": records.get(each, []), "origins": []} for each in elements]
    for each in [each for each in values if each["records"]][:MAX_VALUES_TO_FOLLOW] if limit else ():
        own_walk = TraceWalk(session)
        own_walk.run(published, provenance, claims, inputs, instant, only_value=each["value"])
        for source in own_walk.places:
            each["origins"] += [origin for _, origin in RawRows(session, own_walk, source).origins(limit)]
    notes = list(dict.fromkeys(walk.notes))
    if wanted.number < model.number and not prop.derived and any(not each["records"] for each in values):
        notes.append(f"Version {wanted.number} computes the values of {name}, so their rows are not told apart.")
    report = TraceReport(
        type=model.name,
        key=key,
        property=name,
        value=value,
        exact=not notes,
        origins=[origin for _, origin in first_rows],
        deliveries=[delivery for delivery, _ in first_rows],
        counts={source: rows.count() for source, rows in sources.items()},
        edits=[_masked_edit(session, edit) for edit in walk.edits],
        path=walk.path[::-1],
        notes=notes,
        values=values,
    )
    return Trace(report, sources)


def _find_property(model: TypeModel, name: str) -> str:
    if (found := find_name(name, model.columns)) is None:
        raise InvalidError(
            f'{model.name} has no property "{name}".',
            hint=suggest(name, model.columns),
            code=ErrorCode.UNKNOWN_COLUMN,
            fields={"table": model.table, "column": name},
        )
    return found


def _current_value(published: PublishedType, key: str, prop: PropertyDef, row: str) -> tuple[str | None, list[str]]:
    """Return a property's value in an object's row as text, and the texts of its elements if it is a set."""
    column, type_ = ident(prop.name), published.model.name
    elements = prop.as_texts_sql(column) if prop.many else "[]"
    rows = published.engine.rows(f"SELECT {prop.as_text_sql(column)}, coalesce({elements}, []) FROM ({row})")
    if not rows:
        hint = f"forge show {type_} {key} has its timeline, and --valid-at reads another time."
        raise ForgeError(f"{type_} {key} does not exist at that time.", hint=hint, code=ErrorCode.NOT_FOUND)
    return rows[0][0], rows[0][1]


def _records_by_value(
    session: Session, model: TypeModel, names: Collection[str], resolved: str
) -> dict[str, list[str | None]]:
    """Return the records that give each value of some sets. The values of a derived set have none."""
    hides_records = session.policy.mask_of(model.table).record
    records: dict[str, list[str | None]] = {}
    for prop in model.stored_properties:
        if prop.many and prop.name in names:
            for origin in session.engine.value(f"SELECT {value_origins_sql(prop)} FROM ({resolved})"):
                if origin["record"]:
                    records.setdefault(origin["value"], []).append(mask_if(origin["record"], hides_records))
    return records


def _masked_edit(session: Session, edit: dict[str, Any]) -> dict[str, Any]:
    """Mask an edit by its own type. The trace may lead through a type that the caller may not read."""
    table = Namespace.OBJECTS.table(edit["type"])
    if not session.policy.can_read(table):
        return edit | {"object": MASK, "reason": MASK}
    mask = session.policy.mask_of(table)
    return edit | {
        "object": mask_if(edit["object"], mask.key),
        "reason": mask_if(edit["reason"], hides_free_text(mask)),
    }
