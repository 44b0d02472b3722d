"""The step that maps the rows of datasets to a type's records, adds those that actions create, and runs matching.

It reads no other type, so types can refer to each other without a cycle in the graph. Its tables are private, and
readers reach them only through the state of the `ObjectStep` that follows.

Arrivals and the last accepted values of refused records exist nowhere else. So even a full build starts from the
previous records.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.digest import digest
from forge_dagster.core.errors import Diagnostics, ErrorCode, Location, NotIncrementalError
from forge_dagster.core.quoting import idents, literal
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import LAST_DECISION_NOTE, InferredSchema, States, TableState
from forge_dagster.ontology.creations import created_records_sql, creations_in_force, is_created_sql
from forge_dagster.ontology.matching.builder import CompiledIdentity, IdentityBuilder
from forge_dagster.ontology.model import CompiledMapping, TypeModel
from forge_dagster.ontology.published import PublishedType, is_object_state, load_decisions
from forge_dagster.ontology.records.mapping_changes import MappingChanges, cast_to_columns_sql, mapping_digests
from forge_dagster.ontology.records.mapping_queries import MappingQueries
from forge_dagster.ontology.records.parsed_mapping import ParsedMapping
from forge_dagster.ontology.records.reconciliation import FAULT_COLUMNS, RecordReconciler
from forge_dagster.ontology.records.suppression import without_erased_records
from forge_dagster.ontology.type_decisions import is_creation
from forge_dagster.ontology.versions.migration_check import MigrationCheck
from forge_dagster.ontology.writing import rewrite_table
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.distribution import DistributedJob, Finish, PartitionSpec, combine_partitions, plan_job
from forge_dagster.pipeline.landing_file import LandingFile
from forge_dagster.pipeline.step import SchemaContext, Step
from forge_dagster.pipeline.update import update_or_rebuild_all
from forge_dagster.sql import changes
from forge_dagster.sql.engine import Engine, SqlError, empty_table_sql, locate_sql_errors
from forge_dagster.sql.writer import TableWriter, empty_state
from forge_dagster.store.records import Decision

# The notes of a state of records.
#: The `MappingDigests` that its rows were computed with.
_DIGESTS_NOTE = "recipes"
#: The versions from which its rows have been migrated.
_MIGRATIONS_NOTE = "migrations"
#: Present if an abort has kept the rows as they were.
_ABORTED_NOTE = "behind"

#: From this many rows on, it pays for an update to find out whether it can do without reading a dataset's values.
MIN_ROWS_TO_COUNT_FIRST = 100_000

#: In a distributed job, the name of the input with the stored records.
_PREVIOUS_RECORDS = "records before"


@dataclass(frozen=True, kw_only=True)
class RecordStep(Step):
    """Builds `records.Type`, the table of refused values, and the tables of matching."""

    kind = "records"
    activity = "mapping"
    needs_own_tables = True

    model: TypeModel
    mappings: tuple[ParsedMapping, ...]
    #: Where the type's last migration is declared, if it has any.
    migration: Location | None = None
    identity: CompiledIdentity | None = None

    @property
    def refused_table(self) -> str:
        return self.model.side_table("refused")

    @property
    def tables(self) -> tuple[str, ...]:
        matching_tables = self.identity.tables if self.identity else ()
        return self.name, self.refused_table, *matching_tables

    @property
    def helper_for(self) -> str:
        return self.model.table

    @property
    def code(self) -> dict[str, str]:
        """Of the type it covers only what decides about single rows, so a new rule or `resolve` rebuilds no record."""
        model = self.model
        limits = [
            (prop.model_dump(include={"kind", "unit", "bounds", "pattern"}), sorted(prop.values or ()))
            for prop in model.stored_properties
        ]
        return {
            "type": digest(model.keys, model.record_columns, limits, self.aborting_mappings, _migrated_versions(model)),
            **{f"mapping {name}": mapping.version for name, mapping in model.mappings.items()},
            **(self.identity.code if self.identity else {}),
        }

    @property
    def aborting_mappings(self) -> list[str]:
        return [mapping.name for mapping in self.mappings if mapping.aborts]

    @property
    def error_location(self) -> Location:
        """Where to report a failure of its SQL: at the mapping if there is only one, and otherwise at the type."""
        return self.mappings[0].spec.at() if len(self.mappings) == 1 else self.location

    def can_run_beside_others(self, pending: Sequence[LandingFile]) -> bool:
        """Fuzzy matching clusters in Python's memory, and Splink looks for its tables in all of DuckDB's catalogs."""
        return not (self.identity and self.identity.spec.match)

    def infer_schemas(self, context: SchemaContext) -> dict[str, InferredSchema]:
        self._validate_inputs(context.engine, context.schemas, context.diagnostics)
        for mapping in self.mappings:
            version = self.model.at_version(mapping.pinned) if mapping.pinned else self.model
            _warn_of_lists(context.engine, version, mapping, context.schemas[mapping.reads], context.diagnostics)
        return {}

    def stage(self, context: BuildContext) -> StagedResult | DistributedJob:
        # The columns of some inputs are known only now that they are built.
        diagnostics = Diagnostics()
        schemas = {table: InferredSchema(context.states[table].columns) for table in self.inputs}
        self._validate_inputs(context.engine, schemas, diagnostics)
        diagnostics.raise_if_errors()
        with locate_sql_errors(self.error_location):
            builder = _RecordBuilder(self, context)
            staged = update_or_rebuild_all(context, self.inputs, builder.update, builder.rebuild)
        return staged if isinstance(staged, DistributedJob) else replace(staged, warnings=builder.warnings)

    def _validate_inputs(self, engine: Engine, schemas: Mapping[str, InferredSchema], diagnostics: Diagnostics) -> None:
        for mapping in self.mappings:
            _validate_mapping(engine, mapping, schemas[mapping.reads], diagnostics)
        if self.identity and (crosswalk := self.identity.crosswalk):
            for column in ("left_record", "right_record"):
                with diagnostics.collect():
                    schemas[crosswalk].require_column(column, crosswalk, self.identity.spec.at("crosswalk"))


def is_aborted(records: TableState) -> bool:
    """Return whether these records are out of date, because a mapping with `on_invalid: abort` refused a row."""
    return _ABORTED_NOTE in records.notes


def _validate_mapping(engine: Engine, mapping: ParsedMapping, schema: InferredSchema, diagnostics: Diagnostics) -> None:
    """Report the columns that a mapping names and its dataset lacks, and SQL that does not run on the dataset."""
    for column in mapping.spec.key:
        with diagnostics.collect():
            schema.require_column(column, mapping.reads, mapping.spec.at("key"))
    for field in (*mapping.metadata_fields.values(), *mapping.fields.values()):
        with diagnostics.collect():
            for column in field.spec.columns:
                schema.require_column(column, mapping.reads, field.location)
                if field.spec.timezone and schema.columns.get(find_name(column, schema.columns) or "") == INSTANT:
                    diagnostics.warn(
                        f'timezone has no effect, since "{column}" is an instant already.',
                        field.location,
                        "Declare the column as timestamp, or give the source read.timezone.",
                        code=ErrorCode.INVALID_SETTING,
                        fields={"mapping": mapping.name, "column": column, "setting": "timezone"},
                    )
            if field.expression:
                field.expression.validate_against(engine, mapping.reads, schema)


def _warn_of_lists(
    engine: Engine, model: TypeModel, mapping: ParsedMapping, schema: InferredSchema, diagnostics: Diagnostics
) -> None:
    """Warn where a list goes into a text without `many`, which takes it for the one value "[a, b]"."""
    for name, field in mapping.fields.items():
        prop = model.get_property(name)
        if prop.many or not prop.property_type.is_free_text or schema.guessed or not schema.columns:
            continue
        if field.expression:
            try:
                [(_, type_), *_] = engine.describe(
                    f"SELECT {field.expression.sql} FROM ({empty_table_sql(schema.columns)})"
                )
            except SqlError:
                # `_validate_mapping` has reported it, or the column is not known yet.
                continue
        else:
            type_ = schema.columns.get(find_name(field.spec.columns[0], schema.columns) or "", "")
        if type_.endswith("[]"):
            diagnostics.warn(
                f"This gives a list, which {name} stores as one text.",
                field.location,
                f"Give {name} many: true, or join the values with array_to_string.",
                code=ErrorCode.INVALID_SETTING,
                fields={"mapping": mapping.name, "property": name},
            )


def _migrated_versions(model: TypeModel) -> list[int]:
    """Return the versions from which a migration starts."""
    return [version.number for version in model.earlier if version.migrates]


class _RecordBuilder:
    """One build of a `RecordStep`, or one task of it."""

    def __init__(self, step: RecordStep, context: BuildContext) -> None:
        self._step = step
        self._context = context
        self._engine = context.engine
        self._model = step.model
        self._records_writer = TableWriter(context.engine, step.name)
        self._refused_writer = TableWriter(context.engine, step.refused_table)
        self._old_records = context.states.get(step.name)
        self._old_refused = context.states.get(step.refused_table)
        self._queries = [
            MappingQueries(context.engine, step.model, mapping, context.states[mapping.dataset].columns)
            for mapping in step.model.mappings.values()
        ]
        self._digests = mapping_digests(step.model, step.mappings)
        self._published = self._find_published()
        self._migration = self._find_due_migration()
        until = self._old_records.notes[LAST_DECISION_NOTE] if context.is_replay and self._old_records else None
        ledger = context.store.ledger
        # Both kinds are read up to the same id, so that none slips in between.
        until = ledger.last_decision_id() if until is None else until
        #: People's decisions about matches.
        self._decisions = ledger.decisions(step.name, until)
        #: The actions that create objects, and their undos.
        self._creations: list[Decision] = []
        if any(map(is_creation, ledger.decisions(step.model.table, until))):
            self._creations = list(filter(is_creation, load_decisions(context.engine, ledger, step.model, until)))
        self.warnings: list[str] = []

    def _find_published(self) -> PublishedType | None:
        state = self._context.states.get(self._model.table)
        if state and is_object_state(state):
            return PublishedType(self._engine, self._context.store.ledger, state)
        return None

    def _find_due_migration(self) -> MigrationCheck | None:
        """Return the check to run if a migration lies between the published version and the current one."""
        location, published = self._step.migration, self._published
        if location and published and max(_migrated_versions(self._model), default=0) >= published.model.number:
            return MigrationCheck(self._context, self._model, published, location)
        return None

    def update(self) -> States | DistributedJob:
        """Map and reconcile all rows of those records of which any row has changed."""
        context, engine = self._context, self._engine
        old_records, old_refused = self._old_records, self._old_refused
        assert old_records is not None
        assert old_refused is not None
        if self._migration:
            raise NotIncrementalError("a migration")
        if is_aborted(old_records):
            raise NotIncrementalError("the abort before it")
        if not old_records.rows and self._step.identity:
            raise NotIncrementalError("its first records")
        context.require_small_changes(mapping.reads for mapping in self._step.mappings)

        changed = [queries for queries in self._queries if context.has_changed(queries.mapping.dataset)]
        if not changed:
            return self.finish(old_records, old_refused, engine.materialize(empty_table_sql({"record": TEXT})))
        record_ids, checked_rows = [], []
        for queries in changed:
            keys = engine.materialize(queries.record_counts_sql(context.change_sql(queries.mapping.dataset)))
            record_ids.append(queries.record_ids_sql(keys))
            checked_rows.append(queries.checked_rows_sql(self._input_of_touched_sql(queries, keys)))

        touched = engine.materialize(" UNION ALL ".join(record_ids))
        # A first build writes each mapping's records to a file of their own, which this filter lets DuckDB skip.
        names = [queries.mapping.name for queries in changed]
        of_changed_mappings = f"FROM ({engine.scan(old_records, positions=True)}) WHERE mapping IN {literal(names)}"
        old_rows = engine.materialize(f"FROM ({of_changed_mappings}) SEMI JOIN {touched} USING (record)")
        previous = f"SELECT {idents(old_records.columns)} FROM {old_rows}"
        reconciler = RecordReconciler(engine, self._model, context.started_at, previous)
        rows, faults = reconciler.reconcile(" UNION ALL ".join(checked_rows))
        new_rows = f"SELECT {idents(self._model.record_columns)} FROM ({rows})"
        change = changes.difference_sql(previous, new_rows, old_records.columns)
        return self.finish(
            self._records_writer.apply_change(old_records, change, among=f"FROM {old_rows}"),
            self._refused_writer.replace_keys(old_refused, touched, ["record"], faults),
            touched,
        )

    def _input_of_touched_sql(self, queries: MappingQueries, keys: str) -> str:
        """Return the query for all rows of a mapping's dataset that belong to the records in the table `keys`.

        Where each record has one row, the change has added all of them. Counting shows that from the key columns alone.
        """
        context, dataset = self._context, queries.mapping.dataset
        rows = queries.rows_of_records_sql(context.rows_sql(dataset), keys)
        if context.states[dataset].rows < MIN_ROWS_TO_COUNT_FIRST:
            return rows
        added = changes.added_rows_sql(context.change_sql(dataset))
        return added if self._engine.count(added) == self._engine.count(rows) else rows

    def rebuild(self) -> States | DistributedJob:
        """Map and reconcile every record."""
        previous = self._records_to_start_from()
        if previous is self._old_records and not self._migration and (job := self._plan_job()):
            return job
        tables = self.map_all(previous if previous and previous.rows else None)
        return self.finish(tables[self._step.name], tables[self._step.refused_table], touched=None)

    def _records_to_start_from(self) -> TableState | None:
        """Return the step's last records, or around a migration those that the published objects were made from."""
        old_records, published = self._old_records, self._published
        if published is None:
            return old_records
        # The records may have gone through a migration while an abort kept the objects in the old version.
        is_ahead = old_records and old_records.notes.get(_MIGRATIONS_NOTE) != _migrated_versions(published.model)
        return published.records if is_ahead or self._migration else old_records

    def _plan_job(self) -> DistributedJob | None:
        """Partition the datasets and the stored records by record id, so that each task has whole records."""
        step = self._step
        inputs = {
            _input_name(mapping): PartitionSpec(self._context.states[mapping.dataset], mapping.record_id_sql)
            for mapping in self._model.mappings.values()
        }
        if self._old_records:
            inputs[_PREVIOUS_RECORDS] = PartitionSpec(self._old_records, "record")
        return plan_job(self._context, inputs, partial(_map_partition, step), partial(_finish_mapping, step))

    def map_all(self, previous: TableState | None) -> States:
        """Write the records and the refused values. In a task of a distributed job, do so for its partition."""
        records = empty_state(self._model.record_columns, self._old_records)
        if previous is None:
            reconciler = RecordReconciler(self._engine, self._model, self._context.started_at, previous=None)
            to_reconcile = []
            for queries in self._queries:
                records, remaining = self._write_simple_records(records, queries)
                to_reconcile += remaining
        else:
            reconciler = self._reconciler_for(previous, records.columns)
            to_reconcile = [queries.checked_rows_sql(self._input_sql(queries.mapping)) for queries in self._queries]

        faults = empty_table_sql(FAULT_COLUMNS)
        if to_reconcile:
            rows, faults = reconciler.reconcile(" UNION ALL ".join(to_reconcile))
            records = self._records_writer.append(records, rows)
        if self._migration:
            self.warnings += self._migration.compare_with_mappings(self._engine.scan(records))
        refused_table = self._step.refused_table
        return {
            self._step.name: self._records_writer.reuse_if_unchanged(records, self._old_records),
            refused_table: rewrite_table(self._engine, refused_table, FAULT_COLUMNS, faults, self._old_refused),
        }

    def _reconciler_for(self, previous: TableState, columns: Mapping[str, str]) -> RecordReconciler:
        """Return a reconciler for stored records, which other code may have written with other columns."""
        if self._migration:
            stored = self._migration.migrated_records_sql
        else:
            rows = self._context.partitions.get(_PREVIOUS_RECORDS) or self._engine.scan(previous)
            stored = cast_to_columns_sql(rows, previous.columns, columns)
        changed = MappingChanges(previous.notes[_DIGESTS_NOTE], self._digests, migrated=self._migration is not None)
        return RecordReconciler(self._engine, self._model, self._context.started_at, stored, changed)

    def _input_sql(self, mapping: CompiledMapping) -> str:
        return self._context.partitions.get(_input_name(mapping)) or self._context.rows_sql(mapping.dataset)

    def _write_simple_records(self, records: TableState, queries: MappingQueries) -> tuple[TableState, list[str]]:
        """In a first build, append the records that have a single valid row, since they need no reconciling.

        Return the new state, and queries for the checked rows of all other records.
        """
        engine, context = self._engine, self._context
        rows = self._input_sql(queries.mapping)
        total = engine.count(rows) if context.partitions else context.states[queries.mapping.dataset].rows
        repeated_keys = engine.materialize(f"{queries.record_counts_sql(rows)} HAVING count(*) > 1")
        repeated_count = engine.value(f"SELECT coalesce(sum(copies), 0) FROM {repeated_keys}")

        remaining = []
        single_rows = rows
        if repeated_count:
            single_rows = queries.rows_of_records_sql(rows, repeated_keys, "ANTI")
            remaining.append(queries.checked_rows_sql(queries.rows_of_records_sql(rows, repeated_keys)))
        accepted = f"SELECT *, {literal(context.started_at)} AS arrived FROM ({queries.accepted_rows_sql(single_rows)})"
        grown = self._records_writer.append(records, accepted, only=[*queries.filled_columns, "arrived"])
        # The counts tell whether any row was refused, which saves a second scan in the usual case.
        if grown.rows - records.rows < total - repeated_count:
            remaining.append(queries.checked_rows_sql(single_rows, faulty_only=True))
        return grown, remaining

    def finish(
        self, records: TableState, refused: TableState, touched: str | None, already_built: States | None = None
    ) -> States | DistributedJob:
        """Run matching on the new records, and return all tables of the step.

        `touched` names a table of the records that have changed, or is None after a full build. `already_built` holds
        what earlier stages of a distributed job have made.
        """
        step, store = self._step, self._context.store
        records = without_erased_records(self._engine, store, step.model.table, self._records_writer, records, touched)
        refused = without_erased_records(self._engine, store, step.model.table, self._refused_writer, refused, touched)
        last_decision = {LAST_DECISION_NOTE: max((each.id for each in (*self._decisions, *self._creations)), default=0)}
        if self._must_abort(refused):
            # The records stay as they were, or the references of other types would follow the new ones.
            kept = self._old_records or empty_state(records.columns, None)
            notes = {**kept.notes, **last_decision, _ABORTED_NOTE: True}
            return {step.name: kept.with_notes(notes), step.refused_table: refused}

        if self._creations:
            records, touched = self._with_created_records(records, touched)
        notes = {_DIGESTS_NOTE: self._digests, _MIGRATIONS_NOTE: _migrated_versions(self._model), **last_decision}
        tables = {step.name: records.with_notes(notes), step.refused_table: refused}
        if step.identity:
            new_keys = self._migration.new_keys_sql if self._migration else None
            identity = IdentityBuilder(step.identity, self._context, records, touched, self._decisions, new_keys)
            mapped = {step.name: records, step.refused_table: refused}
            if job := identity.run(already_built or {}, partial(_resume_later, step, mapped, self.warnings)):
                return job
            tables |= identity.tables
            self.warnings = self.warnings + identity.warnings
        return tables

    def _with_created_records(self, records: TableState, touched: str | None) -> tuple[TableState, str | None]:
        """Return the records with just those that actions have created, and the table of those that have changed."""
        engine = self._engine
        stored = engine.materialize(f"FROM ({engine.scan(records, positions=True)}) WHERE {is_created_sql()}")
        wanted = created_records_sql(self._model, creations_in_force(self._creations))
        old, new = (f"SELECT {idents(records.columns)} FROM ({rows})" for rows in (f"FROM {stored}", wanted))
        change = engine.materialize(changes.difference_sql(old, new, records.columns))
        records = self._records_writer.apply_change(records, f"FROM {change}", among=f"FROM {stored}")
        if touched is None:
            return self._records_writer.reuse_if_unchanged(records, self._old_records), None
        return records, engine.materialize(f"SELECT record FROM {touched} UNION SELECT record FROM {change}")

    def _must_abort(self, refused: TableState) -> bool:
        aborting = self._step.aborting_mappings
        if not aborting:
            return False
        return self._engine.exists(f"FROM ({self._engine.scan(refused)}) WHERE mapping IN {literal(aborting)}")


