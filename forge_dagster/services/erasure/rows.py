"""Finds the rows of sources that belong to some records, and the columns by which to know them in any delivery.

A record's key is traced back to the source's columns that it came from. Every row with those values is the object's,
in whichever delivery. Three cases go beyond that:

- A source that is joined in by the record's key, such as one of addresses, belongs to the object too.
- A row that is also a record of another type, such as an order with its customer's name, only loses some columns.
- A row with a value that identifies the object by itself, such as its e-mail address, is the object's under any key.
"""

from collections.abc import Collection, Sequence

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.core.errors import ErrorCode, ForgeError
from forge_dagster.core.quoting import ident, idents
from forge_dagster.core.table_names import Namespace, TableName
from forge_dagster.core.wording import format_list
from forge_dagster.erasure.states import row_edit
from forge_dagster.erasure.targets import Owned, Targets
from forge_dagster.ingest.queries import RAW_COLUMNS
from forge_dagster.ingest.recipes import LookupRecipe, SourceRecipe
from forge_dagster.ingest.suppression import RowScope
from forge_dagster.lineage.provenance import Provenance
from forge_dagster.ontology.model import CompiledMapping, PropertyDef, TypeModel, records_table
from forge_dagster.ontology.objects.step import ObjectStep
from forge_dagster.ontology.published import PublishedType
from forge_dagster.ontology.records.step import RecordStep
from forge_dagster.ontology.type_decisions import ACTION
from forge_dagster.services.erasure.source_rows import (
    JoinedSources,
    SourceRows,
    has_expired,
    mapped_datasets,
    row_text_sql,
    trace_to_sources,
)
from forge_dagster.services.session import Session
from forge_dagster.services.winning_rows import columns_used
from forge_dagster.sql.keyed_hashes import text_table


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
            for mapping, dataset in mapped_datasets(published):
                if (mapping.version, dataset.state.version) in seen:
                    continue
                if has_expired(dataset):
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

    def _add_mapping(
        self, model: TypeModel, mapping: CompiledMapping, dataset: Provenance, condition: str, records: Owned
    ) -> None:
        columns = dataset.state.columns
        naming: list[Collection[str]] = [[name] for name in mapping.key]
        if model.is_link:
            ends = [prop.name for prop in model.key_properties if prop.target and prop.target.name == self._model.name]
            # Within one type, the other end is somebody else, and only both together name the object's row.
            naming = [columns_used(self._engine, model, mapping, end, columns) for end in ends]
        walks = [trace_to_sources(self._session, dataset, names, condition) for names in naming]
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
            # If a key is made from a file's name or a line's number, the same cells in another file may be somebody
            # else's. Such rows are recognised by the source's own key, or else by all of their columns.
            names = [] if any(each.by_place for each in reached) else names
            for each in reached:
                self._add_rows(each, names or each.key or each.all_columns, mapping, records)
                self._add_other_versions(each, names, mapping, records)
                self._note_nested_key(each, names)
        for file in {file for walk in walks for file in walk.lookup_files}:
            self.left[f"The lookup table {file} has it. Remove it there. Its earlier states keep it."] = None
        if not model.is_link:
            self._add_joined(model, mapping, dataset, condition, owning, records)

    def _add_rows(self, reached: SourceRows, columns: Sequence[str], mapping: CompiledMapping, records: Owned) -> None:
        scope = RowScope(reached.source, tuple(columns), self._columns_to_blank(reached.source, reached.key, columns))
        only_one = next(iter(records.values())) if len(set(records.values())) == 1 else None
        owned = self._targets.rows.setdefault(scope, {})
        for (value,) in self._engine.rows(f"SELECT DISTINCT {row_text_sql(columns)} {reached.rows}"):
            if value is not None:
                owned[value] = records.get(f"{mapping.name}:{value}", only_one)

    def _add_other_versions(
        self, reached: SourceRows, naming: Sequence[str], mapping: CompiledMapping, records: Owned
    ) -> None:
        """Add all versions of the rows by the source's own key, unless such a row has passed to somebody else."""
        source, key = reached.source, reached.key
        if not key or set(naming) <= set(key) or self._columns_to_blank(source, key, naming) is not None:
            return
        present = self._session.time.head.states.get(source)
        if present and {*key, *naming} <= present.columns.keys():
            own = text_table(self._engine, self._targets.rows[RowScope(source, tuple(naming))])
            theirs = f"FROM ({self._engine.scan(present)}) WHERE {row_text_sql(naming)} NOT IN (FROM {own})"
            reached = reached._replace(rows=f"FROM ({reached.rows}) ANTI JOIN ({theirs}) USING ({idents(key)})")
        self._add_rows(reached, key, mapping, records)

    def _note_nested_key(self, reached: SourceRows, naming: Sequence[str]) -> None:
        for name in naming:
            if self._engine.exists(f"{reached.rows} WHERE starts_with({ident(name)}::TEXT, '{{')"):
                nested = f"Its key lies within the column {name} of {reached.source}"
                self.left[f"{nested}. A later row is kept out of that source only if all of {name} is the same."] = None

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
        given = [
            prop for prop in model.stored_properties if mapping.name in prop.fed_by and prop.name not in model.keys
        ]
        handled = set(owning)
        for is_personal in (True, False):
            columns = {
                name
                for prop in given
                if self._is_personal(prop) == is_personal
                for name in columns_used(self._engine, model, mapping, prop.name, dataset.state.columns)
            }
            join = JoinedSources(self._session, mapping, dataset, columns, condition)
            for reached in [each for each in join.reached if each.source not in handled]:
                column = join.column_with_key(reached) if is_personal or len(reached.key) == 1 else None
                # A source with one row for each object is about it, whatever the row says. One of orders is not.
                if column and (is_personal or [column] == list(reached.key)):
                    self._add_rows(reached, [column], mapping, records)
                elif reached.columns:
                    values = f"Rows of {reached.source} have given it {format_list(reached.columns)}"
                    self.left[f"{values}. They may be about others too, and stay. To erase them, use --source."] = None
            handled |= {each.source for each in join.reached}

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
                numbers = {value: records[record] for value, record in exclusive}
                spellings = self._raw_spellings(source, column, numbers)
                self._targets.rows.setdefault(RowScope(source, (column,), blanked), {}).update(numbers | spellings)

    def _raw_spellings(self, source: str, column: str, identifiers: Owned) -> Owned:
        """Return how the object's own rows write its identifiers, before a mapping evens out case and punctuation."""
        raw = self._session.time.head.states.get(Namespace.RAW.table(source))
        row_filter = self._targets.filters(self._engine).get(source)
        if raw is None or row_filter is None or column not in raw.columns:
            return {}
        own_rows = f"FROM ({self._engine.scan(raw)}) WHERE {row_edit(row_filter, list(raw.columns)).touches}"
        written = self._engine.rows(f"SELECT DISTINCT {row_text_sql([column])} {own_rows}")
        numbers = {_letters_and_digits(value): number for value, number in identifiers.items()}
        return {text: numbers[plain] for (text,) in written if text and (plain := _letters_and_digits(text)) in numbers}


def _letters_and_digits(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))
