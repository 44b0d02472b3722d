"""Runs matching in a build, after a type's rows have been mapped to records.

It keeps these private tables of the type, and updates them from the changed records where it can:

    features   each record's key and normalised values
    model      the frozen match model
    edges      the reasons to merge two records
    aliases    the result: the object of each key that has merged
    merges     the log of merges and splits
    doubts     the placeholders, crosswalk rows and decisions that were ignored
    reviews    the pairs that a person should look at
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from forge_dagster.core.datatypes import INSTANT
from forge_dagster.core.digest import digest
from forge_dagster.core.tables import LAST_DECISION_NOTE, States, TableState
from forge_dagster.ontology.matching import causes
from forge_dagster.ontology.matching.comparison_kinds import EDITION
from forge_dagster.ontology.matching.edges import (
    EDGE_COLUMNS,
    IGNORED_COLUMNS,
    EdgeQueries,
    crosswalk_edges,
    decided_pairs_sql,
    shared_key_edges,
)
from forge_dagster.ontology.matching.features import compared_fields, features_sql
from forge_dagster.ontology.matching.graph import MatchGraph
from forge_dagster.ontology.matching.matcher import Matcher, MatchModel
from forge_dagster.ontology.matching.plausibility import implausibilities
from forge_dagster.ontology.matching.reclustering import IdentitySnapshot, Reclusterer
from forge_dagster.ontology.matching.reports import MERGE_COLUMNS, REVIEW_COLUMNS, MatchReports
from forge_dagster.ontology.matching.rivals import ranked_edges_sql
from forge_dagster.ontology.matching.spec import Identity, Match, Weights
from forge_dagster.ontology.matching.stored_model import (
    is_reusable,
    load_match_model,
    model_warnings,
    store_match_model,
    stored_weights,
)
from forge_dagster.ontology.model import TypeModel, records_table
from forge_dagster.ontology.writing import rewrite_table
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.pipeline.distribution import DistributedJob, Finish, PartitionSpec, plan_job
from forge_dagster.sql import changes
from forge_dagster.sql.engine import empty_table_sql, locate_sql_errors
from forge_dagster.sql.writer import TableWriter, empty_state, stored_columns
from forge_dagster.store.records import Decision

#: The name under which a Spark task finds its partition of the pairs.
_PAIRS = "pairs"

#: Given the tables that matching has written so far, returns the `finish` of a job that calls `run` again.
Resume = Callable[[States], Finish]


@dataclass(frozen=True)
class CompiledIdentity:
    """A type's `identity`, validated and with its names resolved."""

    model: TypeModel
    spec: Identity
    #: The crosswalk's table.
    crosswalk: str | None
    #: The content of the type's file of weights, if it has one.
    weights: Weights | None

    @property
    def tables(self) -> tuple[str, ...]:
        names = ["features", "edges", "aliases", "merges", "doubts"]
        if self.spec.match:
            names += ["model", "reviews"]
        return tuple(map(self.model.side_table, names))

    @property
    def model_digest(self) -> str:
        """A digest of what a match model is made from. That leaves out the thresholds, which can change freely."""
        match = self.spec.match.model_dump(exclude={"link_above", "never_below"}) if self.spec.match else None
        return digest(match, self.weights.stored_form() if self.weights else None)

    @property
    def code(self) -> dict[str, str]:
        """Its part of the step's `code`."""
        code = {"identity": digest(self.spec.model_dump(exclude={"crosswalk"}), self.crosswalk)}
        if self.weights:
            code["match model"] = digest(self.weights.stored_form())
        return code


