"""Checks queries, actions and roles against the versions that they name."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from forge_dagster.core.errors import Diagnostics, InvalidError, Location
from forge_dagster.core.quoting import Sql, ident, table_ident
from forge_dagster.core.table_names import SYSTEM_TABLES, find_name
from forge_dagster.core.tables import UNKNOWN_SCHEMA, InferredSchema
from forge_dagster.core.wording import suggest
from forge_dagster.ontology.actions import CompiledAction, convert_parameter, parameter_column
from forge_dagster.ontology.compiler.context import OntologyContext
from forge_dagster.ontology.compiler.declared_types import Ontology
from forge_dagster.ontology.compiler.properties import compile_property, validate_unit_and_pattern
from forge_dagster.ontology.compiler.versions import compile_formula
from forge_dagster.ontology.consumer_spec import Action, Query, Role
from forge_dagster.ontology.model import PropertyDef, TypeVersion
from forge_dagster.ontology.values.units import UnitConverter
from forge_dagster.pipeline.table_registry import AlreadyReportedError
from forge_dagster.sql.engine import Engine, SqlError, empty_table_sql
from forge_dagster.sql.statement import Statement
from forge_dagster.sql.text import fill_parameters
from forge_dagster.sql.time_travel import replace_time_travel_calls


@dataclass(frozen=True)
class NamedQuery:
    """`sql` has its parameters filled in. `statement` is the same without the times that it gives to tables."""

    spec: Query
    sql: str
    statement: Statement
    inputs: tuple[str, ...]

    def validate_columns(self, engine: Engine, schemas: Mapping[str, InferredSchema]) -> None:
        """Refuse it unless it runs on its inputs' columns, where they are all known."""
        inputs = {table: schemas.get(table, UNKNOWN_SCHEMA) for table in self.inputs}
        if self.statement.has_dynamic_pivot or not all(schema.complete for schema in inputs.values()):
            return
        try:
            with engine.scratch():
                for table, schema in inputs.items():
                    engine.bind(table, empty_table_sql(schema.columns))
                engine.describe(self.statement.text)
        except SqlError as error:
            columns = {table: schema.columns for table, schema in inputs.items()}
            problem = self.statement.explain_error(error, f"DESCRIBE {self.statement.text}", columns)
            raise InvalidError(problem.message, problem.location, problem.hint) from None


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
    context: OntologyContext
    ontology: Ontology
    units: UnitConverter

    def compile(self) -> Consumers:
        consumers = Consumers()
        places: dict[tuple[str, str], Query | Action | Role] = {}
        for spec in self.context.declared.consumers:
            kind = type(spec).__name__.lower()
            name = getattr(spec, kind)
            with self.context.diagnostics.collect():
                if (first := places.setdefault((kind, name.lower()), spec)) is not spec:
                    message = f"{first.at(kind)} already declares the {kind} {name}."
                    raise InvalidError(message, spec.at(kind), "Rename one of them.")
                match spec:
                    case Query():
                        consumers.queries[name] = self._query(spec)
                    case Action():
                        consumers.actions[name] = self._action(spec)
                    case Role():
                        consumers.roles[name] = self._role(spec)
        return consumers

    def _query(self, spec: Query) -> NamedQuery:
        engine, parameters, location = self.context.engine, self.context.parameters, spec.at("sql")
        start = Location(location.file, (location.line or 1) + spec.sql.endswith("\n"))

        def parsed(text: str) -> Statement:
            return Statement.parse_query(
                engine, replace_time_travel_calls(text, start, lambda c: table_ident(c.table)), start
            )

        missing = Diagnostics()
        parsed(spec.sql).require_parameters(parameters, missing)
        missing.raise_if_errors()
        sql = fill_parameters(spec.sql, parameters)
        statement = parsed(sql)
        inputs = [self._table(name, where, f"the query {spec.query}") for name, where in statement.tables.items()]
        return NamedQuery(spec, sql, statement, tuple(dict.fromkeys(inputs)))

    def _table(self, name: str, location: Location, user: str) -> str:
        namespace, _, rest = name.partition(".")
        if namespace.lower() == "objects":
            types = [entity.name for entity in self.ontology.types.values()]
            written, at, number = rest.partition("@")
            type_, version = self.ontology.resolve_version(
                f"{find_name(written, types) or written}{at}{number}", location, user
            )
            return f"objects.{type_}@{version.number}"
        entities = self.ontology.types.values()
        others = [f"{kind}.{entity.name}" for entity in entities for kind in ("statements", "identity")]
        return find_name(name, [*others, *SYSTEM_TABLES]) or self.context.names.resolve(name, location, user)

    def _role(self, spec: Role) -> CompiledRole:
        versions: dict[str, int] = {}
        for index, written in enumerate(spec.objects):
            with self.context.diagnostics.collect():
                name, version = self.ontology.resolve_version(
                    written, spec.at("objects", index), f"the role {spec.role}"
                )
                versions[name] = max(version.number, versions.get(name, 0))
        actions = {each.action: each for each in self.context.declared.consumers if isinstance(each, Action)}
        for index, name in enumerate(spec.actions):
            location, diagnostics = spec.at("actions", index), self.context.diagnostics
            if name not in actions:
                diagnostics.error(f'There is no action "{name}".', location, suggest(name, actions))
            elif not find_name(type_ := actions[name].object.partition("@")[0], versions):
                diagnostics.error(
                    f"{name} is about {type_}, which {spec.role} may not read.", location, "Add it to objects."
                )
        return CompiledRole(spec, versions)

    def _action(self, spec: Action) -> CompiledAction:
        diagnostics, errors = self.context.diagnostics, len(self.context.diagnostics.errors)
        type_, version = self.ontology.resolve_version(spec.object, spec.at("object"), f"the action {spec.action}")
        parameters = {name: self._parameter(spec, name) for name in spec.parameters}
        columns = version.columns | {parameter_column(name): prop.type for name, prop in parameters.items()}
        given = {name: Sql(ident(parameter_column(name))) for name in parameters}
        when, values = None, {}
        if spec.when is not None:
            with diagnostics.collect():
                when = compile_formula(
                    self.context, spec.when, spec.at("when"), spec.object, columns, given, condition=True
                )
        for name, text in spec.set.items():
            with diagnostics.collect():
                self._validate_editable(type_, version, name, spec.at("set", name))
                values[name] = compile_formula(self.context, text, spec.at("set", name), spec.object, columns, given)
        if len(diagnostics.errors) > errors:
            raise AlreadyReportedError
        return CompiledAction(spec, type_, version.number, parameters, when, values)

    def _parameter(self, action: Action, name: str) -> PropertyDef:
        spec = action.parameters[name]
        location = action.at("parameters", name)
        validate_unit_and_pattern(self.context.engine, self.units, spec)
        prop = compile_property(name, spec, None if spec.to is None else self.ontology.target_key(spec.to, location))
        if spec.default is not None:
            try:
                convert_parameter(self.context.engine, prop, spec.default)
            except InvalidError as error:
                raise InvalidError(error.problems[0].message, location, "Change the default.") from None
        return prop

    def _validate_editable(self, type_: str, version: TypeVersion, name: str, location: Location) -> None:
        if name not in version.columns:
            message = f'{type_}@{version.number} has no property "{name}".'
            raise InvalidError(message, location, suggest(name, version.columns))
        if name in version.keys or version.get_property(name).derived:
            message = f"{name} is {'the key' if name in version.keys else 'derived'}, so no action can set it."
            raise InvalidError(message, location, "Remove it here.")
        if not self.ontology.successors(f"objects.{type_}", version.number, name):
            message = f"No property of the newest {type_} is made from {name}, so this would set nothing."
            raise InvalidError(message, location, "Remove it here, or carry it in the migration's forward.")
