"""A source's current rows and, if another step reads it, its history."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.digest import digest
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.quoting import idents, same
from forge_dagster.core.table_names import Namespace, find_name
from forge_dagster.core.tables import LAST_DECISION_NOTE, InferredSchema, TableState
from forge_dagster.core.wording import pluralize
from forge_dagster.ingest import ordering
from forge_dagster.ingest.columns import scan_as_source, source_fields
from forge_dagster.ingest.notes import WITHDRAWN_NOTE
from forge_dagster.ingest.queries import HISTORY_COLUMNS, READ_ID, delivery_rows_sql
from forge_dagster.ingest.readers.cells import LINE
from forge_dagster.ingest.recipes import SourceRecipe
from forge_dagster.ingest.spec import Source
from forge_dagster.ingest.withdrawal import (
    deliveries_in,
    missing_from_raw,
    withdrawn_numbers,
    without_withdrawn,
)
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.step import SchemaContext, Step
from forge_dagster.sql import changes
from forge_dagster.sql.engine import locate_sql_errors
from forge_dagster.sql.expression import Expression
from forge_dagster.sql.writer import TableWriter
from forge_dagster.store.records import Delivery


@dataclass(frozen=True, kw_only=True)
class SourceStep(Step):
    kind = "source"
    needs_own_tables = True

    source: Source
    deleted: Expression | None
    stores_history: bool = False

    def as_needed(self, tables_in_use: Collection[str]) -> Self:
        """The history is stored only if another step reads it. Queries compute it when they need it."""
        return replace(self, stores_history=Namespace.HISTORY.table(self.name) in tables_in_use)

    @property
    def unsupported_settings(self) -> dict[str, str]:
        move = "Move it to the source in forge.yaml."
        return {"read": move, "columns": move, "tests": "Remove it."}

    @property
    def helper(self) -> str:
        return self.inputs[0]

    @property
    def tables(self) -> tuple[str, ...]:
        return (self.name, f"history.{self.name}") if self.stores_history else (self.name,)

    @property
    def recipe(self) -> SourceRecipe:
        deleted = self.deleted.sql if self.deleted else None
        return SourceRecipe(kind="source", source=self.source, deleted=deleted, **self.declared_markings)

    @property
    def code(self) -> dict[str, str]:
        settings = self.source.model_dump(exclude={"deleted_when", "columns", "may_lack", "may_be_empty", "settle"})
        settings |= {
            "columns": sorted(self.source.columns.items()),
            "deleted_when": self.deleted and self.deleted.fingerprint,
        }
        history = {"use of its history": "stored"} if self.stores_history else {}
        return {name: digest(value) for name, value in settings.items()} | history

    def infer_schemas(self, context: SchemaContext) -> dict[str, InferredSchema]:
        """The raw step, which reads the files, has told the source's own columns."""
        own = context.schemas[self.name]
        for setting in ("key", "order_by"):
            for column in getattr(self.source, setting):
                if column != LINE or setting == "key":
                    own.require_column(column, self.name, self.source.at(setting))
        for column in self.source.order_by:
            if own.columns.get(find_name(column, own.columns) or "") == TEXT and not find_name(
                column, self.source.columns
            ):
                message = f'order_by compares "{column}" as text, where 9 comes after 10.'
                context.diagnostics.warn(message, self.source.at("order_by"), "Declare its type under columns.")
        if self.deleted:
            self.deleted.validate_against(context.engine, self.name, own, condition=True)
        history = InferredSchema({**own.columns, **HISTORY_COLUMNS}, own.complete)
        return {self.name: own, **({f"history.{self.name}": history} if self.source.key else {})}

    def stage(self, context: BuildContext) -> StagedResult:
        with locate_sql_errors(self.source.at("deleted_when")):
            return _Update(self, context).stage()


