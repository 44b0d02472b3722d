"""The forms. Each makes one decision through the project, and returns the id of the one that it is about."""

from collections.abc import Callable

from forge_dagster.console.context import RequestContext
from forge_dagster.console.journal import notes
from forge_dagster.core.errors import AccessDeniedError, ForgeError, InvalidError
from forge_dagster.core.quoting import literal


def _permit(context: RequestContext, permitted: bool) -> None:
    if not permitted:
        raise AccessDeniedError(f"The role {context.role} may not decide this.")


def _reason(context: RequestContext) -> str:
    return context.asked.get("reason", "").strip()


def pair(context: RequestContext) -> int:
    type_, kind, records = (
        context.require("type"),
        context.require("verdict"),
        (context.require("left"), context.require("right")),
    )
    if kind not in ("confirm", "reject"):
        raise InvalidError("A pair is confirmed or rejected.")
    _permit(context, context.may(kind, f"objects.{type_}"))
    decide = context.project.confirm_match if kind == "confirm" else context.project.reject_match
    return decide(type_, *records, reason=_reason(context))


def conflict(context: RequestContext) -> int:
    """A role that may not see a conflict's values does not see its id either."""
    name = context.require("conflict")
    if context.access:
        _permit(context, "conflicts" in context.access.role.spec.decides)
        if not context.engine.exists(f"FROM ({context.table('forge.conflicts')}) WHERE id = {literal(name)}"):
            raise ForgeError("This conflict is not open any more.")
    if "choice" not in context.asked:
        raise InvalidError("Choose one of the candidates.")
    return context.project.resolve_conflict(name, choose=context.asked["choice"], reason=_reason(context))


def action(context: RequestContext) -> int:
    name, key = context.require("action"), context.require("key")
    given = {
        key.removeprefix("set."): value for key, value in context.asked.items() if key.startswith("set.") and value
    }
    since = context.asked.get("valid_from") or None
    return context.project.act(name, key, given, reason=_reason(context), valid_from=since, role=context.role).decision


def undo(context: RequestContext) -> int:
    number = context.number("decision", 0)
    note = next((each for each in notes(context) if each.id == number), None)
    _permit(context, context.access is None or (note is not None and (note.may_undo or note.undone_by is not None)))
    context.project.undo(number, reason=_reason(context))
    return number


FORMS: dict[str, Callable[[RequestContext], int]] = {each.__name__: each for each in (pair, conflict, action, undo)}
