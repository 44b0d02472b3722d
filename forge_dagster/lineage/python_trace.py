"""From some rows of a Python transform's result to the rows of its inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from forge_dagster.core.quoting import ident, idents
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import TableState
from forge_dagster.lineage.traced_rows import RowHashes, TracedRows, row_hash_sql
from forge_dagster.sql.engine import Engine
from forge_dagster.transforms.python_recipe import PythonRecipe

#: Pairs of a result's column and the input's that it repeats.
Pairs = Sequence[tuple[str, str]]


@dataclass(frozen=True)
class PythonTracer:
    """`keys` tells a dataset's declared key."""

    engine: Engine
    recipe: PythonRecipe
    inputs: Mapping[str, TableState]
    result: TableState
    keys: Callable[[str], Sequence[str]]

    def trace_inputs(self, lead: TracedRows) -> Iterator[TracedRows]:
        """Rows are matched by the columns of `per`, or by a key, as far as the result repeats them."""
        declared = [self.recipe.lineage.get(find_name(name, self.recipe.lineage) or "") for name in lead.columns]
        origins = [origin for each in declared for origin in each or ()]
        for table, state in self.inputs.items():
            if None in declared:
                columns = frozenset(state.columns)
            else:
                columns = frozenset(find_name(c, state.columns) or c for t, c in origins if t == table)
            if origins and not columns:
                continue
            pairs = next((each for each in self._candidates(lead.table, table) if self._repeats(each, table)), None)
            if pairs is None:
                doubt = (
                    f"{lead.table} is Python, and its result repeats neither per columns nor a key of {table}. "
                    f"So every row of {table} counts."
                )
                yield TracedRows(table, columns, "true", doubt)
                continue
            types = [state.columns[column] for _, column in pairs]
            own = f"SELECT {row_hash_sql((ident(name) for name, _ in pairs), types)} FROM ({self.engine.scan(self.result)})"
            chosen = RowHashes(self.engine.materialize(f"{own} WHERE {lead.condition}"), types)
            yield TracedRows(table, columns, chosen.matches_columns(column for _, column in pairs))

    def _copies(self, table: str) -> dict[str, str]:
        """The result's columns that are declared to come from one of the table's, or have a name that only it has."""
        columns, copies = self.inputs[table].columns, {}
        for name in self.result.columns:
            named = [(other, name) for other, state in self.inputs.items() if find_name(name, state.columns)]
            if isinstance(self.recipe.per, tuple) and find_name(name, self.recipe.per):
                named = [(table, name)]
            declared = self.recipe.lineage.get(find_name(name, self.recipe.lineage) or "", named)
            if len(declared) == 1 and declared[0][0] == table and (column := find_name(declared[0][1], columns)):
                copies[name] = column
        return copies

    def _candidates(self, dataset: str, table: str) -> Iterator[Pairs]:
        copies, per = self._copies(table), self.recipe.per

        def repeating(columns: Sequence[str]) -> Iterator[Pairs]:
            pairs = [(name, column) for name, column in copies.items() if find_name(column, columns)]
            pairs = [pair for pair in pairs if self._repeats([pair], table)]
            yield from [pairs] if columns and len({column for _, column in pairs}) == len(columns) else []

        yield from repeating(per if isinstance(per, tuple) else ())
        yield from repeating(self.keys(table))
        own = [find_name(name, copies) for name in self.keys(dataset)]
        yield from [[(name, copies[name]) for name in own if name]] if own and all(own) else []
        if per == "row" and table == self.recipe.inputs[0]:
            rows = self.engine.scan(self.inputs[table])
            for name, column in copies.items():
                if not self.engine.exists(f"SELECT 1 FROM ({rows}) GROUP BY {ident(column)} HAVING count(*) > 1"):
                    yield [(name, column)]

    def _repeats(self, pairs: Pairs, table: str) -> bool:
        """Whether the function has left these columns as they were: each row of the result has its like."""
        state, names, columns = self.inputs[table], *zip(*pairs, strict=True)
        casts = ", ".join(f"TRY_CAST({ident(name)} AS {state.columns[column]})" for name, column in pairs)
        lost = " OR ".join(
            f"{ident(n)} IS NOT NULL AND TRY_CAST({ident(n)} AS {state.columns[c]}) IS NULL"
            for n, c in zip(names, columns, strict=True)
        )
        result = self.engine.scan(self.result)
        strangers = f"SELECT {casts} FROM ({result}) EXCEPT SELECT {idents(columns)} FROM ({self.engine.scan(state)})"
        return not self.engine.exists(strangers) and not self.engine.exists(f"FROM ({result}) WHERE {lost}")
