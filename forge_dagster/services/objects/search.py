"""Finds objects by anything that was ever said about them, and tells which value matched.

An object is found if each word occurs in one of its values, or in a value that one of its records gives or once gave.
So it is found by a value that lost, by a former one, and after it has ceased to exist. It is also found by the whole
of an old key, or of a record's name. Masked properties take no part.

The search goes over the rows twice. The first pass tests each row as one text, cheaply, to find the candidates. The
second takes only the candidates' rows apart into single values.
"""

from dataclasses import dataclass
from typing import Literal

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.tables import WEIGHT
from forge_dagster.ontology.intervals import FUTURE, PAST
from forge_dagster.ontology.statements import StatementHistory
from forge_dagster.ontology.values.sets import SEPARATOR
from forge_dagster.services.objects.terms import joined_sql, parse_terms, searched_properties
from forge_dagster.services.objects.visible import VisibleObjects
from forge_dagster.services.pages import Page, Paging
from forge_dagster.services.session import Session
from forge_dagster.sql.engine import values_sql

#: How a value stands to its object at the session's times. It is `withheld` if the object breaks a rule of its type.
MatchKind = Literal["current", "losing", "withheld", "future", "former", "old key", "record"]


@dataclass(frozen=True)
class ValueMatch:
    """A value in which the search was found."""

    #: None for the name of a record.
    property: str | None
    value: str
    kind: MatchKind


@dataclass(frozen=True)
class SearchHit:
    """An object that was found."""

    key: str
    #: Whether it exists at the session's valid time.
    exists: bool
    matches: list[ValueMatch]


def search_objects(session: Session, type_: str, text: str, paging: Paging) -> Page[SearchHit]:
    """Return a page of hits. An exact key comes first, and then the objects whose current values have all words."""
    session.type_for_lookup(type_)
    return _Search(VisibleObjects.of(session, type_), text.strip()).page(paging)


