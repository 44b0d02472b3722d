"""The first half of an object type or link: its mappings' rows, converted and checked, and its identity.

It depends on no other type, so types can refer to each other. Nobody reads its tables but through the second half.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from forge_dagster.datatypes import INSTANT, TEXT
from forge_dagster.digest import digest
from forge_dagster.engine import changes
from forge_dagster.engine.session import Engine, empty, placed
from forge_dagster.engine.writer import Writer, blank
from forge_dagster.errors import Findings, Place
from forge_dagster.incremental.relation import NotIncrementalError
from forge_dagster.ontology.mapped import MappedRows
from forge_dagster.ontology.mapper import Mapper
from forge_dagster.ontology.model import Model, Origin
from forge_dagster.ontology.published import Published, is_resolved
from forge_dagster.ontology.records import FAULT_COLUMNS, Settling
from forge_dagster.ontology.revision import Revision, in_columns, recipes
from forge_dagster.quoting import idents, literal
from forge_dagster.steps.base import Look, Step
from forge_dagster.steps.division import Cut, Finish, States
from forge_dagster.steps.identity import Identifying, IdentityBuild
from forge_dagster.steps.migration import Migrating
from forge_dagster.steps.work import Staged, Work
from forge_dagster.tables import DECIDED, Shape, TableState, find_name

_BEFORE = "records before"
_CHECKED = {"kind", "unit", "bounds", "pattern"}


@dataclass(frozen=True, kw_only=True)
class RecordStep(Step):
    """`migration` is the place of the type's last one."""

    kind = "records"

    model: Model
    mappers: tuple[Mapper, ...]
    migration: Place | None = None
    identity: Identifying | None = None

    @property
    def tables(self) -> tuple[str, ...]:
        return self.name, self.model.side_table("refused"), *(self.identity.tables if self.identity else ())

    @property
    def serves(self) -> str:
        return self.model.table

    @property
    def code(self) -> dict[str, str]:
        checked = [(slot.model_dump(include=_CHECKED), sorted(slot.values or ())) for slot in self.model.stored]
        mappings = {f"mapping {name}": origin.version for name, origin in self.model.mappings.items()}
        own = digest(self.model.keys, self.model.record_columns, checked, self.aborting, _migrations(self.model))
        return {"type": own, **mappings, **(self.identity.code if self.identity else {})}

    @property
    def aborting(self) -> list[str]:
        return [mapper.name for mapper in self.mappers if mapper.spec.on_invalid == "abort"]

    def shapes(self, look: Look) -> dict[str, Shape]:
        for mapper in self.mappers:
            _bind(look.engine, mapper, look.shapes[mapper.reads], look.findings)
        self._bind_crosswalk(look.shapes, look.findings)
        return {}

    def _bind_crosswalk(self, shapes: Mapping[str, Shape], findings: Findings) -> None:
        if self.identity and (table := self.identity.crosswalk):
            for column in ("left_record", "right_record"):
                with findings.gathering():
                    shapes[table].require(column, table, self.identity.spec.at("crosswalk"))

    def stage(self, work: Work) -> Staged:
        findings = Findings()
        for mapper in self.mappers:
            _bind(work.engine, mapper, Shape(work.states[mapper.reads].columns), findings)
        self._bind_crosswalk({table: Shape(work.states[table].columns) for table in self.inputs}, findings)
        findings.raise_errors()
        with placed(self.blamed):
            build = _Build(self, work)
            return replace(
                work.update_or_rebuild_all(self.inputs, build.update, build.rebuild), warnings=build.warnings
            )

    @property
    def blamed(self) -> Place:
        return self.mappers[0].spec.at() if len(self.mappers) == 1 else self.place


def is_behind(records: TableState) -> bool:
    """Whether a refused row of an aborting mapping has kept these records from following their inputs."""
    return "behind" in records.notes


def _bind(engine: Engine, mapper: Mapper, shape: Shape, findings: Findings) -> None:
    for column in mapper.spec.key:
        with findings.gathering():
            shape.require(column, mapper.reads, mapper.spec.at("key"))
    for supply in (*mapper.about.values(), *mapper.supplies.values()):
        place, feed = supply.place, supply.feed
        with findings.gathering():
            for column in feed.columns:
                shape.require(column, mapper.reads, place)
                if feed.timezone and shape.columns.get(find_name(column, shape.columns) or "") == INSTANT:
                    what = f'timezone has no effect, since "{column}" is an instant already.'
                    findings.warn(what, place, "Declare the column as timestamp, or give the source read.timezone.")
            if supply.expression:
                supply.expression.check(engine, mapper.reads, shape)


