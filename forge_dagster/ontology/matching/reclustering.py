"""Brings the aliases up to date: clusters the keys that a change can reach, and picks the key of each object.

Records that give the same key can never be split, so keys are what is clustered. An alias maps a key to its object's
key, and exists only for keys that have merged:

    key      object
    5        5
    shop:x   5

A change can only affect the keys that are connected to it, by an edge that is strong enough to join or by having been
one object before. Those are clustered from scratch, and all other aliases stay. So an incremental build gives the same
result as a full one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from forge_dagster.core.quoting import literal
from forge_dagster.ontology.matching.clustering import Clustering, Edge, UnionFind
from forge_dagster.ontology.matching.edges import decided_pairs_sql
from forge_dagster.ontology.matching.scoring import probability_sql
from forge_dagster.ontology.matching.spec import Match
from forge_dagster.sql.engine import Engine
from forge_dagster.store.records import Decision, active_decisions

#: The order in which edges are followed. Scores come last, and the remaining terms only make the order repeatable.
_EDGE_ORDER = (
    "list_position(['confirm', 'crosswalk', 'key'], method), decision, weight DESC, "
    "left_record, right_record, property, value"
)


@dataclass(frozen=True)
class IdentitySnapshot:
    """Which records were which object at one time."""

    #: The query for each `record` with its `mapping`, and the `key`, `given` and `since` that `features_sql` explains.
    records: str
    #: The query for the aliases.
    aliases: str

    @property
    def objects_sql(self) -> str:
        """The query for each record with its `object`. A key without an alias is its own object."""
        records = f"SELECT record, mapping, key, given, since FROM ({self.records})"
        return f"SELECT r.*, coalesce(object, key) AS object FROM ({records}) r LEFT JOIN ({self.aliases}) USING (key)"


class Reclusterer:
    """Works out the new aliases in one build."""

    def __init__(
        self,
        engine: Engine,
        records: str,
        edges: str,
        before: IdentitySnapshot,
        decisions: Sequence[Decision],
        match: Match | None,
        changed_keys: str | None,
    ) -> None:
        """`records`, `edges` and `changed_keys` are queries. Without `changed_keys`, all keys are clustered."""
        self._engine = engine
        self._before = before
        self._decisions = decisions
        self._link_above = match.link_above if match else 1
        self._distinct_within = match.distinct_within if match else ()
        self._scored_records = f"SELECT unnest([left_record, right_record]) FROM ({edges}) WHERE method = 'score'"
        self._records = engine.materialize(f"SELECT record, mapping, key, given, since FROM ({records})")
        self._edges = engine.create_view(self._edges_between_keys_sql(edges))
        #: A table of every `key` whose alias may change.
        self.scope = self._reachable_keys(changed_keys)

    def _edges_between_keys_sql(self, edges: str) -> str:
        """Return the query for the edges between different keys. A decision is one with its kind as the `method`."""
        pairs = decided_pairs_sql(active_decisions(self._decisions))
        decided = f"SELECT left_record, right_record, kind AS method, id AS decision FROM ({pairs})"
        return (
            f"SELECT e.*, {probability_sql('weight')} AS chance, a.key AS left_key, b.key AS right_key "
            f"FROM (FROM ({edges}) UNION ALL BY NAME {decided}) e JOIN {self._records} a ON a.record = left_record "
            f"JOIN {self._records} b ON b.record = right_record WHERE a.key <> b.key"
        )

    def _reachable_keys(self, changed_keys: str | None) -> str:
        """Return a table of the keys that are connected to a changed one, directly or through others."""
        can_join = f"method <> 'reject' AND coalesce(chance >= {literal(self._link_above)}, true)"
        by_edge = f"SELECT left_key AS one, right_key AS other FROM {self._edges} WHERE {can_join}"
        by_alias = f"SELECT key, object FROM ({self._before.aliases})"
        by_new_key = (
            f"SELECT b.key, r.key FROM ({self._before.records}) b JOIN {self._records} r USING (record) "
            "WHERE b.key <> r.key"
        )
        neighbours = self._engine.materialize(
            "SELECT unnest([one, other]) AS key, unnest([other, one]) AS next "
            f"FROM ({by_edge} UNION ALL {by_alias} UNION ALL {by_new_key})"
        )
        if changed_keys is None:
            return self._engine.materialize(f"SELECT DISTINCT key FROM {neighbours}")
        start = f"SELECT DISTINCT key FROM {neighbours} SEMI JOIN ({changed_keys}) USING (key)"
        return self._engine.materialize(
            f"WITH RECURSIVE found AS ({start} UNION SELECT next FROM {neighbours} JOIN found USING (key)) FROM found"
        )

    def recluster(self) -> tuple[str, str]:
        """Return a table of the aliases of the keys in scope, and one of the edges that merged separate objects."""
        engine = self._engine
        keys = engine.materialize(self._numbered_keys_sql())
        edges = engine.materialize(
            f"SELECT row_number() OVER (ORDER BY {_EDGE_ORDER}) AS number, e.*, a.n AS one, b.n AS other "
            f"FROM {self._edges} e JOIN {keys} a ON a.key = left_key JOIN {keys} b ON b.key = right_key"
        )
        rows = engine.rows(f"SELECT mapping_bits, scored, min(n) OVER (PARTITION BY was) FROM {keys} ORDER BY n")
        mapping_bits = [row[0] for row in rows]
        scored_record_counts = [row[1] for row in rows]
        earlier_objects = [row[2] for row in rows]

        rejected = engine.rows(f"SELECT one, other FROM {edges} WHERE method = 'reject'")
        certain = f"SELECT one, other, number FROM {edges} WHERE method NOT IN ('score', 'reject') ORDER BY number"
        scored = f"SELECT one, other, number, chance FROM {edges} WHERE method = 'score' ORDER BY number"
        clustering = Clustering(mapping_bits, rejected)
        clustering.join_certain(engine.rows(certain))
        clustering.join_scored(engine.rows(scored), scored_record_counts, self._link_above)

        numbers = range(len(rows))
        clusters = self._load_integers(n=numbers, cluster=[clustering.groups.find(n) for n in numbers])
        aliases = self._aliases_table(engine.materialize(f"FROM {keys} JOIN {clusters} USING (n)"))
        new_merges = self._load_integers(number=_new_merges(clustering.joins, earlier_objects))
        return aliases, engine.materialize(f"FROM {edges} SEMI JOIN {new_merges} USING (number)")

    def _numbered_keys_sql(self) -> str:
        """Return the query for the keys in scope that have records, numbered as `n`.

        `was` is the object to which the key or its records belonged, and `scored` counts its records that have a
        scored edge. `Clustering` explains `mapping_bits`.
        """
        mapping_bit = "0"
        if self._distinct_within:
            cases = " ".join(f"WHEN {literal(name)} THEN {1 << n}" for n, name in enumerate(self._distinct_within))
            mapping_bit = f"CASE mapping {cases} ELSE 0 END"
        return (
            "SELECT row_number() OVER (ORDER BY key) - 1 AS n, key, bool_or(r.given) AS given, "
            "least(min(r.since), min(a.since)) AS since, coalesce(min(a.object), min(b.object), key) AS was, "
            f"count_if(record IN ({self._scored_records})) AS scored, bit_or({mapping_bit}::HUGEINT) AS mapping_bits "
            f"FROM {self._records} r SEMI JOIN {self.scope} USING (key) "
            f"LEFT JOIN ({self._before.aliases}) a USING (key) "
            f"LEFT JOIN (SELECT record, object FROM ({self._before.objects_sql})) b USING (record) GROUP BY key"
        )

    def _load_integers(self, **columns: Sequence[int]) -> str:
        """Return a table with these columns. They go as text, since importing Arrow would slow down a small build."""
        lists = (f"unnest('[{','.join(map(str, values))}]'::BIGINT[]) AS {name}" for name, values in columns.items())
        return self._engine.materialize(f"SELECT {', '.join(lists)}")

    def _aliases_table(self, live: str) -> str:
        """Return a table of aliases, given a table of the keys that have records, each with its `cluster`.

        A cluster keeps two kinds of key that no record has any more, so that references to them still work:

        - A key whose records are gone stays with its object. If it was the object's key, it can remain that.
        - A key that its records have replaced by another follows those records, but only as an alias.

        Of the keys that can name an object, one that a source gave beats one that FORGE assigned. Then the older
        wins, then the one that named an object before, and then the lesser.
        """
        before = f"FROM ({self._before.objects_sql}) SEMI JOIN {self.scope} USING (key)"
        # Each record that still exists, with its old key and object, and its present key and cluster.
        surviving = self._engine.materialize(
            f"SELECT b.key AS old_key, b.given AS was_given, b.since AS old_since, b.object, l.* FROM ({before}) b "
            f"JOIN {self._records} r USING (record) JOIN {live} l ON l.key = r.key"
        )
        # The cluster that carries on each earlier object. A record to which its source gave another key does not.
        successors = (
            f"SELECT object, arg_min(cluster, (NOT given, since, key)) AS cluster FROM {surviving} "
            "WHERE key = old_key OR NOT was_given GROUP BY object"
        )
        without_records = (
            f"FROM ({self._before.aliases}) WHERE key NOT IN (SELECT old_key FROM {surviving}) "
            f"AND key NOT IN (SELECT key FROM {live})"
        )
        live_keys = f"SELECT key, given, since, cluster, true AS can_name, key = was AS has_named FROM {live}"
        orphaned_keys = (
            "SELECT key, given, since, cluster, key = object, key = object "
            f"FROM ({without_records}) JOIN ({successors}) USING (object)"
        )
        replaced_keys = (
            "SELECT old_key, bool_or(was_given), min(old_since), arg_min(cluster, key), false, false "
            f"FROM {surviving} WHERE old_key NOT IN (SELECT key FROM {live}) GROUP BY old_key"
        )
        precedence = "NOT can_name, NOT given, since, NOT has_named, key"
        return self._engine.materialize(
            f"SELECT key, first_value(key) OVER (PARTITION BY cluster ORDER BY {precedence}) AS object, given, since "
            f"FROM ({live_keys} UNION ALL {orphaned_keys} UNION ALL {replaced_keys}) "
            "QUALIFY count(*) OVER (PARTITION BY cluster) > 1"
        )

    def splits_sql(self, aliases: str) -> str:
        """Return the query for one row for each part that has left an `object`, given the table of new aliases.

        The row names a record on either side, and the latest `decision` about a pair across the split, if any.
        """
        now = IdentitySnapshot(f"FROM {self._records} SEMI JOIN {self.scope} USING (key)", f"FROM {aliases}")
        records = self._engine.materialize(
            f"SELECT record, n.object, b.object AS was FROM ({now.objects_sql}) n "
            f"JOIN ({self._before.objects_sql}) b USING (record, key)"
        )
        # The part that keeps the object's key stays, or else the first part. All others have left.
        staying_first = "OVER (PARTITION BY was ORDER BY object <> was, object)"
        leaving_parts = (
            f"SELECT was, object, min(record) AS record, first_value(object) {staying_first} AS kept, "
            f"first_value(min(record)) {staying_first} AS kept_record FROM {records} "
            "GROUP BY was, object QUALIFY object <> kept"
        )
        # Undone decisions count too, since undoing a confirmation causes a split.
        decisions_across = (
            f"SELECT d.*, a.was, unnest([a.object, b.object]) AS object FROM ({decided_pairs_sql(self._decisions)}) d "
            f"JOIN {records} a ON a.record = left_record JOIN {records} b ON b.record = right_record "
            "WHERE a.was = b.was AND a.object <> b.object"
        )
        return (
            "SELECT coalesce(left_record, least(record, kept_record)) AS left_record, "
            "coalesce(right_record, greatest(record, kept_record)) AS right_record, id AS decision, was AS object "
            f"FROM ({leaving_parts}) LEFT JOIN ({decisions_across}) USING (was, object) "
            "QUALIFY row_number() OVER (PARTITION BY was, object ORDER BY id DESC) = 1"
        )


def _new_merges(joins: Sequence[Edge], earlier_objects: Sequence[int]) -> list[int]:
    """Return the numbers of the joins that connect what was apart before. The others only rebuild earlier objects.

    `earlier_objects` holds for each key a number that stands for the object to which it belonged.
    """
    merged = UnionFind(len(earlier_objects))
    numbers = []
    for one, other, number in joins:
        if merged.find(earlier_objects[one]) != merged.find(earlier_objects[other]):
            merged.join(earlier_objects[one], earlier_objects[other])
            numbers.append(number)
    return numbers
