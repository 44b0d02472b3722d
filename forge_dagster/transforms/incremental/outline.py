"""What the text of a query tells before it is analysed. Nothing is parsed until it is asked for."""

from dataclasses import dataclass

from forge_dagster.core.caching import cached_property
from forge_dagster.sql import binding
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.tree import Tree, parse, walk


@dataclass(frozen=True)
class QueryOutline:
    engine: Engine
    query: str

    @cached_property
    def tree(self) -> Tree | None:
        """None for a PIVOT whose columns come from the data."""
        return parse(self.engine, self.query)

    @cached_property
    def names(self) -> frozenset[str] | None:
        """The names in it that may be columns, in lower case. None if it can read others too."""
        return binding.referenced_names(self.tree) if self.tree else None

    @cached_property
    def references(self) -> list[str]:
        """The name of a table or CTE, in lower case, for each place in which it reads one."""
        return [binding.table_key(node) for node in walk(self.tree or {}) if node.get("type") == "BASE_TABLE"]
