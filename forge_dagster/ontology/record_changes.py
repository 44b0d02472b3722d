"""The rows that successive publications of a type added to its records and removed. Statements are made of these."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from forge_dagster.core.quoting import literal
from forge_dagster.core.tables import WEIGHT, ChangeFile
from forge_dagster.ontology.intervals import END, START
from forge_dagster.ontology.model import PropertyDef, composite_key_sql, records_table
from forge_dagster.ontology.published import PublishedType
from forge_dagster.ontology.values.sets import ELEMENT, transform_sql
from forge_dagster.sql import changes


@dataclass
class RecordChanges:
    """The changes of the records over successive publications in which they have the same columns and key."""

    #: The first of these publications, which adds all of its records, and its number.
    first: PublishedType
    first_number: int
    last: PublishedType
    #: The changes that builds have stored as files, by publication. One scan reads them all.
    recorded: dict[int, ChangeFile] = field(default_factory=dict)
    #: Queries for the other changes from the first publication to the last, each with the number of its publication.
    computed: list[tuple[int, str]] = field(default_factory=list)
    #: The same for what follows the last: records of actions that no build has seen, or the removal of all.
    afterwards: list[tuple[int, str]] = field(default_factory=list)

    def can_extend_to(self, published: PublishedType) -> bool:
        return self.last.model.keys == published.model.keys and self.last.records.has_columns(published.records.columns)

    def extend(self, number: int, published: PublishedType) -> None:
        """Add the change that the next publication made."""
        old, new = self.last.records, published.records
        if new.change and new.change.since == old.version:
            self.recorded[number] = new.change
        elif new.version != old.version:
            later = published.ledger.states_after(records_table(published.model.name), old.id)
            self.computed.append((number, changes.between_states(published.engine, old, later, new)))
        self.last = published

    def changed_rows_sql(self, only: str | None) -> str:
        """Return the query for the changed rows, each with its weight, and the number of its publication as `known`.

        Their `object` is text. `only` narrows them to one object.
        """
        rows = self._changes_sql() if only is None else self._changes_of_sql(only)
        rows = self.last.key_resolver.follow_aliases_sql(rows)
        others = "*" if self.last.model.is_link else "* EXCLUDE (object)"
        rows = f"SELECT {self._texts()[0]} AS object, {others} FROM ({rows})"
        return rows if only is None else f"FROM ({rows}) WHERE object = {literal(only)}"

    def wide_sql(self, only: str | None) -> str:
        """Return the query for the changed rows, with their values as text in the list `stated`, and their weight."""
        texts = self._texts()[1]
        stated = stated_sql(
            (prop, prop.as_texts_sql(prop.value_column) if prop.many else texts[prop.name])
            for prop in self.last.model.stored_properties
        )
        return (
            f"SELECT object, mapping, record, {stated} AS stated, {START} AS since, {END} AS until, known, {WEIGHT} "
            f"FROM ({self.changed_rows_sql(only)})"
        )

    def texts_sql(self, columns: Mapping[str, str]) -> str:
        """Return the query for the changed rows with some properties as text. See `StatementHistory.rows_sql`."""
        object_key, texts = self._texts()
        values = "".join(f", {texts.get(name, 'NULL::TEXT')} AS {column}" for name, column in columns.items())
        rows = self.last.key_resolver.follow_aliases_sql(self._changes_sql())
        return (
            f"SELECT {object_key} AS object, record, {START} AS since, {END} AS until, {WEIGHT}{values} FROM ({rows})"
        )

    def _texts(self) -> tuple[str, dict[str, str]]:
        """Return the SQL for a row's object as text, and for each property's value as text."""
        model = self.last.model
        texts = {}
        for prop in model.stored_properties:
            text = prop.as_text_sql(prop.value_column)
            texts[prop.name] = f"coalesce({text}, {prop.target_record_column})" if prop.by_record else text
        if model.is_link:
            return composite_key_sql([texts[end] for end in model.keys]), texts
        key = model.key_properties[0]
        texts[key.name] = f"if({model.has_value_sql(key)}, {texts[key.name]}, NULL)"
        return "object::TEXT", texts

    def _changes_sql(self) -> str:
        first = (self.first_number, all_records_sql(self.first, weight=1))
        return _union_sql([*_numbered([first, *self.afterwards]), *self._stored_changes()])

    def _changes_of_sql(self, key: str) -> str:
        """Return a part of `_changes_sql` that has all rows of one object.

        A server indexes only the newest state of the records. So the object's rows in the first state are not
        scanned for. They are its newest rows, with the changes since then undone.
        """

        def narrowed(rows: str) -> str:
            return f"FROM {self.last.engine.materialize(self.last.prefilter_records_sql(rows, [key]))}"

        parts = _numbered([(self.first_number, all_records_sql(self.last, weight=1)), *self.afterwards])
        if stored := self._stored_changes():
            between = narrowed(_union_sql(stored))
            undone = f"SELECT * REPLACE (-{WEIGHT} AS {WEIGHT}, {self.first_number} AS known) {between}"
            return _union_sql([narrowed(_union_sql(parts)), between, undone])
        return narrowed(_union_sql(parts))

    def _stored_changes(self) -> list[str]:
        parts = _numbered(self.computed)
        if self.recorded:
            files = self.last.engine.warehouse_paths_sql([change.path for change in self.recorded.values()])
            known = f"{literal(list(self.recorded))}[file_index::BIGINT + 1] AS known"
            parts.append(f"SELECT *, {known} FROM read_parquet({files}, hive_partitioning = false)")
        return parts


def all_records_sql(published: PublishedType, weight: int) -> str:
    return changes.weighted_sql(published.engine.scan(published.records), weight)


def _numbered(queries: Iterable[tuple[int, str]]) -> list[str]:
    return [f"SELECT *, {number} AS known FROM ({change})" for number, change in queries]


def _union_sql(parts: Iterable[str]) -> str:
    return " UNION ALL BY NAME ".join(parts)


def stated_sql(values: Iterable[tuple[PropertyDef, str]]) -> str:
    """Return SQL for the list of a row's `property` and `value` pairs, given the SQL for each property's texts.

    That is one text, or for a set a list of texts.
    """
    single, sets = [], []
    for prop, text in values:
        pair = f"{{property: {literal(prop.name)}, value: {ELEMENT if prop.many else text}}}"
        if prop.many:
            sets.append(transform_sql(text, pair))
        else:
            single.append(pair)
    return f"list_concat([{', '.join(single)}], {', '.join(sets)})" if sets else f"[{', '.join(single)}]"
