"""What each record stated about each property, when that held, and when it was known.

Records are stored wide and without known time. Their changes between the published states give the rest, so a
statement can never vanish, and a value that stays is one statement however its row changes around it.
"""

from bisect import bisect_left
from dataclasses import dataclass, field
from datetime import datetime
from itertools import accumulate, groupby, pairwise

from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.quoting import Sql, ident, literal, same
from forge_dagster.core.tables import LAST_DECISION_NOTE, WEIGHT, ChangeFile
from forge_dagster.ontology.intervals import (
    END,
    FUTURE,
    START,
    merge_intervals_sql,
    nullable_bounds_sql,
    split_intervals_sql,
    valid_at_sql,
)
from forge_dagster.ontology.model import composite_key_sql, records_table
from forge_dagster.ontology.objects.resolution import OBJECT_COLUMN, claims_at_sql, winner_column
from forge_dagster.ontology.published import PublishedType, is_object_state
from forge_dagster.ontology.type_decisions import edit_mapping_and_record, edit_valid_from
from forge_dagster.sql import changes
from forge_dagster.sql.engine import Engine, values_sql
from forge_dagster.store.ledger.ledger import Ledger

_STATEMENT = ["object", "mapping", "record", "property", "value"]
#: Only an edit has these.
_DECIDED = {"decision": "BIGINT", "decided_by": TEXT, "reason": TEXT}
_NARROW = [*_STATEMENT, "since", "until", "known", WEIGHT]


@dataclass
class _Era:
    """Successive states whose records have the same columns. Each change is numbered by its publication."""

    last: PublishedType
    computed: list[tuple[int, str]]
    recorded: dict[int, ChangeFile] = field(default_factory=dict)

    def follow(self, number: int, published: PublishedType) -> None:
        engine, old, new = published.engine, self.last.records, published.records
        if new.change and new.change.since == old.version:
            self.recorded[number] = new.change
        elif new.version != old.version:
            later = published.ledger.states_after(records_table(published.model.name), old.id)
            self.computed.append((number, changes.between_states(engine, old, later, new)))
        self.last = published

    def changes(self, only: str | None) -> str:
        """Wide rows with each value as text, `known` and a weight."""
        engine, model = self.last.engine, self.last.model
        parts = [f"SELECT *, {number} AS known FROM ({change})" for number, change in self.computed]
        if self.recorded:
            files = engine.warehouse_paths_sql([change.path for change in self.recorded.values()])
            known = f"{literal(list(self.recorded))}[file_index::BIGINT + 1] AS known"
            parts.append(f"SELECT *, {known} FROM read_parquet({files}, hive_partitioning = false)")
        texts = {}
        for prop in model.stored_properties:
            text = prop.as_text_sql(prop.value_column)
            texts[prop.name] = f"coalesce({text}, {prop.target_record_column})" if prop.by_record else text
        keys = [texts[key] for key in model.keys]
        if not model.is_link:
            texts[model.keys[0]] = f"if({model.has_value_sql(model.key_properties[0])}, {keys[0]}, NULL)"
        values = ", ".join(f"{{property: {literal(name)}, value: {text}}}" for name, text in texts.items())
        rows = " UNION ALL BY NAME ".join(parts)
        rows = self.last.key_resolver.follow_aliases_sql(
            rows if only is None else f"FROM {engine.materialize(self.last.prefilter_records_sql(rows, only))}"
        )
        label = composite_key_sql(keys) if model.is_link else "object::TEXT"
        wide = (
            f"SELECT {label} AS object, mapping, record, [{values}] AS stated, "
            f"{START} AS since, {END} AS until, known, {WEIGHT} FROM ({rows})"
        )
        return wide if only is None else f"FROM ({wide}) WHERE object = {literal(only)}"


