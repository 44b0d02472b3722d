"""A project's lineage as its code declares it, with everything that looks at a column."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from forge_dagster.core.errors import Diagnostics
from forge_dagster.core.table_names import version_table
from forge_dagster.core.tables import UNKNOWN_SCHEMA, InferredSchema
from forge_dagster.core.wording import suggest
from forge_dagster.expectations.base import Expectation
from forge_dagster.expectations.checks import NoRowsListed, References, RowCondition
from forge_dagster.lineage.graph import ColumnGraph, project_flows
from forge_dagster.lineage.markings import Markings, declared_marks, declared_unmarks, reference_key_pairs
from forge_dagster.lineage.recipes import Recipe
from forge_dagster.ontology.compiler.consumers import Consumers
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.projection_steps import VersionStep
from forge_dagster.ontology.versions.record_migration import successor_properties
from forge_dagster.pipeline.step import Step
from forge_dagster.sql.column_lineage.edges import Column, Edge, Flow
from forge_dagster.sql.column_lineage.queries import expression_edges, query_flow
from forge_dagster.sql.engine import Engine
from forge_dagster.store.warehouse.base import Warehouse


class ColumnUse(NamedTuple):
    """Something that uses columns and makes none."""

    kind: Literal["rules", "expectations", "queries", "actions"]
    name: str
    edges: frozenset[Edge]


@dataclass(frozen=True)
class ProjectLineage:
    """Each part is worked out when it is first asked for, so a build that needs none pays nothing."""

    steps: Mapping[str, Step]
    schemas: Mapping[str, InferredSchema]
    consumers: Consumers

    @cached_property
    def recipes(self) -> dict[str, Recipe]:
        """An old version that a transform reads is among its type's tables already."""
        steps = (step for step in self.steps.values() if not isinstance(step, VersionStep))
        return {step.name: recipe for step in steps if isinstance(recipe := step.recipe, Recipe)}

    @cached_property
    def marks(self) -> list[tuple[Column, str]]:
        return [mark for table, recipe in self.recipes.items() for mark in declared_marks(table, recipe)]

    @cached_property
    def unmarks(self) -> list[tuple[Column, str]]:
        return [mark for table, recipe in self.recipes.items() for mark in declared_unmarks(table, recipe)]

    @cached_property
    def flows(self) -> list[Mapping[str, Flow]]:
        named = [column for column, _ in (*self.marks, *self.unmarks)]
        named += [Column(name, c) for name, step in self.steps.items() for e in step.expectations for c in e.columns]
        named += [edge.source for reader in self._queries for edge in reader.edges]
        with Engine(Warehouse(Path()), reach=()) as engine:
            return [*project_flows(engine, self.recipes, self.schemas, named), *self._edits()]

    @cached_property
    def graph(self) -> ColumnGraph:
        graph = ColumnGraph()
        for flows in self.flows:
            graph.add(flows)
        return graph

    @cached_property
    def markings(self) -> Markings:
        if not self.marks:
            return Markings()
        return Markings.propagate(self.graph, self.marks, self.unmarks, reference_key_pairs(self.recipes.values()))

    def merge_markings(self, own: Markings, other: "ProjectLineage", theirs: Markings) -> Markings:
        """Adds what another version of the project keeps secret, and whatever this one makes from that."""
        inherited = [(column, name) for column, names in theirs.by_column.items() for name in names]
        if not inherited:
            return own
        secret = {name for _, name in inherited}
        marks = [(column, name) for column, name in other.marks if name in secret]
        more = Markings.propagate(
            self.graph, marks, other.unmarks, reference_key_pairs(self.recipes.values()), inherited
        )
        columns = {*own.by_column, *more.by_column}
        return Markings(self.graph, {column: own.of_column(*column) | more.of_column(*column) for column in columns})

    @cached_property
    def column_uses(self) -> list[ColumnUse]:
        with Engine(Warehouse(Path()), reach=()) as engine:
            checks = [
                self._check(engine, name, each) for name, step in self.steps.items() for each in step.expectations
            ]
        return [*self._rules(), *checks, *self._queries, *self._actions()]

    def _edits(self) -> Iterator[Mapping[str, Flow]]:
        """An action can set one property from another."""
        for action in self.consumers.actions.values():
            model = self.recipes[action.table]
            assert isinstance(model, TypeModel)
            old, since = version_table(action.table, action.version), model.versions[action.version - 1 :]
            for name, formula in action.values.items():
                edges = frozenset(Edge(Column(old, used)) for used in formula.uses if used not in action.columns)
                yield {action.table: dict.fromkeys(successor_properties(since, [name]), edges)}

    def _rules(self) -> Iterator[ColumnUse]:
        for model in (recipe for recipe in self.recipes.values() if isinstance(recipe, TypeModel)):
            for rule in (each for each in model.constraints if each.property is None):
                name = f"{model.name}.{rule.check.removeprefix('rule ')}"
                yield ColumnUse("rules", name, frozenset(Edge(Column(model.table, used)) for used in rule.uses))

    def _check(self, engine: Engine, table: str, check: Expectation) -> ColumnUse:
        edges = {Edge(Column(table, name)) for name in check.related_columns}
        if isinstance(check, References):
            edges |= {Edge(Column(check.table, name)) for name in check.targets}
        elif isinstance(check, RowCondition) and check.expression:
            edges |= expression_edges(engine, check.expression.sql, table, self.schemas[table])
        elif not edges and not isinstance(check, NoRowsListed):
            edges = {Edge(column, sure=False) for column in self.graph.columns(table)}
        return ColumnUse("expectations", f"{table}.{check.node.name}", frozenset(edges))

    @cached_property
    def _queries(self) -> list[ColumnUse]:
        if not self.consumers.queries:
            return []
        readers = []
        with Engine(Warehouse(Path()), reach=()) as engine:
            for name, query in self.consumers.queries.items():
                inputs = {table: self.schemas.get(table, UNKNOWN_SCHEMA) for table in query.inputs}
                flow = query_flow(engine, query.statement.text, inputs, UNKNOWN_SCHEMA)
                readers.append(ColumnUse("queries", name, frozenset(edge for edges in flow.values() for edge in edges)))
        return readers

    def _actions(self) -> Iterator[ColumnUse]:
        for name, action in self.consumers.actions.items():
            formulas = [*action.values.values(), *filter(None, [action.when])]
            used = {*action.values, *(each for formula in formulas for each in formula.uses)} - action.columns.keys()
            table = version_table(action.table, action.version)
            yield ColumnUse("actions", name, frozenset(Edge(Column(table, each)) for each in used))

    def validate_markings(self, diagnostics: Diagnostics) -> None:
        """A marking that is misspelt, or on a column that does not exist, would protect nothing."""
        known = sorted({marking for _, marking in self.marks})
        for name, step in self.steps.items():
            for key in ("markings", "unmark"):
                for column in getattr(step.spec, key):
                    with diagnostics.collect():
                        self.schemas[name].require_column(column, name, step.spec.at(key, column))
        named = [(role.spec.markings, role.spec.at("markings")) for role in self.consumers.roles.values()]
        named += [
            (marks, s.spec.at("unmark", name)) for s in self.steps.values() for name, marks in s.spec.unmark.items()
        ]
        for markings, location in named:
            for marking in (each for each in markings if each not in known):
                diagnostics.warn(f'Nothing is marked "{marking}".', location, suggest(marking, known))
