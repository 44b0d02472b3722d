"""Checks queries, actions and roles against the versions that they name."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from forge_dagster.compiler.datasets import Datasets
from forge_dagster.compiler.entities import Ontology
from forge_dagster.compiler.names import BrokenError
from forge_dagster.compiler.slots import slot_of, vet_format
from forge_dagster.compiler.versions import formula
from forge_dagster.engine.session import Engine, SqlError, empty
from forge_dagster.errors import Findings, InvalidError, Place, suggest
from forge_dagster.ontology.actions import CompiledAction, parameter_column, typed_parameter
from forge_dagster.ontology.model import Slot, Version
from forge_dagster.ontology.units import Units
from forge_dagster.quoting import Sql, ident, table_ident
from forge_dagster.specs.consumers import Action, Query, Role
from forge_dagster.sql.moments import with_calls_replaced
from forge_dagster.sql.statement import Statement, with_parameters
from forge_dagster.tables import REPORTS, UNKNOWN, Shape, find_name


@dataclass(frozen=True)
class NamedQuery:
    """`sql` has its parameters filled in. `statement` is the same without the times that it gives to tables."""

    spec: Query
    sql: str
    statement: Statement
    inputs: tuple[str, ...]

    def bind(self, engine: Engine, shapes: Mapping[str, Shape]) -> None:
        """Refuse it unless it runs on its inputs' columns, where they are all known."""
        inputs = {table: shapes.get(table, UNKNOWN) for table in self.inputs}
        if self.statement.pivots or not all(shape.complete for shape in inputs.values()):
            return
        try:
            with engine.scratch():
                for table, shape in inputs.items():
                    engine.bind(table, empty(shape.columns))
                engine.describe(self.statement.text)
        except SqlError as error:
            columns = {table: shape.columns for table, shape in inputs.items()}
            problem = self.statement.explain(error, f"DESCRIBE {self.statement.text}", columns)
            raise InvalidError(problem.what, problem.place, problem.hint) from None


@dataclass(frozen=True)
class CompiledRole:
    """`versions` holds the newest version that it may read, by type."""

    spec: Role
    versions: Mapping[str, int]


@dataclass
class Consumers:
    queries: dict[str, NamedQuery] = field(default_factory=dict)
    actions: dict[str, CompiledAction] = field(default_factory=dict)
    roles: dict[str, CompiledRole] = field(default_factory=dict)


