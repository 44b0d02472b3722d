"""Notes on queries that may give other values because their inputs are stored in Iceberg's types.

Iceberg has no HUGEINT, JSON or ENUM. The types of a fetched source are unknown until its first fetch, so these notes go
by the words of the queries.
"""

import re
from collections.abc import Iterator

from forge_dagster.dbt_import.manifest import Manifest, Node
from forge_dagster.sql.text import tokens

_BUILDS_JSON = {"to_json", "json_object", "json_array", "json_group_array", "json_group_object", "row_to_json"}
_MAKES_HUGEINT = re.compile(r"\bsum\s*\(|\bcount_?if\s*\(|hugeint", re.IGNORECASE)


def notes_on_stored_types(manifest: Manifest, model: Node, sql: str) -> Iterator[str]:
    """`sql` is the model's converted query."""
    words = {token.lower() for _, token in tokens(sql)}
    if "//" in words and any(_MAKES_HUGEINT.search(each.compiled_code or "") for each in manifest.ancestors(model)):
        yield (
            "A sum of integers from another model arrives as DECIMAL(38,0), of which // keeps the fraction. "
            "If it divides one, cast that to BIGINT."
        )
    if words & _BUILDS_JSON and manifest.parents(model):
        yield "A JSON column of an input arrives as text, which would be quoted here. If it nests one, add ::JSON."
    if "enum" in words:
        yield "An ENUM in its result becomes text, which later models compare and sort by its letters."
