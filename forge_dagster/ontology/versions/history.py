"""The statements about one object, all in one version of its type.

`statements.Type` has each statement in the version of its time, so a migration ends `grams: 1200` and begins
`kilograms: 1.2`. Here every row of a record is translated before its changes are added up. The two then cancel, and a
migration alone changes nothing in the history that a reader of either version sees.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import groupby

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import Sql, ident, idents, literal
from forge_dagster.core.tables import INTERNAL_PREFIX, WEIGHT
from forge_dagster.ontology.creations import is_created_sql
from forge_dagster.ontology.intervals import END, START
from forge_dagster.ontology.model import PropertyDef, TypeModel
from forge_dagster.ontology.objects.resolution import claims_at_sql, instant_sql
from forge_dagster.ontology.published import PublishedType
from forge_dagster.ontology.record_changes import RecordChanges, stated_sql
from forge_dagster.ontology.statements import StatementHistory
from forge_dagster.ontology.type_decisions import Edit, edit_valid_from, is_removal
from forge_dagster.ontology.versions.translation import Translation
from forge_dagster.sql.engine import values_sql

#: The column with the whole row of a record, as a struct.
_ROW = f"{INTERNAL_PREFIX}stated"


class HistoryInVersion(StatementHistory):
    """One object's history, with the property names and values of the `version` that a reader asks for.

    `key` is the object's key in the newest version. No statement is made from the `hidden` properties.
    """

    def __init__(self, current: PublishedType, entry: int, key: str, version: int, hidden: Collection[str]) -> None:
        super().__init__(current, entry, key)
        self._key, self._hidden = key, hidden
        self._current = current.about_objects([key])
        self._target = current.model.at_version(version)

    def _translation(self, source: TypeModel) -> Translation:
        return Translation(self._engine, source, self._target, self._hidden)

    def _key_in(self, model: TypeModel) -> str | None:
        """Return the key that the object had under a model, or None if that cannot be told."""
        newest = self._current.model
        if Translation(self._engine, model, newest).keeps_keys:
            return self._key
        way_back = Translation(self._engine, newest, model)
        if not newest.descends_from(model) or model.keys[0] not in way_back.inputs:
            return None
        # The key alone is usually enough, and is also known of an object that is gone.
        given = f"{literal(self._key)}::{newest.key_properties[0].type} AS {ident(newest.keys[0])}"
        present = _one_row_sql(self._current, self._key, instant_sql(self._current.instant))
        rows = way_back.rows_sql(f"SELECT * REPLACE ({given}) FROM ({present})", ())
        key: str | None = self._engine.value(f"SELECT {ident(model.keys[0])}::TEXT FROM ({rows})")
        return key

    # Records

    def _continues(self, run: RecordChanges, published: PublishedType) -> bool:
        old, new = run.last.model, published.model
        return run.can_extend_to(published) and old.number == new.number and new.descends_from(old)

    def _wide_queries(self) -> list[str]:
        keys = ((run, self._key_in(run.last.model)) for run in self._record_changes())
        return [self._wide_sql(run, key) for run, key in keys if key is not None]

    def _wide_sql(self, run: RecordChanges, key: str) -> str:
        """Return the same as `RecordChanges.wide_sql`, in the wanted version."""
        model = run.last.model
        translation = self._translation(model)
        rows = f"SELECT {model.record_values_sql}, {_ROW} FROM ({run.changed_rows_sql(key)}) {_ROW}"
        stated = stated_sql((prop, _stated_text_sql(translation, prop)) for prop in translation.properties)
        translated = f"SELECT {stated} AS stated, unnest({_ROW}) FROM ({translation.rows_sql(rows, [_ROW])})"
        return (
            f"SELECT {literal(self._key)} AS object, mapping, record, stated, {START} AS since, {END} AS until, "
            f"known, {WEIGHT} FROM ({translated})"
        )

    # Edits

    def _edits_in(self, published: PublishedType) -> Iterator[tuple[Edit, Sql]]:
        key, decisions = self._key_in(published.model), published.type_decisions
        own = [edit for edit in (*decisions.edits, *decisions.removals_as_edits) if edit.object == key]
        for _, together in groupby(own, lambda edit: edit.decision.id):
            edits = list(together)
            for name, text in self._translate_edits(published, edits):
                yield replace(edits[0], object=self._key, property=name), Sql(f"{literal(text)}::TEXT")

    def _translate_edits(self, published: PublishedType, edits: Sequence[Edit]) -> Iterator[tuple[str, str | None]]:
        """Yield each property and text that one action states. A formula may also need values that it left alone."""
        decision, model = edits[0].decision, published.model
        if is_removal(decision):
            yield self._target.keys[0], None
            return
        translation, edited = self._translation(model), {edit.property: edit for edit in edits}
        touched = {name: {each.name for each in used} & edited.keys() for name, used in translation.inputs.items()}
        properties = [prop for prop in translation.properties if touched[prop.name]]
        if not properties:
            return
        then = _one_row_sql(published, edits[0].object, literal(edit_valid_from(decision)))
        sets = decision.about.get("before", {})

        def stated(set_values: Mapping[str, str]) -> list[tuple[str, str | None]]:
            texts = {name: set_values[name] if name in sets else edit.value for name, edit in edited.items()}
            values = (f"{model.get_property(name).decode_sql(literal(texts[name]))} AS {ident(name)}" for name in texts)
            row = translation.rows_sql(f"SELECT * REPLACE ({', '.join(values)}) FROM ({then})", ())
            pairs = self._engine.value(
                f"SELECT {stated_sql((prop, _text_sql(prop)) for prop in properties)} FROM ({row})"
            )
            return [(pair["property"], pair["value"]) for pair in pairs]

        # An edit of a set states only the difference that it makes. Losing a value is a statement without one.
        after = stated(decision.about["set"])
        before = [pair for pair in stated(sets) if touched[pair[0]] <= sets.keys()] if sets else []
        yield from (pair for pair in after if pair not in before)
        shrunk = {name for name, text in before if (name, text) not in after}
        for prop in properties:
            if prop.many and (prop.name in shrunk or all(name != prop.name for name, _ in (*before, *after))):
                yield prop.name, None

    # What is in force

    def _winners_sql(self, instant: datetime) -> str:
        """A statement is in force if the object has its value, and its record won a property that this is made from."""
        translation = self._translation(self._current.model)
        inputs = values_sql(
            {"property": TEXT, "input": TEXT},
            ([name, prop.name] for name, used in translation.inputs.items() for prop in used),
        )
        translated = translation.rows_sql(_stored_values_sql(self._current, self._key, literal(instant)), ())
        stated = stated_sql((prop, _text_sql(prop)) for prop in translation.properties)
        values = f"SELECT unnest({stated}, recursive := true) FROM ({translated})"
        return (
            f"SELECT DISTINCT w.object, v.property, w.record, v.value, true AS wins FROM ({values}) v "
            f"JOIN ({inputs}) i USING (property) JOIN ({super()._winners_sql(instant)}) w ON w.property = i.input"
        )


def _stored_values_sql(published: PublishedType, key: str, instant: str) -> str:
    """Return the query for the stored properties of one object at a valid time."""
    resolved = published.resolver.resolve_sql(claims_at_sql(published.object_claims_sql(key), instant))
    return f"SELECT {idents(published.model.stored_columns)} FROM ({resolved})"


def _one_row_sql(published: PublishedType, key: str, instant: str) -> str:
    """Return the same as `_stored_values_sql`, but a row of NULLs if the object does not exist then."""
    return f"SELECT o.* FROM (SELECT 1) LEFT JOIN ({_stored_values_sql(published, key, instant)}) o ON true"


def _text_sql(prop: PropertyDef) -> str:
    return prop.as_texts_sql(ident(prop.name)) if prop.many else prop.as_text_sql(ident(prop.name))


def _stated_text_sql(translation: Translation, prop: PropertyDef) -> str:
    """Return SQL for the text that a translated record states for a property, or for NULL if it states none.

    A formula such as `coalesce(grams, 0) / 1000` has a result even for a record without `grams`. That result is no
    statement. Nor is the result of a `backward` formula whose inputs do not all come from the record's mapping.
    """
    model, inputs = translation.source, translation.inputs[prop.name]
    is_stated = "(" + " OR ".join(model.has_value_sql(each, f"{_ROW}.") for each in inputs) + ")"
    if translation.goes_backward and len(inputs) > 1:
        complete = [name for name in model.mappings if all(name in each.fed_by for each in inputs if each.fed_by)]
        is_stated += f" AND ({_ROW}.mapping IN {literal(complete)}::TEXT[] OR {is_created_sql(f'{_ROW}.mapping')})"
    text = f"if({is_stated}, {_text_sql(prop)}, NULL)"
    if prop.target and (by_record := [f"{_ROW}.{each.target_record_column}" for each in inputs if each.by_record]):
        return f"coalesce({text}, {', '.join(by_record)})"
    return text
