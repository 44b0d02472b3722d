"""`forge show`: gathers all that is known about one object.

The object's claims and statements are read unmasked from its type's private tables, because they are needed whole to
resolve it. Every row is masked on its way into the report.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from forge_dagster.build.workspace import Workspace
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import Namespace
from forge_dagster.ontology.intervals import END, FUTURE, START, merge_intervals_sql, nullable_bounds_sql, valid_at_sql
from forge_dagster.ontology.model import PropertyDef
from forge_dagster.ontology.objects.resolution import INSTANT_COLUMN, value_origins_sql, winner_column
from forge_dagster.ontology.published import PublishedType
from forge_dagster.ontology.statements import StatementHistory
from forge_dagster.ontology.values.sets import null_if_empty_sql
from forge_dagster.pipeline.masking import mask_if
from forge_dagster.services.objects.links import all_links
from forge_dagster.services.pages import Paging
from forge_dagster.services.point_in_time import TimeLike
from forge_dagster.services.results import ObjectReport, Rows
from forge_dagster.services.session import Session, open_session
from forge_dagster.sql.engine import Engine

#: How many linked objects are listed for each link and direction.
_MAX_LINKS = 20
_NO_LIMIT = 1 << 31
_STATEMENT_COLUMNS = "property, value, record, valid_from, valid_to"


def show(
    workspace: Workspace,
    type_: str,
    key: str,
    *,
    valid_at: TimeLike | None,
    known_at: TimeLike | None,
    typed: bool,
    role: str | None,
) -> ObjectReport:
    """Return the report on one object. With `typed`, the values of its properties are not text but of their types."""
    with open_session(workspace, role, valid_at, known_at) as session:
        published = session.type_for_lookup(type_, known_at)
        report = _ObjectReader(session, published, key).report()
        if typed:
            masked = session.policy.mask_of(published.model.table).properties
            visible = [prop.element for prop in published.model.slots if prop.name not in masked]
            report = _with_typed_values(session.engine, report, visible)
        return report


class _ObjectReader:
    """Reads the parts of one object's report."""

    def __init__(self, session: Session, published: PublishedType, key: str) -> None:
        self._session = session
        self._engine = session.engine
        self._key = published.canonical_key(key)
        self._published = published = published.about_objects([self._key])
        self._model = published.model
        self._mask = session.policy.mask_of(self._model.table)
        self._valid_time = literal(session.time.valid)
        history = StatementHistory(session.tables.published[self._model.table], session.time.head.entry, self._key)
        self._statements = self._engine.materialize(history.statements_sql())
        self._claims = self._engine.materialize(published.object_claims_sql(self._key))
        #: A query for the names of all records that are or were part of the object.
        self._records = f"SELECT record FROM {self._claims} UNION SELECT record FROM {self._statements}"

    def report(self) -> ObjectReport:
        if not self._engine.exists(f"FROM {self._claims}") and not self._engine.exists(f"FROM {self._statements}"):
            raise self._published.unknown_key_error(self._key)
        periods = self._periods()
        instants = f"SELECT instant FROM {periods} WHERE instant < {FUTURE} UNION SELECT {self._valid_time}"
        resolved = self._engine.materialize(self._resolve_sql(instants))
        present = f"(FROM {resolved} WHERE {INSTANT_COLUMN} = {self._valid_time})"
        values = self._engine.materialize(self._values_sql(present))
        return ObjectReport(
            type=self._model.name,
            key=self._key,
            valid_at=_as_duckdb_text(self._session.time.valid),
            known_at=_as_duckdb_text(self._session.time.known),
            status=self._status(present),
            properties=self._properties(values),
            links=list(self._links()),
            losers=self._losers(values),
            conflicts=self._conflicts(),
            rejects=self._rejects(),
            timeline=[] if self._mask.times else self._timeline(periods, resolved),
            superseded=self._superseded(),
            merges=self._merges(),
        )

    def _status(self, resolved: str) -> str:
        if self._engine.exists(self._published.resolver.not_withheld_sql(f"FROM {resolved}")):
            return "holds"
        return "withheld" if self._engine.exists(f"FROM {resolved}") else "absent"

    def _properties(self, values: str) -> Rows:
        """Return a row for every property, or for each origin in a set. A masked one never shows what it has."""
        is_shown = f"position = 1 OR property NOT IN {literal(sorted(self._mask.properties))}::TEXT[]"
        query = f"SELECT property, value, unit, record FROM {values} WHERE {is_shown} ORDER BY place, position"
        return [self._mask_row(row) for row in self._engine.sample(query, _NO_LIMIT)]

    def _losers(self, values: str) -> Rows:
        winners = f"SELECT property, value FROM {values}"
        sets = [prop.name for prop in self._model.slots if prop.many]
        is_removal = f"value IS NULL AND property IN {literal(sets)}::TEXT[]"
        return self._visible_rows(
            f"SELECT {_STATEMENT_COLUMNS} FROM {self._statements} ANTI JOIN ({winners}) USING (property, value) "
            f"WHERE known_to IS NULL AND {valid_at_sql(self._valid_time)} AND NOT ({is_removal}) ORDER BY ALL"
        )

    def _superseded(self) -> Rows:
        return self._visible_rows(
            f"SELECT {_STATEMENT_COLUMNS}, known_from, known_to FROM {self._statements} "
            "WHERE known_to IS NOT NULL ORDER BY known_to, property, record, valid_from"
        )

    def _periods(self) -> str:
        """Return a table of the periods, from `instant` up to `until`, in which the object stays the same.

        It can change only where a claim, a conflict or an edit begins or ends.
        """
        resolver = self._published.resolver
        bounds = [f"SELECT unnest([{START}, {END}]) AS instant FROM {self._claims}"]
        for overrides in filter(None, [resolver.held, resolver.removals, *resolver.edit_queries.values()]):
            bounds.append(f"SELECT unnest([since, until]) FROM ({overrides}) WHERE object = {literal(self._key)}")
        instants = f"SELECT DISTINCT instant FROM ({' UNION '.join(bounds)})"
        return self._engine.materialize(
            f"SELECT instant, lead(instant) OVER (ORDER BY instant) AS until FROM ({instants})"
        )

    def _timeline(self, periods: str, resolved: str) -> Rows:
        """Return which value holds when. Neighbouring periods with the same value are joined."""
        not_withheld = self._published.resolver.not_withheld_sql(f"FROM {resolved}")
        values = self._values_sql(f"({not_withheld})")
        joined = merge_intervals_sql(
            f"FROM ({values}) JOIN {periods} USING (instant) WHERE value IS NOT NULL",
            ["place", "property", "value", "record"],
            "instant",
            "until",
        )
        columns = f"{nullable_bounds_sql('instant', 'until')}, property, value, record"
        return self._visible_rows(f"SELECT {columns} FROM ({joined}) ORDER BY instant, place, value, record")

    def _conflicts(self) -> Rows:
        """Return the object's own conflicts, and those in which it competes with others for a one-to-one link."""
        key = literal(self._key)
        links = literal([prop.one_to_one for prop in self._model.slots if prop.one_to_one])
        is_own = f"type = {literal(self._model.name)} AND object = {key}"
        is_rival = f"property IN {links}::TEXT[] AND {key} IN [c.value FOR c IN candidates]"
        conflicts = f"FROM ({self._system_table('conflicts')}) WHERE {is_own} OR {is_rival}"
        return self._visible_rows(
            f"SELECT id, object, property, unnest(candidates, recursive := true) FROM ({conflicts}) ORDER BY id"
        )

    def _rejects(self) -> Rows:
        return self._visible_rows(
            f"SELECT record, property, value, reason FROM ({self._system_table('rejects')}) "
            f"WHERE type = {literal(self._model.name)} AND record IN ({self._records}) ORDER BY ALL"
        )

    def _merges(self) -> Rows:
        columns = (
            "happened_at, event, left_record, right_record, method, round(probability, 4) AS probability, decision"
        )
        return self._visible_rows(
            f"SELECT {columns} FROM ({self._system_table('merges')}) WHERE type = {literal(self._model.name)} "
            f"AND (left_record IN ({self._records}) OR right_record IN ({self._records})) ORDER BY ALL"
        )

    def _links(self) -> Iterator[dict[str, Any]]:
        """Yield a summary for each link and direction in which the object is linked to any other."""
        for linked in all_links(self._session, self._model.name, self._key, Paging(size=_MAX_LINKS)):
            names = {"link": linked.link, "direction": linked.direction, "type": linked.type}
            yield names | {"count": linked.page.total, "first": linked.page.items}

    def _system_table(self, name: str) -> str:
        return self._session.table_sql(Namespace.FORGE.table(name))

    def _resolve_sql(self, instants: str) -> str:
        """Return the query for the resolved object at each `instant` of another query."""
        claims = f"FROM {self._claims}, ({instants}) WHERE {valid_at_sql('instant')}"
        return self._published.resolver.resolve_sql(claims)

    def _values_sql(self, resolved: str) -> str:
        """Unpivot a resolved object into rows of (instant, place, position, property, value, unit, record).

        `place` is the property's place in its type. A set has a row for each origin, whose `position` counts from 1,
        or one row without a value if it is empty.
        """

        def row_sql(place: int, prop: PropertyDef, position: str, value: str, record: str) -> str:
            return (
                f"{{place: {place}, position: {position}, property: {literal(prop.name)}, value: {value}, "
                f"unit: {literal(prop.unit)}::TEXT, record: {literal('derived') if prop.derived else record}}}"
            )

        single, sets = [], []
        for place, prop in enumerate(self._model.slots):
            if prop.many:
                origins = f"coalesce({null_if_empty_sql(value_origins_sql(prop))}, [NULL])"
                row = row_sql(place, prop, "_forge_position", "_forge_origin.value", "_forge_origin.record")
                sets.append(f"list_transform({origins}, lambda _forge_origin, _forge_position: {row})")
            else:
                single.append(row_sql(place, prop, "1", prop.as_text_sql(ident(prop.name)), winner_column(prop.name)))
        rows = " || ".join([f"[{', '.join(single)}]", *sets])
        return f"SELECT {INSTANT_COLUMN} AS instant, unnest({rows}, recursive := true) FROM {resolved}"

    def _visible_rows(self, query: str) -> Rows:
        """Fetch masked rows, without those about masked properties. Those would show that a value exists."""
        rows = self._engine.sample(query, _NO_LIMIT)
        return [self._mask_row(row) for row in rows if row.get("property") not in self._mask.properties]

    def _mask_row(self, row: dict[str, Any]) -> dict[str, Any]:
        masked = set(self._mask.times)
        if row.get("property") in self._mask.properties:
            masked |= {"value", "record"}
        if self._mask.record and row.get("record") is not None:
            masked.add("record")
        return {name: mask_if(value, name in masked) for name, value in row.items()}