class StatementHistory:
    """Of one type or link, as known at a ledger entry. `only` narrows them to one object."""

    def __init__(self, engine: Engine, ledger: Ledger, table: str, entry: int, only: str | None = None) -> None:
        self._only = only
        history = ledger.state_history(table, entry)
        self._times = [published_at for published_at, _ in history]
        self._publications = [
            PublishedType(engine, ledger, state) if state and is_object_state(state) else None for _, state in history
        ]

    def query(self, instant: datetime) -> str:
        """`in_force` tells which statements win at this instant."""
        times = f"{literal(self._times)}::TIMESTAMPTZ[]"
        versions = (
            (number, name, origin.version)
            for number, published in enumerate(self._publications, 1)
            for name, origin in (published.model.mappings.items() if published else ())
        )
        named = values_sql({"known": "BIGINT", "mapping": TEXT, "mapping_version": TEXT}, versions)
        stretches = f"FROM ({self._stretches()}) UNION ALL BY NAME FROM ({self._edits()})"
        statements = (
            f"SELECT object, property, value, mapping, mapping_version, record, {nullable_bounds_sql('since', 'until')}, "
            f"list_extract({times}, known) AS known_from, list_extract({times}, unknown) AS known_to, "
            f"{', '.join(_DECIDED)} FROM ({stretches}) LEFT JOIN ({named}) USING (known, mapping)"
        )
        in_force = f"wins IS NOT NULL AND known_to IS NULL AND {valid_at_sql(literal(instant))} AS in_force"
        return (
            f"SELECT s.* EXCLUDE ({', '.join(_DECIDED)}), {in_force}, {', '.join(_DECIDED)} FROM ({statements}) s "
            f"LEFT JOIN ({self._winners(instant)}) w ON {same(['object', 'property', 'record', 'value'], 's', 'w')}"
        )

    def _edits(self) -> str:
        """An edit is known from the first publication that has its decision, in the form of each version in turn."""
        rows = []
        numbered = enumerate(self._publications, 1)
        # A rollback goes back to a state that has seen fewer decisions.
        decided = [published.state.notes[LAST_DECISION_NOTE] if published else 0 for published in self._publications]
        setbacks = list(accumulate(later < earlier for earlier, later in pairwise([0, *decided])))
        for _, group in groupby(numbered, lambda pair: pair[1] and (pair[1].model.number, setbacks[pair[0] - 1])):
            era = {number: published for number, published in group if published}
            last = era[max(era)] if era else None
            if last is None or not last.state.notes[LAST_DECISION_NOTE]:
                continue
            seen = [published.state.notes[LAST_DECISION_NOTE] for published in era.values()]
            undoing = {each.undoes: each.id for each in last.type_decisions.decisions}
            for edit in (each for each in last.type_decisions.edits if self._only in (None, each.object)):
                decision, prop = edit.decision, last.model.get_property(edit.property)
                known, unknown = (
                    min(era) + bisect_left(seen, n) for n in (decision.id, undoing.get(decision.id, seen[-1] + 1))
                )
                value = Sql(prop.as_text_sql(f"{literal(edit.value)}::{prop.type}"))
                names = [edit.object, *edit_mapping_and_record(decision), edit.property, value]
                who = [decision.id, decision.decided_by, decision.reason]
                rows += (
                    [[*names, *who, edit_valid_from(decision), Sql(FUTURE), known, unknown]] if known < unknown else []
                )
        columns = {**dict.fromkeys(_STATEMENT, TEXT), **_DECIDED, "since": INSTANT, "until": INSTANT}
        given = values_sql({**columns, "known": "BIGINT", "unknown": "BIGINT"}, rows)
        return merge_intervals_sql(given, list(columns), "known", "unknown")

    def _eras(self) -> list[_Era]:
        eras: list[_Era] = []
        current: _Era | None = None
        for number, published in enumerate(self._publications, 1):
            if current and published and _same_form(current.last, published):
                current.follow(number, published)
                continue
            if current:
                current.computed.append((number, _all_rows(current.last, -1)))
            current = _Era(published, [(number, _all_rows(published, 1))]) if published else None
            eras += [current] if current else []
        return eras

    def _stretches(self) -> str:
        """Each statement from the publication `known` up to `unknown`."""
        wide = " UNION ALL ".join(f"FROM ({era.changes(self._only)})" for era in self._eras())
        busy = f"SELECT object, record FROM ({wide}) GROUP BY ALL HAVING count(*) > 1"
        quiet, others = (
            _narrow(f"FROM ({wide}) {how} JOIN ({busy}) USING (object, record)") for how in ("ANTI", "SEMI")
        )
        names, never = ", ".join(_STATEMENT), len(self._times) + 1
        net = f"SELECT * REPLACE (sum({WEIGHT}) AS {WEIGHT}) FROM ({others}) GROUP BY ALL HAVING sum({WEIGHT}) <> 0"
        window = f"OVER (PARTITION BY {names}, since, until ORDER BY known)"
        rows = (
            f"SELECT {names}, since, until, known, lead(known, 1, {never}) {window} AS unknown FROM ({net}) "
            f"QUALIFY sum({WEIGHT}) {window} > 0"
        )
        valid = merge_intervals_sql(
            split_intervals_sql(rows, _STATEMENT, "known", "unknown"),
            [*_STATEMENT, "known", "unknown"],
            "since",
            "until",
        )
        known = merge_intervals_sql(valid, [*_STATEMENT, "since", "until"], "known", "unknown")
        return f"FROM ({known}) UNION ALL SELECT {names}, since, until, known, {never} AS unknown FROM ({quiet})"

    def _winners(self, instant: datetime) -> str:
        published = self._publications[-1]
        assert published is not None
        won = ", ".join(
            f"{{property: {literal(prop.name)}, record: {winner_column(prop.name)}, value: {prop.as_text_sql(ident(prop.name))}}}"
            for prop in published.model.stored_properties
        )
        objects = f"SELECT {OBJECT_COLUMN}::TEXT AS object, unnest([{won}], recursive := true), true AS wins"
        claims = published.claims_sql if self._only is None else published.object_claims_sql(self._only)
        resolved = published.resolver.resolve_sql(claims_at_sql(claims, literal(instant)))
        return f"{objects} FROM ({published.resolver.not_withheld_sql(resolved)})"


def _same_form(one: PublishedType, other: PublishedType) -> bool:
    return one.model.keys == other.model.keys and one.records.has_columns(other.records.columns)


def _all_rows(published: PublishedType, weight: int) -> str:
    return changes.weighted_sql(published.engine.scan(published.records), weight)


def _narrow(wide: str) -> str:
    values = f"SELECT * EXCLUDE (stated), unnest(stated, recursive := true) FROM ({wide})"
    return f"SELECT {', '.join(_NARROW)} FROM ({values}) WHERE value IS NOT NULL"
