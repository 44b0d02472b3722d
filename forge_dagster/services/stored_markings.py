"""The markings of the data at a head, which may have been built by other code than today's."""

from collections.abc import Iterable, Iterator

from forge_dagster.core.table_names import is_private, unversioned
from forge_dagster.core.tables import InferredSchema
from forge_dagster.lineage.flows import recipe_flows
from forge_dagster.lineage.graph import ColumnGraph
from forge_dagster.lineage.markings import ColumnMarks, Markings, declared_marks, declared_unmarks, reference_key_pairs
from forge_dagster.lineage.project_lineage import ProjectLineage
from forge_dagster.lineage.provenance import Provenance, upstream_provenance
from forge_dagster.lineage.recipes import recipe_of
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.published import is_object_state
from forge_dagster.ontology.versions.record_migration import source_properties
from forge_dagster.sql.column_lineage.edges import Column
from forge_dagster.sql.engine import Engine
from forge_dagster.store.ledger.ledger import Head, Ledger


def markings_at(engine: Engine, ledger: Ledger, head: Head, lineage: ProjectLineage) -> Markings:
    """Today's declarations, along today's lineage and that by which the tables at the head were built.

    The raw zone keeps every delivery, so a column there is marked if it has ever fed a marked field.
    The same goes for a property that is gone, whose statements stay.
    """
    past = (
        Provenance.at(ledger, dataset, entry)
        for dataset, entry in ledger.last_entry_per_code_version()
        if not is_private(dataset)
    )
    ever = _spread(engine, lineage, filter(None, past))
    lasting = [
        (column, each)
        for column, names in ever.by_column.items()
        if column.table.startswith("raw.")
        or (column.table.startswith(("objects.", "links.")) and not lineage.graph.find(*column))
        for each in names
    ]
    shown = [table for table in head.states if not is_private(table)]
    return _spread(engine, lineage, upstream_provenance(ledger, head, shown), [*lasting, *_copied(ledger, head)])


def _spread(
    engine: Engine, lineage: ProjectLineage, built: Iterable[Provenance], inherited: ColumnMarks = ()
) -> Markings:
    """A column that is gone today keeps what was declared of it then."""
    graph, marks, unmarks, recipes = ColumnGraph(), [*lineage.marks], [*lineage.unmarks], [*lineage.recipes.values()]
    for flows in lineage.flows:
        graph.add(flows)
    for made in built:
        if made.recipe is None or made.table != unversioned(made.entry.dataset):
            continue
        schemas = {each.table: InferredSchema(each.state.columns) for each in (made, *made.inputs.values())}
        graph.add(recipe_flows(engine, made.table, made.recipe, schemas))
        recipes.append(made.recipe)
        for found, declared in ((marks, declared_marks), (unmarks, declared_unmarks)):
            found += [each for each in declared(made.table, made.recipe) if not lineage.graph.find(*each[0])]
    return Markings.propagate(graph, marks, unmarks, reference_key_pairs(recipes), inherited)


def _copied(ledger: Ledger, head: Head) -> Iterator[tuple[Column, str]]:
    """An edit that took its value from a marked property outlives its action."""
    for decision in (each for each in ledger.decisions() if each.about.get("markings")):
        state = head.states.get(decision.dataset)
        model = recipe_of(state) if state and is_object_state(state) else None
        if isinstance(model, TypeModel):
            for heir, origins in source_properties(
                model.versions[min(decision.about["version"], model.number) - 1 :]
            ).items():
                markings = (each for name in origins for each in decision.about["markings"].get(name, ()))
                yield from ((Column(model.table, heir), each) for each in markings)
