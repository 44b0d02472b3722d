"""`forge lineage` and `forge impact`: what a column is made from, and what it reaches."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from forge_dagster.core.errors import InvalidError
from forge_dagster.core.table_names import find_dataset, unversioned
from forge_dagster.core.wording import format_list, suggest
from forge_dagster.ingest.recipes import LookupRecipe
from forge_dagster.lineage.markings import reference_key_pairs
from forge_dagster.lineage.project_lineage import ProjectLineage
from forge_dagster.lineage.results import ColumnLineage, Impact
from forge_dagster.ontology.model import TypeModel
from forge_dagster.pipeline.context import ColumnImpact
from forge_dagster.sql.column_lineage.edges import ROWS, UNKNOWN_COLUMNS, Column, Edge

_KINDS = ("columns", "properties", "rules", "expectations", "queries", "actions")


@dataclass
class _Ways:
    """The paths to each named thing."""

    paths: dict[str, set[Edge]] = field(default_factory=dict)

    def add(self, name: str, path: Edge) -> None:
        self.paths.setdefault(name, set()).add(path)

    @property
    def indirect(self) -> dict[str, list[str]]:
        ways = {name: sorted({path.way for path in paths}) for name, paths in sorted(self.paths.items())}
        return {name: list(found) for name, found in ways.items() if "value" not in found}

    @property
    def doubtful(self) -> list[str]:
        """Where values may flow, a certain filter does not make that certain."""
        best = {name: [p for p in paths if p.way == "value"] or paths for name, paths in self.paths.items()}
        return sorted(name for name, paths in best.items() if not any(path.sure for path in paths))


def _is_own(table: str) -> bool:
    """A type's statements and identity are the type again, and FORGE's reports have no lineage."""
    return not table.startswith(("statements.", "identity.", "forge."))


def find_columns(lineage: ProjectLineage, written: str) -> list[Column]:
    """`DATASET.COLUMN`, `Type.property`, or a dataset for all of its columns."""
    graph, tables = lineage.graph, list(filter(_is_own, lineage.graph.tables))
    if table := find_dataset(written, tables):
        return [*graph.columns(table), *filter(None, [graph.find(table, UNKNOWN_COLUMNS)])]
    for dot in re.finditer(r"\.(?=.)", written):
        if table := find_dataset(written[: dot.start()], tables):
            if column := graph.find(table, name := written[dot.end() :]):
                return [column]
            hint = suggest(name, (each.name for each in graph.columns(table)))
            raise InvalidError(f'{table} has no column "{name}".', hint=hint)
    name = written.rpartition(".")[0] or written
    known = (step.name.removeprefix("objects.") for step in lineage.steps.values() if not step.helper_for)
    raise InvalidError(f'There is no dataset "{name}".', hint=suggest(name, known))


def column_lineage(lineage: ProjectLineage, start: list[Column]) -> ColumnLineage:
    ways, paths = _Ways(), lineage.graph.upstream(start)
    for path in paths:
        table, name = path.source
        if name != ROWS and (table.startswith("raw.") or isinstance(lineage.recipes.get(table), LookupRecipe)):
            ways.add(f"{table.removeprefix('raw.')}.{name}", path)
    indirect = ways.indirect
    markings = sorted({marking for column in start for marking in lineage.markings.of_column(*column)})
    edges = _edges(lineage, {path.source for path in paths})
    columns = sorted(ways.paths.keys() - indirect.keys())
    passed = {path.source for path in paths if path.way == "value" and path.source.name != ROWS} - set(start)
    order = {table: place for place, table in enumerate(lineage.graph.tables)}
    through = [str(each) for each in sorted(passed, key=lambda each: (order[each.table], each.name))]
    through = [name for name in through if name.removeprefix("raw.") not in columns]
    return ColumnLineage(columns, through, indirect, ways.doubtful, markings, edges)


def column_impact(lineage: ProjectLineage, start: list[Column]) -> Impact:
    """A source's column is the same in its raw table and its history."""
    graph = lineage.graph
    start = [graph.find(f"raw.{table}", name) or Column(table, name) for table, name in start]
    same = {_as_source(column.table) for column in start if column.table.startswith("raw.")}
    ways, reaching = _Ways(), defaultdict(list)
    found: dict[str, set[str]] = {kind: set() for kind in _KINDS}
    for path in graph.downstream(start):
        table, name = path.source
        reaching[path.source].append(path)
        is_new = path.source not in start and _as_source(table) not in same and unversioned(table) == table
        if name != ROWS and is_new and _is_own(table):
            model = lineage.recipes.get(table)
            kind, owner = ("properties", model.name) if isinstance(model, TypeModel) else ("columns", table)
            found[kind].add(f"{owner}.{name}")
            ways.add(f"{owner}.{name}", path)
    for reader in lineage.column_uses:
        for edge in reader.edges:
            for path in reaching.get(graph.find(*edge.source) or edge.source, ()):
                found[reader.kind].add(reader.name)
                ways.add(reader.name, Edge(path.source, path.way, path.sure and edge.sure))
    names = {kind: sorted(each) for kind, each in found.items()}
    return Impact(**names, indirect=ways.indirect, may_depend_on=ways.doubtful, edges=_edges(lineage, set(reaching)))


