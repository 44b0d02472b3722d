"""Compiles the consumers of types, which are named queries, actions and roles, against the versions that they name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from forge_dagster.core.errors import Diagnostics, ErrorCode, InvalidError, Location
from forge_dagster.core.quoting import Sql, ident, table_ident
from forge_dagster.core.table_names import SYSTEM_TABLES, Namespace, TableName, find_name, version_table
from forge_dagster.core.tables import UNKNOWN_SCHEMA, InferredSchema
from forge_dagster.core.wording import suggest
from forge_dagster.ontology.actions import CompiledAction, parameter_column
from forge_dagster.ontology.compiler.context import OntologyContext
from forge_dagster.ontology.compiler.declared_types import Ontology
from forge_dagster.ontology.compiler.formulas import compile_formula, fit_formula
from forge_dagster.ontology.compiler.properties import (
    compile_property,
    unknown_property_error,
    validate_unit_and_pattern,
)
from forge_dagster.ontology.consumer_spec import Action, Query, Role
from forge_dagster.ontology.model import PropertyDef, TypeVersion
from forge_dagster.ontology.parameters import Parameters, convert_parameter
from forge_dagster.ontology.values.units import UnitConverter
from forge_dagster.pipeline.table_registry import AlreadyReportedError
from forge_dagster.sql.engine import Engine, SqlError, empty_table_sql
from forge_dagster.sql.statement import Statement
from forge_dagster.sql.text import fill_parameters
from forge_dagster.sql.time_travel import replace_time_travel_calls


@dataclass(frozen=True)
class NamedQuery:
    """A compiled `query` document."""

    spec: Query
    #: The text to run. The project's parameters are filled in, and its own are not.
    sql: str
    parameters: Parameters
    #: The same parsed, with NULL for those, and each call such as `orders(known_at := ...)` reduced to its table.
    statement: Statement
    inputs: tuple[str, ...]

    def columns(self, engine: Engine, schemas: Mapping[str, InferredSchema]) -> dict[str, str] | None:
        """Return its columns, or None while those of an input are unknown. Raise unless it runs on those."""
        inputs = {table: schemas.get(table, UNKNOWN_SCHEMA) for table in self.inputs}
        if self.statement.has_dynamic_pivot or not all(schema.complete for schema in inputs.values()):
            return None
        try:
            with engine.scratch():
                for table, schema in inputs.items():
                    engine.bind(table, empty_table_sql(schema.columns))
                return engine.columns(self.statement.text)
        except SqlError as error:
            columns = {table: schema.columns for table, schema in inputs.items()}
            problem = self.statement.explain_error(error, f"DESCRIBE {self.statement.text}", columns)
            raise InvalidError.of(problem) from None


@dataclass(frozen=True)
class CompiledRole:
    """A compiled `role` document."""

    spec: Role
    #: The newest version that it may read, by the name of the type.
    versions: Mapping[str, int]


@dataclass
class Consumers:
    """The valid consumers of a project, by name."""

    queries: dict[str, NamedQuery] = field(default_factory=dict)
    actions: dict[str, CompiledAction] = field(default_factory=dict)
    roles: dict[str, CompiledRole] = field(default_factory=dict)


@dataclass(frozen=True)
class ConsumerCompiler:
    """Compiles all consumers, once the versions of the types are known."""

    context: OntologyContext
    ontology: Ontology
    units: UnitConverter
    #: Where each consumer so far is declared, by its kind and its name in lower case.
    _locations: dict[tuple[str, str], Location] = field(default_factory=dict)

    def compile(self) -> Consumers:
        consumers = Consumers()
        for spec in self.context.declared.consumers:
            with self.context.diagnostics.collect():
                match spec:
                    case Query():
                        self._register("query", spec.query, spec.at("query"))
                        consumers.queries[spec.query] = self._compile_query(spec)
                    case Action():
                        self._register("action", spec.action, spec.at("action"))
                        consumers.actions[spec.action] = self._compile_action(spec)
                    case Role():
                        self._register("role", spec.role, spec.at("role"))
                        consumers.roles[spec.role] = self._compile_role(spec)
        return consumers

    def _register(self, kind: str, name: str, location: Location) -> None:
        """Raise if another consumer of this kind has the name."""
        if first := self._locations.get((kind, name.lower())):
            message = f"{first} already declares the {kind} {name}."
            fields = {kind: name}
            raise InvalidError(message, location, "Rename one of them.", code=ErrorCode.DUPLICATE_NAME, fields=fields)
        self._locations[kind, name.lower()] = location

    def _compile_query(self, spec: Query) -> NamedQuery:
        own = self._compile_parameters(spec)
        parameters = {**self.context.parameters, **{name: Sql(f"${name}") for name in own}}
        location = spec.at("sql")
        # A YAML block, which ends in a line break, begins on the line below its key.
        lines_below = 1 if spec.sql.endswith("\n") else 0
        start = Location(location.file, (location.line or 1) + lines_below)

        def parse(text: str) -> Statement:
            without_times = replace_time_travel_calls(text, start, lambda call: table_ident(call.table))
            return Statement.parse_query(self.context.engine, without_times, start)

        missing_parameters = Diagnostics()
        parse(spec.sql).require_parameters(parameters, missing_parameters)
        missing_parameters.raise_if_errors()
        sql = fill_parameters(spec.sql, parameters)
        statement = parse(fill_parameters(sql, own.as_sql({})))
        user = f"the query {spec.query}"
        inputs = [self._resolve_table(name, written_at, user) for name, written_at in statement.tables.items()]
        return NamedQuery(spec, sql, own, statement, tuple(dict.fromkeys(inputs)))

    def _resolve_table(self, name: str, location: Location, user: str) -> str:
        """Return the table that a query means by a name, in which case does not count. Objects need a version."""
        type_names = [declared.name for declared in self.ontology.types.values()]
        if TableName.parse(name.lower()).is_object_type:
            written, at, number = name.partition(".")[2].partition("@")
            spelling = find_name(written, type_names) or written
            type_name, version = self.ontology.resolve_version(f"{spelling}{at}{number}", location, user)
            return version_table(Namespace.OBJECTS.table(type_name), version.number)
        # Queries can read these, though no step builds them.
        computed = [
            namespace.table(type_name)
            for type_name in type_names
            for namespace in (Namespace.STATEMENTS, Namespace.IDENTITY)
        ]
        return find_name(name, [*computed, *SYSTEM_TABLES]) or self.context.names.resolve(name, location, user)

    def _compile_role(self, spec: Role) -> CompiledRole:
        diagnostics = self.context.diagnostics
        user = f"the role {spec.role}"
        versions: dict[str, int] = {}
        for index, written in enumerate(spec.objects):
            with diagnostics.collect():
                type_name, version = self.ontology.resolve_version(written, spec.at("objects", index), user)
                versions[type_name] = max(version.number, versions.get(type_name, 0))

        actions = {other.action: other for other in self.context.declared.consumers if isinstance(other, Action)}
        for index, name in enumerate(spec.actions):
            location = spec.at("actions", index)
            if name not in actions:
                message, hint = f'There is no action "{name}".', suggest(name, actions)
                diagnostics.error(message, location, hint, code=ErrorCode.UNKNOWN_NAME, fields={"action": name})
                continue
            for type_name in self._types_behind(actions[name]):
                if not find_name(type_name, versions):
                    message = f"{name} is about {type_name}, which {spec.role} may not read."
                    diagnostics.error(message, location, "Add it to objects.")
        return CompiledRole(spec, versions)

    def _types_behind(self, action: Action) -> Sequence[str]:
        """Return the object type of an action, or those at the ends of its link."""
        name = action.subject.partition("@")[0]
        if action.object:
            return [name]
        return next((link.between for link in self.context.declared.links if link.link == name), ())

    def _resolve_subject(self, spec: Action) -> tuple[str, TypeVersion]:
        """Return the name and the version of an action's type or link. A link without a version means its newest."""
        user = f"the action {spec.action}"
        if spec.object:
            return self.ontology.resolve_version(spec.object, spec.at("object"), user)
        name, _, number = spec.subject.partition("@")
        links = {link.link: link for link in self.context.declared.links}
        if name in links and links[name].via:
            message = f"{name} is {links[name].cardinality}, so no action creates or removes it."
            raise InvalidError(message, spec.at("link"), f"Set the reference {links[name].via} instead.")
        if name not in links and not self.context.names.is_broken(Namespace.LINKS.table(name)):
            message, hint = f'There is no link "{name}".', suggest(name, links)
            raise InvalidError(message, spec.at("link"), hint, code=ErrorCode.UNKNOWN_NAME, fields={"link": name})
        newest = len(self.ontology.versions.get(Namespace.LINKS.table(name), ()))
        return self.ontology.resolve_version(f"{name}@{number or newest}", spec.at("link"), user, Namespace.LINKS)

    def _compile_action(self, spec: Action) -> CompiledAction:
        context, diagnostics = self.context, self.context.diagnostics
        errors_before = len(diagnostics.errors)
        type_name, version = self._resolve_subject(spec)
        parameters = self._compile_parameters(spec)
        # In the formulas, each $name becomes a column beside the object's properties.
        columns = version.columns | {parameter_column(name): prop.type for name, prop in parameters.items()}
        as_columns = {name: Sql(ident(parameter_column(name))) for name in parameters}

        when = None
        if spec.when is not None:
            with diagnostics.collect():
                location = spec.at("when")
                when = compile_formula(context, spec.when, location, spec.subject, columns, as_columns, condition=True)
        values = {}
        for name, text in spec.set.items():
            with diagnostics.collect():
                location = spec.at("set", name)
                self._validate_editable(spec, version, name, location)
                formula = compile_formula(context, text, location, spec.subject, columns, as_columns)
                values[name] = fit_formula(context.engine, formula, columns, version.get_property(name), location)
        # These are computed before there is an object to read.
        for name, formula in values.items():
            read = [used for used in formula.uses if used in version.columns]
            if read and (spec.creates or spec.link):
                message = f"{name} cannot be computed from the property {read[0]} here."
                diagnostics.error(message, spec.at("set", name), "Use the action's $parameters.")
        if len(diagnostics.errors) > errors_before:
            raise AlreadyReportedError
        key = version.get_property(version.keys[0])
        return CompiledAction(spec, type_name, version.number, key, parameters, when, values)

    def _compile_parameters(self, owner: Action | Query) -> Parameters:
        compiled = {name: self._compile_parameter(owner, name) for name in owner.parameters}
        if isinstance(owner, Action):
            return Parameters("action", owner.action, owner.parameters, compiled)
        return Parameters("query", owner.query, owner.parameters, compiled)

    def _compile_parameter(self, owner: Action | Query, name: str) -> PropertyDef:
        spec = owner.parameters[name]
        location = owner.at("parameters", name)
        validate_unit_and_pattern(self.context.engine, self.units, spec)
        target_key = None if spec.to is None else self.ontology.target_key(spec.to, location)
        parameter = compile_property(name, spec, target_key)
        if spec.default is not None:
            try:
                convert_parameter(self.context.engine, parameter, spec.default)
            except InvalidError as error:
                problem = replace(error.problems[0], location=location, hint="Change the default.")
                raise InvalidError.of(problem) from None
        return parameter

    def _validate_editable(self, action: Action, version: TypeVersion, name: str, location: Location) -> None:
        """Raise unless an action on this version can set the property, with an effect on the current version."""
        type_name = action.subject.partition("@")[0]
        if name not in version.columns:
            raise unknown_property_error(f"{type_name}@{version.number}", name, location, version.columns)
        if name in version.keys and not action.creates and not action.link:
            raise InvalidError(f"{name} is the key, so no action can set it.", location, "Remove it here.")
        if version.get_property(name).derived:
            raise InvalidError(f"{name} is derived, so no action can set it.", location, "Remove it here.")
        table = (Namespace.LINKS if action.link else Namespace.OBJECTS).table(type_name)
        if not self.ontology.successors(table, version.number, name):
            message = f"No property of the newest {type_name} is made from {name}, so this would set nothing."
            raise InvalidError(message, location, "Remove it here, or use it in the migration's forward.")
