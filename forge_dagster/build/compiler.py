"""Compiles a whole project into steps, and reports everything that is wrong with it at once.

The stages are: read the files, make the steps, sort them, infer their columns, and follow markings along the lineage.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from forge_dagster.build.access_rules import AccessRules
from forge_dagster.build.dataset_compiler import register_datasets
from forge_dagster.build.declarations import load_project
from forge_dagster.build.project_config import Config
from forge_dagster.build.schema_inference import infer_schemas
from forge_dagster.build.signers import validate_signers
from forge_dagster.core.caching import cached_property
from forge_dagster.core.digest import digest
from forge_dagster.core.errors import Diagnostics, ErrorCode, Location, Problem
from forge_dagster.core.project_files import project_files
from forge_dagster.core.table_names import is_private
from forge_dagster.core.tables import InferredSchema, States
from forge_dagster.ingest.landing.zone import LandingZone
from forge_dagster.lineage.markings import Markings
from forge_dagster.lineage.project_lineage import ProjectLineage
from forge_dagster.ontology.compiler.consumers import ConsumerCompiler, Consumers
from forge_dagster.ontology.compiler.context import OntologyContext
from forge_dagster.ontology.compiler.ontology_steps import compile_ontology
from forge_dagster.ontology.compiler.versions import validate_retired_versions
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.objects.step import ObjectStep
from forge_dagster.ontology.published import is_object_state
from forge_dagster.ontology.values.units import UnitConverter
from forge_dagster.ontology.versions.lock import VersionLock
from forge_dagster.pipeline import graph
from forge_dagster.pipeline.compile_context import StepFactory
from forge_dagster.pipeline.manifest import Manifest, file_digests
from forge_dagster.pipeline.staleness import compute_statuses
from forge_dagster.pipeline.step import SchemaContext, Step
from forge_dagster.pipeline.table_registry import TableRegistry
from forge_dagster.pipeline.today import TODAY, today
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.macros.definitions import read_macros
from forge_dagster.sql.macros.expansion import declaring
from forge_dagster.store.ledger.ledger import Head, Ledger
from forge_dagster.store.store import Store


@dataclass(frozen=True)
class CompiledProject:
    """A valid project: its steps in the order of building, their columns, and their lineage."""

    #: Where its code lies.
    folder: Path
    config: Config
    parameters: Mapping[str, Any]
    manifest: Manifest
    steps: Mapping[str, Step]
    schemas: Mapping[str, InferredSchema]
    warnings: tuple[Problem, ...]
    #: The file of trained match weights of each object type that has one.
    weight_files: Mapping[str, str]
    #: Named queries, actions and roles.
    consumers: Consumers
    #: What each property means, by the table of its object type or link.
    property_descriptions: Mapping[str, Mapping[str, str]]
    lineage: ProjectLineage
    #: The columns whose values no report of a build may show.
    masked_columns: Markings
    lock: VersionLock
    #: The states of the tables when it was compiled.
    states: States

    @cached_property
    def access_rules(self) -> AccessRules:
        return AccessRules.of(self.lineage, self.manifest.files, self.states)

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def engine_options(self) -> Mapping[str, Any]:
        return self.config.engine.options

    def is_on_spark(self, name: str) -> bool:
        return _is_on_spark(self.config, self.steps, name)


def compile_project(
    root: Path,
    store: Store,
    landing: LandingZone,
    *,
    thorough: bool,
    retraining: str,
    also_mask: CompiledProject | None,
    lacks_release: bool,
) -> CompiledProject:
    """Compile the project in `root`, or raise one InvalidError with all of its problems.

    Args:
        thorough: Add the validation that is too slow to precede every build.
        retraining: The name of an object type whose file of match weights is ignored.
        also_mask: Another version of the project. Whatever that masks stays masked in this one.
        lacks_release: Whether this code is on a Git branch that does not contain production's release.
    """
    diagnostics = Diagnostics()
    # Digested before the files are read, so that an edit in between leaves the manifest stale instead of wrong.
    files = file_digests(root, project_files(root))
    declared = load_project(root, landing.root, diagnostics)
    files = file_digests(root, declared.modules) | files
    lock, head = VersionLock.read(root, lacks_release), store.ledger.head()
    weight_files = {each.weights: each.at().file for each in declared.ontology.weights}
    weights = [each for each in declared.ontology.weights if each.weights.lower() != retraining.lower()]

    # This engine runs no query of the user's. It may reach the whole disk, to look at landing files.
    # Its statements are so small that waking other threads would cost more than they do.
    with (
        Engine(store.warehouse, {"threads": 1}, reach=[Path(root.anchor)]) as engine,
        declaring(read_macros(engine, declared.macro_files, diagnostics)),
    ):
        context = OntologyContext(
            engine=engine,
            parameters=declared.parameters,
            names=TableRegistry(declared.broken),
            diagnostics=diagnostics,
            reads={},
            run_date=None if TODAY in declared.parameters else today(),
            declared=replace(declared.ontology, weights=weights),
            sources=declared.sources,
        )
        units = UnitConverter(store.cache_folder / "units.json")
        dataset_factories = register_datasets(context, declared, landing)
        built_definitions = partial(_built_definitions, store.ledger, _production_head(store.ledger, head))
        ontology, ontology_factories = compile_ontology(context, units, lock, built_definitions)
        steps = _make_steps([*dataset_factories, *ontology_factories], diagnostics)
        consumers = ConsumerCompiler(context, ontology, units).compile()
        validate_retired_versions(context, ontology)

        order = _build_order(steps, context.reads, diagnostics)
        manifest = Manifest({name: steps[name].to_node(after) for name, after in order.items()}, files)
        statuses = compute_statuses(manifest, head, landing.pending_by_node(manifest, store.ledger.deliveries))
        schema_context = SchemaContext(engine, store, head, {}, diagnostics)
        schemas = infer_schemas(schema_context, context.names.tables, steps, statuses, thorough)
        for query in consumers.queries.values():
            with diagnostics.collect():
                query.columns(engine, schemas)
        if thorough and declared.config and not diagnostics.errors:
            for name, step in steps.items():
                if _is_on_spark(declared.config, steps, name):
                    step.validate_for_spark(replace(schema_context, schemas=schemas))

        if declared.config and declared.config.review:
            validate_signers(root, declared.config.review, diagnostics)
        diagnostics.raise_if_errors()
        assert declared.config is not None

        lineage = ProjectLineage({name: steps[name] for name in order}, schemas, consumers)
        lineage.validate_markings(diagnostics)
        diagnostics.raise_if_errors()
        with lineage.borrowing(engine):
            masked_columns = lineage.markings.without(declared.config.unmasked_in_reports)

    if also_mask:
        masked_columns = lineage.merge_markings(masked_columns, also_mask.lineage, also_mask.masked_columns)
    steps = {name: _with_masks(step, masked_columns) for name, step in lineage.steps.items()}
    nodes = {
        name: replace(node, checks=tuple(expectation.node for expectation in steps[name].expectations))
        for name, node in manifest.nodes.items()
    }
    uses_today = any(step.uses_today for step in steps.values())
    return CompiledProject(
        folder=root,
        config=declared.config,
        parameters=declared.parameters,
        manifest=Manifest(nodes, files, context.run_date.isoformat() if context.run_date and uses_today else None),
        steps=steps,
        schemas=schemas,
        warnings=tuple(dict.fromkeys(diagnostics.warnings)),
        weight_files=weight_files,
        consumers=consumers,
        property_descriptions={
            table: {name: spec.description for name, spec in type_.properties.items()}
            for table, type_ in ontology.types.items()
        },
        lineage=lineage,
        masked_columns=masked_columns,
        lock=lock,
        states=head.states,
    )


def _make_steps(factories: Iterable[StepFactory], diagnostics: Diagnostics) -> dict[str, Step]:
    """Make every step that is valid. Optional tables, such as a source's history, are kept only if a step uses them."""
    steps = []
    for factory in factories:
        with diagnostics.collect():
            steps.append(factory())
    # That a step reads its own helper's table is no sign that anything needs the rows.
    in_use = {table for step in steps for table in (*step.inputs, *_referenced_tables(step)) if table != step.helper}
    steps = [_stored_if_needed(step, steps, diagnostics) if step.spec.view else step for step in steps]
    return {step.name: needed for step in steps if (needed := step.as_needed(in_use))}


