"""Turns the data of a filter and of an order into SQL. Neither ever holds SQL itself.

    {"or": [{"city": {"eq": "Bonn"}}, {"not": {"amount": {"gte": 10, "lt": 20}}}]}
    ["-amount", "city"]

A condition is true or false, and never unknown: an object without a city meets `ne` and `not`.

A set meets a condition if any of its values does. It meets `ne` if none is equal, and `is_null` if it is empty.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal, localcontext
from typing import Any

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import find_name
from forge_dagster.core.wording import format_list
from forge_dagster.ontology.model import PropertyDef
from forge_dagster.ontology.values.sets import ELEMENT, any_sql
from forge_dagster.services.objects.terms import Term
from forge_dagster.services.objects.visible import VisibleObjects
from forge_dagster.sql.casts.values import Conventions, convert_cell_sql

Where = Mapping[str, Any]

COMPARISONS = {"eq": "=", "ne": "IS DISTINCT FROM", "lt": "<", "lte": "<=", "gt": ">", "gte": ">="}
OPERATORS = (*COMPARISONS, "in", "contains", "is_null")
MAX_DEPTH = 16
MAX_CONDITIONS = 100
MAX_VALUES = 1000
_ROUNDINGS = {"gt": ROUND_FLOOR, "lte": ROUND_FLOOR, "gte": ROUND_CEILING, "lt": ROUND_CEILING}
#: The most that one of DuckDB's decimals has.
_MAX_DIGITS = 38


def where_sql(objects: VisibleObjects, where: Where) -> str:
    """Return the condition for a filter. Raise if it is malformed, too large, or about a masked property."""
    return _FilterCompiler(objects).compile(where, depth=0)


def order_sql(objects: VisibleObjects, order_by: Sequence[str]) -> str:
    """Return an ORDER BY list that ends in the key, so that pages do not overlap. Missing values come last."""
    if isinstance(order_by, str) or not all(isinstance(item, str) for item in order_by):
        raise InvalidError('An order is a list of properties, such as ["-amount", "city"].')
    terms = []
    for item in order_by:
        prop = single_valued_property(objects, item.removeprefix("-"), "sort by")
        column, direction = ident(prop.name), "DESC" if item.startswith("-") else "ASC"
        if prop.type == TEXT:
            # People expect Özil beside Otto, and not after Zuse.
            terms.append(f"strip_accents(lower({column})) {direction} NULLS LAST")
        terms.append(f"{column} {direction} NULLS LAST")
    # A masked key is NULL, and then all other values have to settle the order.
    last = objects.properties if objects.key.name in objects.masked else []
    return ", ".join([*terms, *(ident(prop.name) for prop in (objects.key, *last))])


def comparable_property(objects: VisibleObjects, name: object, activity: str) -> PropertyDef:
    """Return the property that a user means. Raise if it is masked, or if its values have no order."""
    prop = objects.find(name, activity)
    if prop.property_type.is_wkb:
        raise InvalidError(f"{prop.name} is a geometry, which cannot be compared.", fields={"column": prop.name})
    return prop


def single_valued_property(objects: VisibleObjects, name: object, activity: str) -> PropertyDef:
    """Return the same as `comparable_property`, but raise for a set too."""
    prop = comparable_property(objects, name, activity)
    if prop.many:
        raise InvalidError(
            f"{prop.name} holds several values, so there is no one value to {activity}.",
            hint=f"Derive a property from it, such as {prop.name}[1] or len({prop.name}).",
            fields={"column": prop.name},
        )
    return prop


class _FilterCompiler:
    """Compiles one filter, and counts its conditions."""

    def __init__(self, objects: VisibleObjects) -> None:
        self._objects = objects
        self._engine = objects.session.engine
        self._conditions = 0

    def compile(self, where: object, depth: int) -> str:
        self._conditions += 1
        if depth > MAX_DEPTH or self._conditions > MAX_CONDITIONS:
            message = f"A filter has at most {MAX_CONDITIONS} parts, nested at most {MAX_DEPTH} deep."
            raise InvalidError(message, code=ErrorCode.LIMIT_EXCEEDED)
        if not isinstance(where, Mapping):
            raise InvalidError('A filter is an object, such as {"city": {"eq": "Bonn"}}.')
        parts = [self._compile_item(name, value, depth) for name, value in where.items()]
        return f"({' AND '.join(parts) or 'true'})"

    def _compile_item(self, name: object, value: object, depth: int) -> str:
        has_operators = isinstance(value, Mapping) and bool(value) and set(value) <= set(OPERATORS)
        # A property may be called "not", too.
        is_property = has_operators and find_name(str(name), self._objects.version.columns)
        if name == "not" and not is_property:
            return f"({self.compile(value, depth + 1)} IS NOT TRUE)"
        if name in ("and", "or") and not is_property:
            if not isinstance(value, list | tuple):
                raise InvalidError(f'"{name}" takes a list of filters.')
            parts = [self.compile(part, depth + 1) for part in value]
            return f"({f' {name} '.join(parts) or literal(name == 'and')})"

        prop = self._objects.find(name, "filter by")
        if not has_operators:
            hint = f'Write it as in {{"eq": ...}}. The operators are {format_list(OPERATORS, len(OPERATORS))}.'
            raise InvalidError(f"The filter on {prop.name} has no valid operator.", hint=hint)
        assert isinstance(value, Mapping)
        return " AND ".join(self._condition(prop, operator, operand) for operator, operand in value.items())

    def _condition(self, prop: PropertyDef, operator: str, operand: object) -> str:
        column = ident(prop.name)
        if operator == "is_null":
            if not isinstance(operand, bool):
                raise InvalidError("is_null takes true or false.")
            if prop.many:
                return f"(len({column}) {'=' if operand else '>'} 0)"
            return f"({column} IS {'' if operand else 'NOT '}NULL)"
        comparable_property(self._objects, prop.name, "filter by")
        if not prop.many:
            return self._comparison(prop, column, operator, operand)
        if operator in ("eq", "ne"):
            has_value = f"list_contains({column}, {self._typed(prop.element, [operand])[0]})"
            return has_value if operator == "eq" else f"(NOT {has_value})"
        return any_sql(column, self._comparison(prop.element, ELEMENT, operator, operand))

    def _comparison(self, prop: PropertyDef, column: str, operator: str, operand: object) -> str:
        """Return the condition for one value, for which `column` is the SQL."""
        if operator == "contains":
            return Term.of(self._engine, _as_text(operand)).occurs_sql(prop.as_text_sql(column))
        if operator != "in":
            operand = _rounded_bound(prop, operator, operand)
            return f"({column} {COMPARISONS[operator]} {self._typed(prop, [operand])[0]})"
        if not isinstance(operand, list | tuple):
            raise InvalidError('"in" takes a list of values.')
        if len(operand) > MAX_VALUES:
            raise InvalidError(f'"in" takes at most {MAX_VALUES:,} values.', code=ErrorCode.LIMIT_EXCEEDED)
        return f"({column} IN ({', '.join(self._typed(prop, operand))}))" if operand else "false"

    def _typed(self, prop: PropertyDef, values: Sequence[object]) -> list[str]:
        """Return values as literals of the property's type. Raise for one that does not convert exactly."""
        texts = [_as_text(value) for value in values]
        if prop.type == TEXT:
            return [literal(text) for text in texts]
        converted = convert_cell_sql("given", TEXT, prop.type, ReadSettings(), Conventions("."))
        rows = self._engine.rows(f"SELECT given, ({converted})::TEXT FROM unnest({literal(texts)}) t(given)")
        for given, value in rows:
            if value is None:
                places = "" if prop.scale is None else f" with {prop.scale} decimal places"
                message = f'{prop.name} cannot be compared with "{given}", which is no valid {prop.kind}{places}.'
                raise InvalidError(message, code=ErrorCode.INVALID_VALUE, fields={"column": prop.name})
        return [f"{literal(value)}::{prop.type}" for _, value in rows]


def _rounded_bound(prop: PropertyDef, operator: str, bound: object) -> object:
    """Return the bound of a range with the property's digits. With two of them, `> 0.105` is the same as `> 0.10`."""
    scale = 0 if prop.kind == "integer" else prop.scale
    if scale is not None and operator in _ROUNDINGS:
        # What is no number is refused later.
        with suppress(ArithmeticError), localcontext(prec=_MAX_DIGITS):
            return format(Decimal(_as_text(bound)).quantize(Decimal(1).scaleb(-scale), _ROUNDINGS[operator]), "f")
    return bound


def _as_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float | Decimal | date):
        raise InvalidError("A filter compares with a text, a number or a truth value.", hint="For none, use is_null.")
    # JSON can spell half of a character, which no text holds.
    return str(value).encode(errors="replace").decode()