# The stages of a distributed build. They run in other processes, so each makes a builder of its own.


def _input_name(mapping: CompiledMapping) -> str:
    """Name a job's input after the mapping, since one dataset may feed several mappings, each by another key."""
    return f"mapping {mapping.name}"


def _map_partition(step: RecordStep, context: BuildContext) -> States:
    with locate_sql_errors(step.error_location):
        stored_rows = context.partitions.get(_PREVIOUS_RECORDS)
        has_previous = stored_rows and context.engine.exists(stored_rows)
        return _RecordBuilder(step, context).map_all(context.states[step.name] if has_previous else None)


def _finish_mapping(step: RecordStep, context: BuildContext, tables: States) -> StagedResult | DistributedJob:
    return _resume(step, {}, [], context, combine_partitions(context, tables))


def _resume_later(step: RecordStep, mapped: States, warnings: Sequence[str], matching_tables: States) -> Finish:
    """Return the `finish` for a job of matching, which takes up the build again with all tables made so far."""
    return partial(_resume, step, {**mapped, **matching_tables}, warnings)


def _resume(
    step: RecordStep, earlier_tables: States, warnings: Sequence[str], context: BuildContext, new_tables: States
) -> StagedResult | DistributedJob:
    """Go on with a build whose records are written, given the tables of earlier stages and of the last one."""
    tables = {**earlier_tables, **new_tables}
    with locate_sql_errors(step.error_location):
        builder = _RecordBuilder(step, context)
        builder.warnings += warnings
        result = builder.finish(tables[step.name], tables[step.refused_table], touched=None, already_built=tables)
    return result if isinstance(result, DistributedJob) else StagedResult(result, warnings=builder.warnings)
