"""An object type with its mapping."""

from collections.abc import Mapping
from dataclasses import dataclass

from forge_dagster.digest import digest
from forge_dagster.engine.session import Engine, SqlError
from forge_dagster.errors import Findings
from forge_dagster.ontology.objects import REJECT_COLUMNS, REJECTS, ObjectQueries, property_type
from forge_dagster.quoting import ident
from forge_dagster.specs.ontology import ObjectMapping, ObjectType
from forge_dagster.sql.expression import Expression
from forge_dagster.steps.base import Look, Step
from forge_dagster.steps.query import derive
from forge_dagster.steps.work import Staged, Work
from forge_dagster.tables import Shape


@dataclass(frozen=True, kw_only=True)
class ObjectStep(Step):
    """`expressions` holds the parsed SQL of each property that the mapping computes."""

    kind = "object"

    object_type: ObjectType
    mapping: ObjectMapping
    expressions: Mapping[str, Expression]

    @property
    def tables(self) -> tuple[str, ...]:
        return self.name, REJECTS + self.object_type.object

    @property
    def description(self) -> str:
        return self.object_type.description

    @property
    def code(self) -> dict[str, str]:
        properties = [(name, property_type(spec), spec.required) for name, spec in self.object_type.properties.items()]
        feeds = sorted(
            (name, feed.column or self.expressions[name].fingerprint) for name, feed in self.mapping.properties.items()
        )
        return {
            "type": digest(self.object_type.key, properties),
            "mapping": digest(self.mapping.mapping, self.inputs, self.mapping.key, feeds),
        }

    def shapes(self, look: Look) -> dict[str, Shape]:
        self._bind(look.engine, look.shapes[self.inputs[0]], look.findings)
        columns = {name: property_type(spec) for name, spec in self.object_type.properties.items()}
        return dict(zip(self.tables, (Shape(columns), Shape(REJECT_COLUMNS)), strict=True))

    def _bind(self, engine: Engine, shape: Shape, findings: Findings) -> None:
        [reads] = self.inputs
        columns = [(name, self.mapping.at("key")) for name in self.mapping.key]
        columns += [
            (f.column, self.mapping.at("properties", name)) for name, f in self.mapping.properties.items() if f.column
        ]
        for column, place in columns:
            with findings.gathering():
                shape.require(column, reads, place)
        for expression in self.expressions.values():
            with findings.gathering():
                expression.check(engine, reads, shape)

    def stage(self, work: Work) -> Staged:
        [reads] = self.inputs
        findings = Findings()
        self._bind(work.engine, Shape(work.states[reads].columns), findings)
        findings.raise_errors()
        sql = {
            name: ident(f.column) if f.column else self.expressions[name].sql
            for name, f in self.mapping.properties.items()
        }
        try:
            types = [
                type_
                for _, type_ in work.engine.describe(f"SELECT {', '.join(sql.values()) or 1} FROM ({work.rows(reads)})")
            ]
            queries = ObjectQueries(
                self.object_type,
                self.mapping,
                reads,
                dict(zip(sql, zip(sql.values(), types, strict=False), strict=False)),
            )
            objects = derive(work, self.name, queries.objects, self.inputs)
            rejects = derive(work, self.tables[1], queries.rejects, self.inputs)
        except SqlError as error:
            raise error.at(self.mapping.at()) from None
        return Staged({**objects.tables, **rejects.tables}, objects.incremental, objects.cause)
