"""Brings the aliases up to date: clusters the keys that a change can reach, and picks the key of each object.

An alias maps a key to its object's key, and exists only for keys that have merged:

    key      object
    5        5
    shop:x   5

A change can only affect the keys that are connected to it, by an edge that is strong enough to join or by having been
one object before. Those are clustered from scratch, and all other aliases stay. So an incremental build gives the same
result as a full one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from forge_dagster.ontology.matching.clustering import Edge, UnionFind
from forge_dagster.ontology.matching.graph import MatchGraph, load_integers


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

    def __init__(self, graph: MatchGraph, before: IdentitySnapshot, changed_keys: str | None) -> None:
        """`changed_keys` is a query. Without it, all keys are clustered."""
        self._graph = graph
        self._engine = graph.engine
        self._records = graph.records
        self._before = before
        by_alias = f"SELECT key, object FROM ({before.aliases})"
        by_new_key = (
            f"SELECT b.key, r.key FROM ({before.records}) b JOIN {self._records} r USING (record) WHERE b.key <> r.key"
        )
        #: A table of every `key` whose alias may change.
        self.scope = graph.reachable_keys(changed_keys, by_alias, by_new_key)

    def recluster(self) -> tuple[str, str]:
        """Return a table of the aliases of the keys in scope, and one of the edges that merged separate objects."""
        engine = self._engine
        clusters = self._graph.cluster(self.scope)
        # `was` is the object to which the key or its records belonged.
        keys = engine.materialize(
            "SELECT n, cluster, key, bool_or(r.given) AS given, least(min(r.since), min(a.since)) AS since, "
            "coalesce(min(a.object), min(b.object), key) AS was "
            f"FROM {self._records} r JOIN {clusters.keys} USING (key) LEFT JOIN ({self._before.aliases}) a USING (key) "
            f"LEFT JOIN (SELECT record, object FROM ({self._before.objects_sql})) b USING (record) "
            "GROUP BY n, cluster, key"
        )
        earlier_objects = [n for (n,) in engine.rows(f"SELECT min(n) OVER (PARTITION BY was) FROM {keys} ORDER BY n")]
        new_merges = load_integers(engine, {"number": _new_merges(clusters.joins, earlier_objects)})
        merging_edges = engine.materialize(f"FROM {clusters.edges} SEMI JOIN {new_merges} USING (number)")
        return self._aliases_table(keys), merging_edges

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

    def splits(self, aliases: str) -> tuple[str, str]:
        """Return two tables, given that of the new aliases.

        The first has a row for each `part` that has left an `object`, with a record on either side. The second has each
        `record` in scope with the object that it `was` part of, and its `object` now.
        """
        now = IdentitySnapshot(f"FROM {self._records} SEMI JOIN {self.scope} USING (key)", f"FROM {aliases}")
        records = self._engine.materialize(
            f"SELECT record, n.object, b.object AS was FROM ({now.objects_sql}) n "
            f"JOIN ({self._before.objects_sql}) b USING (record, key)"
        )
        # The part that keeps the object's key stays, or else the first part. All others have left.
        staying_first = "OVER (PARTITION BY was ORDER BY object <> was, object)"
        leaving_parts = (
            f"SELECT was, object AS part, min(record) AS record, first_value(object) {staying_first} AS kept, "
            f"first_value(min(record)) {staying_first} AS kept_record FROM {records} "
            "GROUP BY was, object QUALIFY object <> kept"
        )
        splits = self._engine.materialize(
            "SELECT was AS object, part, least(record, kept_record) AS left_record, "
            f"greatest(record, kept_record) AS right_record FROM ({leaving_parts})"
        )
        return splits, records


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
