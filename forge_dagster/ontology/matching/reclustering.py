"""Clusters the keys that a change can reach, names the objects, and tells which merged and split."""

from collections.abc import Sequence
from dataclasses import dataclass

from forge_dagster.core.quoting import literal
from forge_dagster.ontology.matching.clustering import Clustering, UnionFind
from forge_dagster.ontology.matching.edges import decided_pairs_sql
from forge_dagster.ontology.matching.scoring import probability_sql
from forge_dagster.ontology.matching.spec import Match
from forge_dagster.sql.engine import Engine
from forge_dagster.store.records import Decision, active_decisions

_BEST = "(NOT given, since, key)"


@dataclass(frozen=True)
class IdentitySnapshot:
    """Queries for records with their own `key`, whether it is `given` and `since` when, and for the aliases."""

    records: str
    aliases: str

    @property
    def objects_sql(self) -> str:
        own = f"SELECT record, mapping, key, given, since FROM ({self.records})"
        return f"SELECT r.*, coalesce(object, key) AS object FROM ({own}) r LEFT JOIN ({self.aliases}) USING (key)"


class Reclusterer:
    """`scope` names a table of every `key` whose alias may change. `seeds` is None for all keys."""

    def __init__(
        self,
        engine: Engine,
        records: str,
        edges: str,
        before: IdentitySnapshot,
        decisions: Sequence[Decision],
        match: Match | None,
        seeds: str | None,
    ) -> None:
        self._engine, self._before, self._decisions = engine, before, decisions
        self._link_above = match.link_above if match else 1
        self._distinct = match.distinct_within if match else ()
        self._scored = f"SELECT unnest([left_record, right_record]) FROM ({edges}) WHERE method = 'score'"
        self._records = engine.materialize(f"SELECT record, mapping, key, given, since FROM ({records})")
        pairs = decided_pairs_sql(active_decisions(decisions))
        decided = f"SELECT left_record, right_record, kind AS method, id AS decision FROM ({pairs})"
        self._edges = engine.create_view(
            f"SELECT e.*, {probability_sql('weight')} AS chance, a.key AS left_key, b.key AS right_key "
            f"FROM (FROM ({edges}) UNION ALL BY NAME {decided}) e JOIN {self._records} a ON a.record = left_record "
            f"JOIN {self._records} b ON b.record = right_record WHERE a.key <> b.key"
        )
        self.scope = self._reach(seeds)

    def _reach(self, seeds: str | None) -> str:
        joining = f"method <> 'reject' AND coalesce(chance >= {literal(self._link_above)}, true)"
        moved = f"FROM ({self._before.records}) b JOIN {self._records} r USING (record) WHERE b.key <> r.key"
        steps = self._engine.materialize(
            f"SELECT unnest([one, other]) AS key, unnest([other, one]) AS next FROM (SELECT left_key AS one, "
            f"right_key AS other FROM {self._edges} WHERE {joining} UNION ALL SELECT key, object FROM "
            f"({self._before.aliases}) UNION ALL SELECT b.key, r.key {moved})"
        )
        if seeds is None:
            return self._engine.materialize(f"SELECT DISTINCT key FROM {steps}")
        start = f"SELECT DISTINCT key FROM {steps} SEMI JOIN ({seeds}) USING (key)"
        return self._engine.materialize(
            f"WITH RECURSIVE found AS ({start} UNION SELECT next FROM {steps} JOIN found USING (key)) FROM found"
        )

    def recluster(self) -> tuple[str, str]:
        """Tables of the aliases in scope, and of the edges that merged what was apart before."""
        engine = self._engine
        bits = " ".join(f"WHEN {literal(name)} THEN {1 << n}" for n, name in enumerate(self._distinct))
        keys = engine.materialize(
            f"SELECT row_number() OVER (ORDER BY key) - 1 AS n, key, bool_or(r.given) AS given, "
            f"least(min(r.since), min(a.since)) AS since, coalesce(min(a.object), min(b.object), key) AS was, "
            f"count_if(record IN ({self._scored})) AS scored, "
            f"bit_or({f'CASE mapping {bits} ELSE 0 END' if bits else 0}::HUGEINT) AS sources FROM {self._records} r "
            f"SEMI JOIN {self.scope} USING (key) LEFT JOIN ({self._before.aliases}) a USING (key) "
            f"LEFT JOIN (SELECT record, object FROM ({self._before.objects_sql})) b USING (record) GROUP BY key"
        )
        order = (
            "list_position(['confirm', 'crosswalk', 'key'], method), decision, weight DESC, left_record, right_record"
        )
        edges = engine.materialize(
            f"SELECT row_number() OVER (ORDER BY {order}, property, value) AS number, e.*, a.n AS one, b.n AS other "
            f"FROM {self._edges} e JOIN {keys} a ON a.key = left_key JOIN {keys} b ON b.key = right_key"
        )
        known = engine.rows(f"SELECT sources, min(n) OVER (PARTITION BY was), scored FROM {keys} ORDER BY n")
        clustering = Clustering(
            [row[0] for row in known], engine.rows(f"SELECT one, other FROM {edges} WHERE method = 'reject'")
        )
        listed = f"SELECT one, other, number{{}} FROM {edges} WHERE method {{}} ORDER BY number"
        clustering.join_certain(engine.rows(listed.format("", "NOT IN ('score', 'reject')")))
        clustering.join_scored(
            engine.rows(listed.format(", chance", "= 'score'")), [row[2] for row in known], self._link_above
        )
        earlier, merging = UnionFind(len(known)), []
        for one, other, number in clustering.joins:
            if earlier.find(known[one][1]) != earlier.find(known[other][1]):
                earlier.join(known[one][1], known[other][1])
                merging.append(number)
        clusters = self._loaded(n=range(len(known)), cluster=[clustering.groups.find(n) for n in range(len(known))])
        aliases = self._named(engine.materialize(f"FROM {keys} JOIN {clusters} USING (n)"))
        return aliases, engine.materialize(f"FROM {edges} SEMI JOIN {self._loaded(number=merging)} USING (number)")

    def _loaded(self, **columns: Sequence[int]) -> str:
        """As text, since loading Arrow would cost a small build more than all of its clustering."""
        picks = (f"unnest('[{','.join(map(str, values))}]'::BIGINT[]) AS {name}" for name, values in columns.items())
        return self._engine.materialize(f"SELECT {', '.join(picks)}")

    def _named(self, live: str) -> str:
        """A key whose records are gone stays with the object, and goes on naming it. One that its records have
        replaced follows them as an alias.
        """
        before = f"FROM ({self._before.objects_sql}) SEMI JOIN {self.scope} USING (key)"
        surviving = self._engine.materialize(
            f"SELECT b.key AS old_key, b.given AS was_given, b.since AS old_since, b.object, l.* FROM ({before}) b "
            f"JOIN {self._records} r USING (record) JOIN {live} l ON l.key = r.key"
        )
        heirs = (
            f"SELECT object, arg_min(cluster, {_BEST}) AS cluster FROM {surviving} "
            "WHERE key = old_key OR NOT was_given GROUP BY object"
        )
        gone = f"FROM ({self._before.aliases}) WHERE key NOT IN (SELECT old_key FROM {surviving})"
        gone += f" AND key NOT IN (SELECT key FROM {live})"
        outgrown = f"FROM {surviving} WHERE old_key NOT IN (SELECT key FROM {live}) GROUP BY old_key"
        members = (
            f"SELECT key, given, since, cluster, true AS names, key = was AS named FROM {live} "
            f"UNION ALL SELECT key, given, since, cluster, key = object, key = object "
            f"FROM ({gone}) JOIN ({heirs}) USING (object) "
            f"UNION ALL SELECT old_key, bool_or(was_given), min(old_since), arg_min(cluster, key), false, false "
            f"{outgrown}"
        )
        name = "first_value(key) OVER (PARTITION BY cluster ORDER BY NOT names, NOT given, since, NOT named, key)"
        return self._engine.materialize(
            f"SELECT key, {name} AS object, given, since FROM ({members}) "
            "QUALIFY count(*) OVER (PARTITION BY cluster) > 1"
        )

    def splits_sql(self, aliases: str) -> str:
        """For each part that left an object: a record of either side, and the decision that parted them, if any."""
        now = IdentitySnapshot(
            f"FROM {self._records} SEMI JOIN {self.scope} USING (key)", f"FROM {aliases}"
        ).objects_sql
        records = self._engine.materialize(
            f"SELECT record, n.object, b.object AS was FROM ({now}) n "
            f"JOIN ({self._before.objects_sql}) b USING (record, key)"
        )
        first = "OVER (PARTITION BY was ORDER BY object <> was, object)"
        parts = (
            f"SELECT was, object, min(record) AS record, first_value(object) {first} AS kept, "
            f"first_value(min(record)) {first} AS kept_record FROM {records} "
            "GROUP BY was, object QUALIFY object <> kept"
        )
        across = (
            f"SELECT d.*, a.was, unnest([a.object, b.object]) AS object FROM ({decided_pairs_sql(self._decisions)}) d "
            f"JOIN {records} a ON a.record = left_record JOIN {records} b ON b.record = right_record "
            "WHERE a.was = b.was AND a.object <> b.object"
        )
        return (
            "SELECT coalesce(left_record, least(record, kept_record)) AS left_record, "
            "coalesce(right_record, greatest(record, kept_record)) AS right_record, id AS decision, was AS object "
            f"FROM ({parts}) LEFT JOIN ({across}) USING (was, object) "
            "QUALIFY row_number() OVER (PARTITION BY was, object ORDER BY id DESC) = 1"
        )
