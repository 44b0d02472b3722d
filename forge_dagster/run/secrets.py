"""The markings of the data at a head, which may have been built by other code than today's."""

from collections.abc import Iterable, Iterator

from forge_dagster.compiler.lineage import Lineage
from forge_dagster.engine.session import Engine
from forge_dagster.lineage.edges import Column
from forge_dagster.lineage.flows import flows_of
from forge_dagster.lineage.graph import Graph
from forge_dagster.lineage.markings import Markings, Marks, declared_marks, declared_unmarks, keys_referred_to
from forge_dagster.lineage.recipes import recipe_of
from forge_dagster.ontology.migration import made_from
from forge_dagster.ontology.model import Model
from forge_dagster.ontology.published import is_resolved
from forge_dagster.run.provenance import Made, everything_behind
from forge_dagster.store.ledger import Head, Ledger
from forge_dagster.tables import Shape, is_private, unversioned


def markings_at(engine: Engine, ledger: Ledger, head: Head, lineage: Lineage) -> Markings:
    """Today's declarations, along today's lineage and that by which the tables at the head were built.

    The raw zone keeps every delivery, so a column there is marked if it has ever fed a marked field.
    The same goes for a property that is gone, whose statements stay.
    """
    past = (Made.at(ledger, dataset, entry) for dataset, entry in ledger.revisions() if not is_private(dataset))
    ever = _spread(engine, lineage, filter(None, past))
    lasting = [
        (column, each)
        for column, names in ever.by_column.items()
        if column.table.startswith("raw.")
        or (column.table.startswith(("objects.", "links.")) and not lineage.graph.find(*column))
        for each in names
    ]
    shown = [table for table in head.states if not is_private(table)]
    return _spread(engine, lineage, everything_behind(ledger, head, shown), [*lasting, *_copied(ledger, head)])


def _spread(engine: Engine, lineage: Lineage, built: Iterable[Made], inherited: Marks = ()) -> Markings:
    """A column that is gone today keeps what was declared of it then."""
    graph, marks, unmarks, recipes = Graph(), [*lineage.marks], [*lineage.unmarks], [*lineage.recipes.values()]
    for flows in lineage.flows:
        graph.add(flows)
    for made in built:
        if made.recipe is None or made.table != unversioned(made.entry.dataset):
            continue
        shapes = {each.table: Shape(each.state.columns) for each in (made, *made.inputs.values())}
        graph.add(flows_of(engine, made.table, made.recipe, shapes))
        recipes.append(made.recipe)
        for found, declared in ((marks, declared_marks), (unmarks, declared_unmarks)):
            found += [each for each in declared(made.table, made.recipe) if not lineage.graph.find(*each[0])]
    return Markings.spread(graph, marks, unmarks, keys_referred_to(recipes), inherited)


def _copied(ledger: Ledger, head: Head) -> Iterator[tuple[Column, str]]:
    """An edit that took its value from a marked property outlives its action."""
    for decision in (each for each in ledger.decisions() if each.about.get("markings")):
        state = head.states.get(decision.dataset)
        model = recipe_of(state) if state and is_resolved(state) else None
        if isinstance(model, Model):
            for heir, origins in made_from(model.versions[min(decision.about["version"], model.number) - 1 :]).items():
                markings = (each for name in origins for each in decision.about["markings"].get(name, ()))
                yield from ((Column(model.table, heir), each) for each in markings)
