"""Finds the rows of sources that belong to some records, and the columns by which to know them in any delivery.

A record's key is traced back to the source's columns that it came from. Every row with those values is the object's,
in whichever delivery. Three cases go beyond that:

- A source that is joined in by the record's key, such as one of addresses, belongs to the object too.
- A row that is also a record of another type, such as an order with its customer's name, only loses some columns.
- A row with a value that identifies the object by itself, such as its e-mail address, is the object's under any key.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.core.errors import ErrorCode, ForgeError
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import Namespace, TableName, find_name
from forge_dagster.core.wording import format_list
from forge_dagster.erasure.targets import Owned, Targets
from forge_dagster.ingest.queries import HISTORY_COLUMNS, RAW_COLUMNS
from forge_dagster.ingest.recipes import LookupRecipe, SourceRecipe
from forge_dagster.ingest.suppression import RowScope
from forge_dagster.lineage.provenance import Provenance
from forge_dagster.lineage.traced_rows import TracedRows
from forge_dagster.ontology.model import CompiledMapping, PropertyDef, TypeModel, records_table
from forge_dagster.ontology.objects.step import ObjectStep
from forge_dagster.ontology.published import PublishedType
from forge_dagster.ontology.records.step import RecordStep
from forge_dagster.ontology.type_decisions import ACTION
from forge_dagster.services.session import Session
from forge_dagster.services.trace_walk import TraceWalk
from forge_dagster.services.winning_rows import columns_used
from forge_dagster.sql.keyed_hashes import text_table, tuple_sql

#: How many other records have to show that a source is joined in by the record's key.
_WITNESSES = 3


class SourceRows(NamedTuple):
    """Where a trace has reached a source."""

    source: str
    #: The source's own key, all of its columns, and those that were followed.
    key: Sequence[str]
    all_columns: Sequence[str]
    columns: Sequence[str]
    rows: str


class _WalkToSources(TraceWalk):
    """Ends at the current rows of sources. Which raw rows those were makes no difference."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.reached: list[SourceRows] = []
        self.lookup_files: set[str] = set()

    def reach_origin(self, build: Provenance, condition: str, columns: frozenset[str]) -> None:
        if isinstance(build.recipe, LookupRecipe):
            self.lookup_files.add(build.recipe.file)
            return
        key = build.recipe.source.key if isinstance(build.recipe, SourceRecipe) else ()
        own = [name for name in build.state.columns if name not in RAW_COLUMNS and name not in HISTORY_COLUMNS]
        rows = self._engine.materialize(f"FROM ({self._engine.scan(build.state)}) WHERE {condition}")
        followed = [name for name in own if name in columns]
        self.reached.append(SourceRows(TableName.parse(build.table).name, key, own, followed, f"FROM {rows}"))


def _has_expired(build: Provenance) -> bool:
    return build.state.expired or any(map(_has_expired, build.inputs.values()))


