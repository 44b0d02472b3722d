"""Turns each kind of recipe into edges between columns.

A flow holds the edges that lead into the columns of one table. Edges into `ROWS` decide which rows the table has.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from forge_dagster.core.table_names import Namespace, find_name, version_table
from forge_dagster.core.tables import UNKNOWN_SCHEMA, InferredSchema
from forge_dagster.ingest.queries import HISTORY_COLUMNS, RAW_COLUMNS
from forge_dagster.ingest.recipes import SourceRecipe
from forge_dagster.lineage.recipes import Recipe
from forge_dagster.ontology.model import CompiledField, CompiledMapping, TypeModel
from forge_dagster.ontology.versions.record_migration import source_properties
from forge_dagster.pipeline.recipe import SqlRecipe
from forge_dagster.sql.column_lineage.edges import ROWS, UNKNOWN_COLUMNS, Column, Edge, Flow, Way
from forge_dagster.sql.column_lineage.fields import COPY
from forge_dagster.sql.column_lineage.queries import expression_edges, query_flow
from forge_dagster.sql.engine import Engine
from forge_dagster.transforms.python_recipe import PythonRecipe

#: The flows being collected: edges by table and column.
_Flows = defaultdict[str, defaultdict[str, set[Edge]]]


def recipe_flows(
    engine: Engine, table: str, recipe: Recipe, schemas: Mapping[str, InferredSchema]
) -> Mapping[str, Flow]:
    """Return the flow of each table that a recipe makes.

    There can be several: a source also has a raw table and a history, and a type has versions and statements.
    """
    schema = schemas.get(table, UNKNOWN_SCHEMA)
    flows: _Flows = defaultdict(lambda: defaultdict(set))
    match recipe:
        case SqlRecipe():
            inputs = {name: schemas.get(name, UNKNOWN_SCHEMA) for name in recipe.inputs}
            return {table: query_flow(engine, recipe.query, inputs, schema)}
        case PythonRecipe():
            _add_python_transform(flows, table, recipe, schemas)
        case SourceRecipe():
            _add_source(engine, flows, table, recipe, schemas)
        case TypeModel():
            _add_type(engine, flows, recipe, schemas)
        case _:
            # A lookup table's columns come from its file, and from no other column.
            flows[table].update({name: set() for name in schema.columns})
    return {name: {column: frozenset(edges) for column, edges in flow.items()} for name, flow in flows.items()}


def mapped_value_edges(engine: Engine, field: CompiledField, dataset: str, schema: InferredSchema) -> set[Edge]:
    """Return the edges from the columns of a mapping's dataset into one of the mapping's fields."""
    if field.feed.sql:
        return set(expression_edges(engine, field.feed.sql, dataset, schema))
    return _edges(dataset, field.feed.columns)


def mapped_values_for(model: TypeModel, mapping: CompiledMapping, name: str) -> list[CompiledField]:
    """Return the fields of a mapping from which a property of the present version is made.

    A mapping that is written for an earlier version may feed one property from several, through the migrations.
    """
    names: Iterable[str] = [name]
    if mapping.pinned:
        names = source_properties(model.versions[mapping.pinned - 1 :]).get(name, ())
    return [mapping.supplies[source] for source in sorted(names) if source in mapping.supplies]


def _column_names(schema: InferredSchema) -> list[str]:
    """Return the known columns, and the placeholder for the others if there may be more."""
    return list(schema.columns) if schema.complete else [*schema.columns, UNKNOWN_COLUMNS]


def _edges(table: str, names: Iterable[str], way: Way = "value", *, sure: bool = True) -> set[Edge]:
    return {Edge(Column(table, name), way, sure) for name in names}


def _with_way(way: Way, edges: Iterable[Edge]) -> set[Edge]:
    return {edge._replace(way=way) for edge in edges}


def _add_source(
    engine: Engine, flows: _Flows, name: str, recipe: SourceRecipe, schemas: Mapping[str, InferredSchema]
) -> None:
    """Add a source's raw table, where all lineage starts, and the source and history that copy its columns."""
    source = recipe.source
    raw = Namespace.RAW.table(name)
    schema = schemas.get(name, UNKNOWN_SCHEMA)
    delivered = [column for column in schemas.get(raw, schema).columns if column not in RAW_COLUMNS]
    columns = dict.fromkeys([*_column_names(schema), *delivered])
    flows[raw].update({column: set() for column in (*columns, *RAW_COLUMNS)})

    row_edges = _edges(raw, [ROWS]) | _edges(raw, source.key, "group") | _edges(raw, source.order_by, "order")
    if recipe.deleted:
        row_edges |= _with_way("filter", expression_edges(engine, recipe.deleted, raw, schema))

    def copy_raw_columns(table: str) -> None:
        flows[table][ROWS] = set(row_edges)
        for column in columns:
            flows[table][column] = {Edge(Column(raw, column), route=COPY.within(schema.columns.get(column, "")))}

    copy_raw_columns(name)
    if source.key:
        history = Namespace.HISTORY.table(name)
        copy_raw_columns(history)
        dated_by = "_file" if source.dated_by else "_arrived_at"
        flows[history].update({column: _edges(raw, [dated_by]) for column in HISTORY_COLUMNS})


