"""The first half of an object type or link: its mappings' rows, converted and checked, and its identity.

It depends on no other type, so types can refer to each other. Nobody reads its tables but through the second half.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.digest import digest
from forge_dagster.core.errors import Diagnostics, Location, NotIncrementalError
from forge_dagster.core.quoting import idents, literal
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import LAST_DECISION_NOTE, InferredSchema, States, TableState
from forge_dagster.ontology.matching.builder import CompiledIdentity, IdentityBuilder
from forge_dagster.ontology.model import CompiledMapping, TypeModel
from forge_dagster.ontology.published import PublishedType, is_object_state
from forge_dagster.ontology.records.mapping_changes import MappingChanges, cast_to_columns_sql, mapping_digests
from forge_dagster.ontology.records.mapping_queries import MappingQueries
from forge_dagster.ontology.records.parsed_mapping import ParsedMapping
from forge_dagster.ontology.records.reconciliation import FAULT_COLUMNS, RecordReconciler
from forge_dagster.ontology.versions.migration_check import MigrationCheck
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.distribution import (
    DistributedJob,
    Finish,
    PartitionSpec,
    combine_partitions,
    plan_job,
)
from forge_dagster.pipeline.step import SchemaContext, Step
from forge_dagster.pipeline.update import update_or_rebuild_all
from forge_dagster.sql import changes
from forge_dagster.sql.engine import Engine, empty_table_sql, locate_sql_errors
from forge_dagster.sql.writer import TableWriter, empty_state

_BEFORE = "records before"
_CHECKED = {"kind", "unit", "bounds", "pattern"}


@dataclass(frozen=True, kw_only=True)
class RecordStep(Step):
    """`migration` is the place of the type's last one."""

    kind = "records"
    activity = "mapping"
    needs_own_tables = True

    model: TypeModel
    mappings: tuple[ParsedMapping, ...]
    migration: Location | None = None
    identity: CompiledIdentity | None = None

    @property
    def tables(self) -> tuple[str, ...]:
        return self.name, self.model.side_table("refused"), *(self.identity.tables if self.identity else ())

    @property
    def helper_for(self) -> str:
        return self.model.table

    @property
    def code(self) -> dict[str, str]:
        checked = [
            (prop.model_dump(include=_CHECKED), sorted(prop.values or ())) for prop in self.model.stored_properties
        ]
        mappings = {f"mapping {name}": origin.version for name, origin in self.model.mappings.items()}
        own = digest(self.model.keys, self.model.record_columns, checked, self.aborting, _migrations(self.model))
        return {"type": own, **mappings, **(self.identity.code if self.identity else {})}

    @property
    def aborting(self) -> list[str]:
        return [mapper.name for mapper in self.mappings if mapper.spec.on_invalid == "abort"]

    def infer_schemas(self, context: SchemaContext) -> dict[str, InferredSchema]:
        for mapper in self.mappings:
            _bind(context.engine, mapper, context.schemas[mapper.reads], context.diagnostics)
        self._bind_crosswalk(context.schemas, context.diagnostics)
        return {}

    def _bind_crosswalk(self, schemas: Mapping[str, InferredSchema], diagnostics: Diagnostics) -> None:
        if self.identity and (table := self.identity.crosswalk):
            for column in ("left_record", "right_record"):
                with diagnostics.collect():
                    schemas[table].require_column(column, table, self.identity.spec.at("crosswalk"))

    def stage(self, context: BuildContext) -> StagedResult | DistributedJob:
        diagnostics = Diagnostics()
        for mapper in self.mappings:
            _bind(context.engine, mapper, InferredSchema(context.states[mapper.reads].columns), diagnostics)
        self._bind_crosswalk(
            {table: InferredSchema(context.states[table].columns) for table in self.inputs}, diagnostics
        )
        diagnostics.raise_if_errors()
        with locate_sql_errors(self.blamed):
            build = _Build(self, context)
            staged = update_or_rebuild_all(context, self.inputs, build.update, build.rebuild)
        return staged if isinstance(staged, DistributedJob) else replace(staged, warnings=build.warnings)

    @property
    def blamed(self) -> Location:
        return self.mappings[0].spec.at() if len(self.mappings) == 1 else self.location


def is_aborted(records: TableState) -> bool:
    """Whether a refused row of an aborting mapping has kept these records from following their inputs."""
    return "behind" in records.notes


def _bind(engine: Engine, mapper: ParsedMapping, schema: InferredSchema, diagnostics: Diagnostics) -> None:
    for column in mapper.spec.key:
        with diagnostics.collect():
            schema.require_column(column, mapper.reads, mapper.spec.at("key"))
    for supply in (*mapper.metadata_fields.values(), *mapper.fields.values()):
        location, feed = supply.location, supply.spec
        with diagnostics.collect():
            for column in feed.columns:
                schema.require_column(column, mapper.reads, location)
                if feed.timezone and schema.columns.get(find_name(column, schema.columns) or "") == INSTANT:
                    message = f'timezone has no effect, since "{column}" is an instant already.'
                    diagnostics.warn(
                        message, location, "Declare the column as timestamp, or give the source read.timezone."
                    )
            if supply.expression:
                supply.expression.validate_against(engine, mapper.reads, schema)