def _as_duckdb_text(instant: datetime) -> str:
    return instant.isoformat(sep=" ").replace("+00:00", "+00")


def _with_typed_values(engine: Engine, report: ObjectReport, properties: Sequence[PropertyDef]) -> ObjectReport:
    """Replace the text of these properties' values by Python values, wherever the report states them."""
    all_rows = [*report.properties, *report.losers, *report.timeline, *report.superseded]
    typed_values = {
        prop.name: _parse_values(engine, prop, {row["value"] for row in all_rows if row["property"] == prop.name})
        for prop in properties
        if prop.type != TEXT and not prop.property_type.is_wkb
    }

    def convert(rows: Rows) -> Rows:
        return [row | {"value": typed_values.get(row["property"], {}).get(row["value"], row["value"])} for row in rows]

    return replace(
        report,
        properties=convert(report.properties),
        losers=convert(report.losers),
        timeline=convert(report.timeline),
        superseded=convert(report.superseded),
    )


def _parse_values(engine: Engine, prop: PropertyDef, texts: set[str | None]) -> dict[str, object]:
    """Return the value for each text, as `Project.query` would give it.

    A text is left out if it is from a version in which the property had another type, or if Python cannot hold it, as
    with a date beyond the year 9999.
    """
    given = literal([text for text in texts if text is not None])
    table = engine.arrow(f"SELECT text, TRY_CAST(text AS {prop.type}) AS value FROM unnest({given}::TEXT[]) t(text)")
    values = {}
    for text, value in zip(table["text"].to_pylist(), table["value"], strict=True):
        if value.is_valid:
            with suppress(OverflowError, ValueError):
                values[text] = value.as_py()
    return values
