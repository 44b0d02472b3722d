"""Reads the YAML files under ontology/, and sorts their documents by kind."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forge_dagster.config.spec import Spec
from forge_dagster.config.yaml import read_documents
from forge_dagster.core.errors import Diagnostics, ErrorCode
from forge_dagster.core.table_names import Namespace
from forge_dagster.core.wording import closest_match, suggest
from forge_dagster.ontology.consumer_spec import Action, Query, Role
from forge_dagster.ontology.matching.spec import Weights
from forge_dagster.ontology.spec import Link, MappingSpec, ObjectType
from forge_dagster.ontology.versions.spec import Migration

#: A document's first key says what it is.
DOCUMENTS: dict[str, type[Spec]] = {
    "object": ObjectType,
    "link": Link,
    "mapping": MappingSpec,
    "weights": Weights,
    "migration": Migration,
    "query": Query,
    "action": Action,
    "role": Role,
}


@dataclass
class OntologyDeclarations:
    """The documents under ontology/, by kind."""

    types: list[ObjectType] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    mappings: list[MappingSpec] = field(default_factory=list)
    weights: list[Weights] = field(default_factory=list)
    migrations: list[Migration] = field(default_factory=list)
    consumers: list[Query | Action | Role] = field(default_factory=list)
    #: The tables whose documents could not be read. Errors that only follow from that are not reported.
    broken: set[str] = field(default_factory=set)

    def migrations_of(self, type_name: str) -> list[Migration]:
        return [migration for migration in self.migrations if migration.migration == type_name]


def load_ontology_file(declared: OntologyDeclarations, root: Path, file: str, diagnostics: Diagnostics) -> None:
    """Add the documents of one YAML file to `declared`."""
    for document, location in read_documents(root, file):
        first = str(next(iter(document), "")) if isinstance(document, dict) else ""
        if first not in DOCUMENTS:
            message = f'A document cannot start with "{first}".'
            diagnostics.error(message, location, suggest(first, DOCUMENTS), code=ErrorCode.INVALID_SETTING)
            if meant := closest_match(first, DOCUMENTS):
                declared.broken |= _tables_of({meant: document[first], **document})
            continue
        match DOCUMENTS[first].parse(document, location, diagnostics):
            case ObjectType() as object_type:
                declared.types.append(object_type)
            case Link() as link:
                declared.links.append(link)
            case Weights() as weights:
                declared.weights.append(weights)
            case MappingSpec() as mapping:
                declared.mappings.append(mapping)
            case Migration() as migration:
                declared.migrations.append(migration)
            case Query() | Action() | Role() as consumer:
                declared.consumers.append(consumer)
            case _:
                declared.broken |= _tables_of(document)


def _tables_of(document: dict[str, Any]) -> set[str]:
    """Return the tables that an invalid document may be about."""
    namespaces_by_key = {
        "object": [Namespace.OBJECTS],
        "link": [Namespace.LINKS],
        "migration": [Namespace.OBJECTS, Namespace.LINKS],
    }
    tables: set[str] = set()
    for key, namespaces in namespaces_by_key.items():
        if key in document:
            name = str(document[key]).partition("@")[0]
            tables.update(namespace.table(name) for namespace in namespaces)
    return tables
