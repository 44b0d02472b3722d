"""The step that resolves the records of a type into the objects that are valid now. It carries all of the checks.

An object depends only on its own claims and decisions. So an update finds the objects that may have changed and
resolves those again, and a distributed build partitions the claims by object. The exception is a one-to-one link,
where one object's reference can displace another's. Its conflicts are always detected over all claims.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import version_table
from forge_dagster.core.tables import (
    LAST_DECISION_NOTE,
    VALID_RANGE_NOTE,
    WEIGHT,
    DataFile,
    InferredSchema,
    States,
    TableState,
)
from forge_dagster.core.wording import format_list
from forge_dagster.ontology.intervals import valid_at_sql
from forge_dagster.ontology.model import TypeModel, records_table, side_table
from forge_dagster.ontology.objects.claims import KeyResolver
from forge_dagster.ontology.objects.conflicts import CONFLICT_COLUMNS, HELD_COLUMNS, ConflictDetector
from forge_dagster.ontology.objects.identity_table import with_identity_table
from forge_dagster.ontology.objects.resolution import (
    OBJECT_COLUMN,
    WITHHELD_COLUMNS,
    ObjectResolver,
    claims_at_sql,
    instant_sql,
)
from forge_dagster.ontology.objects.state import (
    ValidRange,
    instant_within,
    is_within,
    object_state_notes,
    range_after_change,
)
from forge_dagster.ontology.published import load_decisions
from forge_dagster.ontology.records.step import is_aborted
from forge_dagster.ontology.type_decisions import TypeDecisions, is_creation
from forge_dagster.ontology.writing import rewrite_table
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.distribution import DistributedJob, PartitionSpec, combine_partitions, plan_job
from forge_dagster.pipeline.step import SchemaContext, Step
from forge_dagster.pipeline.update import update_or_rebuild_all
from forge_dagster.sql import changes
from forge_dagster.sql.engine import empty_table_sql, locate_sql_errors
from forge_dagster.sql.writer import TableWriter, empty_state
from forge_dagster.store.records import active_decisions, epoch_microseconds, now

#: The columns of the table of references to records that do not exist. `names` is the id of the missing record.
UNRESOLVED_COLUMNS = {"property": TEXT, "record": TEXT, "names": TEXT}
#: In a distributed job, the name of the input with the claims.
_CLAIMS = "claims"
#: A full build of fewer claims than this resolves them as an update does. The long queries for resolving in bulk would
#: take more time to plan than they save.
MIN_BULK_CLAIMS = 20_000
#: From this many rows on, it pays for an update to find out whether it can skip a file of records.
MIN_ROWS_TO_PROBE = 100_000


@dataclass(frozen=True, kw_only=True)
class ObjectStep(Step):
    """Builds `objects.Type`, or `links.Name` for a many-to-many link."""

    kind = "object"
    needs_own_tables = True

    model: TypeModel
    #: What the type says about each property. It is no part of what is built.
    property_descriptions: Mapping[str, str]

    @property
    def helper(self) -> str:
        return records_table(self.model.name)

    @property
    def side_tables(self) -> dict[str, Mapping[str, str]]:
        """The private tables that it writes beside the objects, with their columns."""
        model = self.model
        tables: dict[str, Mapping[str, str]] = {}
        if model.constraints:
            tables[model.side_table("withheld")] = WITHHELD_COLUMNS
        if model.references:
            tables[model.side_table("held")] = HELD_COLUMNS
            tables[model.side_table("conflicts")] = CONFLICT_COLUMNS
        if any(prop.by_record for prop in model.stored_properties):
            tables[model.side_table("unresolved")] = UNRESOLVED_COLUMNS
        return tables

    @property
    def table_columns(self) -> dict[str, Mapping[str, str]]:
        """All tables that it writes, with their columns."""
        return {self.name: self.model.columns, **self.side_tables}

    @property
    def tables(self) -> tuple[str, ...]:
        return tuple(self.table_columns)

    @property
    def sampled_tables(self) -> list[str]:
        return [self.name, *(mapping.dataset for mapping in self.model.mappings.values())]

    @property
    def recipe(self) -> TypeModel:
        return self.model

    @property
    def code(self) -> dict[str, str]:
        mappings = {f"mapping {name}": mapping.version for name, mapping in self.model.mappings.items()}
        return {"type": self.model.fingerprint, **mappings}

    def infer_schemas(self, context: SchemaContext) -> dict[str, InferredSchema]:
        versions = {version_table(self.name, version.number): version.columns for version in self.model.versions}
        tables = {**self.table_columns, **versions}
        return {table: InferredSchema(columns) for table, columns in tables.items()}

    def stage(self, context: BuildContext) -> StagedResult | DistributedJob:
        if is_aborted(context.states[self.helper]):
            # The check of the refused rows is certain to reject the result, so these empty tables are never published.
            return StagedResult({table: empty_state(columns, None) for table, columns in self.table_columns.items()})
        with locate_sql_errors(self.location):
            builder = _ObjectBuilder(self, context)
            staged = update_or_rebuild_all(context, self.inputs, builder.update, builder.rebuild)
        return staged if isinstance(staged, DistributedJob) else replace(staged, warnings=builder.warnings)


class _AsOf(NamedTuple):
    """What a build depends on besides its inputs. All tasks of one build must agree on it."""

    #: The valid time, in microseconds since 1970.
    instant: int
    #: The id of the last decision to apply. None stands for all of them.
    last_decision: int | None


class _ObjectBuilder:
    """One build of an `ObjectStep`, or one task of it."""

    def __init__(self, step: ObjectStep, context: BuildContext, as_of: _AsOf | None = None) -> None:
        self._step = step
        self._context = context
        self._engine = context.engine
        self._model = step.model
        self._key_resolver = _key_resolver(step.model, context)
        self._records = context.rows_sql(step.helper)
        self._claims = self._key_resolver.claims_sql(self._records)
        #: The new states that have been written so far.
        self._tables: dict[str, TableState] = {}

        if context.is_replay:
            notes = context.states[step.name].notes
            as_of = _AsOf(instant_within(notes[VALID_RANGE_NOTE]), notes[LAST_DECISION_NOTE])
        elif as_of is None:
            as_of = _AsOf(epoch_microseconds(now()), last_decision=None)
        decisions = load_decisions(context.engine, context.store.ledger, step.model, as_of.last_decision)
        self._instant = as_of.instant
        self._last_decision = max((decision.id for decision in decisions), default=0)
        self._decisions = TypeDecisions(context.engine, self._key_resolver, decisions)
        self._decisions.validate_edits(step.location)
        self.warnings = [
            f"Decision {decision.id} is about {format_list(dormant)} in a withdrawn version, "
            "and has no effect on this one."
            for decision in active_decisions(decisions)
            if (dormant := decision.about.get("dormant"))
        ]

    @property
    def _has_one_to_one(self) -> bool:
        return any(prop.one_to_one for prop in self._model.references)

    def rebuild(self) -> States | DistributedJob:
        """Resolve every object."""
        if not self._has_one_to_one and (job := self._plan_job()):
            return job
        return self.finish(self.resolve_all(self._claims))

    def _plan_job(self) -> DistributedJob | None:
        step, context = self._step, self._context
        as_of = _AsOf(self._instant, self._last_decision)
        inputs = {_CLAIMS: PartitionSpec(context.states[step.helper], "object", partial(_claims_sql, step.model))}
        return plan_job(context, inputs, partial(_resolve_partition, step, as_of), partial(_finish_job, step, as_of))

    def resolve_all(self, claims: str) -> States:
        """Write the tables anew from these claims, which include either all or none of an object's."""
        engine = self._engine
        in_bulk = self._context.states[self._step.helper].rows >= MIN_BULK_CLAIMS
        if not in_bulk:
            claims = f"FROM {engine.materialize(claims)}"
        self._rewrite(self._conflict_queries(claims))
        resolver = self._resolver()
        valid_claims = claims_at_sql(claims, instant_sql(self._instant))
        if in_bulk:
            resolved = resolver.resolve_in_bulk_sql(engine, valid_claims)
        else:
            resolved = self._resolve_into_table(resolver, valid_claims)
        self._rewrite({self._step.name: resolver.objects_sql(resolved)})
        self._rewrite(self._withheld_queries(resolver, resolved, valid_claims))
        return self._tables

    def _resolve_into_table(self, resolver: ObjectResolver, valid_claims: str) -> str:
        """Resolve a small number of claims once, and return the query for the result."""
        resolved = resolver.resolve_sql(valid_claims)
        return f"FROM {self._engine.materialize(resolver.without_unused_winners_sql(resolved))}"

    def update(self) -> States:
        """Resolve the objects that may have changed, and replace their rows."""
        engine, name = self._engine, self._step.name
        self._context.require_small_changes([self._step.helper])
        touched = [*self._claims_with_changed_rows(), *self._claims_with_changed_time(), *self._claims_with_decisions()]
        if self._has_one_to_one:
            self._rewrite(self._conflict_queries(self._claims))
            touched.append(self._claims_with_changed_holds())

        scope = self._materialize_keys(touched)
        scope_as_text = engine.create_view(f"SELECT {OBJECT_COLUMN}::TEXT AS object FROM {scope}")
        candidates = self._key_resolver.claims_sql(engine.scan(self._records_in_files_of(scope)))
        claims_in_scope = f"FROM ({candidates}) c SEMI JOIN {scope} s ON c.object = s.{OBJECT_COLUMN}"
        claims = f"FROM {engine.materialize(claims_in_scope)}"
        if not self._has_one_to_one:
            self._replace_objects(self._conflict_queries(claims), scope_as_text)

        resolver = self._resolver()
        valid_claims = claims_at_sql(claims, instant_sql(self._instant))
        resolved = self._resolve_into_table(resolver, valid_claims)
        self._tables[name] = TableWriter(engine, name).replace_keys(
            self._context.states[name], scope, self._model.keys, resolver.objects_sql(resolved)
        )
        self._replace_objects(self._withheld_queries(resolver, resolved, valid_claims), scope_as_text)
        return self.finish(self._tables, self._valid_range_from_change())

    def _records_in_files_of(self, scope: str) -> TableState:
        """Return the state of the records without the large files that hold no claim of the objects in a table.

        An update moves the changed records to a new file, so the older ones often hold nothing more about their
        objects. Finding that out reads one column, and ends at the first claim.
        """
        engine, records = self._engine, self._context.states[self._step.helper]
        if any(prop.target for prop in self._model.key_properties):
            return records
        keys = self._key_resolver.keys_of_objects_sql(f"SELECT {OBJECT_COLUMN} FROM {scope}")
        has_key = f"{self._model.key_properties[0].value_column} IN ({keys})"

        def may_hold_claims(file: DataFile) -> bool:
            if file.rows < MIN_ROWS_TO_PROBE:
                return True
            return engine.exists(f"FROM ({engine.scan(replace(records, files=(file,)))}) WHERE {has_key}")

        return replace(records, files=tuple(filter(may_hold_claims, records.files)))

    def _claims_with_changed_rows(self) -> list[str]:
        """Return queries for the claims that are new or gone, or in which a key now names another object."""
        context, model, records = self._context, self._model, self._step.helper
        changed = context.change_sql(records) if context.has_changed(records) else empty_table_sql(model.record_columns)
        row_queries = [changed, *self._redirected_rows()]
        claims = [self._key_resolver.claims_sql(rows) for rows in row_queries]
        if any(map(context.has_changed, model.lookup_tables)):
            # The objects that these rows belonged to before have changed too.
            old_lookups = {table: context.previous_rows_sql(table) for table in model.lookup_tables}
            claims += [KeyResolver(model, old_lookups).claims_sql(rows) for rows in row_queries]
        return claims

    def _redirected_rows(self) -> Iterator[str]:
        """Yield queries for the rows of records that hold a key or a record's id whose lookup has changed."""
        context, model = self._context, self._model
        # Each is a query for rows, their column to look up, the lookup table, and the column to find it in.
        lookups = [(self._records, model.key_properties[0].value_column, model.side_table("aliases"), "key")]
        with_target_keys = self._key_resolver.with_target_keys_sql(self._records)
        for prop in model.stored_properties:
            if prop.target:
                lookups.append((with_target_keys, prop.value_column, side_table("aliases", prop.target.name), "key"))
            if prop.target and prop.by_record:
                lookups.append((self._records, prop.target_record_column, records_table(prop.target.name), "record"))
        for rows, column, table, lookup_column in lookups:
            if table in model.lookup_tables and context.has_changed(table):
                yield f"FROM ({rows}) WHERE {column} IN (SELECT {lookup_column} FROM ({context.change_sql(table)}))"

    def _claims_with_changed_time(self) -> Iterator[str]:
        """Yield a query for the claims that have begun or ceased to be valid since the last build, if any have."""
        valid_range = self._context.states[self._step.name].notes[VALID_RANGE_NOTE]
        if not is_within(self._instant, valid_range):
            was_valid = valid_at_sql(instant_sql(instant_within(valid_range)))
            is_valid = valid_at_sql(instant_sql(self._instant))
            yield f"FROM ({self._claims}) WHERE ({was_valid}) <> ({is_valid})"

    def _claims_with_decisions(self) -> Iterator[str]:
        """Yield a query for the claims of objects with a newly decided conflict, or with any edit or removal at all.

        An edit can begin, be undone, or follow its target into a merge. Edits are few, so all of them are redone.
        """
        last_applied = self._context.states[self._step.name].notes[LAST_DECISION_NOTE]
        keys = {
            decision.about["object"] for decision in self._decisions.conflict_decisions if decision.id > last_applied
        }
        # A created object is a record, whose change shows by itself.
        actions = self._decisions.actions
        keys.update(self._decisions.objects[action.id] for action in actions if not is_creation(action))
        if keys:
            yield f"FROM ({self._claims}) WHERE object::TEXT IN {literal(sorted(keys))}"

    def _claims_with_changed_holds(self) -> str:
        """Return the query for the claims of objects whose held references differ from those of the last build."""
        table = self._model.side_table("held")
        old, new = self._context.states[table], self._tables[table]
        difference = changes.difference_sql(self._engine.scan(old), self._engine.scan(new), new.columns)
        return f"FROM ({self._claims}) WHERE object::TEXT IN (SELECT object FROM ({difference}))"

    def _materialize_keys(self, claim_queries: list[str]) -> str:
        """Return the name of a table with the key properties and `OBJECT_COLUMN` of the objects of these claims."""
        if self._model.is_link:
            keys = ", ".join(f"{prop.value_column} AS {ident(prop.name)}" for prop in self._model.key_properties)
        else:
            keys = f"object AS {ident(self._model.keys[0])}"
        queries = [f"SELECT DISTINCT {keys}, object AS {OBJECT_COLUMN} FROM ({claims})" for claims in claim_queries]
        return self._engine.materialize(" UNION ".join(queries))

    def _conflict_queries(self, claims: str) -> dict[str, str]:
        """Return the query for each of the two tables of conflicts, if the type has them."""
        model = self._model
        if not model.references:
            return {}
        decided = active_decisions(self._decisions.conflict_decisions)
        overrides = self._decisions.edit_queries, self._decisions.removals_sql
        held, conflicts = ConflictDetector(self._engine, model, decided, *overrides).detect(claims)
        return {model.side_table("held"): held, model.side_table("conflicts"): conflicts}

    def _withheld_queries(self, resolver: ObjectResolver, resolved: str, claims: str) -> dict[str, str]:
        """Return the query for the table of withheld objects, if the type has one."""
        if not self._model.constraints:
            return {}
        return {self._model.side_table("withheld"): resolver.withheld_sql(resolved, claims)}

    def _resolver(self) -> ObjectResolver:
        """Return a resolver for this build. The table of held references must have been written."""
        held = self._tables.get(self._model.side_table("held"))
        held_sql = self._engine.scan(held) if held and held.rows else None
        return ObjectResolver(self._model, held_sql, self._decisions.edit_queries, self._decisions.removals_sql)

    def _rewrite(self, queries: Mapping[str, str]) -> None:
        for table, query in queries.items():
            columns, previous = self._step.table_columns[table], self._context.states.get(table)
            self._tables[table] = rewrite_table(self._engine, table, columns, query, previous)

    def _replace_objects(self, queries: Mapping[str, str], objects: str) -> None:
        """In each side table, replace the rows of the listed objects by the result of its query."""
        for table, query in queries.items():
            writer = TableWriter(self._engine, table)
            self._tables[table] = writer.replace_keys(self._context.states[table], objects, ["object"], query)

    def finish(self, tables: States, valid_range: ValidRange | None = None) -> States:
        """Add the table of unresolved references, and the notes of the objects' state. Return all tables."""
        step = self._step
        self._tables = dict(tables)
        if unresolved := self._unresolved_sql():
            self._rewrite({self._model.side_table("unresolved"): unresolved})
        pinned = {table: self._context.states[table] for table in step.inputs}
        pinned |= {table: self._tables[table] for table in step.side_tables}
        notes = object_state_notes(self._model, pinned, valid_range or self._valid_range(), self._last_decision)
        objects = with_identity_table(self._context, self._model, self._tables[step.name].with_notes(notes))
        return {**self._tables, step.name: objects}

    def _unresolved_sql(self) -> str:
        """Return the query for valid references to records that do not exist, or "" if no mapping uses `keyed_by`."""
        rows = claims_at_sql(self._key_resolver.with_target_keys_sql(self._records), instant_sql(self._instant))
        return " UNION ALL ".join(
            f"SELECT DISTINCT {literal(prop.name)} AS property, record, {prop.target_record_column} AS names "
            f"FROM ({rows}) WHERE {prop.target_record_column} IS NOT NULL AND {prop.value_column} IS NULL"
            for prop in self._model.stored_properties
            if prop.by_record
        )

    def _valid_range(self) -> ValidRange:
        """Return the nearest instants before and after the build's own at which a row or an edit begins or ends."""
        overrides = filter(None, [*self._decisions.edit_queries.values(), self._decisions.removals_sql])
        edit_starts = [f"SELECT since, NULL FROM ({query})" for query in overrides]
        return self._range_in(" UNION ALL ".join([f"SELECT valid_from, valid_to FROM ({self._records})", *edit_starts]))

    def _valid_range_from_change(self) -> ValidRange | None:
        """Return the same as `_valid_range` without reading all records, or None if their change does not tell."""
        context, records = self._context, self._step.helper
        notes = context.states[self._step.name].notes
        if self._last_decision or notes[LAST_DECISION_NOTE] or not is_within(self._instant, notes[VALID_RANGE_NOTE]):
            return None
        if not context.has_changed(records):
            return list(notes[VALID_RANGE_NOTE])
        added, removed = (self._range_in(f"FROM ({context.change_sql(records)}) WHERE {WEIGHT} {s} 0") for s in "><")
        return range_after_change(notes[VALID_RANGE_NOTE], added, removed)

    def _range_in(self, rows: str) -> ValidRange:
        """Return the nearest `valid_from` or `valid_to` of some rows on either side of the build's instant."""
        instant = instant_sql(self._instant)
        bounds = ("valid_from", "valid_to")
        before = ", ".join(f"max(if({bound} <= {instant}, {bound}, NULL))" for bound in bounds)
        after = ", ".join(f"min(if({bound} > {instant}, {bound}, NULL))" for bound in bounds)
        [nearest] = self._engine.rows(f"SELECT epoch_us(greatest({before})), epoch_us(least({after})) FROM ({rows})")
        return nearest


def _key_resolver(model: TypeModel, context: BuildContext) -> KeyResolver:
    return KeyResolver(model, {table: context.rows_sql(table) for table in model.lookup_tables})


# The stages of a distributed build. They run in other processes, so each makes a builder of its own.


def _claims_sql(model: TypeModel, context: BuildContext, records: str) -> str:
    return _key_resolver(model, context).claims_sql(records)


def _resolve_partition(step: ObjectStep, as_of: _AsOf, context: BuildContext) -> States:
    with locate_sql_errors(step.location):
        return _ObjectBuilder(step, context, as_of).resolve_all(context.rows_sql(_CLAIMS))


def _finish_job(step: ObjectStep, as_of: _AsOf, context: BuildContext, tables: States) -> StagedResult:
    with locate_sql_errors(step.location):
        builder = _ObjectBuilder(step, context, as_of)
        return StagedResult(builder.finish(combine_partitions(context, tables)), warnings=builder.warnings)
