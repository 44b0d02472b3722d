"""`forge show`: all that is known about one object."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from forge_dagster.build.workspace import Workspace
from forge_dagster.core.quoting import ident, literal
from forge_dagster.ontology.intervals import END, FUTURE, START, merge_intervals_sql, nullable_bounds_sql, valid_at_sql
from forge_dagster.ontology.links import ReferenceLink
from forge_dagster.ontology.masking import NOTHING_MASKED
from forge_dagster.ontology.objects.resolution import INSTANT_COLUMN, winner_column
from forge_dagster.ontology.published import PublishedType
from forge_dagster.ontology.spec import LINK_ENDS
from forge_dagster.pipeline.masking import mask_if
from forge_dagster.services.access import AccessPolicy
from forge_dagster.services.point_in_time import PointInTime, TimeLike
from forge_dagster.services.query import access_of, open_read_engine
from forge_dagster.services.readable_tables import ReadableTables
from forge_dagster.services.results import ObjectReport, Rows
from forge_dagster.sql.engine import Engine

#: Of each link and direction.
MOST_LINKS = 20
_ALL = 1 << 31


def show(
    workspace: Workspace, type_: str, key: str, valid_at: TimeLike | None, known_at: TimeLike | None, role: str | None
) -> ObjectReport:
    ledger = workspace.store.ledger
    with open_read_engine(workspace) as engine:
        tables = ReadableTables(engine, ledger, PointInTime.of(ledger, valid_at, known_at))
        published, access = tables.object_type(type_, known_at), access_of(workspace, role, engine)
        return _Object(engine, tables, published, key, access).report()


class _Object:
    def __init__(
        self, engine: Engine, tables: ReadableTables, published: PublishedType, key: str, access: AccessPolicy | None
    ) -> None:
        self._engine, self._tables, self._published, self._access = engine, tables, published, access
        self._model, self._instant = published.model, literal(tables.moment.valid)
        self._hidden = access.opening(self._model, tables) if access else NOTHING_MASKED
        self._key = published.canonical_key(key)
        self._statements = engine.materialize(tables.statements(self._model.table, only=self._key))
        self._claims = engine.materialize(published.object_claims_sql(self._key))

    def report(self) -> ObjectReport:
        model, moment = self._model, self._tables.moment
        if not self._engine.exists(f"FROM {self._claims}") and not self._engine.exists(f"FROM {self._statements}"):
            raise self._published.unknown_key_error(self._key)
        resolved = self._engine.materialize(self._resolved(f"SELECT {self._instant} AS instant"))
        sound = self._engine.exists(self._published.resolver.not_withheld_sql(f"FROM {resolved}"))
        stated = "SELECT property, value, record, valid_from, valid_to"
        winners = f"SELECT property, record, value FROM ({self._values(resolved)})"
        losers = f"{stated} FROM {self._statements} ANTI JOIN ({winners}) USING (property, value)"
        closed = f"FROM {self._statements} WHERE known_to IS NOT NULL"
        records = f"SELECT record FROM {self._claims} UNION SELECT record FROM {self._statements}"
        mine = f"type = {literal(model.name)} AND record IN ({records})"
        merged = "happened_at, event, left_record, right_record, method, round(probability, 4) AS probability, decision"
        merging = f"type = {literal(model.name)} AND (left_record IN ({records}) OR right_record IN ({records}))"
        return ObjectReport(
            model.name,
            self._key,
            _text(moment.valid),
            _text(moment.known),
            "holds" if sound else "withheld" if self._engine.exists(f"FROM {resolved}") else "absent",
            self._properties(resolved),
            list(self._links()),
            self._rows(f"{losers} WHERE known_to IS NULL AND {valid_at_sql(self._instant)} ORDER BY ALL"),
            self._conflicts(),
            self._rows(
                f"SELECT record, property, value, reason FROM ({self._table('rejects')}) WHERE {mine} ORDER BY ALL"
            ),
            [] if self._hidden.times else self._timeline(),
            self._rows(f"{stated}, known_from, known_to {closed} ORDER BY known_to, property, record, valid_from"),
            self._rows(f"SELECT {merged} FROM ({self._table('merges')}) WHERE {merging} ORDER BY ALL"),
        )

    def _rows(self, query: str) -> Rows:
        """Without the rows about masked properties, since even a masked row tells that there is a value."""
        rows = self._engine.sample(query, _ALL)
        return [self._masked(row) for row in rows if row.get("property") not in self._hidden.properties]

    def _properties(self, resolved: str) -> Rows:
        """A masked property looks the same whether or not it has a value."""
        query = f"SELECT property, value, unit, record FROM ({self._values(resolved)}) ORDER BY place"
        return [self._masked(row) for row in self._engine.sample(query, _ALL)]

    def _masked(self, row: dict[str, Any]) -> dict[str, Any]:
        hidden = self._hidden
        is_hidden = row.get("property") in hidden.properties
        masks = {"value": is_hidden, "record": is_hidden or (hidden.record and row.get("record") is not None)}
        return {name: mask_if(value, masks.get(name, name in hidden.times)) for name, value in row.items()}

    def _table(self, name: str) -> str:
        return self._readable(f"forge.{name}")

    def _readable(self, table: str) -> str:
        return self._access.rows(table, self._tables) if self._access else self._tables.queries[table]()

    def _resolved(self, instants: str) -> str:
        return self._published.resolver.resolve_sql(
            f"FROM {self._claims}, ({instants}) WHERE {valid_at_sql('instant')}"
        )

    def _values(self, resolved: str) -> str:
        """A row for each property and instant."""
        values = ", ".join(
            f"{{place: {place}, property: {literal(prop.name)}, value: {prop.as_text_sql(ident(prop.name))}, "
            f"unit: {literal(prop.unit)}::TEXT, record: {literal('derived') if prop.derived else winner_column(prop.name)}}}"
            for place, prop in enumerate(self._model.slots)
        )
        return f"SELECT {INSTANT_COLUMN} AS instant, unnest([{values}], recursive := true) FROM {resolved}"

    def _timeline(self) -> Rows:
        bounds = [f"SELECT unnest([{START}, {END}]) AS instant FROM {self._claims}"]
        resolution = self._published.resolver
        for others in filter(None, [resolution.held, *resolution.edit_queries.values()]):
            bounds.append(f"SELECT unnest([since, until]) FROM ({others}) WHERE object = {literal(self._key)}")
        instants = f"SELECT DISTINCT instant FROM ({' UNION '.join(bounds)})"
        pieces = self._engine.materialize(
            f"SELECT instant, lead(instant) OVER (ORDER BY instant) AS until FROM ({instants})"
        )
        resolved = self._resolved(f"SELECT instant FROM {pieces} WHERE instant < {FUTURE}")
        values = f"FROM ({self._values(f'({self._published.resolver.not_withheld_sql(resolved)})')}) JOIN {pieces} USING (instant)"
        stretches = merge_intervals_sql(
            f"{values} WHERE value IS NOT NULL", ["place", "property", "value", "record"], "instant", "until"
        )
        picks = f"{nullable_bounds_sql('instant', 'until')}, property, value, record"
        return self._rows(f"SELECT {picks} FROM ({stretches}) ORDER BY instant, place")

    def _conflicts(self) -> Rows:
        name, key = literal(self._model.name), literal(self._key)
        rivals = [prop.one_to_one for prop in self._model.slots if prop.one_to_one]
        as_rival = f"property IN {literal(rivals)}::TEXT[] AND {key} IN [each.value FOR each IN candidates]"
        mine = f"FROM ({self._table('conflicts')}) WHERE type = {name} AND object = {key} OR {as_rival}"
        return self._rows(
            f"SELECT id, object, property, unnest(candidates, recursive := true) FROM ({mine}) ORDER BY id"
        )

    def _links(self) -> Iterator[dict[str, Any]]:
        for table, state in sorted(self._tables.moment.head.states.items()):
            if not table.startswith("links.") or (self._access and not self._access.allows(table, self._tables)):
                continue
            via, own = ReferenceLink.from_notes(state.notes), self._tables.published.get(table)
            between = (
                via.between
                if via
                else [prop.target.name for prop in own.model.key_properties if prop.target]
                if own
                else ()
            )
            for near, far, here, there in zip(LINK_ENDS, LINK_ENDS[::-1], between, between[::-1], strict=True):
                if here == self._model.name:
                    rows = f"FROM ({self._readable(table)}) WHERE {near}::TEXT = {literal(self._key)}"
                    rows = f"FROM {self._engine.materialize(rows)}"
                    others = [s for s in own.model.slots if s.name not in LINK_ENDS] if own else []
                    picks = [f"{far} AS {far}", *(f"{s.as_text_sql(ident(s.name))} AS {ident(s.name)}" for s in others)]
                    if found := self._engine.sample(f"SELECT {', '.join(picks)} FROM ({rows}) ORDER BY 1", MOST_LINKS):
                        yield {
                            "link": table.removeprefix("links."),
                            "direction": "to" if far == "to_key" else "from",
                            "type": there,
                            "count": self._engine.count(rows),
                            "first": [{"key": row.pop(far), "properties": row} for row in found],
                        }


def _text(instant: datetime) -> str:
    return instant.isoformat(sep=" ").replace("+00:00", "+00")