def _as_source(table: str) -> str:
    return table.removeprefix("raw.").removeprefix("history.")


def _edges(lineage: ProjectLineage, columns: set[Column]) -> list[dict[str, object]]:
    """An end without a column is the dataset's rows as such."""

    def label(column: Column) -> Column:
        return Column(column.table.removeprefix("raw."), column.name)

    found = {
        (label(edge.source), label(column), edge.way, edge.sure)
        for column in columns
        if _is_own(column.table)
        for edge in lineage.graph.incoming[column]
        if edge.source in columns and label(edge.source) != label(column)
    }
    return [_edge(*each) for each in sorted(found)]


def _edge(source: Column, target: Column, way: str = "value", sure: bool = True) -> dict[str, object]:
    ends = {
        "from": source.table,
        "from_column": source.name or None,
        "to": target.table,
        "to_column": target.name or None,
    }
    return {**ends, "way": way, "sure": sure}


def summarize_impact(lineage: ProjectLineage, table: str, name: str) -> ColumnImpact:
    """For the error about a delivery that lacks or retypes a column."""
    column = lineage.graph.find(table, name)
    if column is None:
        return ColumnImpact("", sure=False)
    impact = column_impact(lineage, [column])
    named = {kind: getattr(impact, kind) for kind in _KINDS}
    parts = [f"{kind}: {format_list(names, 20)}" for kind, names in named.items() if names]
    is_sure = any(name not in impact.may_depend_on for names in named.values() for name in names)
    return ColumnImpact(f'"{name}" reaches these {"; ".join(parts)}.' if parts else "", is_sure)


def dataset_edges(lineage: ProjectLineage) -> list[dict[str, object]]:
    """From each dataset to those that read or refer to it, and from each type to what is written against it."""

    def dataset(table: str) -> str:
        step = lineage.steps.get(table)
        return _as_source(step.helper_for if step and step.helper_for else table)

    edges = [
        (dataset(table), dataset(name))
        for name, step in lineage.steps.items()
        for table in step.inputs
        if not table.startswith("forge.")
    ]
    edges += [(key.table, reference.table) for reference, key in reference_key_pairs(lineage.recipes.values())]
    consumers = lineage.consumers
    edges += [
        (unversioned(table), f"query {name}") for name, query in consumers.queries.items() for table in query.inputs
    ]
    edges += [(action.table, f"action {name}") for name, action in consumers.actions.items()]
    return [_edge(Column(one, ROWS), Column(other, ROWS)) for one, other in dict.fromkeys(edges) if one != other]
