"""From some rows of a query's result to the rows of its inputs whose values flow into them.

Nothing is recorded in a build. Each SELECT is run again with one more column, a probe, which lists the hashes of the
rows that went into each of its own. Where that cannot be done, the trace takes in every row and says so.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from forge_dagster.engine.session import Engine, SqlError
from forge_dagster.incremental import nodes
from forge_dagster.lineage.analysis import standalone
from forge_dagster.lineage.edges import ROWS
from forge_dagster.lineage.leads import Hashed, Lead, row_hash
from forge_dagster.lineage.queries import analyse
from forge_dagster.lineage.relations import (
    Block,
    Combination,
    Leaf,
    Output,
    Relation,
    Table,
    Turn,
    Use,
    edges_of,
    uses_of,
)
from forge_dagster.lineage.scope import is_aggregate
from forge_dagster.quoting import ident
from forge_dagster.sql.tree import Tree, function_name, modifier, parse
from forge_dagster.tables import INTERNAL, Shape, TableState

#: Makes the condition that picks rows, from SQL for each of their columns.
Test = Callable[[Sequence[str]], str]
_ONE_ROW = ("lag", "lead", "first_value", "last_value", "nth_value")
_PROBE, _HOLE = f"{INTERNAL}probe", f"{INTERNAL}hole"


class _UntraceableError(Exception):
    """Its text names the construct."""


class _Probe(NamedTuple):
    """`hashes` lists rows of `relation`. With a `window`, those of each row in its partition count."""

    relation: Relation
    outputs: list[Output]
    hashes: Tree
    window: Tree | None = None
    doubt: str = ""


def trace_query(
    engine: Engine, query: str, inputs: Mapping[str, TableState], result: TableState, lead: Lead
) -> list[Lead]:
    """`lead` is about the rows that the query gave as `result`."""

    def bind() -> None:
        for table, state in inputs.items():
            engine.bind(table, engine.scan(state))

    bind()
    relation = analyse(engine, query, {table: Shape(state.columns) for table, state in inputs.items()}, bind)
    names, tracer = list(result.columns), _Tracer(engine, inputs)
    outputs = [next(iter(relation.named(name)), None) for name in names]
    places = [relation.outputs.index(each) for each in outputs if each] if all(outputs) else list(range(len(names)))
    if relation.rest or (not all(outputs) and len(names) != len(relation.outputs)):
        return list(_every_row([*relation.everything(), Use(relation.rows)], "columns that only the data tells"))
    wanted = [relation.outputs[place] for place, name in zip(places, names, strict=True) if name in lead.columns]
    types = list(result.columns.values())
    stored = f"SELECT {row_hash(map(ident, names), types)} FROM ({engine.scan(result)}) WHERE {lead.condition}"
    chosen = Hashed(engine.table(stored), types)

    def test(values: Sequence[str]) -> str:
        return chosen([values[place] for place in places])

    leads = tracer.follow(relation, wanted, test)
    if not leads and not engine.exists(tracer.rows(relation, test)):
        return list(
            _every_row(uses_of(wanted) or [Use(relation.rows)], "a result that differs when it is computed again")
        )
    return leads


def _every_row(uses: Sequence[Use], cause: str) -> Iterator[Lead]:
    columns = defaultdict(set)
    for edge in (each for each in edges_of(uses) if each.way == "value"):
        columns[edge.source.table].add(edge.source.name)
    for table, names in columns.items():
        yield Lead(table, frozenset(names - {ROWS}), "true", f"Because of {cause}, every row of {table} counts.")


def _rearranged(test: Test, places: Sequence[int | None], values: Sequence[str]) -> str:
    return test(["NULL" if place is None else values[place] for place in places])


def _places(relation: Relation) -> list[str]:
    return [f"c{number}" for number in range(len(relation.outputs))]


@dataclass(frozen=True)
class _Tracer:
    engine: Engine
    inputs: Mapping[str, TableState]

    def follow(self, relation: Relation, outputs: Sequence[Output], test: Test) -> list[Lead]:
        """Without `outputs`, what counts is that the rows exist."""
        try:
            match relation:
                case Table():
                    names = frozenset(output.name for output in outputs if output.name)
                    return [Lead(relation.name, names, test([ident(each.name or "") for each in relation.outputs]))]
                case Combination():
                    return list(self._combination(relation, outputs, test))
                case Turn():
                    return list(self._turn(relation, outputs, test))
                case Block():
                    return list(self._block(relation, outputs, test))
            cause = "a recursive CTE"
        except _UntraceableError as error:
            cause = str(error)
        except SqlError as error:
            if error.systemic:
                raise
            cause = "a part of the query that cannot be run alone"
        uses = uses_of(outputs)
        return list(_every_row(uses, cause)) or list(_every_row([Use(relation.rows)], cause))

    def rows(self, relation: Relation, test: Test, query: Tree | None = None) -> str:
        """Its rows that pass the test, with their columns named by position, and the probe if `query` has one."""
        sql = standalone(self.engine, query or relation.query or {}, relation.ctes)
        return f"FROM ({sql}) t({', '.join(_places(relation))}) WHERE {test(_places(relation))}"

    def _types(self, relation: Relation) -> list[str]:
        """Raises SqlError for one that refers to the query around it."""
        if isinstance(relation, Table):
            return list(self.inputs[relation.name].columns.values())
        if relation.query is None:
            raise _UntraceableError("a recursive CTE")
        return [type_ for _, type_ in self.engine.describe(standalone(self.engine, relation.query, relation.ctes))]

    def _stands_alone(self, relation: Relation) -> bool:
        try:
            self._types(relation)
        except SqlError:
            return False
        return True

    def _onwards(self, relation: Relation, outputs: Sequence[Output], hashes: str, doubt: str = "") -> Iterator[Lead]:
        table = self.engine.table(hashes)
        if self.engine.exists(f"FROM {table}"):
            leads = self.follow(relation, outputs, Hashed(table, self._types(relation)))
            yield from (replace(lead, doubt=lead.doubt or doubt) for lead in leads)

    def _combination(self, relation: Combination, outputs: Sequence[Output], test: Test) -> Iterator[Lead]:
        for part, known in relation.places.items():
            if not known:
                raise _UntraceableError("a set operation whose columns are not known")
            places = [*known, *[None] * (len(relation.outputs) - len(known))]
            own = [part.outputs[p] for each in outputs if (p := places[relation.outputs.index(each)]) is not None]
            columns = _places(part)
            rows = self.rows(part, partial(_rearranged, test, places))
            yield from self._onwards(part, own, f"SELECT DISTINCT {row_hash(columns, self._types(part))} {rows}")

    def _turn(self, turn: Turn, outputs: Sequence[Output], test: Test) -> Iterator[Lead]:
        source, count = turn.source, len(turn.kept)
        types, columns = self._types(source), _places(source)
        places = [source.outputs.index(output) for output in turn.kept]
        kept_types = [types[place] for place in places]
        groups = self.engine.table(f"SELECT {row_hash(_places(turn)[:count], kept_types)} {self.rows(turn, test)}")
        in_groups = Hashed(groups, kept_types)([columns[place] for place in places])
        for output in outputs or [turn.rows]:
            used = {use.output for use in output.uses if use.way == "value"}
            own = [each for each in source.outputs if each in used or any(use.output in used for use in each.uses)]
            query = {**(source.query or {}), "where_clause": nodes.conjunction(turn.cells.get(output, []))}
            rows = self.rows(source, lambda _: in_groups, query)
            yield from self._onwards(source, own, f"SELECT DISTINCT {row_hash(columns, types)} {rows}")

    def _block(self, block: Block, outputs: Sequence[Output], test: Test) -> Iterator[Lead]:
        for probe in self._probes(block, outputs):
            query, chosen = self._probed(block, probe.hashes), test
            if probe.window:
                query, chosen = self._in_partitions(block, query, probe.window["partitions"], test)
            hashes = f"SELECT DISTINCT unnest({_PROBE}) {self.rows(block, chosen, query)}"
            yield from self._onwards(probe.relation, probe.outputs, hashes, probe.doubt)

    def _in_partitions(self, block: Block, query: Tree, keys: Sequence[Tree], test: Test) -> tuple[Tree, Test]:
        """A query and a test for all rows that share a window's partition with one that passes."""
        partition = self._filled("hash(1)")
        partition["arguments"] += [{"name": "", "expression": key} for key in keys]
        wanted = self.engine.table(f"SELECT DISTINCT {_PROBE} {self.rows(block, test, self._probed(block, partition))}")
        items = [*query["select_list"], nodes.named(partition, _HOLE)]
        return {
            **query,
            "select_list": items,
            "qualify": None,
            "modifiers": [],
        }, lambda _: f"{_HOLE} IN (FROM {wanted})"

    @staticmethod
    def _probed(block: Block, probe: Tree) -> Tree:
        """DISTINCT would no longer fold rows, so a LIMIT would keep others. The test picks the right ones anyway."""
        query = block.query or {}
        folds = (distinct := modifier(query, "DISTINCT")) and not distinct["distinct_on_targets"]
        more = {"select_list": [*query["select_list"], nodes.named(probe, _PROBE)]}
        return {**query, **more, "modifiers": [] if folds else query["modifiers"]}

    def _filled(self, sql: str, hole: Tree | None = None) -> Tree:
        """An expression, with a tree in the place of _HOLE."""
        [tree] = (parse(self.engine, f"SELECT {sql}") or {})["select_list"]

        def fill(node: Tree) -> Tree | None:
            if node.get("type") == "BASE_TABLE":
                return {"type": "SUBQUERY", "alias": "", "subquery": {"node": hole}, "column_name_alias": []}
            return nodes.named(hole, "") if hole and node.get("column_names") == [_HOLE] else None

        filled: Tree = nodes.rewritten(tree, fill)
        return filled

    def _probes(self, block: Block, outputs: Sequence[Output]) -> Iterator[_Probe]:
        for source, within, used in _reached(block, outputs):
            inner = source.inner if isinstance(source, Leaf) else source
            if isinstance(source, Leaf) and self._stands_alone(inner):
                source.alias = source.node["alias"] = source.alias or f"{INTERNAL}leaf{id(source)}"
                values = [f"{ident(source.alias)}.{ident(output.name or '')}" for output in source.outputs]
                probes = [_Probe(inner, used, self._filled(f"[{row_hash(values, self._types(inner))}]"))]
            elif isinstance(inner, Block):
                probes = list(self._nested(inner, used, is_lateral=isinstance(source, Leaf)))
            else:
                raise _UntraceableError("a set operation in a subquery")
            yield from (self._gathered(probe, within, block.aggregates) for probe in probes)

    def _nested(self, block: Block, outputs: Sequence[Output], is_lateral: bool) -> Iterator[_Probe]:
        """A subquery is probed in its place, where it can see the row around it."""
        for probe in self._probes(block, outputs):
            if probe.window:
                raise _UntraceableError("a window in a subquery")
            hashes = self._filled(f"(SELECT flatten(list({_PROBE})) FROM {_HOLE})", self._probed(block, probe.hashes))
            several = is_lateral and not block.aggregates and not modifier(block.query or {}, "LIMIT")
            doubt = "Every row that a LATERAL subquery gives for a traced row counts." if several else probe.doubt
            yield probe._replace(hashes=hashes, doubt=doubt)

    def _gathered(self, probe: _Probe, within: Sequence[Tree], aggregates: bool) -> _Probe:
        """Take a probe of single rows through the aggregate and the window that its value goes through."""
        hashes = probe.hashes
        if aggregates:
            listed = self._filled(f"list({_HOLE})", hashes)
            condition = next((node["filter"] for node in within if is_aggregate(node)), None)
            hashes = self._filled(f"flatten({_HOLE})", {**listed, "filter": condition})
        window = next((node for node in within if node["class"] == "WINDOW"), None)
        if window is None:
            return probe._replace(hashes=hashes)
        if function_name(window) in _ONE_ROW and not window["ignore_nulls"]:
            first, *others = window["arguments"]
            return probe._replace(hashes={**window, "arguments": [{**first, "expression": hashes}, *others[:1]]})
        is_whole = not (window["orders"] or window["filter_expr"]) and window["end"] == "CURRENT_ROW_RANGE"
        doubt = "" if is_whole else "Every row of a window's partition counts, also outside its frame."
        return probe._replace(hashes=hashes, window=window, doubt=probe.doubt or doubt)


