"""Which columns of the stored data are marked.

The markings are today's, but the data may have been built by other code. If yesterday's transform copied a salary
into a column and today's does not, that column still holds salaries until it is rebuilt. So the markings follow both
today's lineage and the lineage by which the stored tables were built.
"""

from collections.abc import Iterable, Iterator

from forge_dagster.build.access_rules import AccessRules
from forge_dagster.core.table_names import TableName, is_private, unversioned
from forge_dagster.core.tables import InferredSchema
from forge_dagster.lineage.flows import recipe_flows
from forge_dagster.lineage.graph import ColumnGraph
from forge_dagster.lineage.markings import ColumnMarks, Markings, declared_marks, declared_unmarks, reference_key_pairs
from forge_dagster.lineage.provenance import Provenance, upstream_provenance
from forge_dagster.lineage.recipes import recipe_of
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.published import is_object_state
from forge_dagster.ontology.versions.record_migration import source_properties
from forge_dagster.sql.column_lineage.edges import Column
from forge_dagster.sql.engine import Engine
from forge_dagster.store.ledger.ledger import Head, Ledger
from forge_dagster.store.ledger.preloaded import PreloadedLedger


def markings_at(engine: Engine, ledger: Ledger, head: Head, rules: AccessRules) -> Markings:
    """Return the markings of the tables at a head of the ledger. The rules are those of today's code."""
    ledger = PreloadedLedger(ledger, head.entry)
    inherited = [*_marks_that_last(engine, ledger, rules), *_marks_copied_by_actions(ledger, head)]
    public_tables = [table for table in head.states if not is_private(table)]
    return _propagate(engine, rules, upstream_provenance(ledger, head, public_tables), inherited)


def markings_copied_by_actions(ledger: Ledger) -> frozenset[tuple[object, ...]]:
    """Return a value that changes whenever a decision makes a difference to `markings_at`."""
    return frozenset(
        (decision.dataset, decision.about["version"], name, *markings)
        for decision in ledger.decisions()
        if (copied := decision.about.get("markings"))
        for name, markings in copied.items()
    )


def _marks_that_last(engine: Engine, ledger: Ledger, rules: AccessRules) -> Iterator[tuple[Column, str]]:
    """Yield the marks, from any code that ever ran, of the columns that are never rebuilt.

    The raw zone keeps every delivery, so a column there is marked if it has ever fed a marked field. The same goes for
    a property that has been removed, whose statements stay.
    """
    every_build = (
        Provenance.at(ledger, dataset, entry)
        for dataset, entry in ledger.last_entry_per_code_version()
        if not is_private(dataset)
    )
    ever_marked = _propagate(engine, rules, filter(None, every_build))
    for column, marking in ever_marked.marks:
        table = TableName.parse(column.table)
        if table.is_raw or (table.is_ontology and not rules.graph.find(*column.whole)):
            yield column, marking


def _marks_copied_by_actions(ledger: Ledger, head: Head) -> Iterator[tuple[Column, str]]:
    """Yield the marks of the properties that an action has set from marked ones. The edit outlives its action."""
    for decision in ledger.decisions():
        copied = decision.about.get("markings")
        state = head.states.get(decision.dataset)
        if not copied or state is None or not is_object_state(state):
            continue
        model = recipe_of(state)
        assert isinstance(model, TypeModel)
        # Migrations may have renamed or combined the edited properties since.
        versions_since = model.versions[min(decision.about["version"], model.number) - 1 :]
        for name, earlier_names in source_properties(versions_since).items():
            for earlier_name in earlier_names:
                for marking in copied.get(earlier_name, ()):
                    yield Column(model.table, name), marking


def _propagate(
    engine: Engine, rules: AccessRules, builds: Iterable[Provenance], inherited: ColumnMarks = ()
) -> Markings:
    """Spread the markings along today's lineage together with that of some earlier builds."""
    graph = ColumnGraph.of(rules.flows)
    marks = list(rules.marks)
    unmarks = list(rules.unmarks)
    references = list(rules.references)

    def of_removed_columns(declared: ColumnMarks) -> ColumnMarks:
        # Today's code cannot speak for a column that it no longer has, so that keeps what was declared then.
        return [(column, marking) for column, marking in declared if not rules.graph.find(*column.whole)]

    for build in builds:
        if build.recipe is None or build.table != unversioned(build.entry.dataset):
            continue
        schemas = {known.table: InferredSchema(known.state.columns) for known in (build, *build.inputs.values())}
        graph.add(recipe_flows(engine, build.table, build.recipe, schemas))
        references += reference_key_pairs([build.recipe])
        marks += of_removed_columns(declared_marks(build.table, build.recipe, schemas[build.table]))
        unmarks += of_removed_columns(declared_unmarks(build.table, build.recipe))
    return Markings.propagate(graph, marks, unmarks, references, inherited)