@dataclass(frozen=True)
class ConsumerCompiler:
    datasets: Datasets
    ontology: Ontology
    units: Units

    def compile(self) -> Consumers:
        consumers = Consumers()
        places: dict[tuple[str, str], Query | Action | Role] = {}
        for spec in self.datasets.declared.consumers:
            kind = type(spec).__name__.lower()
            name = getattr(spec, kind)
            with self.datasets.findings.gathering():
                if (first := places.setdefault((kind, name.lower()), spec)) is not spec:
                    what = f"{first.at(kind)} already declares the {kind} {name}."
                    raise InvalidError(what, spec.at(kind), "Rename one of them.")
                match spec:
                    case Query():
                        consumers.queries[name] = self._query(spec)
                    case Action():
                        consumers.actions[name] = self._action(spec)
                    case Role():
                        consumers.roles[name] = self._role(spec)
        return consumers

    def _query(self, spec: Query) -> NamedQuery:
        engine, parameters, place = self.datasets.engine, self.datasets.declared.parameters, spec.at("sql")
        start = Place(place.file, (place.line or 1) + spec.sql.endswith("\n"))

        def parsed(text: str) -> Statement:
            return Statement.parse_query(
                engine, with_calls_replaced(text, start, lambda c: table_ident(c.table)), start
            )

        missing = Findings()
        parsed(spec.sql).require(parameters, missing)
        missing.raise_errors()
        sql = with_parameters(spec.sql, parameters)
        statement = parsed(sql)
        inputs = [self._table(name, where, f"the query {spec.query}") for name, where in statement.tables.items()]
        return NamedQuery(spec, sql, statement, tuple(dict.fromkeys(inputs)))

    def _table(self, name: str, place: Place, user: str) -> str:
        namespace, _, rest = name.partition(".")
        if namespace.lower() == "objects":
            types = [entity.name for entity in self.ontology.entities.values()]
            written, at, number = rest.partition("@")
            type_, version = self.ontology.version(f"{find_name(written, types) or written}{at}{number}", place, user)
            return f"objects.{type_}@{version.number}"
        entities = self.ontology.entities.values()
        others = [f"{kind}.{entity.name}" for entity in entities for kind in ("statements", "identity")]
        return find_name(name, [*others, *REPORTS]) or self.datasets.names.resolve(name, place, user)

    def _role(self, spec: Role) -> CompiledRole:
        versions: dict[str, int] = {}
        for index, written in enumerate(spec.objects):
            with self.datasets.findings.gathering():
                name, version = self.ontology.version(written, spec.at("objects", index), f"the role {spec.role}")
                versions[name] = max(version.number, versions.get(name, 0))
        actions = {each.action: each for each in self.datasets.declared.consumers if isinstance(each, Action)}
        for index, name in enumerate(spec.actions):
            place, findings = spec.at("actions", index), self.datasets.findings
            if name not in actions:
                findings.error(f'There is no action "{name}".', place, suggest(name, actions))
            elif not find_name(type_ := actions[name].object.partition("@")[0], versions):
                findings.error(f"{name} is about {type_}, which {spec.role} may not read.", place, "Add it to objects.")
        return CompiledRole(spec, versions)

    def _action(self, spec: Action) -> CompiledAction:
        findings, errors = self.datasets.findings, len(self.datasets.findings.errors)
        type_, version = self.ontology.version(spec.object, spec.at("object"), f"the action {spec.action}")
        parameters = {name: self._parameter(spec, name) for name in spec.parameters}
        columns = version.columns | {parameter_column(name): slot.type for name, slot in parameters.items()}
        given = {name: Sql(ident(parameter_column(name))) for name in parameters}
        when, values = None, {}
        if spec.when is not None:
            with findings.gathering():
                when = formula(self.datasets, spec.when, spec.at("when"), spec.object, columns, given, condition=True)
        for name, text in spec.set.items():
            with findings.gathering():
                self._vet_editable(type_, version, name, spec.at("set", name))
                values[name] = formula(self.datasets, text, spec.at("set", name), spec.object, columns, given)
        if len(findings.errors) > errors:
            raise BrokenError
        return CompiledAction(spec, type_, version.number, parameters, when, values)

    def _parameter(self, action: Action, name: str) -> Slot:
        spec = action.parameters[name]
        place = action.at("parameters", name)
        vet_format(self.datasets.engine, self.units, spec)
        slot = slot_of(name, spec, None if spec.to is None else self.ontology.target_key(spec.to, place))
        if spec.default is not None:
            try:
                typed_parameter(self.datasets.engine, slot, spec.default)
            except InvalidError as error:
                raise InvalidError(error.problems[0].what, place, "Change the default.") from None
        return slot

    def _vet_editable(self, type_: str, version: Version, name: str, place: Place) -> None:
        if name not in version.columns:
            what = f'{type_}@{version.number} has no property "{name}".'
            raise InvalidError(what, place, suggest(name, version.columns))
        if name in version.keys or version.slot(name).derived:
            what = f"{name} is {'the key' if name in version.keys else 'derived'}, so no action can set it."
            raise InvalidError(what, place, "Remove it here.")
        if not self.ontology.heirs(f"objects.{type_}", version.number, name):
            what = f"No property of the newest {type_} is made from {name}, so this would set nothing."
            raise InvalidError(what, place, "Remove it here, or carry it in the migration's forward.")
