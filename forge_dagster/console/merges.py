"""The merges and splits on an object's page: where their records are now, and what can still be reversed.

The report also lists the merges of records that have since gone to another object. Only a merge whose two records are
both in this object can be reversed from its page.
"""

from collections.abc import Mapping
from datetime import datetime

from forge_dagster.console.context import RequestContext, Row
from forge_dagster.core.quoting import literal
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.type_decisions import ACTION
from forge_dagster.services.decision_kinds import REJECT
from forge_dagster.services.journal import JournalEntry
from forge_dagster.services.results import ObjectReport

_SIDES = ("left_record", "right_record")


def merge_rows(
    context: RequestContext, model: TypeModel, report: ObjectReport, owners: Mapping[str, str], *, is_now: bool
) -> list[Row]:
    """Return the report's merges and splits with all that the page shows. `owners` has each record's object.

    A merge is reversed by undoing its confirmation if it has one, and otherwise by rejecting its pair.
    """
    if not report.merges:
        return []
    may_decide = is_now and context.policy.can_decide_matches(model.table)
    entries = [entry for entry in context.journal if entry.table == model.table and entry.undone is None]
    in_force = {entry.records: entry for entry in entries}
    last_events = {tuple(row[side] for side in _SIDES): row for row in report.merges}
    details = _details(context, report)
    rows = []
    for row in report.merges:
        pair = tuple(row[side] for side in _SIDES)
        entry = in_force.get(tuple(sorted(pair, key=str)))
        keys = list(dict.fromkeys(owners[record] for record in pair if record in owners))
        is_last = last_events[pair] is row
        is_merged_here = row["event"] == "merge" and is_last and all(owners.get(each) == report.key for each in pair)
        # Either of these means that the next build splits the pair anyway.
        confirmation_is_undone = row["decision"] is not None and entry is None
        is_rejected = entry is not None and entry.kind == REJECT
        is_split = row["event"] == "split" and is_last and len(keys) == 2
        rows.append(
            {
                **row,
                **details.get((*pair, row["happened_at"]), {}),
                "entry": entry,
                "reversible": may_decide and is_merged_here and not confirmation_is_undone and not is_rejected,
                "elsewhere": [key for key in keys if key != report.key] if is_last else [],
                "edits": _edits_before_split(report, entries, keys, row) if is_split else [],
            }
        )
    return rows


def _edits_before_split(
    report: ObjectReport, entries: list[JournalEntry], keys: list[str], split: Row
) -> list[JournalEntry]:
    """Return the edits that were made while the two parts were one. Each stays with the key it was made on."""
    split_at = datetime.fromisoformat(split["happened_at"])
    merges = (datetime.fromisoformat(row["happened_at"]) for row in report.merges if row["event"] == "merge")
    merged_at = min(merges, default=split_at)
    edits = (entry for entry in entries if entry.kind == ACTION and entry.state not in ("recorded", "replaced"))
    return [
        edit for edit in edits if edit.objects and edit.objects[0][1] in keys and merged_at <= edit.made.at <= split_at
    ]


def _details(context: RequestContext, report: ObjectReport) -> dict[tuple[str, ...], Row]:
    """Return the exact probability, the threshold and the evidence of each event, by its two records and its time."""
    left_records = literal([row["left_record"] for row in report.merges])
    rows = context.rows(
        "SELECT left_record, right_record, happened_at::TEXT AS happened_at, probability, threshold, evidence "
        f"FROM ({context.system_table('merges')}) WHERE type = {literal(report.type)} AND left_record IN {left_records}"
    )
    return {(row["left_record"], row["right_record"], row["happened_at"]): row for row in rows}