def _stored_if_needed(view: Step, steps: Iterable[Step], diagnostics: Diagnostics) -> Step:
    """Make a table of a view that a Python transform or a mapping reads."""
    reader = next((step for step in steps if view.name in step.inputs and not step.reads_views), None)
    if reader is None:
        return view
    message = f"{view.name} is stored, because {reader.helper_for or reader.name} reads it."
    hint = "Only SQL transforms can read a view. Remove this setting."
    diagnostics.warn(message, view.spec.at("view"), hint, fields={"dataset": view.name})
    return replace(view, spec=view.spec.model_copy(update={"view": False}))


def _referenced_tables(step: Step) -> list[str]:
    """Return the other tables that a step's expectations look at."""
    return [table for expectation in step.expectations if (table := expectation.node.referenced_table)]


def _build_order(
    steps: Mapping[str, Step], reads: Mapping[str, Mapping[str, Location]], diagnostics: Diagnostics
) -> dict[str, tuple[str, ...]]:
    """Return the steps in the order of building, each with those that go before it. Report cycles."""
    writer_of = {table: name for name, step in steps.items() for table in step.tables}
    required = {name: [writer_of.get(table, table) for table in tables] for name, tables in reads.items()}
    for cycle in graph.find_cycles(required):
        shown = [name for name in cycle[:-1] if not is_private(name)]
        location = next(reads[later].get(name) for name, later in pairwise(cycle) if name in shown)
        message = f"These form a cycle: {' -> '.join([*shown, shown[0]])}."
        diagnostics.error(message, location, "Remove one of these reads.", code=ErrorCode.CYCLE)
        required = {name: before for name, before in required.items() if name not in cycle}
    required = {name: [other for other in required.get(name, ()) if other in steps] for name in steps}
    preferred = {
        name: [writer_of[table] for table in _referenced_tables(step) if table in writer_of]
        for name, step in steps.items()
    }
    return graph.topological_order(required, preferred)


