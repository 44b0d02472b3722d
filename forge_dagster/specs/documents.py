"""The kinds of document under ontology/."""

from forge_dagster.specs.base import Spec
from forge_dagster.specs.consumers import Action, Query, Role
from forge_dagster.specs.identity import Weights
from forge_dagster.specs.ontology import Link, Mapping, ObjectType
from forge_dagster.specs.versions import Migration

#: A document's first key says what it is.
DOCUMENTS: dict[str, type[Spec]] = {
    "object": ObjectType,
    "link": Link,
    "mapping": Mapping,
    "weights": Weights,
    "migration": Migration,
    "query": Query,
    "action": Action,
    "role": Role,
}