def _migrations(model: TypeModel) -> list[int]:
    return [version.number for version in model.earlier if version.migrates]


def _published(step: RecordStep, context: BuildContext) -> PublishedType | None:
    state = context.states.get(step.model.table)
    return PublishedType(context.engine, context.store.ledger, state) if state and is_object_state(state) else None


def _migrating(step: RecordStep, context: BuildContext) -> MigrationCheck | None:
    published = _published(step, context) if step.migration else None
    if step.migration and published and max(_migrations(step.model), default=0) >= published.model.number:
        return MigrationCheck(context, step.model, published, step.migration)
    return None


def _share_of(origin: CompiledMapping) -> str:
    """One dataset may feed several mappings, each by another key."""
    return f"mapping {origin.name}"


def _part(step: RecordStep, context: BuildContext) -> States:
    with locate_sql_errors(step.blamed):
        before = context.partitions.get(_BEFORE)
        build = _Build(step, context)
        return build.mapped(context.states[step.name] if before and context.engine.exists(before) else None)


def _finish(step: RecordStep, context: BuildContext, tables: States) -> StagedResult | DistributedJob:
    return _resume(step, {}, [], context, combine_partitions(context, tables))


def _resume(
    step: RecordStep, made: States, warnings: Sequence[str], context: BuildContext, tables: States
) -> StagedResult | DistributedJob:
    """With the records and whatever else earlier tasks have made."""
    with locate_sql_errors(step.blamed):
        build, made = _Build(step, context), {**made, **tables}
        build.warnings += warnings
        result = build.result(made[step.name], made[step.tables[1]], None, made)
    return result if isinstance(result, DistributedJob) else StagedResult(result, warnings=build.warnings)


def _resumption(step: RecordStep, made: States, warnings: Sequence[str], more: States) -> Finish:
    return partial(_resume, step, {**made, **more}, warnings)


