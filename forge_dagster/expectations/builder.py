"""What the function that compiles one expectation is given: its name, its digest, and the names that it may use."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from forge_dagster.core.digest import digest
from forge_dagster.core.errors import ErrorCode, InvalidError, Location
from forge_dagster.core.wording import suggest
from forge_dagster.expectations.checks import RowCondition
from forge_dagster.expectations.fingerprint import CheckNode
from forge_dagster.sql.engine import Engine

Severity = Literal["abort", "warn"]
#: Returns the table that a user means by a name written at a location, or raises.
ResolveTable = Callable[[str, Location], str]


@dataclass
class CheckNames:
    """Hands out the names of one dataset's checks."""

    _taken: set[str] = field(default_factory=set)

    def claim(self, *words: str) -> str:
        """Return a name such as `unique_id` or `unique_id_2`, which Dagster accepts and no other check has."""
        name = stem = re.sub(r"[^A-Za-z0-9]+", "_", "_".join(words)).strip("_")
        number = 1
        while name in self._taken:
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name


@dataclass(frozen=True)
class CheckBuilder:
    """Helps to compile one entry under `expect`."""

    #: The entry's key in YAML, such as "range".
    kind: str
    location: Location
    severity: Severity
    #: The name that the user gave the check, if any.
    name: str | None
    names: CheckNames
    engine: Engine
    #: The content of transforms/parameters.yaml.
    parameters: Mapping[str, Any]
    resolve_table: ResolveTable

    def row_condition(self, columns: tuple[str, ...], requirement: str, violation: str) -> RowCondition:
        """Return an expectation that the SQL `violation` is true for no row. `requirement` follows "Expected"."""
        return RowCondition(self.node(columns, [violation]), self.location, requirement, columns, violation)

    def node(self, columns: tuple[str, ...], settings: object, referenced_table: str | None = None) -> CheckNode:
        """Name the check, and return its entry for the manifest.

        `settings` is plain data with all that decides the result, besides the kind and the columns. When it changes,
        the dataset is checked again. A `referenced_table` is built first, and a change in it has the same effect.
        """
        name = self.names.claim(self.name) if self.name else self.names.claim(self.kind, *columns)
        fingerprint = digest(self.kind, columns, self.severity, settings)
        return CheckNode(name, fingerprint, aborts=self.severity == "abort", referenced_table=referenced_table)

    def resolve_value(self, value: Any) -> Any:
        """Return the parameter's value for text such as `$limit`, and any other value unchanged."""
        if not isinstance(value, str) or not re.fullmatch(r"\$\w+", value):
            return value
        name = value.removeprefix("$")
        if name not in self.parameters:
            raise InvalidError(
                f'transforms/parameters.yaml has no parameter "{name}".',
                self.location,
                suggest(name, self.parameters),
                code=ErrorCode.UNKNOWN_NAME,
                fields={"parameter": name},
            )
        return self.parameters[name]
