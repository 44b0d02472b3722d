"""Answers `forge lineage` and `forge impact`: what a column is made from, and what depends on it."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.core.table_names import Namespace, TableName, find_dataset, unversioned
from forge_dagster.core.tables import UNKNOWN_SCHEMA
from forge_dagster.core.wording import format_list, suggest
from forge_dagster.ingest.recipes import LookupRecipe
from forge_dagster.lineage.field_names import columns_meant, require_column_or_field
from forge_dagster.lineage.markings import reference_key_pairs
from forge_dagster.lineage.project_lineage import ProjectLineage
from forge_dagster.lineage.results import ColumnLineage, Impact
from forge_dagster.ontology.model import TypeModel
from forge_dagster.pipeline.context import ColumnImpact
from forge_dagster.sql.column_lineage.edges import ROWS, UNKNOWN_COLUMNS, Column, Edge

#: The fields of `Impact` that list what depends on a column.
_DEPENDENT_KINDS = ("columns", "properties", "rules", "expectations", "queries", "actions")


@dataclass
class _PathsByName:
    """The paths that a search found, by the name under which the report shows their far end."""

    paths: defaultdict[str, set[Edge]] = field(default_factory=lambda: defaultdict(set))

    def add(self, name: str, path: Edge) -> None:
        self.paths[name].add(path)

    def indirect(self) -> dict[str, list[str]]:
        """Return the names whose paths carry no values, each with its ways."""
        indirect: dict[str, list[str]] = {}
        for name, paths in sorted(self.paths.items()):
            ways = {path.way for path in paths}
            if "value" not in ways:
                indirect[name] = sorted(ways)
        return indirect

    def uncertain(self) -> list[str]:
        """Return the names without a certain path. If values may flow, a certain filter does not make that certain."""
        names = []
        for name, paths in self.paths.items():
            value_paths = {path for path in paths if path.way == "value"}
            if not any(path.sure for path in value_paths or paths):
                names.append(name)
        return sorted(names)


def find_columns(lineage: ProjectLineage, written: str) -> list[Column]:
    """Return the columns that a user means by `DATASET.COLUMN[.FIELD]`, `Type.property`, or a dataset's name."""
    graph = lineage.graph
    tables = [table for table in graph.tables if _is_reported(table)]
    if table := find_dataset(written, tables):
        unknown = graph.find(table, UNKNOWN_COLUMNS)
        return [*graph.columns(table), unknown] if unknown else graph.columns(table)

    # Both a table's name and a column's may contain dots, so each dot is tried in turn.
    for dot in re.finditer(r"\.(?=.)", written):
        if table := find_dataset(written[: dot.start()], tables):
            name = written[dot.end() :]
            schema = lineage.schemas.get(table) or lineage.schemas.get(_source_name(table), UNKNOWN_SCHEMA)
            require_column_or_field(Column(table, name), schema, None)
            meant, *_ = columns_meant(Column(table, name), schema)
            if meant.field:
                return [meant]
            if column := graph.find(table, name):
                return [column]
            raise InvalidError(
                f'{table} has no column "{name}".',
                hint=suggest(name, (known.name for known in graph.columns(table))),
                code=ErrorCode.UNKNOWN_COLUMN,
                fields={"table": table, "column": name},
            )

    name = written.rpartition(".")[0] or written
    datasets = (_without_namespace(s.name, Namespace.OBJECTS) for s in lineage.steps.values() if not s.helper_for)
    raise InvalidError(
        f'There is no dataset "{name}".',
        hint=suggest(name, datasets),
        code=ErrorCode.UNKNOWN_NAME,
        fields={"dataset": name},
    )


def column_lineage(lineage: ProjectLineage, start: list[Column]) -> ColumnLineage:
    """Return the columns of sources and lookup tables from which these columns are made."""
    paths = lineage.graph.upstream(start)
    origins = _PathsByName()
    for path in paths:
        table, name = path.source
        is_origin = TableName.parse(table).is_raw or isinstance(lineage.recipes.get(table), LookupRecipe)
        if is_origin and name != ROWS:
            origins.add(str(_reported_column(_far_end(path))), path)
    indirect = origins.indirect()
    columns = sorted(origins.paths.keys() - indirect.keys())

    build_order = {table: position for position, table in enumerate(lineage.graph.tables)}
    passed = {_far_end(path) for path in paths if path.way == "value" and path.source.name != ROWS} - set(start)
    through = sorted(passed, key=lambda column: (build_order[column.table], column.name))
    return ColumnLineage(
        columns=columns,
        through=[str(column) for column in through if str(_reported_column(column)) not in columns],
        indirect=indirect,
        may_depend_on=origins.uncertain(),
        markings=sorted({marking for column in start for marking in lineage.markings.of_part(column)}),
        edges=_edges_between(lineage, {path.source for path in paths}),
    )


