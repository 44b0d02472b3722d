"""Compiles a whole project, and reports everything that is wrong with it at once."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import filterfalse, pairwise
from pathlib import Path
from typing import Any

import duckdb

from forge_dagster.compiler.consumers import ConsumerCompiler, Consumers
from forge_dagster.compiler.datasets import Datasets
from forge_dagster.compiler.lineage import Lineage
from forge_dagster.compiler.lock import Lock
from forge_dagster.compiler.names import Names
from forge_dagster.compiler.ontology import claim_ontology
from forge_dagster.compiler.signers import vet_signers
from forge_dagster.compiler.versions import refuse_retired
from forge_dagster.datatypes import TIMES
from forge_dagster.digest import digest
from forge_dagster.engine.session import Engine
from forge_dagster.errors import Findings, ForgeError, Place, Problem, UnstorableError
from forge_dagster.lineage.markings import Markings
from forge_dagster.loader.project import load_project
from forge_dagster.ontology.model import Model
from forge_dagster.ontology.published import is_resolved
from forge_dagster.ontology.units import Units
from forge_dagster.plan import graph
from forge_dagster.plan.files import project_files
from forge_dagster.plan.landing import Landing
from forge_dagster.plan.outline import CheckNode, Node, Outline, digests
from forge_dagster.plan.staleness import code_changes, survey
from forge_dagster.specs.config import Config
from forge_dagster.steps.base import Look, Step
from forge_dagster.steps.objects import ObjectStep
from forge_dagster.steps.raw import RawStep
from forge_dagster.steps.source import SourceStep
from forge_dagster.store.columns import require_storable
from forge_dagster.store.ledger import Head, Ledger
from forge_dagster.store.store import Store
from forge_dagster.tables import UNKNOWN, Shape, find_name, is_private


@dataclass(frozen=True)
class Plan:
    """`folder` holds its code. `secrets` are the markings whose values no report of a build shows."""

    folder: Path
    config: Config
    parameters: Mapping[str, Any]
    outline: Outline
    steps: Mapping[str, Step]
    shapes: Mapping[str, Shape]
    warnings: tuple[Problem, ...]
    weight_files: Mapping[str, str]
    consumers: Consumers
    lineage: Lineage
    secrets: Markings
    lock: Lock
    #: What has been worked out to be secret, by role and state of the ledger.
    hidden: dict[object, Markings] = field(default_factory=dict, compare=False)

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def engine_options(self) -> Mapping[str, Any]:
        return self.config.engine.options

    def is_on_spark(self, name: str) -> bool:
        return _is_on_spark(self.config, self.steps, name)


def _is_on_spark(config: Config, steps: Mapping[str, Step], name: str) -> bool:
    """A helper runs where its dataset does. A lookup table is a small file among the code, so it never does."""
    step = steps.get(steps[name].serves or name, steps[name])
    return step.kind != "lookup" and (step.spec.engine or config.engine.name) == "spark"


def compile_project(
    root: Path, store: Store, landing: Landing, thorough: bool, retraining: str, other: Plan | None, behind: bool
) -> Plan:
    """`root` holds the code. `thorough` adds the validation that is too slow to precede every build.

    `retraining` names a type whose file of weights is left out. The secrets of an `other` plan are this one's too.
    `behind` is as for the `Lock`.
    """
    findings = Findings()
    # Taken before the files are read, so that an edit in between leaves the outline stale instead of wrong.
    files = digests(root, project_files(root))
    declared, lock, head = load_project(root, landing.root, findings), Lock.read(root, behind), store.ledger.head()
    files = digests(root, declared.modules) | files
    # Only production fixes a version.
    shared = store.ledger.head(fork.entry) if (fork := store.ledger.fork()) else head
    weight_files = {each.weights: each.at().file for each in declared.weights}
    declared.weights = [each for each in declared.weights if each.weights.lower() != retraining.lower()]
    # This engine runs no query of the user's. It reaches the whole disk to look at landing files.
    with Engine(store.warehouse, reach=[Path(root.anchor)]) as engine:
        datasets, units = (
            Datasets(engine, declared, Names(declared.broken), findings, {}),
            Units(store.cache / "units.json"),
        )
        makers = datasets.claim()
        ontology, more = claim_ontology(datasets, units, lock, partial(_built_forms, store.ledger, shared))
        steps: dict[str, Step] = {}
        for make in [*makers, *more]:
            with findings.gathering():
                step = make()
                steps[step.name] = step
        consumers = ConsumerCompiler(datasets, ontology, units).compile()
        refuse_retired(datasets, ontology)
        steps = _as_needed(steps)
        order = _ordered(steps, datasets.reads, findings)
        look = Look(engine, store, landing, head, {}, findings)
        nodes = {name: _node(steps[name], after) for name, after in order.items()}
        shapes = _bind(look, datasets.names.tables, steps, nodes, thorough)
        for query in consumers.queries.values():
            with findings.gathering():
                query.bind(engine, shapes)
        for name, step in steps.items() if thorough and declared.config and not findings.errors else ():
            if declared.config and _is_on_spark(declared.config, steps, name):
                step.vet_for_spark(replace(look, shapes=shapes))
    if declared.config and declared.config.review:
        vet_signers(root, declared.config.review, findings)
    findings.raise_errors()
    assert declared.config is not None
    lineage = Lineage({name: steps[name] for name in order}, shapes, consumers)
    lineage.vet(findings)
    findings.raise_errors()
    secrets = lineage.markings.without(declared.config.unmasked_in_reports)
    secrets = lineage.with_secrets_of(secrets, other.lineage, other.secrets) if other else secrets
    steps = {name: _masking(step, secrets) for name, step in lineage.steps.items()}
    nodes = {name: replace(node, checks=_checks(steps[name])) for name, node in nodes.items()}
    config, outline = declared.config, Outline(nodes, files)
    warnings = tuple(dict.fromkeys(findings.warnings))
    return Plan(
        root,
        config,
        declared.parameters,
        outline,
        steps,
        shapes,
        warnings,
        weight_files,
        consumers,
        lineage,
        secrets,
        lock,
    )


def _built_forms(ledger: Ledger, head: Head, table: str) -> list[str]:
    """A type that left the project keeps its versions, since its decisions name them."""
    states = (
        [head.states[table]] if table in head.states else [state for _, state in ledger.states_of(table, head.entry)]
    )
    model = next((state.notes["model"] for state in reversed(states) if state and is_resolved(state)), None)
    return [version["form"] for version in (*model.get("earlier", ()), model)] if model else []


def departs_from(plan: Plan, head: Head) -> bool:
    """Whether a type is published in a version that the plan does not have in that form."""
    models = (step.model for step in plan.steps.values() if isinstance(step, ObjectStep))
    published = ((model, head.states.get(model.table)) for model in models)
    return any(
        not model.descends_from(Model.model_validate(state.notes["model"]))
        for model, state in published
        if state and is_resolved(state)
    )


def _as_needed(steps: Mapping[str, Step]) -> dict[str, Step]:
    """A source's history and a type's versions are stored only if a step needs them. A query works them out."""
    used = {table for step in steps.values() for table in (*step.inputs, *(e.node.refers for e in step.expectations))}
    return {
        name: replace(step, stores_history=True) if isinstance(step, SourceStep) and f"history.{name}" in used else step
        for name, step in steps.items()
        if step.kind != "version" or name in used
    }


def _masking(step: Step, secrets: Markings) -> Step:
    """A verdict keeps its sample, so it has to be made again when other columns are masked."""
    tables = [
        step.name,
        *([origin.dataset for origin in step.model.mappings.values()] if isinstance(step, ObjectStep) else []),
    ]
    if not any(hidden := [sorted(secrets.in_table(table)) for table in tables]):
        return step
    checks = (replace(each, node=replace(each.node, masks=digest(hidden))) for each in step.expectations)
    return replace(step, expectations=tuple(checks))


def _ordered(
    steps: Mapping[str, Step], reads: Mapping[str, Mapping[str, Place]], findings: Findings
) -> dict[str, tuple[str, ...]]:
    """The steps in the order of building, each with those that go first."""
    writer = {table: name for name, step in steps.items() for table in step.tables}
    needs = {name: [writer.get(table, table) for table in tables] for name, tables in reads.items()}
    for cycle in graph.cycles(needs):
        shown = [name for name in cycle[:-1] if not is_private(name)]
        place = next(reads[later].get(name) for name, later in pairwise(cycle) if name in shown)
        findings.error(f"These form a cycle: {' -> '.join([*shown, shown[0]])}.", place, "Remove one of these reads.")
        needs = {name: before for name, before in needs.items() if name not in cycle}
    prefers = {
        name: [writer[e.node.refers] for e in step.expectations if e.node.refers in writer]
        for name, step in steps.items()
    }
    needs = {name: [other for other in needs.get(name, ()) if other in steps] for name in steps}
    return graph.in_order(needs, prefers)


def _checks(step: Step) -> tuple[CheckNode, ...]:
    return tuple(expectation.node for expectation in step.expectations)


def _node(step: Step, after: tuple[str, ...]) -> Node:
    node = Node(
        step.name, step.kind, step.tables, step.inputs, step.code, _checks(step), after, None, step.helper, step.serves
    )
    if isinstance(step, RawStep):
        return replace(node, landing=step.source.path, settle=step.settle)
    engine = {"engine": f"duckdb {'.'.join(duckdb.__version__.split('.')[:2])}"}
    return replace(node, code={**node.code, **engine})


def _bind(
    look: Look, tables: list[str], steps: Mapping[str, Step], nodes: Mapping[str, Node], thorough: bool
) -> dict[str, Shape]:
    """Pass columns down the graph. A step that does not bind leaves its own unknown.

    If all code up to a step has been built before, new data is at fault. That fails the step, not the project.
    So do columns that Iceberg cannot hold. `forge check` reports both as errors.
    """
    shapes = dict.fromkeys([*tables, *(table for node in nodes.values() for table in node.tables)], UNKNOWN)
    outline = Outline(nodes, {})
    standings = survey(outline, look.head, look.landing.pending_for(outline, look.store.ledger.deliveries))
    proven: set[str] = set()
    from_data = look.findings if thorough else Findings(warnings=look.findings.warnings)
    for name, node in nodes.items():
        if (same_code := not code_changes(node, look.head)) and proven.issuperset(node.after):
            proven.add(name)
        findings = from_data if name in proven else look.findings
        with findings.gathering(), look.engine.scratch():
            current = standings[name].status in ("current", "unchecked")
            own = replace(look, shapes=shapes, findings=findings, same_code=same_code, current=current)
            try:
                found = steps[name].shapes(own)
                for table in filterfalse(is_private, found) if thorough else ():
                    require_storable(found[table].columns)
                shapes |= found
            except UnstorableError as error:
                from_data.errors.extend(error.at(error.problems[0].place or steps[name].place).problems)
    for name, step in steps.items():
        with look.findings.gathering():
            _vet_partitioning(step, shapes[name])
        checked = [check.basis["expectation"] for check in look.head.in_force[name].checks] if name in proven else []
        for expectation in step.expectations:
            with (from_data if expectation.node.digest in checked else look.findings).gathering():
                expectation.bind(look.engine, name, shapes)
                if thorough:
                    expectation.validate()
    return shapes


def _vet_partitioning(step: Step, shape: Shape) -> None:
    if (partitioning := step.spec.partition_by) and not shape.guessed:
        shape.require(partitioning.column, step.name, partitioning.at("column"))
        if (column := find_name(partitioning.column, shape.columns)) and shape.columns[column] not in TIMES:
            what = f'partition_by needs a date or timestamp, but "{column}" is {shape.columns[column]}.'
            raise ForgeError(what, partitioning.at("column"), "Declare the column's type, or cast it in the transform.")
