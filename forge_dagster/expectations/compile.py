"""From the `key` and `expect` of NAME.yaml to expectations."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from forge_dagster.config.spec import parse_duration
from forge_dagster.core.digest import digest
from forge_dagster.core.errors import Diagnostics, InvalidError, Location
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.wording import format_list, suggest
from forge_dagster.expectations import kinds
from forge_dagster.expectations.fingerprint import CheckNode
from forge_dagster.expectations.gx.expectation import GreatExpectation, columns_named
from forge_dagster.expectations.spec import KINDS, Expect
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.expression import Expression, validate_pattern

#: Finds a table by the name that a user wrote at a place, or raises.
Resolve = Callable[[str, Location], str]


def compile_expectations(
    engine: Engine,
    key: tuple[str, ...],
    key_location: Location,
    expects: Sequence[Expect],
    parameters: Mapping[str, Any],
    resolve: Resolve,
    diagnostics: Diagnostics,
) -> tuple[kinds.Expectation, ...]:
    compiler = _Compiler(engine, parameters, resolve)
    compiled: list[kinds.Expectation] = []
    if key:
        node = CheckNode(compiler.names.claim("key"), digest("key", key), aborts=True)
        compiled.append(kinds.Unique(node, key_location, f"a unique key {format_list(key, 9)}", key, True))
    for expect in expects:
        with diagnostics.collect():
            compiled.append(compiler.compile(expect))
    return tuple(compiled)


@dataclass
class CheckNames:
    _taken: set[str] = field(default_factory=set)

    def claim(self, *words: str) -> str:
        """A name that Dagster accepts and that no other check of the dataset has."""
        name = stem = re.sub(r"[^A-Za-z0-9]+", "_", "_".join(words)).strip("_")
        number = 1
        while name in self._taken:
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name


@dataclass
class _Compiler:
    engine: Engine
    parameters: Mapping[str, Any]
    resolve: Resolve
    names: CheckNames = field(default_factory=CheckNames)

    def compile(self, expect: Expect) -> kinds.Expectation:
        if len(expect.kinds) != 1:
            hint = "Start each with its own dash." if expect.kinds else suggest("", KINDS)
            raise InvalidError(f"An expectation is of one kind, and this has {len(expect.kinds)}.", expect.at(), hint)
        [kind] = expect.kinds
        location = expect.at(kind)

        def common(
            columns: tuple[str, ...], says: str, *more: object, refers: str | None = None
        ) -> tuple[CheckNode, Location, str, tuple[str, ...]]:
            name = self.names.claim(expect.name) if expect.name else self.names.claim(kind, *columns)
            fingerprint = digest(kind, columns, expect.severity, more or says)
            return CheckNode(name, fingerprint, expect.severity == "abort", refers), location, says, columns

        def condition(column: str, says: str, violation: str) -> kinds.RowCondition:
            return kinds.RowCondition(*common((column,), f"{column} {says}", violation), violation)

        if names := expect.unique:
            return kinds.Unique(*common(names, f"unique {format_list(names, 9)}"), nulls_count=False)
        if names := expect.not_null:
            violation = " OR ".join(f"{ident(name)} IS NULL" for name in names)
            return kinds.RowCondition(*common(names, f"a value in {format_list(names, 9)}"), violation)
        if span := expect.range:
            sides = (
                ("at least", "<", self._value(span.min, location)),
                ("at most", ">", self._value(span.max, location)),
            )
            given = [side for side in sides if side[2] is not None]
            violation = " OR ".join(f"{ident(span.column)} {sign} {literal(bound)}" for _, sign, bound in given)
            return condition(span.column, " and ".join(f"{word} {bound}" for word, _, bound in given), violation)
        if choice := expect.one_of:
            # As text, each value takes the column's type instead of forcing its own on the column.
            texts = [str(v).lower() if isinstance(v, bool) else str(v) for v in choice.values if v is not None]
            violation = f"{ident(choice.column)} NOT IN ({', '.join(map(literal, texts)) or 'NULL'})"
            return condition(choice.column, f"to be one of {format_list(texts, 9)}", violation)
        if matches := expect.matches:
            validate_pattern(self.engine, matches.pattern, location)
            violation = f"NOT regexp_full_match({ident(matches.column)}::TEXT, {literal(matches.pattern)})"
            return condition(matches.column, f"to match {matches.pattern}", violation)
        if references := expect.references:
            table = self.resolve(references.table, location)
            says = f"each {format_list(references.column, 9)} in {format_list(references.to, 9)}"
            return kinds.References(*common(references.column, says, refers=table), table, references.targets)
        if fresh := expect.fresh:
            says = f"a row with {fresh.column} within {fresh.within}"
            return kinds.Fresh(*common((fresh.column,), says), parse_duration(fresh.within))
        if expect.holds is not None:
            expression = Expression.parse(self.engine, expect.holds, location, self.parameters)
            says = " ".join(expect.holds.split())
            return kinds.RowCondition(*common((), says, expression.fingerprint), f"NOT {expression.sql}", expression)
        arguments = {name: self._value(value, location) for name, value in (expect.gx or {}).items()}
        if not isinstance(type_ := arguments.pop("type", None), str):
            raise InvalidError("gx needs a type.", location, "Add one, such as type: expect_column_mean_to_be_between.")
        settings = ", ".join(f"{name} {value}" for name, value in arguments.items())
        says = f"{type_.removeprefix('expect_').replace('_', ' ')} ({settings})"
        node, _, _, columns = common(columns_named(arguments), says)
        return GreatExpectation(replace(node, method="exact"), location, says, columns, type_, arguments)

    def _value(self, value: Any, location: Location) -> Any:
        """A bound may be a parameter."""
        if not (isinstance(value, str) and re.fullmatch(r"\$\w+", value)):
            return value
        if value[1:] not in self.parameters:
            message = f'transforms/parameters.yaml has no parameter "{value[1:]}".'
            raise InvalidError(message, location, suggest(value[1:], self.parameters))
        return self.parameters[value[1:]]