def _with_masks(step: Step, masked_columns: Markings) -> Step:
    """Record in each check which columns its sample masks, so that it runs again when they change."""
    masked = [sorted(masked_columns.in_table(table)) for table in step.sampled_tables]
    if not any(masked):
        return step
    checks = (replace(each, node=replace(each.node, masks=digest(masked))) for each in step.expectations)
    return replace(step, expectations=tuple(checks))


def _is_on_spark(config: Config, steps: Mapping[str, Step], name: str) -> bool:
    # A helper runs where its dataset does.
    step = steps.get(steps[name].helper_for or name, steps[name])
    return step.supports_spark and (step.spec.engine or config.engine.name) == "spark"


def _production_head(ledger: Ledger, head: Head) -> Head:
    """Return the part of `head` that production has built. Only production fixes the version of a type for good."""
    fork = ledger.fork_point()
    return ledger.head(fork.entry) if fork else head


def _built_definitions(ledger: Ledger, head: Head, table: str) -> list[str]:
    """Return the definition of each version in which a type has been built.

    A type that has left the project keeps its versions, because its decisions refer to them.
    """
    if table in head.states:
        states = [head.states[table]]
    else:
        states = [state for _, state in ledger.state_history(table, head.entry) if state]
    for state in reversed(states):
        if is_object_state(state):
            model = state.notes["model"]
            return [version["form"] for version in (*model.get("earlier", ()), model)]
    return []


def contradicts_published_versions(compiled: CompiledProject, head: Head) -> bool:
    """Return whether a type is published in a version that the project now defines differently."""
    for step in compiled.steps.values():
        state = head.states.get(step.name)
        if isinstance(step, ObjectStep) and state and is_object_state(state):
            published = TypeModel.model_validate(state.notes["model"])
            if not step.model.descends_from(published):
                return True
    return False