def _reached(block: Block, outputs: Sequence[Output]) -> list[tuple[Relation, tuple[Tree, ...], list[Output]]]:
    """The leaves and subqueries whose values flow into some outputs, through which functions, from which columns."""
    found: dict[tuple[Relation, tuple[int, ...]], tuple[Relation, tuple[Tree, ...], list[Output]]] = {}

    def note(source: Relation, within: tuple[Tree, ...], outputs: Sequence[Output]) -> None:
        used = found.setdefault((source, tuple(map(id, within))), (source, within, []))[2]
        used += [each for each in outputs if each.name != ROWS and each not in used]

    def visit(uses: Sequence[Use], within: tuple[Tree, ...], seen: set[Output] | None = None) -> bool:
        """`seen` is set inside a subquery, which is searched for the columns that it takes from this block."""
        reached = False
        for use in (each for each in uses if each.way == "value" and each.output not in (seen or ())):
            output, owner = use.output, use.output.owner
            path = within if seen is not None else (*within, *use.within)
            if isinstance(owner, Leaf) and owner in block.leaves:
                if owner.node["type"] in ("TABLE_FUNCTION", "EXPRESSION_LIST"):
                    reached |= visit(output.uses[0].output.uses, path)
                else:
                    note(owner, path, [output.uses[0].output])
                    reached = visit(output.uses, path, set()) or True
            elif seen is not None or owner is block:
                if seen is not None:
                    seen.add(output)
                reached |= visit(output.uses, path, seen)
            elif not isinstance(owner, Leaf):
                note(owner, path, [output])
                reached = visit(output.uses, path, set()) or True
        return reached

    for uses in [output.uses for output in outputs] or [[]]:
        if not visit(uses, ()):
            # A count or a constant comes from the rows as such.
            within = next((use.within for use in uses if any(map(is_aggregate, use.within))), ())
            for leaf in (
                each for each in block.leaves if each.node["type"] not in ("TABLE_FUNCTION", "EXPRESSION_LIST")
            ):
                note(leaf, within, [])
    return list(found.values())