def _migrations(model: Model) -> list[int]:
    return [version.number for version in model.earlier if version.migrates]


def _published(step: RecordStep, work: Work) -> Published | None:
    state = work.states.get(step.model.table)
    return Published(work.engine, work.store.ledger, state) if state and is_resolved(state) else None


def _migrating(step: RecordStep, work: Work) -> Migrating | None:
    published = _published(step, work) if step.migration else None
    if step.migration and published and max(_migrations(step.model), default=0) >= published.model.number:
        return Migrating(work, step.model, published, step.migration)
    return None


def _share_of(origin: Origin) -> str:
    """One dataset may feed several mappings, each by another key."""
    return f"mapping {origin.name}"


def _part(step: RecordStep, work: Work) -> States:
    with placed(step.blamed):
        before = work.shares.get(_BEFORE)
        build = _Build(step, work)
        return build.mapped(work.states[step.name] if before and work.engine.exists(before) else None)


def _finish(step: RecordStep, work: Work, tables: States) -> Staged:
    return _resume(step, {}, [], work, work.settled(tables))


def _resume(step: RecordStep, made: States, warnings: Sequence[str], work: Work, tables: States) -> Staged:
    """With the records and whatever else earlier tasks have made."""
    with placed(step.blamed):
        build, made = _Build(step, work), {**made, **tables}
        build.warnings += warnings
        return Staged(build.result(made[step.name], made[step.tables[1]], None, made), warnings=build.warnings)


def _resumption(step: RecordStep, made: States, warnings: Sequence[str], more: States) -> Finish:
    return partial(_resume, step, {**made, **more}, warnings)


