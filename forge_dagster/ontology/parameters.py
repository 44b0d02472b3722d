"""The compiled parameters of an action or a named query, and the conversion of their arguments."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.core.quoting import Sql, ident, literal
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.core.wording import suggest
from forge_dagster.ontology.consumer_spec import Parameter
from forge_dagster.ontology.model import PropertyDef
from forge_dagster.ontology.values.conversion import Conversion, limit_faults, with_conversions_sql
from forge_dagster.sql.engine import Engine, parameter_row_sql

#: The option that gives an argument on the command line.
_OPTIONS = {"action": "--set", "query": "--param"}


def convert_parameter(engine: Engine, parameter: PropertyDef, text: str | None) -> str | None:
    return convert_value(engine, parameter, text, f"The parameter {parameter.name}")


def convert_value(engine: Engine, parameter: PropertyDef, text: str | None, label: str) -> str | None:
    """Return a given value as DuckDB writes it. Raise unless it converts exactly and is within the limits.

    A set is given as a JSON array or as its one value, and returned as a JSON array.
    """
    if text is None:
        return None

    def query() -> str:
        conversion = Conversion.of_value(f"{INTERNAL_PREFIX}p", "given", TEXT)
        if parameter.many:
            conversion.unpack_json_array()
        conversion.to_property(engine, parameter)
        conversion.faults += limit_faults(parameter, conversion.value)
        row = with_conversions_sql(parameter_row_sql(["given"]), [conversion])
        return f"SELECT {parameter.encode_sql(conversion.value)}, {conversion.reason_sql} FROM ({row})"

    [(value, reason)] = engine.prepared_rows(parameter.model_dump_json(), query, [text])
    if reason:
        message = f'{label} cannot be "{text}": {reason}.'
        raise InvalidError(message, code=ErrorCode.INVALID_VALUE, fields={"parameter": parameter.name})
    return None if value is None else str(value)


def decoded_row_sql(properties: Mapping[str, PropertyDef]) -> str:
    """Return a `parameter_row_sql` in which each column has the type of a property."""
    values = (f"{prop.decode_sql(ident(column))} AS {ident(column)}" for column, prop in properties.items())
    return f"SELECT {', '.join(values)} FROM ({parameter_row_sql(properties)})"


def argument_text(value: object) -> str | None:
    """Return an argument that a program gives as the text which `Parameters.validate` takes."""
    if value is None:
        return None
    if isinstance(value, list | tuple | set | frozenset):
        return json.dumps([argument_text(each) for each in value], ensure_ascii=False)
    return str(value).lower() if isinstance(value, bool) else str(value)


@dataclass(frozen=True)
class Parameters(Mapping[str, PropertyDef]):
    """The parameters of one action or query, by name."""

    owner_kind: Literal["action", "query"]
    owner: str
    specs: Mapping[str, Parameter]
    compiled: Mapping[str, PropertyDef]

    def __getitem__(self, name: str) -> PropertyDef:
        return self.compiled[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.compiled)

    def __len__(self) -> int:
        return len(self.compiled)

    @property
    def required(self) -> list[str]:
        """The names of those that every caller has to give."""
        return [name for name, spec in self.specs.items() if spec.required and spec.default is None]

    def validate(self, engine: Engine, given: Mapping[str, str | None]) -> dict[str, str | None]:
        """Return each parameter's value as text, with defaults filled in. Raise for a wrong or missing argument."""
        for name in given:
            if name not in self:
                raise InvalidError(
                    f'{self.owner} has no parameter "{name}".',
                    hint=suggest(name, self),
                    code=ErrorCode.UNKNOWN_NAME,
                    fields={self.owner_kind: self.owner, "parameter": name},
                )
        arguments = {}
        for name, spec in self.specs.items():
            arguments[name] = convert_parameter(engine, self[name], given.get(name, spec.default) or None)
            if arguments[name] is None and spec.required:
                raise InvalidError(
                    f"{self.owner} needs the parameter {name}{', which cannot be empty' if name in given else ''}.",
                    hint=f"Add {_OPTIONS[self.owner_kind]} {name}=VALUE.",
                    fields={self.owner_kind: self.owner, "parameter": name},
                )
        return arguments

    def as_sql(self, arguments: Mapping[str, str | None]) -> dict[str, Sql]:
        """Return each parameter's value as a constant of its type. One that has no argument is NULL."""
        return {name: Sql(f"({prop.decode_sql(literal(arguments.get(name)))})") for name, prop in self.items()}