def column_impact(lineage: ProjectLineage, start: list[Column]) -> Impact:
    """Return everything that depends on these columns.

    A source's column counts as the same column in its raw table and in its history.
    """
    graph = lineage.graph
    in_raw = [graph.find(Namespace.RAW.table(part.table), part.whole.name) for part in start]
    start = [raw.with_field(part.field) if raw else part for part, raw in zip(start, in_raw, strict=True)]
    start_sources = {_source_name(column.table) for column in start if TableName.parse(column.table).is_raw}

    def is_dependent(column: Column) -> bool:
        if column.name == ROWS or column in start or _source_name(column.table) in start_sources:
            return False
        return _is_reported(column.table) and unversioned(column.table) == column.table

    dependents = _PathsByName()
    names_by_kind: dict[str, set[str]] = {kind: set() for kind in _DEPENDENT_KINDS}
    paths_by_column = defaultdict(list)
    for path in graph.downstream(start):
        column = path.source
        paths_by_column[column].append(path)
        if is_dependent(_far_end(path)):
            recipe = lineage.recipes.get(column.table)
            if isinstance(recipe, TypeModel):
                kind, name = "properties", f"{recipe.name}.{column.name}"
            else:
                kind, name = "columns", str(_far_end(path))
            names_by_kind[kind].add(name)
            dependents.add(name, path)

    for use in lineage.column_uses:
        for edge in use.edges:
            for path in paths_by_column.get(graph.find(*edge.source) or edge.source, ()):
                if edge.route.reversed.source_of(path.route.field) is None:
                    continue
                names_by_kind[use.kind].add(use.name)
                dependents.add(use.name, path._replace(sure=path.sure and edge.sure))

    return Impact(
        **{kind: sorted(names) for kind, names in names_by_kind.items()},
        indirect=dependents.indirect(),
        may_depend_on=dependents.uncertain(),
        edges=_edges_between(lineage, set(paths_by_column)),
    )


def summarize_impact(lineage: ProjectLineage, table: str, name: str) -> ColumnImpact:
    """Return what depends on a column in one sentence, for the error about a delivery that lacks or retypes it."""
    column = lineage.graph.find(table, name)
    if column is None:
        return ColumnImpact("", sure=False)
    impact = column_impact(lineage, [column])
    dependents = {kind: names for kind in _DEPENDENT_KINDS if (names := getattr(impact, kind))}
    if not dependents:
        return ColumnImpact("", sure=False)
    listing = "; ".join(f"{kind}: {format_list(names, 20)}" for kind, names in dependents.items())
    is_sure = any(dependent not in impact.may_depend_on for names in dependents.values() for dependent in names)
    return ColumnImpact(f'"{name}" reaches these {listing}.', is_sure)


def dataset_edges(lineage: ProjectLineage) -> list[dict[str, object]]:
    """Return the graph of whole datasets: an edge to each dataset, query or action from each that it uses."""

    def dataset(table: str) -> str:
        step = lineage.steps.get(table)
        return _source_name(step.helper_for if step and step.helper_for else table)

    pairs = [
        (dataset(table), dataset(name))
        for name, step in lineage.steps.items()
        for table in step.inputs
        if TableName.parse(table).namespace is not Namespace.FORGE
    ]
    pairs += [(key.table, reference.table) for reference, key in reference_key_pairs(lineage.recipes.values())]
    for name, query in lineage.consumers.queries.items():
        pairs += [(unversioned(table), f"query {name}") for table in query.inputs]
    pairs += [(action.table, f"action {name}") for name, action in lineage.consumers.actions.items()]
    return [
        _edge_dict(Column(source, ROWS), Column(target, ROWS))
        for source, target in dict.fromkeys(pairs)
        if source != target
    ]


def _far_end(path: Edge) -> Column:
    """Return the column or field that a search has reached."""
    return path.source.with_field(path.route.field)


def _is_reported(table: str) -> bool:
    """Return whether reports show a table. Statements and identity repeat their type, and FORGE's own have none."""
    return TableName.parse(table).namespace not in (Namespace.STATEMENTS, Namespace.IDENTITY, Namespace.FORGE)


def _without_namespace(table: str, *namespaces: Namespace) -> str:
    """Return a table's name without its namespace, if that is one of these."""
    parsed = TableName.parse(table)
    if parsed.namespace in namespaces:
        return str(TableName(Namespace.DATASETS, parsed.name, parsed.version))
    return table


def _source_name(table: str) -> str:
    """Return `orders` for `raw.orders` and `history.orders`, and any other table's name unchanged."""
    return _without_namespace(table, Namespace.RAW, Namespace.HISTORY)


def _reported_column(column: Column) -> Column:
    """Return a column as reports name it. Those of a raw table appear under the name of its source."""
    return Column(_without_namespace(column.table, Namespace.RAW), column.name)


def _edges_between(lineage: ProjectLineage, columns: set[Column]) -> list[dict[str, object]]:
    """Return the edges of the graph that have both ends among these columns."""
    edges = set()
    for column in columns:
        if not _is_reported(column.table):
            continue
        for edge in lineage.graph.incoming[column]:
            source, target = _reported_column(edge.source), _reported_column(column)
            if edge.source in columns and source != target:
                edges.add((source, target, edge.way, edge.sure))
    return [_edge_dict(*edge) for edge in sorted(edges)]


def _edge_dict(source: Column, target: Column, way: str = "value", sure: bool = True) -> dict[str, object]:
    """Return an edge as reports give it. An end without a column stands for the dataset's rows."""
    return {
        "from": source.table,
        "from_column": source.name or None,
        "to": target.table,
        "to_column": target.name or None,
        "way": way,
        "sure": sure,
    }
