"""The graph of a type's records and edges, and the objects that it gives under some decisions and thresholds.

A build clusters it to find the aliases. The same code answers what would happen otherwise: with a decision that is not
built yet, without one that is, or at another threshold.

Records that give the same key can never be split, so keys are what is clustered. Keys affect each other only along
edges that are strong enough to join. So the part that some keys can reach is clustered alone just as in the whole.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from forge_dagster.core.caching import cached_property
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.tables import TableState
from forge_dagster.ontology.intervals import START
from forge_dagster.ontology.matching.clustering import Clustering, Edge
from forge_dagster.ontology.matching.edges import decided_pairs_sql
from forge_dagster.ontology.matching.normalization import fold_words
from forge_dagster.ontology.matching.rivals import ranked_edges_sql
from forge_dagster.ontology.matching.scoring import probability_sql
from forge_dagster.ontology.matching.spec import Match, Weights
from forge_dagster.ontology.matching.stored_model import stored_weights
from forge_dagster.ontology.model import records_table, side_table
from forge_dagster.sql.engine import Engine
from forge_dagster.store.records import Decision, active_decisions

#: The order in which edges are followed. Scores come last, and the final terms only make the order repeatable.
_EDGE_ORDER = (
    "list_position(['confirm', 'crosswalk', 'key'], method), decision, weight DESC, likeness DESC, "
    "left_record, right_record, property, value"
)


class Clusters(NamedTuple):
    """The result of clustering some keys."""

    #: A table of each `key` with its number `n`, and a number for its `cluster`.
    keys: str
    #: A table of the edges between those keys, each with its `number`.
    edges: str
    #: The edges that joined two objects, in order.
    joins: list[Edge]


@dataclass(frozen=True)
class MatchGraph:
    """A type's records, the reasons to merge them, and what people have decided about them."""

    engine: Engine
    #: A table of each `record` with its `mapping`, and the `key`, `given` and `since` that `features_sql` explains.
    records: str
    #: The query for the edges.
    edges: str
    #: The stored records, with all of their values.
    values: TableState
    decisions: Sequence[Decision]
    match: Match | None
    weights: Weights | None

    @staticmethod
    def of(
        engine: Engine,
        features: str,
        edges: str,
        values: TableState,
        decisions: Sequence[Decision],
        match: Match | None,
        weights: Weights | None,
    ) -> "MatchGraph":
        """Return the graph for the queries of a type's features and edges."""
        records = engine.materialize(f"SELECT record, mapping, key, given, since FROM ({features})")
        return MatchGraph(engine, records, edges, values, decisions, match, weights)

    @staticmethod
    def stored(
        engine: Engine, type_name: str, state_of: Callable[[str], TableState | None], decisions: Sequence[Decision]
    ) -> "MatchGraph | None":
        """Return the graph that a build has stored, if any. `state_of` looks up a table by its name."""
        features, edges, model = (state_of(side_table(name, type_name)) for name in ("features", "edges", "model"))
        values = state_of(records_table(type_name))
        if features is None or edges is None or values is None:
            return None
        match = Match.model_validate(model.notes["match"]) if model else None
        weights = stored_weights(model) if model else None
        graph = MatchGraph.of(engine, engine.scan(features), engine.scan(edges), values, [], match, weights)
        return graph.with_decisions(decisions)

    def with_decisions(self, decisions: Sequence[Decision]) -> "MatchGraph":
        """Return the graph under other decisions. They can change scores too, since a rejected pair is no rival."""
        edges = self.edges
        if self.weights and self.weights.rivals:
            ranked = ranked_edges_sql(
                self.engine, edges, f"FROM {self.records}", self.weights, self.distinct_within, decisions
            )
            edges = f"FROM {self.engine.materialize(ranked)}"
        return replace(self, edges=edges, decisions=decisions)

    @property
    def link_above(self) -> float:
        return self.match.link_above if self.match else 1

    @property
    def distinct_within(self) -> Sequence[str]:
        return self.match.distinct_within if self.match else ()

    @cached_property
    def _key_edges(self) -> str:
        """A view of the edges between different keys. A decision is one with its kind as the `method`."""
        pairs = decided_pairs_sql(active_decisions(self.decisions))
        decided = f"SELECT left_record, right_record, kind AS method, id AS decision FROM ({pairs})"
        return self.engine.create_view(
            f"SELECT e.*, {probability_sql('weight')} AS chance, a.key AS left_key, b.key AS right_key "
            f"FROM (FROM ({self.edges}) UNION ALL BY NAME {decided}) e JOIN {self.records} a ON a.record = left_record "
            f"JOIN {self.records} b ON b.record = right_record WHERE a.key <> b.key"
        )

    def reachable_keys(self, start: str | None, *more_links: str) -> str:
        """Return a table of every `key` that is connected to one in the query `start`, or with None to any other key.

        Each of `more_links` is a query for pairs of keys that count as connected too.
        """
        can_join = f"method <> 'reject' AND coalesce(chance >= {literal(self.link_above)}, true)"
        by_edge = f"SELECT left_key AS one, right_key AS other FROM {self._key_edges} WHERE {can_join}"
        neighbours = self.engine.materialize(
            "SELECT unnest([one, other]) AS key, unnest([other, one]) AS next "
            f"FROM ({' UNION ALL '.join([by_edge, *more_links])})"
        )
        if start is None:
            return self.engine.materialize(f"SELECT DISTINCT key FROM {neighbours}")
        first = f"SELECT DISTINCT key FROM {neighbours} SEMI JOIN ({start}) USING (key)"
        return self.engine.materialize(
            f"WITH RECURSIVE found AS ({first} UNION SELECT next FROM {neighbours} JOIN found USING (key)) FROM found"
        )

    def cluster(self, scope: str) -> Clusters:
        """Cluster those keys of a table from `reachable_keys` that have records."""
        engine = self.engine
        keys = engine.materialize(self._numbered_keys_sql(scope))
        edges = self._numbered_edges(keys)
        rows = engine.rows(f"SELECT mapping_bits, scored FROM {keys} ORDER BY n")

        def edges_of(methods: str, columns: str = "") -> str:
            return f"SELECT one, other, number{columns} FROM {edges} WHERE method IN ({methods}) ORDER BY number"

        clustering = Clustering([row[0] for row in rows], (row[:2] for row in engine.rows(edges_of("'reject'"))))
        clustering.join_confirmed(engine.rows(edges_of("'confirm'")))
        clustering.join_certain(engine.rows(edges_of("'crosswalk', 'key'")))
        scored = engine.rows(edges_of("'score'", ", chance, weight"))
        clustering.join_scored(scored, [row[1] for row in rows], self.link_above)

        numbers = range(len(rows))
        clusters = load_integers(engine, {"n": numbers, "cluster": [clustering.objects.find(n) for n in numbers]})
        clustered_keys = engine.materialize(f"SELECT key, n, cluster FROM {keys} JOIN {clusters} USING (n)")
        return Clusters(clustered_keys, edges, clustering.joins)

    def objects_around(self, records: str) -> str:
        """Return a table of each `record` that those of a query can reach, with its `mapping` and an `object`.

        The object is only a label, which is the same for the records of one object.
        """
        start = self.engine.materialize(f"SELECT DISTINCT key FROM {self.records} WHERE record IN ({records})")
        reachable = self.reachable_keys(f"FROM {start}")
        keys = self.cluster(self.engine.materialize(f"FROM {start} UNION FROM {reachable}")).keys
        return self.engine.materialize(
            f"SELECT record, mapping, cluster AS object FROM {self.records} JOIN {keys} USING (key)"
        )

    def _numbered_keys_sql(self, scope: str) -> str:
        """Return the query for the keys, numbered as `n`. `Clustering` explains `mapping_bits` and `scored`."""
        mapping_bit = "0"
        if self.distinct_within:
            cases = " ".join(f"WHEN {literal(name)} THEN {1 << n}" for n, name in enumerate(self.distinct_within))
            mapping_bit = f"CASE mapping {cases} ELSE 0 END"
        scored_records = f"SELECT unnest([left_record, right_record]) FROM ({self.edges}) WHERE method = 'score'"
        return (
            "SELECT row_number() OVER (ORDER BY key) - 1 AS n, key, "
            f"count_if(record IN ({scored_records})) AS scored, bit_or({mapping_bit}::HUGEINT) AS mapping_bits "
            f"FROM {self.records} SEMI JOIN {scope} USING (key) GROUP BY key"
        )

    def _numbered_edges(self, keys: str) -> str:
        """Return a table of the edges between numbered keys, with a `number` that tells the order to follow them in."""
        edges = (
            f"SELECT e.*, a.n AS one, b.n AS other FROM {self._key_edges} e "
            f"JOIN {keys} a ON a.key = left_key JOIN {keys} b ON b.key = right_key"
        )
        if any(decision.kind == "reject" for decision in active_decisions(self.decisions)):
            edges = self._with_likeness_sql(self.engine.materialize(edges))
        else:
            edges = f"SELECT *, 0 AS likeness FROM ({edges})"
        return self.engine.materialize(f"SELECT row_number() OVER (ORDER BY {_EDGE_ORDER}) AS number, * FROM ({edges})")

    def _with_likeness_sql(self, edges: str) -> str:
        """Add to each edge of a shared identifier how alike its two records are in all of their values.

        Once a rejection has split the records that share an e-mail address, a further one with that address can join
        only one part. It should be the part that it resembles, whether or not the type has a match model.
        """
        columns = [ident(name) for name in self.values.columns if name.startswith("v_")]
        latest = ", ".join(f"arg_max({column}::TEXT, ({START}, {column}::TEXT))" for column in columns)
        ends = f"SELECT unnest([left_record, right_record]) FROM {edges} WHERE method = 'key'"
        texts = self.engine.materialize(
            f"SELECT record, [{fold_words('each[:200]')} FOR each IN [{latest}]] AS texts "
            f"FROM ({self.engine.scan(self.values)}) WHERE record IN ({ends}) GROUP BY record"
        )
        # Unrelated texts have a similarity of about a half, and so count as little as a missing one.
        each_value = "[jaro_winkler_similarity(two[1], two[2]) - 0.5 FOR two IN list_zip(a.texts, b.texts)]"
        return (
            f"SELECT e.*, round(list_sum({each_value}), 6) AS likeness FROM {edges} e "
            f"LEFT JOIN {texts} a ON a.record = left_record AND method = 'key' "
            f"LEFT JOIN {texts} b ON b.record = right_record AND method = 'key'"
        )


def load_integers(engine: Engine, columns: Mapping[str, Sequence[int]]) -> str:
    """Return a table with these columns. They go as text, since importing Arrow would slow down a small build."""
    lists = (f"unnest('[{','.join(map(str, values))}]'::BIGINT[]) AS {name}" for name, values in columns.items())
    return engine.materialize(f"SELECT {', '.join(lists)}")