class IdentityBuilder:
    """Matches the records of one type in one build. After `run`, the result is in `tables` and `warnings`."""

    def __init__(
        self,
        identity: CompiledIdentity,
        context: BuildContext,
        records: TableState,
        touched: str | None,
        decisions: list[Decision],
        rekeyed: str | None = None,
    ) -> None:
        """Prepare to match the new state of the `records`.

        `touched` names a table of the records that were mapped again, and is None in a full build. If a migration
        changes the keys, `rekeyed` is the query for each `old` key with its `new` one.
        """
        self._identity = identity
        self._model = identity.model
        self._match = identity.spec.match
        self._context = context
        self._engine = context.engine
        self._record_state = records
        self._records = context.engine.scan(records)
        self._touched = touched
        self._decisions = decisions
        self._rekeyed = rekeyed
        self.tables: dict[str, TableState] = {}
        self.warnings: list[str] = []
        self._edition = self._find_edition()
        self._fields = compared_fields(self._match, self._edition) if self._match else []

    def _reusable_model(self) -> TableState | None:
        state = self.tables.get(self._model.side_table("model")) or self._previous("model")
        is_in_use = state and is_reusable(state, self._identity.model_digest, bool(self._record_state.rows))
        return state if is_in_use else None

    def _find_edition(self) -> int:
        """Return the edition of the comparisons: that of the weights in use, or the latest if new ones are trained."""
        if state := self._reusable_model():
            return stored_weights(state).edition
        return self._identity.weights.edition if self._identity.weights else EDITION

    def run(self, written: States, resume: Resume) -> DistributedJob | None:
        """Write all tables, or return a job if there are too many pairs to score in one task.

        The job ends by calling `run` on a new builder. `written` then holds the features, the model and the scores.
        """
        for table in map(self._model.side_table, ("features", "model")):
            if table in written:
                self.tables[table] = written[table]
        changed_records = None if self.tables else self._update_features()

        scored_edges = matcher = None
        if self._match:
            matcher = Matcher(self._engine, self._model.name, self._match, self._scan("features"), self._edition)
            scored_edges = self._score(matcher, self._match, changed_records, written, resume)
        if isinstance(scored_edges, DistributedJob):
            return scored_edges
        unscored = self._unscored_edges()
        self._update_edges(unscored, scored_edges, changed_records)

        merges, splits = self._update_aliases()
        objects = self._engine.materialize(IdentitySnapshot(self._scan("features"), self._scan("aliases")).objects_sql)
        self._write_reports(objects, merges, splits, unscored)
        if matcher and self._match and not self._touched:
            distinct_within = self._match.distinct_within
            self.warnings += implausibilities(self._engine, matcher, objects, self._model.name, distinct_within)
        return None

    def _update_aliases(self) -> tuple[str, str | None]:
        """Write the aliases. Return the queries for the merges and for the splits, of which a first build has none."""
        features, edges = self._scan("features"), self._scan("edges")
        graph = MatchGraph.of(
            self._engine, features, edges, self._record_state, self._decisions, self._match, self._weights
        )
        reclusterer = Reclusterer(graph, self._previous_snapshot(), self._changed_keys_sql())
        aliases, merging_edges = reclusterer.recluster()
        if self._touched:
            self._replace_rows("aliases", "key", reclusterer.scope, f"FROM {aliases}")
        else:
            self._rewrite("aliases", f"FROM {aliases}")
        self.tables[self._model.side_table("aliases")] = self._state("aliases").with_notes(causes.ALIAS_NOTES)

        earlier = self._graph_of_earlier_release()
        merges = causes.merges_with_causes_sql(merging_edges, earlier)
        if not self._previous("features"):
            return merges, None
        splits, parts = reclusterer.splits(aliases)
        return merges, causes.splits_with_causes_sql(graph, splits, parts, self._last_applied_decision, earlier)

    def _graph_of_earlier_release(self) -> MatchGraph | None:
        """Return the graph of the last build, if a release with another clustering made that."""
        aliases = self._previous("aliases")
        if aliases is None or causes.is_clustered_as_now(aliases.notes):
            return None
        applied = [decision for decision in self._decisions if decision.id <= self._last_applied_decision]
        return MatchGraph.stored(self._engine, self._model.name, self._context.states.get, applied)

    @property
    def _last_applied_decision(self) -> int:
        return int(self._context.states[records_table(self._model.name)].notes[LAST_DECISION_NOTE])

    def _update_features(self) -> str | None:
        """Write the features. Return a table of the records whose features changed, or None in a full build."""
        if not self._touched:
            # The query is slow to plan, so its columns are taken from a table of its result.
            with self._engine.scratch():
                features = self._engine.materialize(
                    features_sql(self._engine, self._model, self._records, self._fields)
                )
                self._rewrite("features", f"FROM {features}")
            return None
        records = f"FROM ({self._records}) SEMI JOIN {self._touched} USING (record)"
        features = features_sql(self._engine, self._model, records, self._fields)
        self._replace_rows("features", "record", self._touched, features)
        return self._engine.materialize(f"SELECT DISTINCT record FROM ({self._change_sql('features')})")

    def _score(
        self, matcher: Matcher, match: Match, changed_records: str | None, written: States, resume: Resume
    ) -> str | DistributedJob:
        """Return the query for the scored edges of the changed records, or a job that scores them."""
        engine = self._engine
        model = self._load_or_make_model(matcher, match)
        self._context.progress(f"matching {self._model.name}")
        scores_table = self._model.side_table("scores")
        if scores_table in written:
            return engine.scan(written[scores_table])

        pairs = matcher.pairs_to_score(model, changed_records)
        rows_per_task = self._context.rows_per_task
        if rows_per_task and changed_records is None and engine.count(f"FROM {pairs}") > rows_per_task:
            inputs = {_PAIRS: PartitionSpec(TableWriter(engine, scores_table).rewrite(f"FROM {pairs}", None))}
            score_partition = partial(_score_partition, self._identity, self.tables)
            if job := plan_job(self._context, inputs, score_partition, resume(self.tables)):
                return job
        return matcher.score_edges(model, pairs)

    def _load_or_make_model(self, matcher: Matcher, match: Match) -> MatchModel:
        """Return the frozen model. Make one if there is none yet for these settings."""
        table = self._model.side_table("model")
        basis, weights = self._identity.model_digest, self._identity.weights
        if state := self._reusable_model():
            model = load_match_model(self._engine, state)
        else:
            self._context.progress(f"making the match model of {self._model.name}")
            model = matcher.model_from_weights(weights) if weights else matcher.train()
            state = store_match_model(self._engine, table, self._previous("model"), model, basis, matcher.mappings)
        settings = match.model_dump(mode="json", exclude_defaults=True)
        self.tables[table] = state.with_notes({**state.notes, "match": settings})
        self.warnings += model_warnings(self._model.name, self._model.mappings, matcher, model, state)
        return model

    def _unscored_edges(self) -> list[EdgeQueries]:
        spec = self._identity.spec
        identifiers = [prop for prop in self._model.stored_properties if prop.name in spec.keys]
        key = self._model.key_properties[0]
        queries = [shared_key_edges(self._engine, self._records, key, identifiers, spec.max_shared)]
        if self._identity.crosswalk:
            queries.append(crosswalk_edges(self._context.rows_sql(self._identity.crosswalk), self._scan("features")))
        return queries

    def _update_edges(self, unscored: list[EdgeQueries], scored: str | None, changed_records: str | None) -> None:
        """Write the edges. Unscored ones are cheap and all found again, but unchanged records keep their scores."""
        parts = [empty_table_sql(EDGE_COLUMNS), *(queries.edges for queries in unscored)]
        if scored:
            parts.append(scored)
        new_edges = " UNION ALL ".join(f"FROM ({part})" for part in parts)
        if changed_records is None:
            self._rewrite("edges", self._ranked_sql(new_edges), EDGE_COLUMNS)
            return
        engine, table = self._engine, self._model.side_table("edges")
        previous = self._context.states[table]
        changed = f"(SELECT record FROM {changed_records})"
        is_recomputed = f"method <> 'score' OR left_record IN {changed} OR right_record IN {changed}"
        if self._weights and self._weights.rivals:
            new_edges = self._ranked_sql(
                f"{new_edges} UNION ALL FROM ({engine.scan(previous)}) WHERE NOT ({is_recomputed})"
            )
            is_recomputed = "true"
        old_edges = engine.materialize(f"FROM ({engine.scan(previous, positions=True)}) WHERE {is_recomputed}")
        change = changes.difference_sql(f"SELECT {', '.join(EDGE_COLUMNS)} FROM {old_edges}", new_edges, EDGE_COLUMNS)
        self.tables[table] = TableWriter(engine, table).apply_change(previous, change, among=f"FROM {old_edges}")

    def _ranked_sql(self, edges: str) -> str:
        if self._match is None or self._weights is None:
            return edges
        features, distinct_within = self._scan("features"), self._match.distinct_within
        return ranked_edges_sql(self._engine, edges, features, self._weights, distinct_within, self._decisions)

    @property
    def _weights(self) -> Weights | None:
        return stored_weights(self._state("model")) if self._match else None

    def _previous_snapshot(self) -> IdentitySnapshot:
        """Return the records and aliases of the last build, with the keys that they have after any migration."""
        scan = self._engine.scan
        features, aliases = self._previous("features"), self._previous("aliases")
        key_type = self._model.key_properties[0].type
        if features and aliases and self._rekeyed:
            new_keys = self._engine.materialize(self._rekeyed)
            join_key = f"JOIN {new_keys} k ON k.old::TEXT = key::TEXT"
            join_object = f"JOIN {new_keys} o ON o.old::TEXT = object::TEXT"
            return IdentitySnapshot(
                f"SELECT f.* REPLACE (k.new AS key) FROM ({scan(features)}) f {join_key}",
                f"SELECT a.* REPLACE (k.new AS key, o.new AS object) FROM ({scan(aliases)}) a {join_key} {join_object}",
            )
        if features and aliases and features.columns["key"] == key_type:
            return IdentitySnapshot(scan(features), scan(aliases))
        # This is the first build, or the key has another type and no migration tells what became of the old keys.
        alias_columns = {"key": key_type, "object": key_type, "given": "BOOLEAN", "since": INSTANT}
        return IdentitySnapshot(empty_table_sql(self._state("features").columns), empty_table_sql(alias_columns))

    def _changed_keys_sql(self) -> str | None:
        """Return the query for the keys whose records, edges or decisions changed, or None in a full build."""
        if not self._touched:
            return None
        new_decisions = [decision for decision in self._decisions if decision.id > self._last_applied_decision]
        records = " UNION ALL ".join(
            f"SELECT unnest([left_record, right_record]) FROM ({pairs})"
            for pairs in (self._change_sql("edges"), decided_pairs_sql(new_decisions))
        )
        # A value that is not compared still decides which part of a split object a shared identifier leads to.
        records += f" UNION ALL SELECT record FROM {self._touched}"
        return (
            f"SELECT key FROM ({self._change_sql('features')}) "
            f"UNION ALL SELECT key FROM ({self._scan('features')}) WHERE record IN ({records})"
        )

    def _write_reports(self, objects: str, merges: str, splits: str | None, unscored: list[EdgeQueries]) -> None:
        features = self._scan("features")
        reports = MatchReports(
            self._model.name, self._match, self._fields, features, self._scan("edges"), objects, self._decisions
        )
        model_version = self._state("model").version if self._match else None
        events = reports.events_sql(merges, splits, model_version, self._context.started_at)
        self._log_events(self._engine.materialize(events))
        ignored = [*(queries.ignored for queries in unscored), reports.ignored_decisions_sql()]
        self._rewrite("doubts", " UNION ALL ".join([empty_table_sql(IGNORED_COLUMNS), *ignored]), IGNORED_COLUMNS)
        if self._match:
            self._rewrite("reviews", reports.reviews_sql(), REVIEW_COLUMNS)

    def _log_events(self, events: str) -> None:
        """Append a table of merges and splits to the log. The log's notes count the events of each kind so far."""
        table = self._model.side_table("merges")
        log = self._previous("merges") or replace(empty_state(MERGE_COLUMNS, None), notes={"merge": 0, "split": 0})
        if counts := dict(self._engine.rows(f"SELECT event, count(*) FROM {events} GROUP BY ALL")):
            totals = {event: total + counts.get(event, 0) for event, total in log.notes.items()}
            writer = TableWriter(self._engine, table)
            log = replace(writer.compact(writer.append(log, f"FROM {events}")), notes=totals)
        self.tables[table] = log

    # The methods below take a table's short name, such as "edges".

    def _previous(self, name: str) -> TableState | None:
        return self._context.states.get(self._model.side_table(name))

    def _state(self, name: str) -> TableState:
        """Return the state that this build has written."""
        return self.tables[self._model.side_table(name)]

    def _scan(self, name: str) -> str:
        return self._engine.scan(self._state(name))

    def _change_sql(self, name: str) -> str:
        """Return the query for the rows that this build has added to a table or removed from it."""
        old, new = self._context.states[self._model.side_table(name)], self._state(name)
        if old.version == new.version:
            return empty_table_sql(new.columns)
        return changes.between_states(self._engine, old, [new], new)

    def _rewrite(self, name: str, query: str, columns: Mapping[str, str] | None = None) -> None:
        """Write a table anew. Without `columns`, it gets those of the query."""
        table = self._model.side_table(name)
        columns = columns or stored_columns(self._engine.describe(query))
        self.tables[table] = rewrite_table(self._engine, table, columns, query, self._previous(name))

    def _replace_rows(self, name: str, column: str, keys: str, query: str) -> None:
        """Replace the rows whose `column` is listed in the table `keys` by the rows of a query."""
        table = self._model.side_table(name)
        writer = TableWriter(self._engine, table)
        self.tables[table] = writer.replace_keys(self._context.states[table], keys, [column], query)


def _score_partition(identity: CompiledIdentity, written: States, context: BuildContext) -> States:
    """Score one partition of the pairs in a Spark task, and return its edges as the table of scores."""
    engine, side_table, match = context.engine, identity.model.side_table, identity.spec.match
    assert match is not None
    features, edition = (
        engine.scan(written[side_table("features")]),
        stored_weights(written[side_table("model")]).edition,
    )
    matcher = Matcher(engine, identity.model.name, match, features, edition)
    with locate_sql_errors(match.at()):
        model = load_match_model(engine, written[side_table("model")])
        edges = matcher.score_edges(model, engine.materialize(context.rows_sql(_PAIRS)))
        table = side_table("scores")
        return {table: TableWriter(engine, table).append(empty_state(EDGE_COLUMNS, None), edges)}
