"""The edges that each kind of recipe makes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise

from forge_dagster.core.table_names import find_name, version_table
from forge_dagster.core.tables import UNKNOWN_SCHEMA, InferredSchema
from forge_dagster.ingest.queries import HISTORY_COLUMNS, RAW_COLUMNS
from forge_dagster.ingest.recipes import SourceRecipe
from forge_dagster.lineage.recipes import Recipe
from forge_dagster.ontology.model import CompiledField, CompiledMapping, TypeModel
from forge_dagster.ontology.versions.record_migration import source_properties
from forge_dagster.pipeline.recipe import SqlRecipe
from forge_dagster.sql.column_lineage.edges import ROWS, UNKNOWN_COLUMNS, Column, Edge, Flow, Way
from forge_dagster.sql.column_lineage.queries import expression_edges, query_flow
from forge_dagster.sql.engine import Engine
from forge_dagster.transforms.python_recipe import PythonRecipe

_Flows = defaultdict[str, defaultdict[str, set[Edge]]]


def recipe_flows(
    engine: Engine, table: str, recipe: Recipe, schemas: Mapping[str, InferredSchema]
) -> Mapping[str, Flow]:
    """By table, since a source also has its history and a type its versions and statements."""
    own = schemas.get(table, UNKNOWN_SCHEMA)
    flows: _Flows = defaultdict(lambda: defaultdict(set))
    match recipe:
        case SqlRecipe():
            return {
                table: query_flow(engine, recipe.query, {t: schemas.get(t, UNKNOWN_SCHEMA) for t in recipe.inputs}, own)
            }
        case PythonRecipe():
            _of_function(flows, table, recipe, schemas)
        case SourceRecipe():
            _of_source(engine, flows, table, recipe, schemas)
        case TypeModel():
            _of_type(engine, flows, recipe, schemas)
        case _:
            flows[table].update({name: set() for name in own.columns})
    return {name: {column: frozenset(edges) for column, edges in flow.items()} for name, flow in flows.items()}


def _names(schema: InferredSchema) -> list[str]:
    return [*schema.columns, *([] if schema.complete else [UNKNOWN_COLUMNS])]


def _edges(table: str, names: Iterable[str], way: Way = "value", sure: bool = True) -> set[Edge]:
    return {Edge(Column(table, name), way, sure) for name in names}


def _as(way: Way, edges: Iterable[Edge]) -> set[Edge]:
    return {edge._replace(way=way) for edge in edges}


def _of_source(
    engine: Engine, flows: _Flows, name: str, recipe: SourceRecipe, schemas: Mapping[str, InferredSchema]
) -> None:
    raw, source, own = f"raw.{name}", recipe.source, schemas.get(name, UNKNOWN_SCHEMA)
    columns = dict.fromkeys([*_names(own), *(c for c in schemas.get(raw, own).columns if c not in RAW_COLUMNS)])
    flows[raw].update({column: set() for column in (*columns, *RAW_COLUMNS)})
    rows = _edges(raw, [ROWS]) | _edges(raw, source.key, "group") | _edges(raw, source.order_by, "order")
    if recipe.deleted:
        rows |= _as("filter", expression_edges(engine, recipe.deleted, raw, own))
    for table in (name, f"history.{name}") if source.key else (name,):
        flows[table].update({ROWS: set(rows), **{column: _edges(raw, [column]) for column in columns}})
    if source.key:
        dates = _edges(raw, ["_file" if source.dated_by else "_arrived_at"])
        flows[f"history.{name}"].update({column: set(dates) for column in HISTORY_COLUMNS})


def _of_function(flows: _Flows, table: str, recipe: PythonRecipe, schemas: Mapping[str, InferredSchema]) -> None:
    """FORGE cannot see into a function. Any column may filter, and may flow into any that `lineage` leaves out."""
    anything = {edge for t in recipe.inputs for edge in _edges(t, _names(schemas.get(t, UNKNOWN_SCHEMA)), sure=False)}
    flow = flows[table]
    flow[ROWS] = _as("filter", anything) | {edge for t in recipe.inputs for edge in _edges(t, [ROWS])}
    if isinstance(recipe.per, tuple):
        flow[ROWS] |= _edges(recipe.inputs[0], recipe.per, "group")
    own = schemas.get(table, UNKNOWN_SCHEMA)
    for name in [*_names(own), *(() if own.complete else recipe.lineage)]:
        declared = find_name(name, recipe.lineage)
        flow[name] = {Edge(Column(*origin)) for origin in recipe.lineage[declared]} if declared else set(anything)


def mapped_value_edges(engine: Engine, given: CompiledField, dataset: str, schema: InferredSchema) -> set[Edge]:
    feed = given.feed
    return set(expression_edges(engine, feed.sql, dataset, schema)) if feed.sql else _edges(dataset, feed.columns)


def mapped_values_for(model: TypeModel, origin: CompiledMapping, name: str) -> list[CompiledField]:
    """What a mapping makes a property of the present version from."""
    names = source_properties(model.versions[origin.pinned - 1 :]).get(name, ()) if origin.pinned else [name]
    return [origin.supplies[each] for each in sorted(names) if each in origin.supplies]


def _of_type(engine: Engine, flows: _Flows, model: TypeModel, schemas: Mapping[str, InferredSchema]) -> None:
    """Checks are no edges: a value that is refused is told by its expectation."""
    table, objects, statements = model.table, flows[model.table], flows[f"statements.{model.name}"]
    objects[ROWS] = _edges(table, model.keys, "group") | _edges(table, model.identifying, "identity")
    if model.crosswalk:
        objects[ROWS] |= _edges(model.crosswalk, ["left_record", "right_record"], "identity")
    for prop in model.slots:
        objects[prop.name] = _edges(table, prop.uses)
        if prop.target and (prop.by_record or prop.target.merges):
            way: Way = "value" if prop.by_record else "identity"
            objects[prop.name] |= _edges(f"objects.{prop.target.name}", [prop.target.key], way)
    for origin in model.mappings.values():
        for flow, name, edges in _of_mapping(engine, model, origin, schemas.get(origin.dataset, UNKNOWN_SCHEMA)):
            (statements if flow == "statements" else objects)[name] |= edges
    statements["object"] |= _edges(table, model.keys)
    statements["value"] |= _edges(table, (prop.name for prop in model.stored_properties))
    statements[UNKNOWN_COLUMNS] |= _edges(table, [ROWS])
    if not model.is_link:
        flows[f"identity.{model.name}"].update({name: set(statements[name]) for name in ("record", "object")})
    names = [table, *(version_table(table, version.number) for version in reversed(model.versions))]
    for (newer, name), version in zip(pairwise(names), reversed(model.versions), strict=True):
        flows[name][ROWS] = _edges(newer, [ROWS])
        later = model.versions[min(version.number, model.number - 1)].columns
        for column in version.columns:
            formula = version.backward.get(column)
            flows[name][column] = _edges(newer, formula.uses if formula else [column] if column in later else [])


def _of_mapping(
    engine: Engine, model: TypeModel, origin: CompiledMapping, schema: InferredSchema
) -> Iterator[tuple[str, str, set[Edge]]]:
    """Edges into the `objects` or the `statements`, and into which column."""
    dataset, record = origin.dataset, _edges(origin.dataset, origin.key)
    about = {name: mapped_value_edges(engine, given, dataset, schema) for name, given in origin.about.items()}
    yield "objects", ROWS, _edges(dataset, [ROWS]) | _as("group", record)
    yield "statements", "record", record
    for bound in ("valid_from", "valid_to"):
        yield "objects", ROWS, _as("filter", about.get(bound, ()))
        yield "statements", bound, about.get(bound) or about.get("valid_from", set())
    for prop in model.stored_properties:
        edges = {
            edge
            for given in mapped_values_for(model, origin, prop.name)
            for edge in mapped_value_edges(engine, given, dataset, schema)
        }
        if edges and prop.resolve == "quality":
            edges |= _as("order", about.get("quality", ()))
        if prop.name in model.keys and prop.kind == "text":
            # A record that gives no key gets its own name.
            edges |= _edges(dataset, origin.key, sure=not edges) if not record <= edges else set()
        yield "objects", prop.name, edges