class _Build:
    def __init__(self, step: RecordStep, context: BuildContext) -> None:
        self._step, self._context, self._engine, self._model = step, context, context.engine, step.model
        self._records, self._refused = (TableWriter(context.engine, table) for table in step.tables[:2])
        self._old_records, self._old_refused = (context.states.get(table) for table in step.tables[:2])
        self._mapped = [
            MappingQueries(context.engine, step.model, origin, context.states[origin.dataset].columns)
            for origin in step.model.mappings.values()
        ]
        self._migrating = _migrating(step, context)
        seen = self._old_records.notes[LAST_DECISION_NOTE] if context.is_replay and self._old_records else None
        self._decisions = context.store.ledger.decisions(step.name, seen)
        self.warnings: list[str] = []
        self._recipes = mapping_digests(step.model, step.mappings)
        self._settling = partial(RecordReconciler, context.engine, step.model, context.started_at)

    def update(self) -> States | DistributedJob:
        """Every row of a record is settled again if one of them has changed."""
        context, engine, previous, refused = self._context, self._engine, self._old_records, self._old_refused
        assert previous is not None
        assert refused is not None
        if self._migrating:
            raise NotIncrementalError("a migration")
        if is_aborted(previous):
            raise NotIncrementalError("the abort before it")
        if not previous.rows and self._step.identity:
            raise NotIncrementalError("its first records")
        context.require_small_changes(each.reads for each in self._step.mappings)
        moved = [each for each in self._mapped if context.has_changed(each.mapping.dataset)]
        if not moved:
            return self.result(previous, refused, engine.materialize(empty_table_sql({"record": TEXT})))
        changed = {
            each: engine.materialize(each.record_counts_sql(context.change_sql(each.mapping.dataset))) for each in moved
        }
        touched = engine.materialize(
            " UNION ALL ".join(each.record_ids_sql(records) for each, records in changed.items())
        )
        old = engine.materialize(f"FROM ({engine.scan(previous, positions=True)}) SEMI JOIN {touched} USING (record)")
        before = f"SELECT {idents(previous.columns)} FROM {old}"
        judged = (
            each.checked_rows_sql(each.rows_of_records_sql(context.rows_sql(each.mapping.dataset), changed[each]))
            for each in moved
        )
        rows, faults = self._settling(before).reconcile(" UNION ALL ".join(judged))
        change = changes.difference_sql(before, self._in_order(rows), previous.columns)
        return self.result(
            self._records.apply_change(previous, change, among=f"FROM {old}"),
            self._refused.replace_keys(refused, touched, ["record"], faults),
            touched,
        )

    def rebuild(self) -> States | DistributedJob:
        step, context, previous = self._step, self._context, self._old_records
        if published := _published(step, context):
            # The records may have gone through a migration that an abort has kept the objects from.
            is_ahead = previous and previous.notes.get("migrations") != _migrations(published.model)
            previous = published.records if is_ahead or self._migrating else previous
        if previous is self._old_records and not self._migrating:
            origins = self._model.mappings.values()
            partition_specs = {
                _share_of(origin): PartitionSpec(context.states[origin.dataset], origin.record_id_sql)
                for origin in origins
            }
            partition_specs |= {_BEFORE: PartitionSpec(previous, "record")} if previous else {}
            if job := plan_job(context, partition_specs, partial(_part, step), partial(_finish, step)):
                return job
        tables = self.mapped(previous if previous and previous.rows else None)
        return self.result(tables[step.name], tables[step.tables[1]], None)

    def mapped(self, previous: TableState | None) -> States:
        """The records and the refused rows. In a part of a divided build, the shares stand in for the tables."""
        migrating, state = self._migrating, empty_state(self._model.record_columns, self._old_records)
        if previous is None:
            settling, judged = self._settling(None), []
            for each in self._mapped:
                state, rest = self._first_rows(state, each)
                judged += rest
        else:
            rows = self._context.partitions.get(_BEFORE) or self._engine.scan(previous)
            before = cast_to_columns_sql(rows, previous.columns, state.columns)
            revision = MappingChanges(previous.notes["recipes"], self._recipes, migrated=migrating is not None)
            settling = self._settling(migrating.records if migrating else before, revision)
            judged = [each.checked_rows_sql(self._rows(each.mapping)) for each in self._mapped]
        faults = empty_table_sql(FAULT_COLUMNS)
        if judged:
            rows, faults = settling.reconcile(" UNION ALL ".join(judged))
            state = self._records.append(state, rows)
        if migrating:
            self.warnings += migrating.compare(self._engine.scan(state))
        states = (
            self._records.reuse_if_unchanged(state, self._old_records),
            self._refused.rewrite(faults, self._old_refused),
        )
        return dict(zip(self._step.tables, states, strict=False))

    def _rows(self, origin: CompiledMapping) -> str:
        return self._context.partitions.get(_share_of(origin)) or self._context.rows_sql(origin.dataset)

    def _first_rows(self, state: TableState, mapped: MappingQueries) -> tuple[TableState, list[str]]:
        """A new record with one sound row needs no settling, so it goes straight to a file. The others are left."""
        engine, context, rows = self._engine, self._context, self._rows(mapped.mapping)
        total = engine.count(rows) if context.partitions else context.states[mapped.mapping.dataset].rows
        several = engine.materialize(f"{mapped.record_counts_sql(rows)} HAVING count(*) > 1")
        crowded = engine.value(f"SELECT coalesce(sum(copies), 0) FROM {several}")
        single = mapped.rows_of_records_sql(rows, several, "ANTI") if crowded else rows
        accepted = f"SELECT *, {literal(self._context.started_at)} AS arrived FROM ({mapped.accepted_rows_sql(single)})"
        grown = self._records.append(state, accepted, only=[*mapped.filled_columns, "arrived"])
        rest = [mapped.checked_rows_sql(mapped.rows_of_records_sql(rows, several))] if crowded else []
        if grown.rows - state.rows < total - crowded:
            rest.append(mapped.checked_rows_sql(single, faulty_only=True))
        return grown, rest

    def _in_order(self, rows: str) -> str:
        return f"SELECT {idents(self._model.record_columns)} FROM ({rows})"

    def result(
        self, records: TableState, refused: TableState, touched: str | None, made: States | None = None
    ) -> States | DistributedJob:
        """Before an abort the records stay as they were, or other types would follow them."""
        step, decided = self._step, {LAST_DECISION_NOTE: max((each.id for each in self._decisions), default=0)}
        aborts = f"FROM ({self._engine.scan(refused)}) WHERE mapping IN {literal(step.aborting)}"
        if step.aborting and self._engine.exists(aborts):
            kept = self._old_records or empty_state(records.columns, None)
            return {step.name: kept.with_notes({**kept.notes, **decided, "behind": True}), step.tables[1]: refused}
        tables = {
            step.name: records.with_notes(
                {"recipes": self._recipes, "migrations": _migrations(self._model), **decided}
            ),
            step.tables[1]: refused,
        }
        if step.identity:
            rekeyed = self._migrating.keys if self._migrating else None
            identity = IdentityBuilder(step.identity, self._context, records, touched, self._decisions, rekeyed)
            settled = {step.name: records, step.tables[1]: refused}
            if job := identity.run(made or {}, partial(_resumption, step, settled, self.warnings)):
                return job
            tables, self.warnings = tables | identity.tables, self.warnings + identity.warnings
        return tables
