"""The part of a type's first step that tells which of its records are one object."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from forge_dagster.core.datatypes import INSTANT
from forge_dagster.core.digest import digest
from forge_dagster.core.tables import LAST_DECISION_NOTE, States, TableState
from forge_dagster.core.wording import format_list
from forge_dagster.ontology.matching.edges import (
    EDGE_COLUMNS,
    IGNORED_COLUMNS,
    crosswalk_edges,
    decided_pairs_sql,
    shared_key_edges,
)
from forge_dagster.ontology.matching.features import compared_fields, features_sql
from forge_dagster.ontology.matching.matcher import Matcher, MatchModel
from forge_dagster.ontology.matching.reclustering import IdentitySnapshot, Reclusterer
from forge_dagster.ontology.matching.reports import MERGE_COLUMNS, MatchReports
from forge_dagster.ontology.matching.spec import Identity, Match, Weights
from forge_dagster.ontology.model import TypeModel, records_table
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.pipeline.distribution import (
    DistributedJob,
    Finish,
    PartitionSpec,
    plan_job,
)
from forge_dagster.sql import changes
from forge_dagster.sql.engine import empty_table_sql, locate_sql_errors
from forge_dagster.sql.writer import TableWriter, empty_state, stored_columns
from forge_dagster.store.records import Decision

#: A model is outgrown by this many times the records that it was made for.
OUTGROWN = 2
_PAIRS = "pairs"


@dataclass(frozen=True)
class CompiledIdentity:
    """`crosswalk` is a dataset's name, and `weights` come from the type's file, if it has one."""

    model: TypeModel
    spec: Identity
    crosswalk: str | None
    weights: Weights | None

    @property
    def tables(self) -> tuple[str, ...]:
        side = self.model.side_table
        fuzzy = (side("model"), side("reviews")) if self.spec.match else ()
        return side("features"), side("edges"), side("aliases"), side("merges"), side("doubts"), *fuzzy

    @property
    def model_digest(self) -> str:
        """What a model is made from. The thresholds are not, so changing them keeps it."""
        match = self.spec.match and self.spec.match.model_dump(exclude={"link_above", "never_below"})
        return digest(match, self.weights and self.weights.model_dump())

    @property
    def code(self) -> dict[str, str]:
        weights = {"match model": digest(self.weights.model_dump())} if self.weights else {}
        return {"identity": digest(self.spec.model_dump(exclude={"crosswalk"}), self.crosswalk), **weights}


class IdentityBuilder:
    """`records` is the new state of the records. `touched` names a table of those that changed, or is None for all.

    `rekeyed` is a query for each `old` key with its `new` one, where a migration changes them.
    """

    def __init__(
        self,
        plan: CompiledIdentity,
        context: BuildContext,
        records: TableState,
        touched: str | None,
        decisions: list[Decision],
        rekeyed: str | None = None,
    ) -> None:
        self._rekeyed = rekeyed
        self._plan, self._context, self._engine, self._decisions = plan, context, context.engine, decisions
        self._side, self._match = plan.model.side_table, plan.spec.match
        self._records, self._touched = context.engine.scan(records), touched
        self._fields = compared_fields(self._match) if self._match else []
        self.tables: dict[str, TableState] = {}
        self.warnings: list[str] = []

    def run(self, made: States, resumption: Callable[[States], Finish]) -> DistributedJob | None:
        """Scoring may be divided. `resumption` then leads here again, with the tables so far and the scores `made`."""
        engine, side, plan = self._engine, self._side, self._plan
        self.tables = {table: made[table] for table in (side("features"), side("model")) if table in made}
        changed = None if self.tables else self._update_features()
        features = engine.scan(self.tables[side("features")])
        scores = []
        if self._match:
            scored = self._scores(self._match, features, changed, made, resumption)
            if isinstance(scored, DistributedJob):
                return scored
            scores.append(scored)
        doubts = self._update_edges(features, changed, scores)
        edges = engine.scan(self.tables[side("edges")])
        before = IdentitySnapshot(*self._before())
        regrouping = Reclusterer(engine, features, edges, before, self._decisions, self._match, self._seeds(features))
        aliases, merging = regrouping.recluster()
        if self._touched:
            self._replace(side("aliases"), regrouping.scope, "key", f"FROM {aliases}")
        else:
            self._rewrite(side("aliases"), f"FROM {aliases}")
        objects = engine.materialize(IdentitySnapshot(features, engine.scan(self.tables[side("aliases")])).objects_sql)
        reports = MatchReports(plan.model.name, self._match, self._fields, features, edges, objects, self._decisions)
        model = self.tables[side("model")].version if self._match else None
        events = reports.events_sql(merging, regrouping.splits_sql(aliases), model, self._context.started_at)
        self._log(engine.materialize(events))
        self._rewrite(
            side("doubts"),
            " UNION ALL ".join([empty_table_sql(IGNORED_COLUMNS), *doubts, reports.ignored_decisions_sql()]),
        )
        if self._match:
            self._rewrite(side("reviews"), reports.reviews_sql())
        return None

    def _log(self, events: str) -> None:
        """The notes count each kind of event so far."""
        table = self._side("merges")
        log = self._context.states.get(table) or replace(
            empty_state(MERGE_COLUMNS, None), notes={"merge": 0, "split": 0}
        )
        if counts := dict(self._engine.rows(f"SELECT event, count(*) FROM {events} GROUP BY ALL")):
            writer, totals = TableWriter(self._engine, table), {k: n + counts.get(k, 0) for k, n in log.notes.items()}
            log = replace(writer.compact(writer.append(log, f"FROM {events}")), notes=totals)
        self.tables[table] = log

    def _rewrite(self, table: str, query: str) -> None:
        self.tables[table] = TableWriter(self._engine, table).rewrite(query, self._context.states.get(table))

    def _replace(self, table: str, keys: str, column: str, query: str) -> None:
        self.tables[table] = TableWriter(self._engine, table).replace_keys(
            self._context.states[table], keys, [column], query
        )

    def _change(self, table: str) -> str:
        """What this build has patched."""
        old, new = self._context.states[table], self.tables[table]
        return (
            empty_table_sql(new.columns)
            if old.version == new.version
            else changes.between_states(self._engine, old, [new], new)
        )

    def _before(self) -> tuple[str, str]:
        """The records and aliases of the last build. A migration carries their keys."""
        features, aliases = (self._context.states.get(self._side(what)) for what in ("features", "aliases"))
        key = self._plan.model.key_properties[0].type
        if features and aliases and self._rekeyed:
            keys = self._engine.materialize(self._rekeyed)
            own = f"JOIN {keys} k ON k.old::TEXT = key::TEXT"
            named = f"{own} JOIN {keys} o ON o.old::TEXT = object::TEXT"
            return (
                f"SELECT f.* REPLACE (k.new AS key) FROM ({self._engine.scan(features)}) f {own}",
                f"SELECT a.* REPLACE (k.new AS key, o.new AS object) FROM ({self._engine.scan(aliases)}) a {named}",
            )
        if features and aliases and features.columns["key"] == key:
            return self._engine.scan(features), self._engine.scan(aliases)
        columns = {"key": key, "object": key, "given": "BOOLEAN", "since": INSTANT}
        return empty_table_sql(self.tables[self._side("features")].columns), empty_table_sql(columns)

    def _update_features(self) -> str | None:
        """Returns a table of the records whose features changed, or None for all."""
        table, touched = self._side("features"), self._touched
        records = f"FROM ({self._records}) SEMI JOIN {touched} USING (record)" if touched else self._records
        features = features_sql(self._plan.model, records, self._fields)
        if not touched:
            self._rewrite(table, features)
            return None
        self._replace(table, touched, "record", features)
        return self._engine.materialize(f"SELECT DISTINCT record FROM ({self._change(table)})")

    def _update_edges(self, features: str, changed: str | None, scores: list[str]) -> list[str]:
        """Fixed keys are cheap to compare anew. Scores are not, so only changed records get new ones."""
        engine, plan, table = self._engine, self._plan, self._side("edges")
        slots = [prop for prop in plan.model.stored_properties if prop.name in plan.spec.keys]
        found = [shared_key_edges(self._records, plan.model.key_properties[0], slots, plan.spec.max_shared)]
        found += [crosswalk_edges(self._context.rows_sql(plan.crosswalk), features)] if plan.crosswalk else []
        parts = [empty_table_sql(EDGE_COLUMNS), *(edges for edges, _ in found), *scores]
        edges = " UNION ALL ".join(f"FROM ({part})" for part in parts)
        if changed is None:
            self._rewrite(table, edges)
        else:
            previous, names = self._context.states[table], f"(SELECT record FROM {changed})"
            redone = f"method <> 'score' OR left_record IN {names} OR right_record IN {names}"
            old = engine.materialize(f"FROM ({engine.scan(previous, positions=True)}) WHERE {redone}")
            change = changes.difference_sql(f"SELECT {', '.join(EDGE_COLUMNS)} FROM {old}", edges, EDGE_COLUMNS)
            self.tables[table] = TableWriter(engine, table).apply_change(previous, change, among=f"FROM {old}")
        return [doubts for _, doubts in found]

    def _scores(
        self, match: Match, features: str, changed: str | None, made: States, resumption: Callable[[States], Finish]
    ) -> str | DistributedJob:
        engine, plan, table = self._engine, self._plan, self._side("model")
        matcher, frozen = (
            Matcher(engine, plan.model.name, match, features),
            made.get(table) or self._context.states.get(table),
        )
        # A model that was made for no records at all is none yet.
        if (
            frozen
            and frozen.notes["basis"] == plan.model_digest
            and (frozen.notes["mappings"] or not matcher.record_count)
        ):
            model = load_match_model(frozen, engine.materialize(engine.scan(frozen)))
        else:
            self._context.progress(f"making the match model of {plan.model.name}")
            model = matcher.model_from_weights(plan.weights) if plan.weights else matcher.train()
            frozen = self._frozen(model, matcher.mappings, frozen)
        self.tables[table] = frozen.with_notes(
            {**frozen.notes, "match": match.model_dump(mode="json", exclude_defaults=True)}
        )
        self._warn(matcher, model, frozen.notes)
        self._context.progress(f"matching {plan.model.name}")
        if (scores := self._side("scores")) in made:
            return engine.scan(made[scores])
        pairs, most = matcher.pairs_to_score(model, changed), self._context.rows_per_task
        if most and changed is None and engine.count(f"FROM {pairs}") > most:
            partition_spec = PartitionSpec(TableWriter(engine, scores).rewrite(f"FROM {pairs}", None))
            if job := plan_job(
                self._context, {_PAIRS: partition_spec}, partial(_scored, plan, self.tables), resumption(self.tables)
            ):
                return job
        return matcher.score_edges(model, pairs)

    def _frozen(self, model: MatchModel, mappings: list[str], previous: TableState | None) -> TableState:
        """Its content version is the model's, so the entry of each run that uses it names the model."""
        frequencies = f"FROM {model.frequencies}"
        state = empty_state(stored_columns(self._engine.describe(frequencies)), previous)
        state = TableWriter(self._engine, self._side("model")).append(state, frequencies)
        counts = self._engine.value(f"SELECT bit_xor(md5_number(concat_ws(' ', of, value, records))) {frequencies}")
        weights = model.weights.model_dump(mode="json")
        notes = {
            "basis": self._plan.model_digest,
            "weights": weights,
            "shortfall": model.shortfall,
            "mappings": mappings,
        }
        return replace(state, version=digest(weights, counts)[:12], notes=notes)

    def _warn(self, matcher: Matcher, model: MatchModel, notes: Mapping[str, Any]) -> None:
        retrain, made_for = f"forge match train {self._plan.model.name}", model.weights.records
        if model.shortfall:
            self.warnings.append(f"Matching uses default weights: {model.shortfall}. Once that changes, run {retrain}.")
        if matcher.record_count and matcher.empty_fields:
            self.warnings.append(
                f"No record has a value for {format_list(matcher.empty_fields)}, so it counts for nothing."
            )
        if silent := [name for name in self._plan.model.mappings if name not in matcher.mappings]:
            self.warnings.append(f"There are no records from {format_list(silent)} to match.")
        cause = ""
        if matcher.record_count > max(OUTGROWN * made_for, 100):
            cause = f"it was made for {made_for:,} records and there are {matcher.record_count:,}"
        elif (unseen := [name for name in matcher.mappings if name not in notes["mappings"]]) and not model.shortfall:
            cause = f"it has seen no record from {format_list(unseen)}"
        elif surge := matcher.find_surged_value(model):
            cause = f"{surge[1]:,} records now share a {surge[0]} that it takes for rare, and may be merged wrongly"
        if cause:
            self.warnings.append(f"The data has outgrown the match model: {cause}. Run {retrain}.")

    def _seeds(self, features: str) -> str | None:
        """The keys whose records, edges or decisions changed."""
        if not self._touched:
            return None
        seen = self._context.states[records_table(self._plan.model.name)].notes[LAST_DECISION_NOTE]
        pairs = (
            self._change(self._side("edges")),
            decided_pairs_sql([each for each in self._decisions if each.id > seen]),
        )
        records = " UNION ALL ".join(f"SELECT unnest([left_record, right_record]) FROM ({each})" for each in pairs)
        own = f"SELECT key FROM ({self._change(self._side('features'))})"
        return f"{own} UNION ALL SELECT key FROM ({features}) WHERE record IN ({records})"


def _scored(plan: CompiledIdentity, made: States, context: BuildContext) -> States:
    """The edges that a share of the pairs gives."""
    engine, side, match = context.engine, plan.model.side_table, plan.spec.match
    assert match is not None
    matcher, frozen = Matcher(engine, plan.model.name, match, engine.scan(made[side("features")])), made[side("model")]
    with locate_sql_errors(match.at()):
        edges = matcher.score_edges(
            load_match_model(frozen, engine.materialize(engine.scan(frozen))),
            engine.materialize(context.rows_sql(_PAIRS)),
        )
        return {side("scores"): TableWriter(engine, side("scores")).append(empty_state(EDGE_COLUMNS, None), edges)}


def load_match_model(state: TableState, frequencies: str) -> MatchModel:
    return MatchModel(Weights.model_validate(state.notes["weights"]), frequencies, state.notes["shortfall"])
