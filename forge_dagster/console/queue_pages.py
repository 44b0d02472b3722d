"""The overview, the open conflicts, and the decisions on record."""

from forge_dagster.console.context import RequestContext, Row
from forge_dagster.console.reject_pages import reject_counts
from forge_dagster.core.quoting import literal
from forge_dagster.ontology.model import PropertyDef, TypeModel
from forge_dagster.services.conflict_queue import CONFLICT_ORDER, open_conflicts_sql
from forge_dagster.services.journal import is_about_conflict, search_journal, with_details
from forge_dagster.services.objects.labels import labels_of

_LATEST_DECISIONS = 5
_CONFLICTS_PER_PAGE = 20


def menu_counts(context: RequestContext) -> dict[str, int]:
    """Return how much waits on each page, for the menu."""
    return {
        "reviews": context.engine.count(context.open_reviews),
        "conflicts": context.engine.count(open_conflicts_sql(context.session, context.journal)),
        "rejects": sum(reject_counts(context).values()),
        "decisions": sum(entry.pending for entry in context.journal),
    }


def overview(context: RequestContext) -> Row:
    """The object types, the latest decisions, the checks that warn, and the datasets that did not build."""
    head = context.session.time.head
    steps = context.compiled.steps
    last_builds = {name: entry for name, entry in head.latest.items() if name in steps}
    stuck = [
        context.compiled.manifest.nodes[name].dataset
        for name, entry in last_builds.items()
        if entry.status in ("failed", "blocked")
    ]
    return {
        "types": [(model, head.states[model.table].rows, steps.get(model.table)) for model in context.types],
        "built_at": max((entry.finished_at for entry in last_builds.values()), default=None),
        "stuck": list(dict.fromkeys(stuck)),
        "warnings": [
            (name, check.name)
            for name, entry in head.in_force.items()
            if name in steps and context.policy.can_read(name)
            for check in entry.checks
            if not check.passed
        ],
        "latest": with_details(context.session, context.journal[:_LATEST_DECISIONS]),
    }


def conflicts(context: RequestContext) -> Row:
    """The open conflicts: all of them, or those that the object with the given `key` is part of."""
    rows = open_conflicts_sql(context.session, context.journal)
    if "key" in context.params:
        key = literal(context.params["key"])
        rows = f"FROM ({rows}) WHERE object = {key} OR {key} IN [c.value FOR c IN candidates]"
    page = context.page_of(rows, CONFLICT_ORDER, size=_CONFLICTS_PER_PAGE)
    for row in page.items:
        model, reference = _reference_in_conflict(context, row)
        assert reference.target is not None
        row["candidate_type"] = reference.target.name if row["property"] == reference.name else model.name
        row["datasets"] = {name: mapping.dataset for name, mapping in model.mappings.items()}
        row["may_decide"] = context.policy.can_resolve_conflict(model.table, reference.name)
        conflict = row["type"], row["object"], row["property"], [each["value"] for each in row["candidates"]]
        row["earlier"] = [entry for entry in context.journal if is_about_conflict(entry, *conflict)]
    subjects = [(row["type"], row["object"]) for row in page.items]
    candidates = [(row["candidate_type"], candidate["value"]) for row in page.items for candidate in row["candidates"]]
    return {"listed": page, "labels": labels_of(context.session, [*candidates, *subjects])}


def _reference_in_conflict(context: RequestContext, conflict: Row) -> tuple[TypeModel, PropertyDef]:
    """Return the reference property that a conflict is about, and the type that has it.

    Where several objects compete for one target, the conflict is listed under the target and names the one-to-one link.
    """
    return next(
        (model, reference)
        for model in context.models.values()
        for reference in model.references
        if conflict["property"] == reference.one_to_one
        or (conflict["type"], conflict["property"]) == (model.name, reference.name)
    )


def decisions(context: RequestContext) -> Row:
    """The decisions that match the words in `q`, the newest first."""
    return {"listed": search_journal(context.session, context.params.get("q", ""), context.paging())}