class _Build:
    def __init__(self, step: RecordStep, work: Work) -> None:
        self._step, self._work, self._engine, self._model = step, work, work.engine, step.model
        self._records, self._refused = (Writer(work.engine, table) for table in step.tables[:2])
        self._old_records, self._old_refused = (work.states.get(table) for table in step.tables[:2])
        self._mapped = [
            MappedRows(work.engine, step.model, origin, work.states[origin.dataset].columns)
            for origin in step.model.mappings.values()
        ]
        self._migrating = _migrating(step, work)
        seen = self._old_records.notes[DECIDED] if work.replays and self._old_records else None
        self._decisions = work.store.ledger.decisions(step.name, seen)
        self.warnings: list[str] = []
        self._recipes = recipes(step.model, step.mappers)
        self._settling = partial(Settling, work.engine, step.model, work.arrival)

    def update(self) -> dict[str, TableState]:
        """Every row of a record is settled again if one of them has changed."""
        work, engine, previous, refused = self._work, self._engine, self._old_records, self._old_refused
        assert previous is not None
        assert refused is not None
        if self._migrating:
            raise NotIncrementalError("a migration")
        if is_behind(previous):
            raise NotIncrementalError("the abort before it")
        if not previous.rows and self._step.identity:
            raise NotIncrementalError("its first records")
        work.require_small_changes(each.reads for each in self._step.mappers)
        moved = [each for each in self._mapped if work.has_moved(each.origin.dataset)]
        if not moved:
            return self.result(previous, refused, engine.table(empty({"record": TEXT})))
        changed = {each: engine.table(each.records_in(work.change(each.origin.dataset))) for each in moved}
        touched = engine.table(" UNION ALL ".join(each.names_of(records) for each, records in changed.items()))
        old = engine.table(f"FROM ({engine.scan(previous, positions=True)}) SEMI JOIN {touched} USING (record)")
        before = f"SELECT {idents(previous.columns)} FROM {old}"
        judged = (each.judged(each.rows_of(work.rows(each.origin.dataset), changed[each])) for each in moved)
        rows, faults = self._settling(before).settle(" UNION ALL ".join(judged))
        change = changes.difference(before, self._in_order(rows), previous.columns)
        return self.result(
            self._records.patch(previous, change, among=f"FROM {old}"),
            self._refused.replace_keys(refused, touched, ["record"], faults),
            touched,
        )

    def rebuild(self) -> dict[str, TableState]:
        step, work, previous = self._step, self._work, self._old_records
        if published := _published(step, work):
            # The records may have gone through a migration that an abort has kept the objects from.
            is_ahead = previous and previous.notes.get("migrations") != _migrations(published.model)
            previous = published.records if is_ahead or self._migrating else previous
        if previous is self._old_records and not self._migrating:
            origins = self._model.mappings.values()
            cuts = {_share_of(origin): Cut(work.states[origin.dataset], origin.record) for origin in origins}
            cuts |= {_BEFORE: Cut(previous, "record")} if previous else {}
            work.divide(cuts, partial(_part, step), partial(_finish, step))
        tables = self.mapped(previous if previous and previous.rows else None)
        return self.result(tables[step.name], tables[step.tables[1]], None)

    def mapped(self, previous: TableState | None) -> States:
        """The records and the refused rows. In a part of a divided build, the shares stand in for the tables."""
        migrating, state = self._migrating, blank(self._model.record_columns, self._old_records)
        if previous is None:
            settling, judged = self._settling(None), []
            for each in self._mapped:
                state, rest = self._first_rows(state, each)
                judged += rest
        else:
            rows = self._work.shares.get(_BEFORE) or self._engine.scan(previous)
            before = in_columns(rows, previous.columns, state.columns)
            revision = Revision(previous.notes["recipes"], self._recipes, migrated=migrating is not None)
            settling = self._settling(migrating.records if migrating else before, revision)
            judged = [each.judged(self._rows(each.origin)) for each in self._mapped]
        faults = empty(FAULT_COLUMNS)
        if judged:
            rows, faults = settling.settle(" UNION ALL ".join(judged))
            state = self._records.append(state, rows)
        if migrating:
            self.warnings += migrating.compare(self._engine.scan(state))
        states = self._records.settle(state, self._old_records), self._refused.rewrite(faults, self._old_refused)
        return dict(zip(self._step.tables, states, strict=False))

    def _rows(self, origin: Origin) -> str:
        return self._work.shares.get(_share_of(origin)) or self._work.rows(origin.dataset)

    def _first_rows(self, state: TableState, mapped: MappedRows) -> tuple[TableState, list[str]]:
        """A new record with one sound row needs no settling, so it goes straight to a file. The others are left."""
        engine, work, rows = self._engine, self._work, self._rows(mapped.origin)
        total = engine.count(rows) if work.shares else work.states[mapped.origin.dataset].rows
        several = engine.table(f"{mapped.records_in(rows)} HAVING count(*) > 1")
        crowded = engine.value(f"SELECT coalesce(sum(copies), 0) FROM {several}")
        single = mapped.rows_of(rows, several, "ANTI") if crowded else rows
        accepted = f"SELECT *, {literal(self._work.arrival)} AS arrived FROM ({mapped.accepted(single)})"
        grown = self._records.append(state, accepted, only=[*mapped.filled, "arrived"])
        rest = [mapped.judged(mapped.rows_of(rows, several))] if crowded else []
        if grown.rows - state.rows < total - crowded:
            rest.append(mapped.judged(single, faulty_only=True))
        return grown, rest

    def _in_order(self, rows: str) -> str:
        return f"SELECT {idents(self._model.record_columns)} FROM ({rows})"

    def result(
        self, records: TableState, refused: TableState, touched: str | None, made: States | None = None
    ) -> dict[str, TableState]:
        """Before an abort the records stay as they were, or other types would follow them."""
        step, decided = self._step, {DECIDED: max((each.id for each in self._decisions), default=0)}
        aborts = f"FROM ({self._engine.scan(refused)}) WHERE mapping IN {literal(step.aborting)}"
        if step.aborting and self._engine.exists(aborts):
            kept = self._old_records or blank(records.columns, None)
            return {step.name: kept.noting({**kept.notes, **decided, "behind": True}), step.tables[1]: refused}
        tables = {
            step.name: records.noting({"recipes": self._recipes, "migrations": _migrations(self._model), **decided}),
            step.tables[1]: refused,
        }
        if step.identity:
            rekeyed = self._migrating.keys if self._migrating else None
            identity = IdentityBuild(step.identity, self._work, records, touched, self._decisions, rekeyed)
            settled = {step.name: records, step.tables[1]: refused}
            identity.run(made or {}, partial(_resumption, step, settled, self.warnings))
            tables, self.warnings = tables | identity.tables, self.warnings + identity.warnings
        return tables
