"""The forms. Each makes one decision through the project, and returns the id of the one that it is about."""

from collections.abc import Callable

from forge_dagster.console.desk import Desk
from forge_dagster.console.journal import notes
from forge_dagster.errors import ForgeError, InvalidError, RefusedError
from forge_dagster.quoting import literal


def _permit(desk: Desk, permitted: bool) -> None:
    if not permitted:
        raise RefusedError(f"The role {desk.role} may not decide this.")


def _reason(desk: Desk) -> str:
    return desk.asked.get("reason", "").strip()


def pair(desk: Desk) -> int:
    type_, kind, records = desk.require("type"), desk.require("verdict"), (desk.require("left"), desk.require("right"))
    if kind not in ("confirm", "reject"):
        raise InvalidError("A pair is confirmed or rejected.")
    _permit(desk, desk.may(kind, f"objects.{type_}"))
    decide = desk.project.confirm_match if kind == "confirm" else desk.project.reject_match
    return decide(type_, *records, reason=_reason(desk))


def conflict(desk: Desk) -> int:
    """A role that may not see a conflict's values does not see its id either."""
    name = desk.require("conflict")
    if desk.access:
        _permit(desk, "conflicts" in desk.access.role.spec.decides)
        if not desk.engine.exists(f"FROM ({desk.table('forge.conflicts')}) WHERE id = {literal(name)}"):
            raise ForgeError("This conflict is not open any more.")
    if "choice" not in desk.asked:
        raise InvalidError("Choose one of the candidates.")
    return desk.project.resolve_conflict(name, choose=desk.asked["choice"], reason=_reason(desk))


def action(desk: Desk) -> int:
    name, key = desk.require("action"), desk.require("key")
    given = {key.removeprefix("set."): value for key, value in desk.asked.items() if key.startswith("set.") and value}
    since = desk.asked.get("valid_from") or None
    return desk.project.act(name, key, given, reason=_reason(desk), valid_from=since, role=desk.role).decision


def undo(desk: Desk) -> int:
    number = desk.number("decision", 0)
    note = next((each for each in notes(desk) if each.id == number), None)
    _permit(desk, desk.access is None or (note is not None and (note.may_undo or note.undone_by is not None)))
    desk.project.undo(number, reason=_reason(desk))
    return number


FORMS: dict[str, Callable[[Desk], int]] = {each.__name__: each for each in (pair, conflict, action, undo)}
