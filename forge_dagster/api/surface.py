"""What one role can use of the API. The OpenAPI document and the generated clients are both made from this."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.core.table_names import Namespace, version_table
from forge_dagster.ontology.actions import CompiledAction
from forge_dagster.ontology.compiler.consumers import NamedQuery
from forge_dagster.ontology.model import PropertyDef, TypeModel, TypeVersion
from forge_dagster.services.objects.links import (
    Direction,
    link_directions,
    link_versions,
    other_type,
    visible_link_properties,
)
from forge_dagster.services.objects.visible import VisibleObjects
from forge_dagster.services.session import Session


@dataclass(frozen=True)
class LinkVersionSurface:
    """One version of a many-to-many link."""

    number: int
    #: Those that are not masked, without the two ends.
    properties: list[PropertyDef]
    #: By property.
    descriptions: Mapping[str, str]


@dataclass(frozen=True)
class LinkSurface:
    """A link, seen from one of its types."""

    name: str
    description: str
    #: Both, if it is within one type.
    directions: list[Direction]
    other_type: str
    #: The newest comes last. A link that a reference holds has none.
    versions: list[LinkVersionSurface]


@dataclass(frozen=True)
class VersionSurface:
    """One version of an object type."""

    type: str
    number: int
    #: Whether the type's name without a version means this one.
    is_default: bool
    description: str
    #: Those that are not masked, with the key first.
    properties: list[PropertyDef]
    #: By property.
    descriptions: Mapping[str, str]
    #: Whether keys are shown. Otherwise the objects can only be searched and aggregated.
    has_keys: bool
    can_match: bool
    links: list[LinkSurface]


@dataclass(frozen=True)
class ActionSurface:
    action: CompiledAction
    #: The properties that it sets, without the masked ones.
    sets: list[PropertyDef]


@dataclass(frozen=True)
class QuerySurface:
    query: NamedQuery
    #: The DuckDB type of each column, or None if they are only known once it runs.
    columns: Mapping[str, str] | None


@dataclass(frozen=True)
class Surface:
    project: str
    versions: list[VersionSurface]
    actions: list[ActionSurface]
    queries: list[QuerySurface]

    @classmethod
    def of(cls, session: Session) -> Self:
        """Return what the session's caller can use of all that is built."""
        compiled, policy = session.workspace.compiled(), session.policy
        models = [published.model for _, published in sorted(session.tables.published.items())]
        types = [model for model in models if not model.is_link and policy.can_read(model.table)]
        queries = [
            QuerySurface(query, query.columns(session.engine, compiled.schemas))
            for query in compiled.consumers.queries.values()
            if all(table in session.tables.queries and policy.can_read(table) for table in query.inputs)
        ]
        versions = [version for model in types for version in _versions(session, compiled, model)]
        return cls(compiled.name, versions, list(_actions(session, compiled)), queries)


def _versions(session: Session, compiled: CompiledProject, model: TypeModel) -> Iterator[VersionSurface]:
    default = session.policy.readable_version(model)
    has_keys = not session.policy.mask_of(model.table).key
    step = compiled.steps.get(model.table)
    for version in model.versions[:default]:
        if version_table(model.table, version.number) in session.tables.queries:
            yield VersionSurface(
                type=model.name,
                number=version.number,
                is_default=version.number == default,
                description=step.description if step else "",
                properties=VisibleObjects.of(session, f"{model.name}@{version.number}").properties,
                descriptions=_descriptions(compiled, model, version),
                has_keys=has_keys,
                can_match=has_keys and model.merges,
                links=list(_links(session, compiled, model.name)) if has_keys else [],
            )


def _descriptions(compiled: CompiledProject, model: TypeModel, version: TypeVersion) -> dict[str, str]:
    """Return the newest version's descriptions, except of properties that had another type or unit in this one."""
    own, newest = version.storage_signatures, model.storage_signatures
    declared = compiled.property_descriptions.get(model.table, {})
    return {name: text for name, text in declared.items() if own.get(name) == newest.get(name)}


def _links(session: Session, compiled: CompiledProject, type_: str) -> Iterator[LinkSurface]:
    for name, directions in link_directions(session, type_).items():
        table, other = Namespace.LINKS.table(name), other_type(session, name, directions[0])
        if session.policy.can_read(table) and not session.policy.mask_of(Namespace.OBJECTS.table(other)).key:
            description = compiled.steps[table].description if table in compiled.steps else ""
            versions = [
                LinkVersionSurface(
                    number,
                    visible_link_properties(session, name, number),
                    _descriptions(compiled, session.tables.published[table].model, version),
                )
                for number, version in link_versions(session, name).items()
            ]
            yield LinkSurface(name, description, directions, other, versions)


def _actions(session: Session, compiled: CompiledProject) -> Iterator[ActionSurface]:
    for name, action in compiled.consumers.actions.items():
        published = session.tables.published.get(action.table)
        if published and action.version <= published.model.number and session.policy.can_run_action(action.table, name):
            version = published.model.versions[action.version - 1]
            masked = session.policy.mask_of(action.table).properties
            yield ActionSurface(action, [version.get_property(each) for each in action.values if each not in masked])
