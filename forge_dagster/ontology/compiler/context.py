"""What the parts of the ontology's compiler share."""

from collections.abc import Mapping
from dataclasses import dataclass

from forge_dagster.ingest.spec import Source
from forge_dagster.ontology.documents import OntologyDeclarations
from forge_dagster.pipeline.compile_context import CompileContext


@dataclass(frozen=True)
class OntologyContext(CompileContext):
    """Adds the documents under ontology/, and the sources that mappings may read, to the project's context."""

    declared: OntologyDeclarations
    sources: Mapping[str, Source]
