"""The forms. Each passes one decision on to `Project` in the visitor's role, which is where rights are checked."""

from collections.abc import Callable
from typing import NamedTuple

from forge_dagster.console.action_forms import key_in
from forge_dagster.console.context import RequestContext
from forge_dagster.core.errors import InvalidError
from forge_dagster.services.decision_kinds import CONFIRM, MATCH_KINDS


class Outcome(NamedTuple):
    """What a form has recorded."""

    #: The id of the decision that it made or undid.
    decision: int
    warning: str | None = None


Form = Callable[[RequestContext], Outcome]

#: The fields that hold an action's parameters start with this.
_PARAMETER_PREFIX = "set."


def _decide_pair(context: RequestContext) -> Outcome:
    type_ = context.require("type")
    kind = context.require("verdict")
    left = context.require("left")
    right = context.require("right")
    if kind not in MATCH_KINDS:
        raise InvalidError("A pair is confirmed or rejected.")
    decide = context.project.confirm_match if kind == CONFIRM else context.project.reject_match
    return Outcome(decide(type_, left, right, reason=_reason(context), role=context.role))


def _resolve_conflict(context: RequestContext) -> Outcome:
    conflict = context.require("conflict")
    if "choice" not in context.params:
        raise InvalidError("Choose one of the candidates.")
    choice = context.params["choice"]
    return Outcome(
        context.project.resolve_conflict(conflict, choose=choice, reason=_reason(context), role=context.role)
    )


def _run_action(context: RequestContext) -> Outcome:
    parameters = {
        name.removeprefix(_PARAMETER_PREFIX): value
        for name, value in context.params.items()
        if name.startswith(_PARAMETER_PREFIX) and value
    }
    report = context.project.act(
        context.require("action"),
        key_in(context.params),
        parameters,
        reason=_reason(context),
        valid_from=context.params.get("valid_from") or None,
        role=context.role,
    )
    return Outcome(report.decision)


def _undo(context: RequestContext) -> Outcome:
    decision = context.number("decision", default=0)
    return Outcome(decision, context.project.undo(decision, reason=_reason(context), role=context.role))


def _reason(context: RequestContext) -> str:
    return context.params.get("reason", "").strip()


#: Each is posted to /decide/NAME.
FORMS: dict[str, Form] = {"pair": _decide_pair, "conflict": _resolve_conflict, "action": _run_action, "undo": _undo}
