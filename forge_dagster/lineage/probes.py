"""Probes: one more column of a SELECT, which lists the hashes of the rows that went into each of its own."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from forge_dagster.core.datatypes import FLOATS
from forge_dagster.core.quoting import ident
from forge_dagster.core.tables import INTERNAL_PREFIX, TableState
from forge_dagster.lineage.traced_rows import row_hash_sql
from forge_dagster.sql import nodes
from forge_dagster.sql.column_lineage.analysis import standalone_sql
from forge_dagster.sql.column_lineage.edges import ROWS
from forge_dagster.sql.column_lineage.relations import FromItem, InputTable, OutputColumn, Relation, Select, Use
from forge_dagster.sql.column_lineage.scope import is_aggregate
from forge_dagster.sql.engine import Engine, SqlError
from forge_dagster.sql.tree import Tree, find_modifier, function_name, parse

PROBE, _HOLE = f"{INTERNAL_PREFIX}probe", f"{INTERNAL_PREFIX}hole"
#: Window functions that take their value from one row.
_ONE_ROW = ("lag", "lead", "first_value", "last_value", "nth_value")
#: Leaves that have no rows of their own to trace.
_COMPUTED = ("TABLE_FUNCTION", "EXPRESSION_LIST")


class UntraceableError(Exception):
    """Its text names the construct."""


class Probe(NamedTuple):
    """`hashes` lists rows of `relation`. With a `window`, those of each row in its partition count."""

    relation: Relation
    outputs: list[OutputColumn]
    hashes: Tree
    window: Tree | None = None
    doubt: str = ""


def with_probe(block: Select, probe: Tree) -> Tree:
    """DISTINCT would no longer fold rows, so a LIMIT would keep others. The trace picks the right ones anyway."""
    query = block.query or {}
    folds = (distinct := find_modifier(query, "DISTINCT")) and not distinct["distinct_on_targets"]
    more = {"select_list": [*query["select_list"], nodes.named(probe, PROBE)]}
    return {**query, **more, "modifiers": [] if folds else query["modifiers"]}


@dataclass(frozen=True)
class Prober:
    engine: Engine
    inputs: Mapping[str, TableState]
    #: Whether the query adds up floats, whose last digits may differ from run to run.
    sums: bool

    def comparable(self, types: Iterable[str]) -> list[str]:
        """The types by which rows are hashed that are computed again."""
        return ["FLOAT" if self.sums and type_ in FLOATS else type_ for type_ in types]

    def types(self, relation: Relation) -> list[str]:
        """The types by which its rows are hashed. Raises SqlError for one that refers to the query around it."""
        if isinstance(relation, InputTable):
            return list(self.inputs[relation.name].columns.values())
        if relation.query is None:
            raise UntraceableError("a recursive CTE")
        query = standalone_sql(self.engine, relation.query, relation.ctes)
        return self.comparable(type_ for _, type_ in self.engine.describe(query))

    def _stands_alone(self, relation: Relation) -> bool:
        try:
            self.types(relation)
        except SqlError:
            return False
        return True

    def filled(self, sql: str, hole: Tree | None = None) -> Tree:
        """An expression, with a tree in the place of _HOLE."""
        [tree] = (parse(self.engine, f"SELECT {sql}") or {})["select_list"]

        def fill(node: Tree) -> Tree | None:
            if hole and node.get("type") == "BASE_TABLE":
                return nodes.subquery(hole)
            return nodes.named(hole, "") if hole and node.get("column_names") == [_HOLE] else None

        filled: Tree = nodes.rewritten(tree, fill)
        return filled

    def probes(self, block: Select, outputs: Sequence[OutputColumn]) -> Iterator[Probe]:
        for source, within, used in _reached(block, outputs):
            inner = source.inner if isinstance(source, FromItem) else source
            if isinstance(source, FromItem) and self._stands_alone(inner):
                source.alias = source.node["alias"] = source.alias or f"{INTERNAL_PREFIX}leaf{id(source)}"
                values = [f"{ident(source.alias)}.{ident(output.name or '')}" for output in source.outputs]
                probes = [Probe(inner, used, self.filled(f"[{row_hash_sql(values, self.types(inner))}]"))]
            elif isinstance(inner, Select):
                probes = list(self._nested(inner, used, is_lateral=isinstance(source, FromItem)))
            else:
                raise UntraceableError("a set operation in a subquery")
            yield from (self._gathered(probe, within, block.aggregates) for probe in probes)

    def _nested(self, block: Select, outputs: Sequence[OutputColumn], is_lateral: bool) -> Iterator[Probe]:
        """A subquery is probed in its place, where it can see the row around it."""
        for probe in self.probes(block, outputs):
            if probe.window:
                raise UntraceableError("a window in a subquery")
            hashes = self.filled(f"(SELECT flatten(list({PROBE})) FROM {_HOLE})", with_probe(block, probe.hashes))
            several = is_lateral and not block.aggregates and not find_modifier(block.query or {}, "LIMIT")
            doubt = "Every row that a LATERAL subquery gives for a traced row counts." if several else probe.doubt
            yield probe._replace(hashes=hashes, doubt=doubt)

    def _gathered(self, probe: Probe, within: Sequence[Tree], aggregates: bool) -> Probe:
        """Take a probe of single rows through the aggregate and the window that its value goes through."""
        hashes = probe.hashes
        if aggregates:
            listed = self.filled(f"list({_HOLE})", hashes)
            condition = next((node["filter"] for node in within if is_aggregate(node)), None)
            hashes = self.filled(f"flatten({_HOLE})", {**listed, "filter": condition})
        window = next((node for node in within if node["class"] == "WINDOW"), None)
        if window is None:
            return probe._replace(hashes=hashes)
        if function_name(window) in _ONE_ROW and not window["ignore_nulls"]:
            first, *others = window["arguments"]
            return probe._replace(hashes={**window, "arguments": [{**first, "expression": hashes}, *others[:1]]})
        is_whole = not (window["orders"] or window["filter_expr"]) and window["end"] == "CURRENT_ROW_RANGE"
        doubt = "" if is_whole else "Every row of a window's partition counts, also outside its frame."
        return probe._replace(hashes=hashes, window=window, doubt=probe.doubt or doubt)


def _reached(
    block: Select, outputs: Sequence[OutputColumn]
) -> list[tuple[Relation, tuple[Tree, ...], list[OutputColumn]]]:
    """The leaves and subqueries whose values flow into some outputs, through which functions, from which columns."""
    found: dict[tuple[Relation, tuple[int, ...]], tuple[Relation, tuple[Tree, ...], list[OutputColumn]]] = {}

    def note(source: Relation, within: tuple[Tree, ...], outputs: Sequence[OutputColumn]) -> None:
        used = found.setdefault((source, tuple(map(id, within))), (source, within, []))[2]
        used += [each for each in outputs if each.name != ROWS and each not in used]

    def visit(uses: Sequence[Use], within: tuple[Tree, ...], seen: set[OutputColumn] | None = None) -> bool:
        """`seen` is set inside a subquery, which is searched for the columns that it takes from this block."""
        reached = False
        for use in (each for each in uses if each.way == "value" and each.output not in (seen or ())):
            output, owner = use.output, use.output.owner
            path = within if seen is not None else (*within, *use.within)
            if output is block.counted:
                reached = True
                for leaf in (each for each in block.leaves if each.node["type"] not in _COMPUTED):
                    note(leaf, path, [])
            elif isinstance(owner, FromItem) and owner in block.leaves:
                if owner.node["type"] in _COMPUTED:
                    reached |= visit(output.uses[0].output.uses, path)
                else:
                    note(owner, path, [output.uses[0].output])
                    visit(output.uses, path, set())
                    reached = True
            elif seen is not None or owner is block:
                if seen is not None:
                    seen.add(output)
                reached |= visit(output.uses, path, seen)
            elif not isinstance(owner, FromItem):
                note(owner, path, [output])
                visit(output.uses, path, set())
                reached = True
        return reached

    for uses in [output.uses for output in outputs] or [[]]:
        if not visit(uses, ()):
            # A constant comes from the rows as such.
            visit([Use(block.counted)], ())
    return list(found.values())
