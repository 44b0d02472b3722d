"""From some rows of a query's result to the rows of its inputs whose values flow into them.

Each SELECT is run again with a probe. Where that cannot be done, the trace takes in every row and says so.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from forge_dagster.core.quoting import ident, table_ident
from forge_dagster.core.tables import INTERNAL_PREFIX, InferredSchema, TableState
from forge_dagster.lineage.probes import PROBE, Prober, UntraceableError, with_probe
from forge_dagster.lineage.traced_rows import RowHashes, TracedRows, row_hash_sql
from forge_dagster.sql import nodes
from forge_dagster.sql.column_lineage.analysis import standalone_sql
from forge_dagster.sql.column_lineage.edges import ROWS
from forge_dagster.sql.column_lineage.queries import analyse_query
from forge_dagster.sql.column_lineage.relations import (
    InputTable,
    OutputColumn,
    Pivot,
    Relation,
    Select,
    SetOperation,
    Use,
    edges_of,
    uses_of,
)
from forge_dagster.sql.determinism import AGGREGATES
from forge_dagster.sql.engine import Engine, SqlError
from forge_dagster.sql.tree import Tree, function_name, walk

#: Makes the condition that picks rows, from SQL for each of their columns.
Test = Callable[[Sequence[str]], str]
_EXACT = {"count", "count_star", "min", "max"}
_PARTITION = f"{INTERNAL_PREFIX}partition"


def trace_query(
    engine: Engine, query: str, inputs: Mapping[str, TableState], result: TableState, lead: TracedRows
) -> list[TracedRows]:
    """`lead` is about the rows that the query gave as `result`."""

    def bind() -> None:
        for table, state in inputs.items():
            engine.bind(table, engine.scan(state))

    bind()
    relation = analyse_query(
        engine, query, {table: InferredSchema(state.columns) for table, state in inputs.items()}, bind
    )
    called = {function_name(node) for node in walk(relation.query or {})}
    prober = Prober(engine, inputs, sums=bool(called & (AGGREGATES - _EXACT)))
    names, tracer = list(result.columns), _Tracer(engine, prober)
    outputs = [next(iter(relation.named(name)), None) for name in names]
    places = [relation.outputs.index(each) for each in outputs if each] if all(outputs) else list(range(len(names)))
    if relation.rest or (not all(outputs) and len(names) != len(relation.outputs)):
        return list(_every_row([*relation.everything(), Use(relation.rows)], "columns that only the data tells"))
    wanted = [relation.outputs[place] for place, name in zip(places, names, strict=True) if name in lead.columns]
    types = prober.comparable(result.columns.values())
    stored = f"SELECT {row_hash_sql(map(ident, names), types)} FROM ({engine.scan(result)}) WHERE {lead.condition}"
    chosen = RowHashes(engine.materialize(stored), types)

    def test(values: Sequence[str]) -> str:
        return chosen([values[place] for place in places])

    leads = tracer.follow(relation, wanted, test)
    if not leads and not engine.exists(tracer.rows(relation, test)):
        cause = "a result that differs when it is computed again"
        return list(_every_row(uses_of(wanted) or [Use(relation.rows)], cause))
    return leads


def _every_row(uses: Sequence[Use], cause: str) -> Iterator[TracedRows]:
    columns = defaultdict(set)
    for edge in (each for each in edges_of(uses) if each.way == "value"):
        columns[edge.source.table].add(edge.source.name)
    for table, names in columns.items():
        yield TracedRows(table, frozenset(names - {ROWS}), "true", f"Because of {cause}, every row of {table} counts.")


def _rearranged(test: Test, places: Sequence[int | None], values: Sequence[str]) -> str:
    return test(["NULL" if place is None else values[place] for place in places])


def _places(relation: Relation) -> list[str]:
    return [f"c{number}" for number in range(len(relation.outputs))]


@dataclass(frozen=True)
class _Tracer:
    engine: Engine
    prober: Prober

    def follow(self, relation: Relation, outputs: Sequence[OutputColumn], test: Test) -> list[TracedRows]:
        """Without `outputs`, what counts is that the rows exist."""
        try:
            match relation:
                case InputTable():
                    names = frozenset(output.name for output in outputs if output.name)
                    condition = test([ident(each.name or "") for each in relation.outputs])
                    found = self.engine.exists(f"FROM {table_ident(relation.name)} WHERE {condition}")
                    return [TracedRows(relation.name, names, condition)] if found else []
                case SetOperation():
                    return list(self._combination(relation, outputs, test))
                case Pivot():
                    return list(self._turn(relation, outputs, test))
                case Select():
                    # A value that no row gives, as beside an outer join, comes from the rows that there are.
                    return list(self._block(relation, outputs, test)) or list(self._block(relation, [], test))
            cause = "a recursive CTE"
        except UntraceableError as error:
            cause = str(error)
        except RecursionError:
            cause = "the depth of the query"
        except SqlError as error:
            if error.systemic:
                raise
            cause = "a part of the query that cannot be run alone"
        uses = uses_of(outputs)
        return list(_every_row(uses, cause)) or list(_every_row([Use(relation.rows)], cause))

    def rows(self, relation: Relation, test: Test, query: Tree | None = None) -> str:
        """Its rows that pass the test, with their columns named by position, and the probe if `query` has one."""
        sql = standalone_sql(self.engine, query or relation.query or {}, relation.ctes)
        return f"FROM ({sql}) t({', '.join(_places(relation))}) WHERE {test(_places(relation))}"

    def _onwards(
        self, relation: Relation, outputs: Sequence[OutputColumn], hashes: str, doubt: str = ""
    ) -> Iterator[TracedRows]:
        table = self.engine.materialize(hashes)
        if self.engine.exists(f"FROM {table}"):
            leads = self.follow(relation, outputs, RowHashes(table, self.prober.types(relation)))
            yield from (replace(lead, inexact_reason=lead.inexact_reason or doubt) for lead in leads)

    def _combination(self, relation: SetOperation, outputs: Sequence[OutputColumn], test: Test) -> Iterator[TracedRows]:
        for part, known in relation.places.items():
            if not known:
                raise UntraceableError("a set operation whose columns are not known")
            places = [*known, *[None] * (len(relation.outputs) - len(known))]
            own = [part.outputs[p] for each in outputs if (p := places[relation.outputs.index(each)]) is not None]
            columns = _places(part)
            rows = self.rows(part, partial(_rearranged, test, places))
            yield from self._onwards(
                part, own, f"SELECT DISTINCT {row_hash_sql(columns, self.prober.types(part))} {rows}"
            )

    def _turn(self, turn: Pivot, outputs: Sequence[OutputColumn], test: Test) -> Iterator[TracedRows]:
        """A source row has the kept columns of a traced row, and the pivoted value or the unpivoted one."""
        source, kept = turn.source, list(range(len(turn.kept)))
        types, columns = self.prober.types(source), _places(source)
        turned_types, turned = self.prober.types(turn), _places(turn)
        places = [source.outputs.index(output) for output in turn.kept]

        def sharing(own: Sequence[int], theirs: Sequence[int]) -> str:
            wanted = [turned_types[place] for place in own]
            hashes = self.engine.materialize(
                f"SELECT {row_hash_sql((turned[p] for p in own), wanted)} {self.rows(turn, test)}"
            )
            return RowHashes(hashes, wanted)([columns[place] for place in theirs])

        for output in outputs or [turn.rows]:
            used = {use.output for use in output.uses if use.way == "value"}
            own = [each for each in source.outputs if each in used or any(use.output in used for use in each.uses)]
            query = {**(source.query or {}), "where_clause": nodes.conjunction(turn.cells.get(output, []))}
            rows = self.rows(source, lambda _: "true", query)
            is_unpivoted = not turn.cells and output in turn.outputs[len(kept) :] and bool(own)
            exact = (sharing([*kept, turn.outputs.index(output)], [*places, source.outputs.index(e)]) for e in own)
            chosen = f"{rows} AND ({' OR '.join(exact)})" if is_unpivoted else ""
            doubt = "Every row that UNPIVOT keeps the same columns of counts." if is_unpivoted else ""
            if chosen and self.engine.exists(chosen):
                doubt = ""
            else:
                chosen = f"{rows} AND {sharing(kept, places)}"
            yield from self._onwards(source, own, f"SELECT DISTINCT {row_hash_sql(columns, types)} {chosen}", doubt)

    def _block(self, block: Select, outputs: Sequence[OutputColumn], test: Test) -> Iterator[TracedRows]:
        for probe in self.prober.probes(block, outputs):
            query, chosen = with_probe(block, probe.hashes), test
            if probe.window:
                query, chosen = self._in_partitions(block, query, probe.window["partitions"], test)
            hashes = f"SELECT DISTINCT unnest({PROBE}) {self.rows(block, chosen, query)}"
            yield from self._onwards(probe.relation, probe.outputs, hashes, probe.doubt)

    def _in_partitions(self, block: Select, query: Tree, keys: Sequence[Tree], test: Test) -> tuple[Tree, Test]:
        """A query and a test for all rows that share a window's partition with one that passes."""
        partition = self.prober.filled("hash(1)")
        partition["arguments"] += [{"name": "", "expression": key} for key in keys]
        wanted = self.engine.materialize(
            f"SELECT DISTINCT {PROBE} {self.rows(block, test, with_probe(block, partition))}"
        )
        items = [*query["select_list"], nodes.named(partition, _PARTITION)]
        everyone = {**query, "select_list": items, "qualify": None, "modifiers": []}
        return everyone, lambda _: f"{_PARTITION} IN (FROM {wanted})"
