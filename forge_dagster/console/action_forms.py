"""Chooses the actions that a page offers, and the fields in which each form has its key."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from forge_dagster.console.context import RequestContext
from forge_dagster.ontology.actions import CompiledAction
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.spec import LINK_ENDS
from forge_dagster.services.actions import available_actions


class Offer(NamedTuple):
    """An action's form. A key is in the field `key`, and those of a link in `from_key` and `to_key`."""

    action: CompiledAction
    #: The keys that the page knows, by field.
    given: Mapping[str, str]
    #: The label of each field for a key that the visitor has to type.
    asked: Mapping[str, str]


def offers_on_object(context: RequestContext, model: TypeModel, key: str) -> Iterator[Offer]:
    """Yield the actions that edit or remove an object, and those that create or remove one of its links."""
    for action, own_key in available_actions(context.session, context.compiled, model.table, key):
        yield Offer(action, {"key": own_key}, {})
    for action in filter(lambda each: each.spec.link, _permitted_actions(context)):
        types = zip(LINK_ENDS, context.session.tables.link_ends(action.table), strict=True)
        open_ends = {end: type_ for end, type_ in types if end not in action.values}
        if own_end := next((end for end, type_ in open_ends.items() if type_ == model.name), None):
            yield Offer(action, {own_end: key}, {end: type_ for end, type_ in open_ends.items() if end != own_end})


def offers_on_list(context: RequestContext, model: TypeModel) -> Iterator[Offer]:
    """Yield the actions that create an object of a type."""
    for action in _permitted_actions(context):
        if action.table == model.table and action.spec.creates:
            label = action.key.name if action.needs_key else f"{action.key.name}, if it has one"
            yield Offer(action, {}, {} if action.key.name in action.values else {"key": label})


def _permitted_actions(context: RequestContext) -> Iterator[CompiledAction]:
    for name, action in context.compiled.consumers.actions.items():
        if action.table in context.models and context.policy.can_run_action(action.table, name):
            yield action


def key_in(fields: Mapping[str, str]) -> str | list[str] | None:
    """Return the key that a form has sent."""
    return [fields[end] for end in LINK_ENDS if end in fields] or fields.get("key") or None
