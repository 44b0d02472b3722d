"""Computes `statements.Type`: what each record stated about each property, when that was valid, and when it was known.

Known time is not stored with the records. It follows from the ledger: number the publications of the type 1, 2, 3, ...
and take the change of the records at each one. A row that publication 2 added and publication 5 removed was known
from 2 up to 5. Old states are never deleted, so a statement can never vanish.

Records are wide, so a change of one property replaces the whole row. The changes are therefore unpivoted to one row
per property before they are added up. A value that stays is then removed and added at once, which cancels, and it
remains one statement however its row changes around it. Each value of a set is a statement of its own.

In the SQL, `since` and `until` are valid time, and `known` and `unknown` are numbers of publications.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime

from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.quoting import Sql, equal_on, ident, literal
from forge_dagster.core.tables import WEIGHT
from forge_dagster.ontology.creations import created_records_sql
from forge_dagster.ontology.intervals import (
    FUTURE,
    merge_intervals_sql,
    nullable_bounds_sql,
    split_intervals_sql,
    valid_at_sql,
)
from forge_dagster.ontology.live import LiveType
from forge_dagster.ontology.objects.resolution import OBJECT_COLUMN, claims_at_sql, value_origins_sql, winner_column
from forge_dagster.ontology.published import PublishedType, is_object_state
from forge_dagster.ontology.record_changes import RecordChanges, all_records_sql
from forge_dagster.ontology.type_decisions import Edit, edit_mapping_and_record, edit_valid_from, is_creation
from forge_dagster.ontology.values.sets import ELEMENT, transform_sql
from forge_dagster.sql import changes
from forge_dagster.sql.engine import values_sql
from forge_dagster.store.records import Decision

#: The columns that identify a statement, apart from its times.
_STATEMENT = ["object", "mapping", "record", "property", "value"]
#: The columns that only an edit fills.
_DECISION_COLUMNS = {"decision": "BIGINT", "decided_by": TEXT, "reason": TEXT}
#: The columns of `statements.Type` that follow `object`.
STATEMENT_COLUMNS = {
    **dict.fromkeys(("property", "value", "mapping", "mapping_version", "record"), TEXT),
    **dict.fromkeys(("valid_from", "valid_to", "known_from", "known_to"), INSTANT),
    "in_force": "BOOLEAN",
    **_DECISION_COLUMNS,
}


class StatementHistory:
    """The statements of a type or link, as it is published at a ledger entry. `only` narrows them to one object."""

    def __init__(self, current: PublishedType, entry: int, only: str | None = None) -> None:
        self._only = only
        self._engine = engine = current.engine
        ledger = current.ledger
        history = ledger.state_history(current.model.table, entry)
        self._published_at = [published_at for published_at, _ in history]
        #: None where the table was removed, or was a link without records of its own.
        self._publications = [
            PublishedType(engine, ledger, state) if state and is_object_state(state) else None for _, state in history
        ]
        if only is not None:
            current = current.about_objects([only])
            self._publications[-1] = PublishedType(engine, ledger, current.state, current.only_keys)
        #: By the number of its publication, each action that only a live type shows. It is known from when it was run.
        self._pending: dict[int, Decision] = {}
        if isinstance(current, LiveType):
            for decision in current.pending:
                self._published_at.append(decision.decided_at)
                self._publications.append(replace(current, until=decision.id))
                self._pending[len(self._publications)] = decision

    def query(self, instant: datetime) -> str:
        """Return the query for all statements. Its column `in_force` tells which of them win at this valid time."""
        decision_columns = ", ".join(_DECISION_COLUMNS)
        in_force = f"wins IS NOT NULL AND known_to IS NULL AND {valid_at_sql(literal(instant))} AS in_force"
        return (
            f"SELECT s.* EXCLUDE ({decision_columns}), {in_force}, {decision_columns} "
            f"FROM ({self.statements_sql()}) s LEFT JOIN ({self._winners_sql(instant)}) w "
            f"ON {equal_on(['object', 'property', 'record', 'value'], 's', 'w')}"
        )

    def statements_sql(self) -> str:
        """Return the same as `query` without `in_force`, for which the objects have to be resolved."""
        times = f"{literal(self._published_at)}::TIMESTAMPTZ[]"
        numbered = f"FROM ({self._record_statements_sql()}) LEFT JOIN ({self._creators_sql()}) USING (record)"
        if edits := self._edit_statements_sql():
            numbered = f"FROM ({numbered}) UNION ALL BY NAME FROM ({edits})"
        return (
            "SELECT object, property, value, mapping, mapping_version, record, "
            f"{nullable_bounds_sql('since', 'until')}, "
            f"list_extract({times}, known) AS known_from, list_extract({times}, unknown) AS known_to, "
            f"{', '.join(_DECISION_COLUMNS)} "
            f"FROM ({numbered}) LEFT JOIN ({self._mapping_versions_sql()}) USING (known, mapping)"
        )

    def rows_sql(self, columns: Mapping[str, str]) -> str:
        """Return the query for every row that a record of any object ever had. It costs far less than `query`.

        It has `object`, `record`, `since`, `until`, a weight, and a column of text for each property in `columns`.
        A row is still known if its weights add up to more than 0.
        """
        return " UNION ALL ".join(f"FROM ({run.texts_sql(columns)})" for run in self._record_changes())

    def _creators_sql(self) -> str:
        """Return the query for the decision behind each record that an action has created."""
        last = self._publications[-1]
        rows = [
            [edit_mapping_and_record(each)[1], each.id, each.decided_by, each.reason]
            for each in (last.type_decisions.actions if last and last.applied_until else ())
            if is_creation(each) and each.undoes is None
        ]
        return values_sql({"record": TEXT, **_DECISION_COLUMNS}, rows)

    def _mapping_versions_sql(self) -> str:
        """Return the query for the version that each mapping had at each publication."""
        rows = [
            (number, mapping.name, mapping.version)
            for number, published in enumerate(self._publications, 1)
            if published
            for mapping in published.model.mappings.values()
        ]
        return values_sql({"known": "BIGINT", "mapping": TEXT, "mapping_version": TEXT}, rows)

    def _record_statements_sql(self) -> str:
        """Return the query for the statements of records, each from the publication `known` up to `unknown`."""
        wide = " UNION ALL ".join(f"FROM ({rows})" for rows in self._wide_queries())
        never = len(self._publications) + 1
        if self._only is not None:
            wide = f"FROM {self._engine.materialize(wide)}"
        # Most records have one row that was added once. They skip the windows, which are slow to plan and to run.
        eventful = f"SELECT object, record FROM ({wide}) GROUP BY ALL HAVING count(*) > 1"
        if self._only is None:
            added_once = _added_once_sql(f"FROM ({wide}) ANTI JOIN ({eventful}) USING (object, record)", never)
            changed = _added_up_sql(f"FROM ({wide}) SEMI JOIN ({eventful}) USING (object, record)", never)
            return f"FROM ({changed}) UNION ALL {added_once}"
        return _added_up_sql(wide, never) if self._engine.exists(eventful) else _added_once_sql(wide, never)

    def _wide_queries(self) -> list[str]:
        return [run.wide_sql(self._only) for run in self._record_changes()]

    def _continues(self, run: RecordChanges, published: PublishedType) -> bool:
        return run.can_extend_to(published)

    def _record_changes(self) -> list[RecordChanges]:
        """Return all changes of the records. Where their columns change, all old rows go and all new ones come."""
        runs: list[RecordChanges] = []
        current: RecordChanges | None = None
        for number, published in enumerate(self._publications, 1):
            if current and published and self._continues(current, published):
                current.extend(number, published)
                current.afterwards += [(number, change) for change in self._pending_record_change(number)]
                continue
            if current:
                current.afterwards.append((number, all_records_sql(current.last, weight=-1)))
                current = None
            if published:
                current = RecordChanges(published, number, last=published)
                runs.append(current)
        return runs

    def _pending_record_change(self, number: int) -> Iterator[str]:
        """Yield the change of the records that a publication stands for, if that is a pending creation or its undo."""
        decision, last = self._pending.get(number), self._publications[-1]
        if decision and last and is_creation(decision):
            creation = next(each for each in last.type_decisions.actions if each.id == (decision.undoes or decision.id))
            if creation.about["object"]:
                yield changes.weighted_sql(created_records_sql(last.model, [creation]), -1 if decision.undoes else 1)

    def _edit_statements_sql(self) -> str | None:
        """Return the query for the statements of edits, in the same form, or None if there are none."""
        rows = [row for run in self._runs_of_one_version() for row in self._edit_rows(run)]
        if not rows:
            return None
        columns = {**dict.fromkeys(_STATEMENT, TEXT), **_DECISION_COLUMNS, "since": INSTANT, "until": INSTANT}
        edits = values_sql({**columns, "known": "BIGINT", "unknown": "BIGINT"}, rows)
        return merge_intervals_sql(edits, list(columns), "known", "unknown")

    def _runs_of_one_version(self) -> list[dict[int, PublishedType]]:
        """Group successive publications, by their numbers, so that each group has one version and loses no decision.

        A migration changes the form of an edit, and a rollback goes back to a state that has seen fewer decisions.
        """
        runs: list[dict[int, PublishedType]] = []
        previous: PublishedType | None = None
        for number, published in enumerate(self._publications, 1):
            if published:
                if (
                    previous is None
                    or previous.model.number != published.model.number
                    or previous.applied_until > published.applied_until
                ):
                    runs.append({})
                runs[-1][number] = published
            previous = published
        return runs

    def _edit_rows(self, run: Mapping[int, PublishedType]) -> Iterator[list[object]]:
        """Yield the edits of one such group. Each is known from the first publication with it until one undoes it."""
        first_number, last = min(run), run[max(run)]
        if not last.applied_until:
            return
        last_decisions = [published.applied_until for published in run.values()]
        undone_by = {decision.undoes: decision.id for decision in last.type_decisions.decisions}
        for edit, value in self._edits_in(last):
            decision = edit.decision
            known = first_number + bisect_left(last_decisions, decision.id)
            unknown = first_number + bisect_left(last_decisions, undone_by.get(decision.id, last.applied_until + 1))
            if known < unknown:
                statement = [edit.object, *edit_mapping_and_record(decision), edit.property, value]
                author = [decision.id, decision.decided_by, decision.reason]
                yield [*statement, *author, edit_valid_from(decision), Sql(FUTURE), known, unknown]

    def _edits_in(self, published: PublishedType) -> Iterator[tuple[Edit, Sql]]:
        """Yield the edits and removals that a publication knows, each with SQL for the text that it states."""
        for edit in (*published.type_decisions.edits, *published.type_decisions.removals_as_edits):
            if self._only in (None, edit.object):
                prop = published.model.get_property(edit.property).element
                # Taking a value out of a set states none, as clearing any other property does.
                yield edit, Sql(prop.as_text_sql(f"{literal(None if edit.removes else edit.value)}::{prop.type}"))

    def _winners_sql(self, instant: datetime) -> str:
        """Return the query for the winning record and value of each object and property, in the last publication."""
        published = self._publications[-1]
        assert published is not None
        properties = published.model.stored_properties
        single = ", ".join(
            f"{{property: {literal(prop.name)}, record: {winner_column(prop.name)}, "
            f"value: {prop.as_text_sql(ident(prop.name))}}}"
            for prop in properties
            if not prop.many
        )
        winners = f"[{single}]"
        for prop in properties:
            if prop.many:
                winner = f"{{property: {literal(prop.name)}, record: {ELEMENT}.record, value: {ELEMENT}.value}}"
                winners = f"list_concat({winners}, {transform_sql(value_origins_sql(prop), winner)})"
        claims = published.claims_sql if self._only is None else published.object_claims_sql(self._only)
        resolved = published.resolver.resolve_sql(claims_at_sql(claims, literal(instant)))
        return (
            f"SELECT {OBJECT_COLUMN}::TEXT AS object, unnest({winners}, recursive := true), true AS wins "
            f"FROM ({published.resolver.not_withheld_sql(resolved)})"
        )


def _added_once_sql(wide: str, never: int) -> str:
    """Return the query for the statements of records whose one row is still known."""
    return f"SELECT {', '.join(_STATEMENT)}, since, until, known, {never} AS unknown FROM ({_unpivot_sql(wide)})"


def _added_up_sql(wide: str, never: int) -> str:
    """Return the query for the statements of any records. `never` is the number after the last publication."""
    names = ", ".join(_STATEMENT)
    net = (
        f"SELECT * REPLACE (sum({WEIGHT}) AS {WEIGHT}) FROM ({_unpivot_sql(wide)}) "
        f"GROUP BY ALL HAVING sum({WEIGHT}) <> 0"
    )
    # A value is known from one change to the next wherever the running sum of its weights is positive.
    window = f"OVER (PARTITION BY {names}, since, until ORDER BY known)"
    known = (
        f"SELECT {names}, since, until, known, lead(known, 1, {never}) {window} AS unknown FROM ({net}) "
        f"QUALIFY sum({WEIGHT}) {window} > 0"
    )
    # Rows that repeat a value are one statement. Merge them along valid time first, and then along known time.
    pieces = split_intervals_sql(known, _STATEMENT, "known", "unknown")
    merged = merge_intervals_sql(pieces, [*_STATEMENT, "known", "unknown"], "since", "until")
    return merge_intervals_sql(merged, [*_STATEMENT, "since", "until"], "known", "unknown")


def _unpivot_sql(wide: str) -> str:
    """Return the query with one row for each value in the list `stated` that is not NULL."""
    values = f"SELECT * EXCLUDE (stated), unnest(stated, recursive := true) FROM ({wide})"
    return f"SELECT {', '.join(_STATEMENT)}, since, until, known, {WEIGHT} FROM ({values}) WHERE value IS NOT NULL"