class RowFinder:
    """Adds the rows behind the records of one object type, and of its links, to `targets`."""

    def __init__(self, session: Session, compiled: CompiledProject, model: TypeModel, targets: Targets) -> None:
        self._session = session
        self._engine = session.engine
        self._compiled = compiled
        self._model = model
        self._targets = targets
        #: Sentences about rows that have given the objects values, and stay.
        self.left: dict[str, None] = {}
        self._has_expired_states = False

    def add(self, states: Sequence[PublishedType], records: Owned) -> None:
        """Add the rows of some records, given all states of their type or link."""
        wanted, seen = text_table(self._engine, records), set[object]()
        untraced = {record for record in records if not record.startswith(f"{ACTION}:")}
        for published in states:
            _, entry = published.ledger.origin_of_state(published.state.id)
            build = Provenance.at(published.ledger, published.model.table, entry.id)
            for mapping in published.model.mappings.values():
                dataset = build.inputs.get(mapping.dataset) if build else None
                if dataset is None or (mapping.version, dataset.state.version) in seen:
                    continue
                if _has_expired(dataset):
                    self._has_expired_states = True
                    continue
                condition = f"{mapping.record_id_sql} IN (FROM {wanted})"
                scan = self._engine.scan(dataset.state)
                keys = f"SELECT {mapping.record_id_sql}, hash(t) FROM ({scan}) t WHERE {condition}"
                rows = (mapping.version, frozenset(self._engine.rows(keys)))
                untraced -= {record for record, _ in rows[1]}
                if rows[1] and rows not in seen:
                    self._add_mapping(published.model, mapping, dataset, condition, records)
                seen |= {(mapping.version, dataset.state.version), rows}
        if untraced and self._has_expired_states:
            mappings = format_list(sorted({record.partition(":")[0] for record in untraced}))
            lost = f"Records of {mappings} are only in states that have expired, so their raw rows may stay"
            self.left[f"{lost}. To erase those, use --source."] = None

    def _trace(self, dataset: Provenance, columns: Collection[str], condition: str) -> _WalkToSources:
        walk = _WalkToSources(self._session)
        names = frozenset(find_name(name, dataset.state.columns) or name for name in columns)
        walk.run_from_rows(dataset, TracedRows(dataset.table, names, condition))
        return walk

    def _add_mapping(
        self, model: TypeModel, mapping: CompiledMapping, dataset: Provenance, condition: str, records: Owned
    ) -> None:
        columns = dataset.state.columns
        naming: list[Collection[str]] = [[name] for name in mapping.key]
        if model.is_link:
            ends = [prop.name for prop in model.key_properties if prop.target and prop.target.name == self._model.name]
            # Within one type, the other end is somebody else, and only both together name the object's row.
            naming = [columns_used(self._engine, model, mapping, end, columns) for end in ends]
        walks = [self._trace(dataset, names, condition) for names in naming]
        if notes := [note for walk in walks for note in walk.notes]:
            message = (
                f"It is not clear which rows the mapping {mapping.name} has made {self._model.name} from. {notes[0]}"
            )
            hint = "Declare the transform's lineage and per, or erase those rows with --source and --where."
            raise ForgeError(message, hint=hint, code=ErrorCode.DECISION_REFUSED)

        # A source that gives only a part of the key, such as a country's code, is about something else.
        owning = set.intersection(*({each.source for each in walk.reached} for walk in walks))
        for source in sorted(owning):
            reached = [each for walk in walks for each in walk.reached if each.source == source]
            names = [name for name in reached[0].all_columns if any(name in each.columns for each in reached)]
            for each in reached:
                self._add_rows(each, names or each.key or each.all_columns, mapping, records)
        for file in {file for walk in walks for file in walk.lookup_files}:
            self.left[f"The lookup table {file} has it. Remove it there. Its earlier states keep it."] = None
        if not model.is_link:
            self._add_joined(model, mapping, dataset, condition, owning, records)

    def _add_rows(self, reached: SourceRows, columns: Sequence[str], mapping: CompiledMapping, records: Owned) -> None:
        blanked = self._columns_to_blank(reached.source, reached.key, columns)
        only_one = next(iter(records.values())) if len(set(records.values())) == 1 else None
        # A later row with the source's key is a new version of the same row, whatever its other columns say.
        is_other_key = reached.key and not set(columns) <= set(reached.key) and blanked is None
        for names in [columns, reached.key] if is_other_key else [columns]:
            owned = self._targets.rows.setdefault(RowScope(reached.source, tuple(names), blanked), {})
            for (value,) in self._engine.rows(f"SELECT DISTINCT {tuple_sql(list(map(ident, names)))} {reached.rows}"):
                if value is not None:
                    owned[value] = records.get(f"{mapping.name}:{value}", only_one)

    # Sources that are joined in

    def _is_personal(self, prop: PropertyDef) -> bool:
        """Return whether a property says something of the object itself, unlike the sum of its orders."""
        is_marked = self._compiled.lineage.markings.of_column(self._model.table, prop.name)
        return prop.name not in self._model.keys and (prop.kind in ("text", "geometry") or bool(is_marked))

    def _add_joined(
        self,
        model: TypeModel,
        mapping: CompiledMapping,
        dataset: Provenance,
        condition: str,
        owning: set[str],
        records: Owned,
    ) -> None:
        if dataset.recipe is None or isinstance(dataset.recipe, SourceRecipe | LookupRecipe):
            return
        personal = [
            prop.name for prop in model.stored_properties if self._is_personal(prop) and mapping.name in prop.fed_by
        ]
        columns = {
            name
            for each in personal
            for name in columns_used(self._engine, model, mapping, each, dataset.state.columns)
        }
        walk = self._trace(dataset, columns, condition) if columns else _WalkToSources(self._session)
        for reached in (each for each in walk.reached if each.source not in owning):
            candidates = [] if walk.notes else self._columns_with_key(reached, mapping, dataset, condition)
            for witness in self._witnesses(mapping, dataset, condition) if candidates else ():
                for theirs in self._trace(dataset, columns, witness).reached:
                    if theirs.source == reached.source:
                        candidates = [
                            name
                            for name in candidates
                            if name in self._columns_with_key(theirs, mapping, dataset, witness)
                        ]
            if candidates:
                self._add_rows(reached, candidates[:1], mapping, records)
            elif reached.columns:
                given = f"Rows of {reached.source} have given it {format_list(reached.columns)}"
                self.left[f"{given}. They may be about others too, and stay. To erase them, use --source."] = None

    def _witnesses(self, mapping: CompiledMapping, dataset: Provenance, condition: str) -> Iterator[str]:
        others = (
            f"SELECT DISTINCT {mapping.record_id_sql} FROM ({self._engine.scan(dataset.state)}) WHERE NOT ({condition})"
        )
        for (record,) in self._engine.rows(f"{others} ORDER BY hash({mapping.record_id_sql}) LIMIT {_WITNESSES}"):
            yield f"{mapping.record_id_sql} = {literal(record)}"

    def _columns_with_key(
        self, reached: SourceRows, mapping: CompiledMapping, dataset: Provenance, condition: str
    ) -> list[str]:
        """Return the columns in which each of a source's rows has the key of one of the dataset's rows."""
        key = tuple_sql(list(map(ident, mapping.key)))
        table = self._engine.materialize(f"SELECT {key} FROM ({self._engine.scan(dataset.state)}) WHERE {condition}")
        tests = (f"bool_and(({tuple_sql([ident(name)])} IN (FROM {table})) IS TRUE)" for name in reached.all_columns)
        [results] = self._engine.rows(f"SELECT {', '.join(tests)} {reached.rows}")
        return [name for name, has_key in zip(reached.all_columns, results, strict=True) if has_key]

    # Rows that are about something else as well

    def _raw_columns(self, table: str, properties: Collection[str]) -> list[tuple[str, str]]:
        """Return the source and the name of each column whose values flow into some properties, in today's code."""
        graph = self._compiled.lineage.graph
        edges = graph.upstream(column for name in properties if (column := graph.find(table, name)))
        found = (edge.source.whole for edge in edges if edge.way == "value")
        return sorted({(parsed.name, each.name) for each in found if (parsed := TableName.parse(each.table)).is_raw})

    def _columns_to_blank(
        self, source: str, source_key: Sequence[str], naming: Sequence[str]
    ) -> tuple[str, ...] | None:
        """Return the columns that a source's rows lose if they are other objects too, and None if they go whole."""

        def feeding(model: TypeModel, properties: Collection[str]) -> set[str]:
            return {name for own_source, name in self._raw_columns(model.table, properties) if own_source == source}

        needed: set[str] = set()
        for step in self._compiled.steps.values():
            if isinstance(step, ObjectStep) and not step.model.is_link and step.name != self._model.table:
                other, keys = step.model, feeding(step.model, step.model.keys)
                targets = {prop.name: prop.target.name for prop in other.references if prop.target}
                refers = self._model.name in targets.values()
                has_grain = bool(source_key) and set(source_key) <= keys
                if keys and not keys <= set(naming) and (refers or has_grain):
                    needed |= keys | feeding(other, [name for name in targets if targets[name] != self._model.name])
        if not needed:
            return None
        personal = feeding(
            self._model, [prop.name for prop in self._model.stored_properties if self._is_personal(prop)]
        )
        marked = self._compiled.lineage.markings.in_table(Namespace.RAW.table(source))
        return tuple(sorted((personal | set(marked)) - needed - set(source_key) - set(RAW_COLUMNS)))

    # Identifiers

    def add_identifiers(self, published: PublishedType, records: Owned) -> None:
        """Add the rows that have a value of the type's `identity.keys` which no other record has."""
        step = self._compiled.steps.get(records_table(self._model.name))
        names = step.identity.spec.keys if isinstance(step, RecordStep) and step.identity else ()
        own = f"record IN (FROM {text_table(self._engine, records)})"
        for prop in (each for each in published.model.stored_properties if each.name in names):
            value = f"unnest({prop.value_column})" if prop.many else prop.value_column
            values = f"SELECT record, trim({value}::TEXT) AS value FROM ({published.records_sql})"
            theirs = f"FROM ({values}) WHERE value IN (SELECT value FROM ({values}) WHERE {own}) AND value <> ''"
            exclusive = self._engine.rows(
                f"SELECT value, min(record) FROM ({theirs}) GROUP BY value HAVING bool_and({own})"
            )
            for source, column in self._raw_columns(self._model.table, [prop.name]) if exclusive else ():
                recipe = self._compiled.lineage.recipes.get(source)
                known = [scope.blanked for scope in self._targets.rows if scope.source == source]
                key = recipe.source.key if isinstance(recipe, SourceRecipe) else ()
                blanked = known[0] if known else self._columns_to_blank(source, key, [column])
                owned = self._targets.rows.setdefault(RowScope(source, (column,), blanked), {})
                owned |= {value: records[record] for value, record in exclusive}
