"""Compiles the `key` and the `expect` list of a dataset's NAME.yaml to expectations."""

from collections.abc import Mapping, Sequence
from typing import Any

from forge_dagster.core.digest import digest
from forge_dagster.core.errors import Diagnostics, ErrorCode, InvalidError, Location
from forge_dagster.core.wording import format_list, suggest
from forge_dagster.expectations.base import Expectation
from forge_dagster.expectations.builder import CheckBuilder, CheckNames, ResolveTable
from forge_dagster.expectations.checks import Unique
from forge_dagster.expectations.fingerprint import CheckNode
from forge_dagster.expectations.kinds import COMPILERS, MOST_LISTED, Expect
from forge_dagster.sql.engine import Engine


def compile_expectations(
    engine: Engine,
    key: tuple[str, ...],
    key_location: Location,
    expects: Sequence[Expect],
    parameters: Mapping[str, Any],
    resolve_table: ResolveTable,
    diagnostics: Diagnostics,
) -> tuple[Expectation, ...]:
    """Return a dataset's expectations, with that for its key first. An invalid one is reported and left out."""
    names = CheckNames()
    compiled: list[Expectation] = []
    if key:
        node = CheckNode(names.claim("key"), digest("key", key), aborts=True)
        requirement = f"a unique key {format_list(key, MOST_LISTED)}"
        compiled.append(Unique(node, key_location, requirement, key, includes_nulls=True))
    for expect in expects:
        with diagnostics.collect():
            kind = _kind_of(expect)
            builder = CheckBuilder(
                kind, expect.at(kind), expect.severity, expect.name, names, engine, parameters, resolve_table
            )
            compiled.append(COMPILERS[kind](getattr(expect, kind), builder))
    return tuple(compiled)


def _kind_of(expect: Expect) -> str:
    kinds = [kind for kind in COMPILERS if getattr(expect, kind) is not None]
    if len(kinds) != 1:
        message = f"An expectation is of one kind, and this has {len(kinds)}."
        hint = "Start each with its own dash." if kinds else suggest("", COMPILERS)
        raise InvalidError(message, expect.at(), hint, code=ErrorCode.INVALID_SETTING)
    return kinds[0]
