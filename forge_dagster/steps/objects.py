"""The second half of an object type or link: the objects that its records give now."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from forge_dagster.engine import changes
from forge_dagster.engine.session import empty, placed
from forge_dagster.engine.writer import Writer, blank
from forge_dagster.errors import listed
from forge_dagster.ontology.claims import Claims
from forge_dagster.ontology.conflicts import CONFLICT_COLUMNS, HELD_COLUMNS, Contest
from forge_dagster.ontology.decided import Decided
from forge_dagster.ontology.intervals import holds
from forge_dagster.ontology.model import Model, records_table, side_table
from forge_dagster.ontology.published import notes_of, present_decisions, within
from forge_dagster.ontology.resolution import WITHHELD_COLUMNS, Resolution, holding, instant_sql
from forge_dagster.quoting import ident, literal
from forge_dagster.steps.base import Look, Step
from forge_dagster.steps.division import Cut, States
from forge_dagster.steps.records import is_behind
from forge_dagster.steps.work import Staged, Work
from forge_dagster.store.records import in_force, microseconds, now
from forge_dagster.tables import DECIDED, VALID, Shape, TableState, version_table

UNRESOLVED_COLUMNS = dict.fromkeys(("property", "record", "names"), "VARCHAR")
_CLAIMS = "claims"


@dataclass(frozen=True, kw_only=True)
class ObjectStep(Step):
    kind = "object"

    model: Model

    @property
    def helper(self) -> str:
        return records_table(self.model.name)

    @property
    def side_tables(self) -> dict[str, Mapping[str, str]]:
        model, side = self.model, self.model.side_table
        return {
            **({side("withheld"): WITHHELD_COLUMNS} if model.constraints else {}),
            **({side("held"): HELD_COLUMNS, side("conflicts"): CONFLICT_COLUMNS} if model.references else {}),
            **({side("unresolved"): UNRESOLVED_COLUMNS} if any(slot.by_record for slot in model.stored) else {}),
        }

    @property
    def tables(self) -> tuple[str, ...]:
        return self.name, *self.side_tables

    @property
    def recipe(self) -> Model:
        return self.model

    @property
    def code(self) -> dict[str, str]:
        mappings = {f"mapping {name}": origin.version for name, origin in self.model.mappings.items()}
        return {"type": self.model.fingerprint, **mappings}

    def shapes(self, look: Look) -> dict[str, Shape]:
        versions = {version_table(self.name, version.number): version.columns for version in self.model.versions}
        tables = {self.name: self.model.columns, **self.side_tables, **versions}
        return {table: Shape(columns) for table, columns in tables.items()}

    def stage(self, work: Work) -> Staged:
        if is_behind(work.states[self.helper]):
            # The check of the refused rows rejects this.
            tables = {self.name: self.model.columns, **self.side_tables}
            return Staged({table: blank(columns, None) for table, columns in tables.items()})
        with placed(self.place):
            build = _Build(self, work)
            return replace(
                work.update_or_rebuild_all(self.inputs, build.update, build.rebuild), warnings=build.warnings
            )


def _following(model: Model, work: Work) -> Claims:
    return Claims(model, {table: work.rows(table) for table in model.lookups})


def _part(step: ObjectStep, moment: tuple[int, int], work: Work) -> States:
    with placed(step.place):
        return _Build(step, work, moment).resolved(work.rows(_CLAIMS))


def _finish(step: ObjectStep, moment: tuple[int, int], work: Work, tables: States) -> Staged:
    with placed(step.place):
        build = _Build(step, work, moment)
        return Staged(build.finished(work.settled(tables)), warnings=build.warnings)


class _Build:
    def __init__(self, step: ObjectStep, work: Work, moment: tuple[int, int] | None = None) -> None:
        """`moment` holds the instant and the last decision, on which all tasks of one build must agree."""
        self._step, self._work, self._engine, self._model = step, work, work.engine, step.model
        self._side = step.model.side_table
        self._following = _following(step.model, work)
        self._records = work.rows(step.helper)
        self._claims = self._following.of(self._records)
        self._tables: dict[str, TableState] = {}
        if work.replays:
            moment = within(work.states[step.name].notes[VALID]), work.states[step.name].notes[DECIDED]
        self._instant, seen = moment or (microseconds(now()), None)
        decisions = present_decisions(work.engine, work.store.ledger, step.model, seen)
        self._seen = max((each.id for each in decisions), default=0)
        self._decided = Decided(work.engine, self._following, decisions)
        self._decided.refuse_misfits(step.place)
        self.warnings = [
            f"Decision {each.id} is about {listed(names)} in a withdrawn version, and has no effect on this one."
            for each in in_force(decisions)
            if (names := each.about.get("dormant"))
        ]

    def rebuild(self) -> dict[str, TableState]:
        step, work, moment = self._step, self._work, (self._instant, self._seen)
        if not self._displaces:
            cut = Cut(work.states[step.helper], "object", lambda work, rows: _following(step.model, work).of(rows))
            work.divide({_CLAIMS: cut}, partial(_part, step, moment), partial(_finish, step, moment))
        return self.finished(self.resolved(self._claims))

    @property
    def _displaces(self) -> bool:
        """Whether one object's reference can displace another's, so that all of them are compared."""
        return any(slot.one_to_one for slot in self._model.references)

    def resolved(self, claims: str) -> States:
        """`claims` holds all or none of an object's."""
        self._rewrite(self._contest(claims))
        resolution, rows = self._resolution(), holding(claims, instant_sql(self._instant))
        self._rewrite(self._outcome(resolution, resolution.resolved_in_bulk(self._engine, rows), rows))
        return self._tables

    def update(self) -> dict[str, TableState]:
        """An object is resolved again if its records, its references or a decision changed, or its time has come."""
        work, engine = self._work, self._engine
        work.require_small_changes([self._step.helper])
        touched = self._touched()
        if self._displaces:
            held = self._side("held")
            self._rewrite(self._contest(self._claims))
            old, new = work.states[held], self._tables[held]
            moved = changes.difference(engine.scan(old), engine.scan(new), new.columns)
            touched.append(f"FROM ({self._claims}) WHERE object::TEXT IN (SELECT object FROM ({moved}))")
        is_link = self._model.is_link
        keys = ", ".join(
            f"{slot.value if is_link else 'object'} AS {ident(slot.name)}" for slot in self._model.key_slots
        )
        scope = engine.table(
            " UNION ".join(f"SELECT DISTINCT {keys}, object AS _forge_object FROM ({t})" for t in touched)
        )
        names = engine.view(f"SELECT _forge_object::TEXT AS object FROM {scope}")
        claims = f"FROM {engine.table(f'FROM ({self._claims}) c SEMI JOIN {scope} s ON c.object = s._forge_object')}"
        if not self._tables:
            self._replace(self._contest(claims), names)
        resolution, rows = self._resolution(), holding(claims, instant_sql(self._instant))
        outcome = self._outcome(resolution, f"FROM {engine.table(resolution.resolved(rows))}", rows)
        objects, name = outcome.pop(self._step.name), self._step.name
        self._tables[name] = Writer(engine, name).replace_keys(work.states[name], scope, self._model.keys, objects)
        self._replace(outcome, names)
        return self.finished(self._tables)

    def _touched(self) -> list[str]:
        """Queries for claims, whose objects may have changed."""
        work, own = self._work, self._step.helper
        notes = work.states[self._step.name].notes
        moved = [work.change(own) if work.has_moved(own) else empty(self._model.record_columns)]
        moved += self._redirected()
        touched = [self._following.of(rows) for rows in moved]
        if any(map(work.has_moved, self._model.lookups)):
            then = Claims(self._model, {table: work.old_rows(table) for table in self._model.lookups})
            touched += map(then.of, moved)
        since, until = notes[VALID]
        if (until is not None and until <= self._instant) or (since is not None and self._instant < since):
            before, after = (holds(instant_sql(instant)) for instant in (within(notes[VALID]), self._instant))
            touched.append(f"FROM ({self._claims}) WHERE ({before}) <> ({after})")
        decided = [each.about["object"] for each in self._decided.rulings if each.id > notes[DECIDED]]
        # Edits are few, and one can begin, be undone or follow its target.
        if decided := sorted({*decided, *(edit.object for edit in self._decided.edits)}):
            touched.append(f"FROM ({self._claims}) WHERE object::TEXT IN {literal(decided)}")
        return touched

    def _redirected(self) -> Iterator[str]:
        """Queries for the rows that are about, or point to, a record or key that may now mean another object."""
        work, model = self._work, self._model

        def among(rows: str, column: str, table: str, changed: str) -> list[str]:
            moved = table in model.lookups and work.has_moved(table)
            return [f"FROM ({rows}) WHERE {column} IN (SELECT {changed} FROM ({work.change(table)}))"] if moved else []

        yield from among(self._records, model.key_slots[0].value, self._side("aliases"), "key")
        for slot in model.stored:
            if slot.target:
                by_key = self._following.by_key(self._records)
                yield from among(by_key, slot.value, side_table("aliases", slot.target.name), "key")
            if slot.target and slot.by_record:
                yield from among(self._records, slot.target_record, records_table(slot.target.name), "record")

    def _contest(self, claims: str) -> dict[str, str]:
        if not self._model.references:
            return {}
        queries = Contest(self._engine, self._model, in_force(self._decided.rulings), self._decided.edited).settle(
            claims
        )
        return dict(zip((self._side("held"), self._side("conflicts")), queries, strict=True))

    def _resolution(self) -> Resolution:
        held = self._tables.get(self._side("held"))
        return Resolution(self._model, self._engine.scan(held) if held and held.rows else None, self._decided.edited)

    def _outcome(self, resolution: Resolution, resolved: str, rows: str) -> dict[str, str]:
        withheld = {self._side("withheld"): resolution.withheld(resolved, rows)} if self._model.constraints else {}
        return {self._step.name: resolution.objects(resolved), **withheld}

    def _rewrite(self, queries: Mapping[str, str]) -> None:
        for table, query in queries.items():
            self._tables[table] = Writer(self._engine, table).rewrite(query, self._work.states.get(table))

    def _replace(self, queries: Mapping[str, str], objects: str) -> None:
        for table, query in queries.items():
            writer = Writer(self._engine, table)
            self._tables[table] = writer.replace_keys(self._work.states[table], objects, ["object"], query)

    def finished(self, tables: States) -> dict[str, TableState]:
        self._tables = dict(tables)
        rows = holding(self._following.by_key(self._records), instant_sql(self._instant))
        unresolved = " UNION ALL ".join(
            f"SELECT DISTINCT {literal(slot.name)} AS property, record, {slot.target_record} AS names FROM ({rows}) "
            f"WHERE {slot.target_record} IS NOT NULL AND {slot.value} IS NULL"
            for slot in self._model.stored
            if slot.by_record
        )
        self._rewrite({self._side("unresolved"): unresolved} if unresolved else {})
        name = self._step.name
        parts = {table: self._work.states[table] for table in self._step.inputs}
        parts |= {table: self._tables[table] for table in self._step.side_tables}
        notes = notes_of(self._model, parts, self._valid(), self._seen)
        return {**self._tables, name: self._tables[name].noting(notes)}

    def _valid(self) -> tuple[int | None, int | None]:
        """The nearest instants before and after this one at which a row begins or ceases to hold."""
        instant = instant_sql(self._instant)
        bounds = ("valid_from", "valid_to")
        before = ", ".join(f"max(if({bound} <= {instant}, {bound}, NULL))" for bound in bounds)
        after = ", ".join(f"min(if({bound} > {instant}, {bound}, NULL))" for bound in bounds)
        edits = [f"SELECT since, NULL FROM ({edits})" for edits in self._decided.edited.values()]
        rows = " UNION ALL ".join([f"SELECT valid_from, valid_to FROM ({self._records})", *edits])
        nearest = f"SELECT epoch_us(greatest({before})), epoch_us(least({after})) FROM ({rows})"
        [(since, until)] = self._engine.rows(nearest)
        return since, until