class _Search:
    """One search among the objects of one type."""

    def __init__(self, objects: VisibleObjects, text: str) -> None:
        self._objects = objects
        self._session = objects.session
        self._engine = objects.session.engine
        self._published = objects.session.tables.published[objects.model.table]
        self._text = text
        self._terms = parse_terms(self._engine, text)
        self._properties = searched_properties(objects.comparable, self._terms) or [objects.key]
        #: The column of `_rows_sql` for each property.
        self._columns = {prop.name: f"p{number}" for number, prop in enumerate(self._properties)}
        # Records are stored under today's keys, which a role with an earlier version may not know.
        self._has_history = objects.version.keys == objects.model.keys

    def page(self, paging: Paging) -> Page[SearchHit]:
        if not self._terms:
            return Page.of([], paging)
        values = self._matching_values()
        exact = self._exact_matches()
        hits = self._engine.materialize(self._hits_sql(values, list(exact)))
        total = self._engine.count(f"FROM {hits}")
        paging = paging.within(total)
        by_key = f"TRY_CAST(object AS {self._objects.key.type}), object"
        keys = [key for (key,) in self._engine.rows(f"SELECT object FROM {hits} ORDER BY rank, {by_key} {paging.sql}")]
        existing = self._objects.values_of(keys, ())
        matches = self._matches_of(values, keys)
        items = []
        for key in keys:
            found = [exact[key]] if key in exact else matches[key]
            if key not in existing:
                found = [ValueMatch(m.property, m.value, "withheld") if m.kind == "losing" else m for m in found]
            items.append(SearchHit(key, key in existing, found))
        return Page(items, total, paging)

    def _rows_sql(self) -> str:
        """Return the query for the current objects, all rows of their records, and their edits, in one form."""
        objects = self._objects
        values = [f"{p.as_text_sql(ident(p.name))} AS {self._columns[p.name]}" for p in self._properties]
        own = f"{ident(objects.key.name)}::TEXT AS object, NULL::TEXT AS record, true AS is_current"
        times = f"{PAST} AS since, {FUTURE} AS until, 1 AS {WEIGHT}"
        parts = [f"SELECT {', '.join([own, times, *values])} FROM ({objects.sql})"]
        if self._has_history:
            history = StatementHistory(self._published, self._session.time.head.entry)
            parts += [history.rows_sql(self._columns), *self._edits_sql()]
        return " UNION ALL BY NAME ".join(f"FROM ({part})" for part in parts)

    def _edits_sql(self) -> list[str]:
        """Return queries for what actions have set. They have no weight, so a value that is not current is former."""
        edits = self._published.type_decisions.edits if self._published.applied_until else []
        return [
            values_sql({"object": TEXT, column: TEXT}, rows)
            for name, column in self._columns.items()
            if (rows := [(edit.object, edit.value) for edit in edits if edit.property == name])
        ]

    def _matching_values(self) -> str:
        """Return a table of the candidates' values in which a term occurs. `t0`, `t1` and so on say which."""
        rows = self._rows_sql()
        texts = f"SELECT object, {joined_sql(list(self._columns.values()))} AS text FROM ({rows})"
        flags = ", ".join(f"{term.may_occur_sql('text')} AS t{number}" for number, term in enumerate(self._terms))
        candidates = self._engine.materialize(
            f"SELECT object FROM (SELECT object, {flags} FROM ({texts})) WHERE {self._any_term} "
            f"GROUP BY object HAVING {self._all_terms()}"
        )
        if not self._engine.exists(f"FROM {candidates}"):
            rows = f"FROM ({rows}) WHERE false"
        own_rows = f"FROM ({rows}) SEMI JOIN {candidates} USING (object)"
        columns = ", ".join(f"{column} AS {ident(name)}" for name, column in self._columns.items())
        values = f"FROM ({own_rows}) UNPIVOT (value FOR property IN ({columns}))"
        if sets := [prop.name for prop in self._properties if prop.many]:
            # One value of a set may be current while another is former.
            parts = f"if(property IN {literal(sets)}, string_split(value, {literal(SEPARATOR)}), [value])"
            values = f"SELECT * REPLACE (unnest({parts}) AS value) FROM ({values})"
        flags = ", ".join(f"{term.occurs_sql('value')} AS t{number}" for number, term in enumerate(self._terms))
        return self._engine.materialize(f"FROM (SELECT *, {flags} FROM ({values})) WHERE {self._any_term}")

    @property
    def _any_term(self) -> str:
        return " OR ".join(f"t{number}" for number in range(len(self._terms)))

    def _all_terms(self, among: str = "true") -> str:
        """Return the condition that each term occurs in some row of a group."""
        return " AND ".join(f"bool_or(t{number} AND {among})" for number in range(len(self._terms)))

    def _hits_sql(self, values: str, exact_keys: list[str]) -> str:
        rank = f"if(bool_or(is_current AND lower(value) = lower({literal(self._text)})), 1, 2)"
        by_words = (
            f"SELECT object, if({self._all_terms('is_current')}, {rank}, 3) AS rank FROM {values} "
            f"GROUP BY object HAVING {self._all_terms()}"
        )
        exact = f"SELECT unnest({literal(exact_keys)}::TEXT[]), 0"
        return f"SELECT object, min(rank) AS rank FROM ({by_words} UNION ALL {exact}) GROUP BY object"

    def _exact_matches(self) -> dict[str, ValueMatch]:
        """Return the objects of which the whole text is the key, an old key, or the name of a record."""
        text, key_name = self._text, self._objects.key.name
        found = {
            key: ValueMatch(key_name, key, "current") for key in self._objects.values_of([text], ()) if key == text
        }
        if found or not self._has_history:
            return found
        model = self._objects.model
        if aliases := self._published.scan_pinned(model.side_table("aliases")):
            query = f"SELECT object::TEXT, key::TEXT FROM ({aliases}) WHERE lower(key::TEXT) = lower({literal(text)})"
            found = {key: ValueMatch(key_name, old, "old key") for key, old in self._engine.rows(query) if key != old}
        is_record_name = text.partition(":")[0] in model.mappings
        if not found and is_record_name and not self._session.policy.mask_of(model.table).record:
            query = f"SELECT object::TEXT FROM ({self._published.identity_sql()}) WHERE record = {literal(text)}"
            found = {key: ValueMatch(None, text, "record") for (key,) in self._engine.rows(query)}
        return found

    def _matches_of(self, values: str, keys: list[str]) -> dict[str, list[ValueMatch]]:
        """Return the values that explain each hit: the current ones, and others only for a term that those lack."""
        instant = literal(self._session.time.valid)
        flags = ", ".join(f"t{number}" for number in range(len(self._terms)))
        stated = (
            f"SELECT object, property, value, [{flags}] AS terms, is_current, since, until, "
            f"sum({WEIGHT}) > 0 AS is_known FROM {values} WHERE object IN {literal(keys)}::TEXT[] GROUP BY ALL"
        )
        order: tuple[MatchKind, ...] = ("current", "losing", "future", "former")
        kind = (
            f"CASE WHEN is_current THEN 0 WHEN is_known AND since <= {instant} AND {instant} < until THEN 1 "
            f"WHEN is_known AND since > {instant} THEN 2 ELSE 3 END"
        )
        matches: dict[str, list[ValueMatch]] = {key: [] for key in keys}
        explained: set[tuple[str, int]] = set()
        for key, name, value, terms, rank in self._engine.rows(
            f"SELECT object, property, value, terms, min({kind}) FROM ({stated}) GROUP BY ALL ORDER BY 1, 5, 2, 3"
        ):
            found = {(key, number) for number, occurs in enumerate(terms) if occurs}
            if rank == 0 or not found <= explained:
                matches[key].append(ValueMatch(name, value, order[rank]))
            explained |= found
        return matches