def _add_python_transform(
    flows: _Flows, table: str, recipe: PythonRecipe, schemas: Mapping[str, InferredSchema]
) -> None:
    """Add the edges of a function, into which FORGE cannot see.

    Any input column may filter the rows, and may flow into any column that the function's `lineage` leaves out.
    """
    any_input: set[Edge] = set()
    input_rows: set[Edge] = set()
    for name in recipe.inputs:
        any_input |= _edges(name, _column_names(schemas.get(name, UNKNOWN_SCHEMA)), sure=False)
        input_rows |= _edges(name, [ROWS])

    flow = flows[table]
    flow[ROWS] = _with_way("filter", any_input) | input_rows
    if isinstance(recipe.per, tuple):
        flow[ROWS] |= _edges(recipe.inputs[0], recipe.per, "group")

    schema = schemas.get(table, UNKNOWN_SCHEMA)
    columns = _column_names(schema)
    if not schema.complete:
        columns.extend(recipe.lineage)
    for column in columns:
        if declared := find_name(column, recipe.lineage):
            flow[column] = {Edge(Column(*origin)) for origin in recipe.lineage[declared]}
        else:
            flow[column] = set(any_input)


def _add_type(engine: Engine, flows: _Flows, model: TypeModel, schemas: Mapping[str, InferredSchema]) -> None:
    """Add an object type or link, with its statements, identity and versions.

    Constraints make no edges. Their effect on a value is reported by their expectations.
    """
    table = model.table
    objects = flows[table]
    statements = flows[Namespace.STATEMENTS.table(model.name)]

    objects[ROWS] = _edges(table, model.keys, "group") | _edges(table, model.identifying, "identity")
    if model.crosswalk:
        objects[ROWS] |= _edges(model.crosswalk, ["left_record", "right_record"], "identity")
    for prop in model.slots:
        objects[prop.name] = _edges(table, prop.uses)
        if prop.target and (prop.by_record or prop.target.merges):
            # A reference by record takes its value from the target's key. One by key only follows the target's merges.
            way: Way = "value" if prop.by_record else "identity"
            objects[prop.name] |= _edges(Namespace.OBJECTS.table(prop.target.name), [prop.target.key], way)
    for mapping in model.mappings.values():
        _add_mapping(engine, flows, model, mapping, schemas.get(mapping.dataset, UNKNOWN_SCHEMA))

    statements["object"] |= _edges(table, model.keys)
    statements["value"] |= _edges(table, (prop.name for prop in model.stored_properties))
    statements[UNKNOWN_COLUMNS] |= _edges(table, [ROWS])
    if not model.is_link:
        identity = flows[Namespace.IDENTITY.table(model.name)]
        identity.update({name: set(statements[name]) for name in ("record", "object")})
    _add_versions(flows, model)


def _add_mapping(
    engine: Engine, flows: _Flows, model: TypeModel, mapping: CompiledMapping, schema: InferredSchema
) -> None:
    """Add the edges from one mapping's dataset into a type's objects and statements."""
    objects = flows[model.table]
    statements = flows[Namespace.STATEMENTS.table(model.name)]
    dataset = mapping.dataset
    record_key = _edges(dataset, mapping.key)
    about = {name: mapped_value_edges(engine, field, dataset, schema) for name, field in mapping.about.items()}

    objects[ROWS] |= _edges(dataset, [ROWS]) | _with_way("group", record_key)
    statements["record"] |= record_key
    for bound in ("valid_from", "valid_to"):
        objects[ROWS] |= _with_way("filter", about.get(bound, ()))
        # Without a valid_to, a row ends where the record's next one begins.
        statements[bound] |= about.get(bound) or about.get("valid_from", set())

    for prop in model.stored_properties:
        edges: set[Edge] = set()
        for field in mapped_values_for(model, mapping, prop.name):
            edges |= mapped_value_edges(engine, field, dataset, schema)
        if edges and prop.resolve == "quality":
            edges |= _with_way("order", about.get("quality", ()))
        if model.defaults_to_record_id(prop) and not record_key <= edges:
            # A record that gives no key gets its own name as the key.
            edges |= _edges(dataset, mapping.key, sure=not edges)
        objects[prop.name] |= edges


def _add_versions(flows: _Flows, model: TypeModel) -> None:
    """Add the tables `Type@N`. The latest copies the objects, and each other one is computed from the next."""
    newer_table, newer_columns = model.table, model.columns
    for version in reversed(model.versions):
        table = version_table(model.table, version.number)
        flow = flows[table]
        flow[ROWS] = _edges(newer_table, [ROWS])
        for column in version.columns:
            if formula := version.backward.get(column):
                flow[column] = _edges(newer_table, formula.uses)
            elif column in newer_columns:
                flow[column] = _edges(newer_table, [column])
            else:
                flow[column] = set()
        newer_table, newer_columns = table, version.columns
