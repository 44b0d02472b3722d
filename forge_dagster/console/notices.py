"""The outcome of a form, and how the page that follows it words that."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from forge_dagster.console.auth import Visitor
from forge_dagster.console.context import RequestContext, Row
from forge_dagster.console.formatting import problem_text
from forge_dagster.console.forms import Outcome
from forge_dagster.core.errors import ErrorCode, Problem
from forge_dagster.services.journal import JournalEntry, with_details
from forge_dagster.services.results import ErasureReport


@dataclass(frozen=True)
class Notice:
    """What became of a form: its `outcome`, its `erasure` or its `refusal`."""

    #: Nobody else is shown the notice.
    visitor: Visitor
    outcome: Outcome | None = None
    erasure: ErasureReport | None = None
    refusal: Problem | None = None
    #: The form's fields, if the visitor would otherwise have to type them again.
    typed: Mapping[str, str] = field(default_factory=dict)


def notice_values(context: RequestContext, notice: Notice | None) -> Row:
    """Return the values for the notice at the top of a page."""
    if notice and notice.erasure:
        return {"erasure": notice.erasure}
    if notice and notice.outcome:
        entries = [entry for entry in context.journal if entry.id == notice.outcome.decision]
        return {"decided": next(iter(with_details(context.session, entries)), None), "warning": notice.outcome.warning}
    if notice is None or notice.refusal is None:
        return {}
    if first := _decided_first(context, notice.typed):
        return {"refusal": f"{first.made.by} decided this first.", "first": with_details(context.session, [first])[0]}

    problem = notice.refusal
    if "conflict" in notice.typed and problem.code is ErrorCode.NOT_FOUND:
        return {"refusal": "This conflict has changed or ended since you opened the page."}
    if condition := problem.fields.get("condition"):
        return {"refusal": f"{problem.fields['action']} is not allowed with these values.", "condition": condition}
    return {"refusal": problem_text(problem)}


def _decided_first(context: RequestContext, typed: Mapping[str, str]) -> JournalEntry | None:
    """Return the decision that somebody made about a form's pair or conflict."""
    pair = tuple(sorted(typed.get(side, "") for side in ("left", "right")))
    for entry in context.journal:
        is_same_pair = (entry.type, entry.records) == (typed.get("type"), pair)
        is_same_conflict = entry.conflict is not None and entry.conflict["id"] == typed.get("conflict")
        if entry.undone is None and (is_same_pair or is_same_conflict) and "decision" not in typed:
            return entry
    return None
