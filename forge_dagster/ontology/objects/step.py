"""The second half of an object type or link: the objects that its records give now."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import version_table
from forge_dagster.core.tables import LAST_DECISION_NOTE, VALID_RANGE_NOTE, InferredSchema, States, TableState
from forge_dagster.core.wording import format_list
from forge_dagster.ontology.intervals import valid_at_sql
from forge_dagster.ontology.model import TypeModel, records_table, side_table
from forge_dagster.ontology.objects.claims import KeyResolver
from forge_dagster.ontology.objects.conflicts import CONFLICT_COLUMNS, HELD_COLUMNS, ConflictDetector
from forge_dagster.ontology.objects.resolution import WITHHELD_COLUMNS, ObjectResolver, claims_at_sql, instant_sql
from forge_dagster.ontology.published import instant_within, load_decisions, object_state_notes
from forge_dagster.ontology.records.step import is_aborted
from forge_dagster.ontology.type_decisions import TypeDecisions
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.distribution import (
    DistributedJob,
    PartitionSpec,
    combine_partitions,
    plan_job,
)
from forge_dagster.pipeline.step import SchemaContext, Step
from forge_dagster.pipeline.update import update_or_rebuild_all
from forge_dagster.sql import changes
from forge_dagster.sql.engine import empty_table_sql, locate_sql_errors
from forge_dagster.sql.writer import TableWriter, empty_state
from forge_dagster.store.records import active_decisions, epoch_microseconds, now

UNRESOLVED_COLUMNS = dict.fromkeys(("property", "record", "names"), "VARCHAR")
_CLAIMS = "claims"


@dataclass(frozen=True, kw_only=True)
class ObjectStep(Step):
    kind = "object"
    needs_own_tables = True

    model: TypeModel

    @property
    def helper(self) -> str:
        return records_table(self.model.name)

    @property
    def side_tables(self) -> dict[str, Mapping[str, str]]:
        model, side = self.model, self.model.side_table
        return {
            **({side("withheld"): WITHHELD_COLUMNS} if model.constraints else {}),
            **({side("held"): HELD_COLUMNS, side("conflicts"): CONFLICT_COLUMNS} if model.references else {}),
            **(
                {side("unresolved"): UNRESOLVED_COLUMNS}
                if any(prop.by_record for prop in model.stored_properties)
                else {}
            ),
        }

    @property
    def tables(self) -> tuple[str, ...]:
        return self.name, *self.side_tables

    @property
    def sampled_tables(self) -> list[str]:
        return [self.name, *(mapping.dataset for mapping in self.model.mappings.values())]

    @property
    def recipe(self) -> TypeModel:
        return self.model

    @property
    def code(self) -> dict[str, str]:
        mappings = {f"mapping {name}": origin.version for name, origin in self.model.mappings.items()}
        return {"type": self.model.fingerprint, **mappings}

    def infer_schemas(self, context: SchemaContext) -> dict[str, InferredSchema]:
        versions = {version_table(self.name, version.number): version.columns for version in self.model.versions}
        tables = {self.name: self.model.columns, **self.side_tables, **versions}
        return {table: InferredSchema(columns) for table, columns in tables.items()}

    def stage(self, context: BuildContext) -> StagedResult | DistributedJob:
        if is_aborted(context.states[self.helper]):
            # The check of the refused rows rejects this.
            tables = {self.name: self.model.columns, **self.side_tables}
            return StagedResult({table: empty_state(columns, None) for table, columns in tables.items()})
        with locate_sql_errors(self.location):
            build = _Build(self, context)
            staged = update_or_rebuild_all(context, self.inputs, build.update, build.rebuild)
        return staged if isinstance(staged, DistributedJob) else replace(staged, warnings=build.warnings)


def _following(model: TypeModel, context: BuildContext) -> KeyResolver:
    return KeyResolver(model, {table: context.rows_sql(table) for table in model.lookup_tables})


def _part(step: ObjectStep, moment: tuple[int, int], context: BuildContext) -> States:
    with locate_sql_errors(step.location):
        return _Build(step, context, moment).resolved(context.rows_sql(_CLAIMS))


def _finish(step: ObjectStep, moment: tuple[int, int], context: BuildContext, tables: States) -> StagedResult:
    with locate_sql_errors(step.location):
        build = _Build(step, context, moment)
        return StagedResult(build.finished(combine_partitions(context, tables)), warnings=build.warnings)


class _Build:
    def __init__(self, step: ObjectStep, context: BuildContext, moment: tuple[int, int] | None = None) -> None:
        """`moment` holds the instant and the last decision, on which all tasks of one build must agree."""
        self._step, self._context, self._engine, self._model = step, context, context.engine, step.model
        self._side = step.model.side_table
        self._following = _following(step.model, context)
        self._records = context.rows_sql(step.helper)
        self._claims = self._following.claims_sql(self._records)
        self._tables: dict[str, TableState] = {}
        if context.is_replay:
            moment = (
                instant_within(context.states[step.name].notes[VALID_RANGE_NOTE]),
                context.states[step.name].notes[LAST_DECISION_NOTE],
            )
        self._instant, seen = moment or (epoch_microseconds(now()), None)
        decisions = load_decisions(context.engine, context.store.ledger, step.model, seen)
        self._seen = max((each.id for each in decisions), default=0)
        self._decided = TypeDecisions(context.engine, self._following, decisions)
        self._decided.validate_edits(step.location)
        self.warnings = [
            f"Decision {each.id} is about {format_list(names)} in a withdrawn version, and has no effect on this one."
            for each in active_decisions(decisions)
            if (names := each.about.get("dormant"))
        ]

    def rebuild(self) -> States | DistributedJob:
        step, context, moment = self._step, self._context, (self._instant, self._seen)
        if not self._displaces:
            partition_spec = PartitionSpec(
                context.states[step.helper],
                "object",
                lambda context, rows: _following(step.model, context).claims_sql(rows),
            )
            if job := plan_job(
                context, {_CLAIMS: partition_spec}, partial(_part, step, moment), partial(_finish, step, moment)
            ):
                return job
        return self.finished(self.resolved(self._claims))

    @property
    def _displaces(self) -> bool:
        """Whether one object's reference can displace another's, so that all of them are compared."""
        return any(prop.one_to_one for prop in self._model.references)

    def resolved(self, claims: str) -> States:
        """`claims` holds all or none of an object's."""
        self._rewrite(self._contest(claims))
        resolution, rows = self._resolution(), claims_at_sql(claims, instant_sql(self._instant))
        self._rewrite(self._outcome(resolution, resolution.resolve_in_bulk_sql(self._engine, rows), rows))
        return self._tables

    def update(self) -> dict[str, TableState]:
        """An object is resolved again if its records, its references or a decision changed, or its time has come."""
        context, engine = self._context, self._engine
        context.require_small_changes([self._step.helper])
        touched = self._touched()
        if self._displaces:
            held = self._side("held")
            self._rewrite(self._contest(self._claims))
            old, new = context.states[held], self._tables[held]
            moved = changes.difference_sql(engine.scan(old), engine.scan(new), new.columns)
            touched.append(f"FROM ({self._claims}) WHERE object::TEXT IN (SELECT object FROM ({moved}))")
        is_link = self._model.is_link
        keys = ", ".join(
            f"{prop.value_column if is_link else 'object'} AS {ident(prop.name)}" for prop in self._model.key_properties
        )
        scope = engine.materialize(
            " UNION ".join(f"SELECT DISTINCT {keys}, object AS _forge_object FROM ({t})" for t in touched)
        )
        names = engine.create_view(f"SELECT _forge_object::TEXT AS object FROM {scope}")
        claims = (
            f"FROM {engine.materialize(f'FROM ({self._claims}) c SEMI JOIN {scope} s ON c.object = s._forge_object')}"
        )
        if not self._tables:
            self._replace(self._contest(claims), names)
        resolution, rows = self._resolution(), claims_at_sql(claims, instant_sql(self._instant))
        outcome = self._outcome(resolution, f"FROM {engine.materialize(resolution.resolve_sql(rows))}", rows)
        objects, name = outcome.pop(self._step.name), self._step.name
        self._tables[name] = TableWriter(engine, name).replace_keys(
            context.states[name], scope, self._model.keys, objects
        )
        self._replace(outcome, names)
        return self.finished(self._tables)

    def _touched(self) -> list[str]:
        """Queries for claims, whose objects may have changed."""
        context, own = self._context, self._step.helper
        notes = context.states[self._step.name].notes
        moved = [context.change_sql(own) if context.has_changed(own) else empty_table_sql(self._model.record_columns)]
        moved += self._redirected()
        touched = [self._following.claims_sql(rows) for rows in moved]
        if any(map(context.has_changed, self._model.lookup_tables)):
            then = KeyResolver(
                self._model, {table: context.previous_rows_sql(table) for table in self._model.lookup_tables}
            )
            touched += map(then.claims_sql, moved)
        since, until = notes[VALID_RANGE_NOTE]
        if (until is not None and until <= self._instant) or (since is not None and self._instant < since):
            before, after = (
                valid_at_sql(instant_sql(instant))
                for instant in (instant_within(notes[VALID_RANGE_NOTE]), self._instant)
            )
            touched.append(f"FROM ({self._claims}) WHERE ({before}) <> ({after})")
        decided = [
            each.about["object"] for each in self._decided.conflict_decisions if each.id > notes[LAST_DECISION_NOTE]
        ]
        # Edits are few, and one can begin, be undone or follow its target.
        if decided := sorted({*decided, *(edit.object for edit in self._decided.edits)}):
            touched.append(f"FROM ({self._claims}) WHERE object::TEXT IN {literal(decided)}")
        return touched

    def _redirected(self) -> Iterator[str]:
        """Queries for the rows that are about, or point to, a record or key that may now mean another object."""
        context, model = self._context, self._model

        def among(rows: str, column: str, table: str, changed: str) -> list[str]:
            moved = table in model.lookup_tables and context.has_changed(table)
            return (
                [f"FROM ({rows}) WHERE {column} IN (SELECT {changed} FROM ({context.change_sql(table)}))"]
                if moved
                else []
            )

        yield from among(self._records, model.key_properties[0].value_column, self._side("aliases"), "key")
        for prop in model.stored_properties:
            if prop.target:
                by_key = self._following.with_target_keys_sql(self._records)
                yield from among(by_key, prop.value_column, side_table("aliases", prop.target.name), "key")
            if prop.target and prop.by_record:
                yield from among(self._records, prop.target_record_column, records_table(prop.target.name), "record")

    def _contest(self, claims: str) -> dict[str, str]:
        if not self._model.references:
            return {}
        queries = ConflictDetector(
            self._engine, self._model, active_decisions(self._decided.conflict_decisions), self._decided.edit_queries
        ).detect(claims)
        return dict(zip((self._side("held"), self._side("conflicts")), queries, strict=True))

    def _resolution(self) -> ObjectResolver:
        held = self._tables.get(self._side("held"))
        return ObjectResolver(
            self._model, self._engine.scan(held) if held and held.rows else None, self._decided.edit_queries
        )

    def _outcome(self, resolution: ObjectResolver, resolved: str, rows: str) -> dict[str, str]:
        withheld = {self._side("withheld"): resolution.withheld_sql(resolved, rows)} if self._model.constraints else {}
        return {self._step.name: resolution.objects_sql(resolved), **withheld}

    def _rewrite(self, queries: Mapping[str, str]) -> None:
        for table, query in queries.items():
            self._tables[table] = TableWriter(self._engine, table).rewrite(query, self._context.states.get(table))

    def _replace(self, queries: Mapping[str, str], objects: str) -> None:
        for table, query in queries.items():
            writer = TableWriter(self._engine, table)
            self._tables[table] = writer.replace_keys(self._context.states[table], objects, ["object"], query)

    def finished(self, tables: States) -> dict[str, TableState]:
        self._tables = dict(tables)
        rows = claims_at_sql(self._following.with_target_keys_sql(self._records), instant_sql(self._instant))
        unresolved = " UNION ALL ".join(
            f"SELECT DISTINCT {literal(prop.name)} AS property, record, {prop.target_record_column} AS names FROM ({rows}) "
            f"WHERE {prop.target_record_column} IS NOT NULL AND {prop.value_column} IS NULL"
            for prop in self._model.stored_properties
            if prop.by_record
        )
        self._rewrite({self._side("unresolved"): unresolved} if unresolved else {})
        name = self._step.name
        parts = {table: self._context.states[table] for table in self._step.inputs}
        parts |= {table: self._tables[table] for table in self._step.side_tables}
        notes = object_state_notes(self._model, parts, self._valid(), self._seen)
        return {**self._tables, name: self._tables[name].with_notes(notes)}

    def _valid(self) -> tuple[int | None, int | None]:
        """The nearest instants before and after this one at which a row begins or ceases to hold."""
        instant = instant_sql(self._instant)
        bounds = ("valid_from", "valid_to")
        before = ", ".join(f"max(if({bound} <= {instant}, {bound}, NULL))" for bound in bounds)
        after = ", ".join(f"min(if({bound} > {instant}, {bound}, NULL))" for bound in bounds)
        edits = [f"SELECT since, NULL FROM ({edits})" for edits in self._decided.edit_queries.values()]
        rows = " UNION ALL ".join([f"SELECT valid_from, valid_to FROM ({self._records})", *edits])
        nearest = f"SELECT epoch_us(greatest({before})), epoch_us(least({after})) FROM ({rows})"
        [(since, until)] = self._engine.rows(nearest)
        return since, until