class _Update:
    """Only the deliveries that began or ceased to count since the last build can change any row."""

    def __init__(self, step: SourceStep, context: BuildContext) -> None:
        self._step = step
        self._context = context
        self._source = step.source
        self._raw = context.states[step.inputs[0]]
        self._fields = source_fields(self._raw)
        self._rows = scan_as_source(context.engine, self._raw)
        self._queries = step.recipe.queries({field.name: field.type for field in self._fields})
        self._previous = previous = context.states.get(step.name)
        seen = previous.notes.get(LAST_DECISION_NOTE, 0) if previous and context.is_replay else None
        self._decisions = context.store.ledger.decisions(step.name, seen)
        # An undone withdrawal counts once the raw table has made room for the delivery's columns again.
        self._withdrawn = {
            *withdrawn_numbers(self._decisions, context.store.root, step.source.path),
            *self._raw.notes.get(WITHDRAWN_NOTE, ()),
        }
        self._taken = deliveries_in(context.store.ledger, step.name, self._raw)
        self._deliveries = without_withdrawn(self._taken, self._withdrawn)
        self._left_out = [delivery.number for delivery in _beyond(self._taken, self._deliveries)]
        self._counting = ordering.active_deliveries(step.source, self._deliveries)
        self._writer = TableWriter(context.engine, step.name)

    def stage(self) -> StagedResult:
        step, context = self._step, self._context
        previous = self._previous
        old_raw = context.previous_inputs and context.previous_inputs[step.inputs[0]]
        seen = [d for d in self._deliveries if old_raw and (d.number or 0) <= old_raw.notes["deliveries"]]
        is_alike = (
            previous and previous.fields == self._fields and previous.notes.get(WITHDRAWN_NOTE, []) == self._left_out
        )
        tables = self._patched(previous, old_raw, seen) if previous and old_raw and is_alike else None
        incremental = tables is not None
        tables = tables or self._rebuilt(previous)
        if self._decisions:
            decided = {WITHDRAWN_NOTE: self._left_out, LAST_DECISION_NOTE: self._decisions[-1].id}
            tables[step.name] = tables[step.name].with_notes({**tables[step.name].notes, **decided})
        return StagedResult(
            tables, incremental, warnings=[*self._outranked(seen), *self._copies(seen), *self._revived(seen)]
        )

    def _rebuilt(self, previous: TableState | None) -> dict[str, TableState]:
        engine, raw = self._context.engine, self._rows
        for delivery in missing_from_raw(engine, self._raw, self._counting) if self._decisions else ():
            message = f"Delivery {delivery.number}, {delivery.path}, counts again, but the raw table lacks its rows."
            raise ForgeError(message, self._step.location, f"Run forge build {self._step.name}, which reads it again.")
        # The fields are the raw table's, so that its files can serve as they are where every row counts.
        state = TableState(self._fields, self._raw.last_field_id)
        if self._every_row_counts(raw):
            state = replace(state, files=self._raw.files)
        else:
            state = self._writer.append(state, self._queries.current_rows_sql(raw, self._counting))
        tables = {self._step.name: self._writer.reuse_if_unchanged(state, previous)}
        for name in self._step.tables[1:]:
            tables[name] = TableWriter(engine, name).rewrite(
                self._queries.history_sql(raw, self._deliveries), self._context.states.get(name)
            )
        return tables

    def _every_row_counts(self, raw: str) -> bool:
        if len(self._counting) < self._raw.notes["deliveries"]:
            return False
        if not self._source.key:
            return True
        deleted = f"bool_or({self._queries.deleted})" if self._queries.deleted else "false"
        return not self._context.engine.exists(
            f"SELECT 1 FROM ({raw}) GROUP BY {idents(self._source.key)} HAVING count(*) > 1 OR {deleted}"
        )

    def _patched(
        self, previous: TableState, old_raw: TableState, seen: Sequence[Delivery]
    ) -> dict[str, TableState] | None:
        """None where the earlier deliveries may have other rows or types by now."""
        if old_raw.fields != self._raw.fields or old_raw.notes.get(READ_ID) != self._raw.notes.get(READ_ID):
            return None
        engine, key = self._context.engine, self._source.key
        raw, old = self._rows, scan_as_source(engine, old_raw)
        before = ordering.active_deliveries(self._source, seen)
        gained, lost = _beyond(self._counting, before), _beyond(before, self._counting)
        if not key or self._source.mode == "snapshot":
            removed, added = self._queries.current_rows_sql(old, lost), self._queries.current_rows_sql(raw, gained)
            change = changes.difference_sql(removed, added, previous.columns)
            tables = {self._step.name: self._writer.apply_change(previous, change)}
            for name in self._step.tables[1:]:
                tables[name] = TableWriter(engine, name).rewrite(
                    self._queries.history_sql(raw, self._deliveries), self._context.states[name]
                )
            return tables
        touched = (delivery_rows_sql(raw, self._deliveries[len(seen) :]), delivery_rows_sql(old, lost))
        keys = engine.materialize(" UNION ".join(f"SELECT {idents(key)} FROM ({rows})" for rows in touched))
        rows = f"FROM {engine.materialize(f'SELECT r.* FROM ({raw}) r SEMI JOIN {keys} k ON ' + same(key, 'r', 'k'))}"
        tables = {
            self._step.name: self._writer.replace_keys(
                previous, keys, key, self._queries.current_rows_sql(rows, self._counting)
            )
        }
        for name in self._step.tables[1:]:
            history = self._queries.history_sql(rows, self._deliveries)
            tables[name] = TableWriter(engine, name).replace_keys(self._context.states[name], keys, key, history)
        return tables

    def _copies(self, seen: Sequence[Delivery]) -> Iterator[str]:
        """Of new files with the bytes of another. An unchanged snapshot is nothing to speak of."""
        ranked = ordering.in_source_order(self._source, self._deliveries)
        alike: dict[str, list[Delivery]] = {}
        for delivery in self._deliveries:
            alike.setdefault(delivery.sha256, []).append(delivery)
        for delivery in (each for each in _beyond(ranked, seen) if each.rows):
            earlier = alike[delivery.sha256][: alike[delivery.sha256].index(delivery)]
            if not (twins := [d for d in earlier if d.path != delivery.path]):
                continue
            said = f"{delivery.path} has the same content as {twins[-1].path}"
            if ordering.skips_duplicate_files(self._source):
                if delivery not in self._counting:
                    yield f"{said}, so its rows do not count again. on_duplicate: count would count them."
            elif self._source.mode == "append" and not self._source.key:
                yield from [f"{said}, and the rows of both count."] if twins[-1] in self._counting else []
            elif (place := ranked.index(delivery)) > ranked.index(twins[-1]) and ranked[
                place - 1
            ].sha256 != delivery.sha256:
                yield f"{said}, and so takes back what came between. If it is a stray copy, withdraw it."

    def _revived(self, seen: Sequence[Delivery]) -> Iterator[str]:
        """Of old deliveries that count again, because what stood in their place has gone."""
        left_out = self._previous.notes.get(WITHDRAWN_NOTE, ()) if self._previous else ()
        old = {d.number for d in seen} | self._withdrawn.difference(left_out)
        before = ordering.active_deliveries(self._source, [d for d in self._taken if d.number in old])
        for delivery in _beyond(self._counting, before):
            if delivery.number in old and delivery.rows:
                yield f"Delivery {delivery.number}, {delivery.path}, counts now that the one in its place does not."

    def _outranked(self, seen: Sequence[Delivery]) -> Iterator[str]:
        """Say where a file that came late did not replace one that was already there."""
        key, raw = self._source.key, self._rows
        established = {d.number for d in self._counting} & {d.number for d in seen}
        last_seen = max((d.number or 0 for d in seen), default=0)
        later: list[Delivery] = []
        for delivery in reversed(ordering.in_source_order(self._source, self._deliveries)):
            if delivery.number in established:
                later.append(delivery)
            elif later and (delivery.number or 0) > last_seen:
                late = f"{delivery.path} comes before {later[-1].path} in the source's order"
                if self._source.mode == "snapshot":
                    yield f"{late}, so it did not replace it."
                elif key:
                    own, others = delivery_rows_sql(raw, [delivery]), delivery_rows_sql(raw, later)
                    if rows := self._context.engine.count(
                        f"FROM ({own}) r SEMI JOIN ({others}) k ON {same(key, 'r', 'k')}"
                    ):
                        yield f"{late}, so {pluralize(rows, 'row')} of it did not replace later ones."


def _beyond(deliveries: Sequence[Delivery], others: Sequence[Delivery]) -> list[Delivery]:
    numbers = {delivery.number for delivery in others}
    return [delivery for delivery in deliveries if delivery.number not in numbers]
