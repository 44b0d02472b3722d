"""The lineage of a compiled project: its column graph, its markings, and everything else that uses a column."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from forge_dagster.core.caching import cached_property
from forge_dagster.core.errors import Diagnostics, ErrorCode
from forge_dagster.core.table_names import TableName, version_table
from forge_dagster.core.tables import UNKNOWN_SCHEMA, InferredSchema
from forge_dagster.core.wording import suggest
from forge_dagster.expectations.base import Expectation
from forge_dagster.expectations.checks import NoRowsListed, References, RowCondition
from forge_dagster.lineage.field_names import require_column_or_field
from forge_dagster.lineage.graph import ColumnGraph, project_flows
from forge_dagster.lineage.markings import Markings, declared_marks, declared_unmarks, reference_key_pairs
from forge_dagster.lineage.recipes import Recipe
from forge_dagster.ontology.compiler.consumers import Consumers
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.versions.record_migration import successor_properties
from forge_dagster.pipeline.step import Step
from forge_dagster.sql.column_lineage.edges import Column, Edge, Flow
from forge_dagster.sql.column_lineage.queries import expression_edges, query_flow
from forge_dagster.sql.engine import Engine
from forge_dagster.store.warehouse.base import Warehouse


class ColumnUse(NamedTuple):
    """A rule, expectation, named query or action. It reads columns, but has no column of its own in the graph."""

    kind: Literal["rules", "expectations", "queries", "actions"]
    name: str
    #: One from each column that it reads.
    edges: frozenset[Edge]


@dataclass(frozen=True)
class ProjectLineage:
    """The lineage that a project's code declares.

    Each part is computed when it is first asked for, so a build that needs none pays nothing.
    """

    steps: Mapping[str, Step]
    schemas: Mapping[str, InferredSchema]
    consumers: Consumers
    #: The engine of `borrowing`, during that block.
    _borrowed: list[Engine] = field(default_factory=list, compare=False)

    @contextmanager
    def borrowing(self, engine: Engine) -> Iterator[None]:
        """Compute what the block asks for on an engine that is open anyway. A new one costs as much as ten queries."""
        self._borrowed.append(engine)
        try:
            yield
        finally:
            self._borrowed.pop()

    def _engine(self) -> AbstractContextManager[Engine]:
        """Return an engine to parse and bind SQL on. One of its own can read no file."""
        return nullcontext(self._borrowed[-1]) if self._borrowed else Engine(Warehouse(Path()), reach=())

    @cached_property
    def recipes(self) -> dict[str, Recipe]:
        """The recipe of each dataset. Stored versions are left out, since their type's recipe covers them."""
        steps = (step for step in self.steps.values() if TableName.parse(step.name).version is None)
        return {step.name: recipe for step in steps if isinstance(recipe := step.recipe, Recipe)}

    @cached_property
    def marks(self) -> list[tuple[Column, str]]:
        """Each column that the project marks, with the marking."""
        return [
            mark
            for table, recipe in self.recipes.items()
            for mark in declared_marks(table, recipe, self.schemas.get(table, UNKNOWN_SCHEMA))
        ]

    @cached_property
    def unmarks(self) -> list[tuple[Column, str]]:
        """Each column that the project exempts from a marking, with the marking."""
        return [mark for table, recipe in self.recipes.items() for mark in declared_unmarks(table, recipe)]

    @cached_property
    def flows(self) -> list[Mapping[str, Flow]]:
        """The edges that all recipes and actions make."""
        named = [column for column, _ in (*self.marks, *self.unmarks)]
        named += [Column(table, name) for table, expectation in self._expectations() for name in expectation.columns]
        named += [edge.source for query in self._query_uses for edge in query.edges]
        with self._engine() as engine:
            return [*project_flows(engine, self.recipes, self.schemas, named), *self._action_flows()]

    @cached_property
    def graph(self) -> ColumnGraph:
        return ColumnGraph.of(self.flows)

    @cached_property
    def markings(self) -> Markings:
        """The markings of all columns. A project that declares none does not compute its graph for this."""
        if not self.marks:
            return Markings()
        return Markings.propagate(self.graph, self.marks, self.unmarks, reference_key_pairs(self.recipes.values()))

    @cached_property
    def column_uses(self) -> list[ColumnUse]:
        with self._engine() as engine:
            expectation_uses = [self._expectation_use(engine, *pair) for pair in self._expectations()]
        return [*self._rule_uses(), *expectation_uses, *self._query_uses, *self._action_uses()]

    def merge_markings(self, own: Markings, other: "ProjectLineage", theirs: Markings) -> Markings:
        """Return `own`, plus what another version of the project masks and whatever this one computes from that.

        So a branch cannot reveal a value by removing a marking that production still has.
        """
        inherited = theirs.marks
        if not inherited:
            return own
        masked = {marking for _, marking in inherited}
        marks = [(column, marking) for column, marking in other.marks if marking in masked]
        references = reference_key_pairs(self.recipes.values())
        added = Markings.propagate(self.graph, marks, other.unmarks, references, inherited)
        by_part = dict(own.by_part)
        for part, markings in added.by_part.items():
            by_part[part] = markings.union(by_part.get(part, ()))
        return Markings(self.graph, by_part)

    def validate_markings(self, diagnostics: Diagnostics) -> None:
        """Report markings that would protect nothing, because they are misspelt or their column does not exist."""
        for table, step in self.steps.items():
            for name in step.spec.markings:
                with diagnostics.collect():
                    require_column_or_field(Column(table, name), self.schemas[table], step.spec.at("markings", name))
            for name in step.spec.unmark:
                with diagnostics.collect():
                    self.schemas[table].require_column(name, table, step.spec.at("unmark", name))

        mentions = [(role.spec.markings, role.spec.at("markings")) for role in self.consumers.roles.values()]
        for step in self.steps.values():
            mentions += [(markings, step.spec.at("unmark", column)) for column, markings in step.spec.unmark.items()]
        declared = sorted({marking for _, marking in self.marks})
        for markings, location in mentions:
            for marking in markings:
                if marking not in declared:
                    diagnostics.warn(
                        f'Nothing is marked "{marking}".',
                        location,
                        suggest(marking, declared),
                        code=ErrorCode.UNKNOWN_NAME,
                        fields={"marking": marking},
                    )

    def _expectations(self) -> list[tuple[str, Expectation]]:
        return [(table, expectation) for table, step in self.steps.items() for expectation in step.expectations]

    def _action_flows(self) -> Iterator[Mapping[str, Flow]]:
        """Yield the edges of actions that set one property from another."""
        for action in self.consumers.actions.values():
            model = self.recipes[action.table]
            assert isinstance(model, TypeModel)
            table = version_table(action.table, action.version)
            versions_since = model.versions[action.version - 1 :]
            for name, formula in action.values.items():
                edges = frozenset(Edge(Column(table, used)) for used in formula.uses if used not in action.columns)
                yield {action.table: dict.fromkeys(successor_properties(versions_since, [name]), edges)}

    def _rule_uses(self) -> Iterator[ColumnUse]:
        for model in self.recipes.values():
            if not isinstance(model, TypeModel):
                continue
            for constraint in model.constraints:
                if constraint.property is None:
                    # The stored model has a rule's name only as that of its check, "rule NAME".
                    name = f"{model.name}.{constraint.check.removeprefix('rule ')}"
                    edges = frozenset(Edge(Column(model.table, used)) for used in constraint.uses)
                    yield ColumnUse("rules", name, edges)

    def _expectation_use(self, engine: Engine, table: str, expectation: Expectation) -> ColumnUse:
        edges = {Edge(Column(table, name)) for name in expectation.related_columns}
        if isinstance(expectation, References):
            edges |= {Edge(Column(expectation.table, name)) for name in expectation.targets}
        elif isinstance(expectation, RowCondition) and expectation.expression:
            edges |= expression_edges(engine, expectation.expression.sql, table, self.schemas[table])
        elif not edges and not isinstance(expectation, NoRowsListed):
            # An expectation that names no column may depend on any.
            edges = {Edge(column, sure=False) for column in self.graph.columns(table)}
        return ColumnUse("expectations", f"{table}.{expectation.node.name}", frozenset(edges))

    @cached_property
    def _query_uses(self) -> list[ColumnUse]:
        if not self.consumers.queries:
            return []
        uses = []
        with self._engine() as engine:
            for name, query in self.consumers.queries.items():
                inputs = {table: self.schemas.get(table, UNKNOWN_SCHEMA) for table in query.inputs}
                flow = query_flow(engine, query.statement.text, inputs, UNKNOWN_SCHEMA)
                uses.append(ColumnUse("queries", name, frozenset(edge for edges in flow.values() for edge in edges)))
        return uses

    def _action_uses(self) -> Iterator[ColumnUse]:
        """Yield each action with the properties that it sets or reads. Its parameters are no columns."""
        for name, action in self.consumers.actions.items():
            used = set(action.values)
            for formula in (*action.values.values(), action.when):
                if formula:
                    used.update(formula.uses)
            table = version_table(action.table, action.version)
            edges = frozenset(Edge(Column(table, column)) for column in used - action.columns.keys())
            yield ColumnUse("actions", name, edges)
