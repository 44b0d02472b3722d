"""The pairs that training looks at.

Nearly all matches are among the pairs that the blocks give. Those are one stratum, and random other pairs stand for the
rest. So every field and the prior are trained together, with no guess at any rule's recall.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forge_dagster.core.quoting import literal
from forge_dagster.ontology.matching import rivals
from forge_dagster.ontology.matching.blocking import eligible_pairs_sql
from forge_dagster.ontology.matching.comparisons import DIFFERENT, ComparedField, scored_fields
from forge_dagster.ontology.matching.scoring import Scorer, interpolated_bits_sql
from forge_dagster.ontology.matching.spec import Weights

#: The size of the sample from the blocked pairs, and from all others.
MAX_BLOCKED_PAIRS = 300_000
MAX_RANDOM_PAIRS = 100_000
#: Pairs below this weight are nobody's rival, which spares ranking most of them.
_RIVAL_FLOOR = -25

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]


def level_number(field: ComparedField, name: str) -> int:
    return [level.name for level in field.levels].index(name)


@dataclass(frozen=True)
class Patterns:
    """The sampled pairs, grouped by how they compare. Each array has one entry for each such pattern."""

    #: The level of each field, or -1 if its value is missing. A level that contradicts is given as "different".
    levels: Integers
    #: For each text, how far its similarity is on the way to the next level.
    shares: Floats
    #: The bits that term frequencies add for the equal values.
    rarity: Floats
    #: The number of its level in `rivals`, or -1.
    rank: Integers
    #: The numbers of its two mappings, the lesser first.
    mappings: Integers
    is_blocked: Flags
    #: 1 if a person has confirmed the pairs, 0 if rejected, and -1 otherwise.
    label: Integers
    #: How many pairs were compared, and for how many of all pairs of records they stand.
    compared: Floats
    pairs: Floats


class Sample:
    """Compares the sampled pairs once, and gives their patterns under any weights."""

    def __init__(
        self, scorer: Scorer, start: Weights, blocked: str, labelled: str, distinct_within: Sequence[str]
    ) -> None:
        """`blocked` and `labelled` are tables of pairs. The latter also has `is_match`."""
        self._engine = engine = scorer.engine
        self._rows = scorer.rows
        self._distinct_within = distinct_within
        self._fields = scored_fields(scorer.fields)
        #: The number of records of each mapping.
        self.mapping_sizes: dict[str, int] = dict(
            engine.rows(f"SELECT mapping, count(*) FROM {scorer.rows} GROUP BY ALL ORDER BY ALL")
        )
        self._blocked_count = engine.count(f"FROM {blocked}")
        self._sample = engine.materialize(self._sample_sql(blocked, labelled, start.records))
        pairs = f"SELECT DISTINCT join_key_l, join_key_r FROM {self._sample}"
        if distinct_within:
            # A pair's rank depends on rivals that are not in the sample.
            pairs += f" UNION FROM {blocked}"
        scored = scorer.score(engine.materialize(pairs), start, use_splink=False)
        rarities = [
            f"if({field.column}_level = 0, {field.column}_bits - ({start.levels[field.name][field.levels[0].name]}), 0)"
            for field in self._fields
        ]
        #: For each field, the most bits that the rarity of an equal value adds.
        [self.most_rarity] = engine.rows(
            f"SELECT {', '.join(f'greatest(max({each}), 0)' for each in rarities)} FROM {scored}"
        )
        self._compared = f"SELECT *, {' + '.join(rarities)} AS rarity FROM {scored}"

    def _sample_sql(self, blocked: str, labelled: str, records: int) -> str:
        """Return the query for the sampled pairs, with the columns `blocked` and `label`.

        Pairs are picked by hashes of the records' positions in sorted order, so the same records give the same sample.
        """
        is_picked = f"hash(join_key_l, join_key_r) % {max(self._blocked_count, 1)} < {MAX_BLOCKED_PAIRS}"
        two_ids = ", ".join(f"(hash({side} || i::TEXT) % {records})::BIGINT" for side in (1, 2))
        drawn = (
            f"SELECT DISTINCT least({two_ids}) AS join_key_l, greatest({two_ids}) AS join_key_r "
            f"FROM range({min(MAX_RANDOM_PAIRS, 20 * records)}) t(i) WHERE join_key_l < join_key_r"
        )
        eligible = eligible_pairs_sql(drawn, self._rows, self._distinct_within)
        return (
            f"SELECT *, true AS blocked, -1 AS label FROM {blocked} WHERE {is_picked} "
            f"UNION ALL SELECT *, false, -1 FROM ({eligible}) ANTI JOIN {blocked} USING (join_key_l, join_key_r) "
            f"UNION ALL SELECT join_key_l, join_key_r, true, is_match::INTEGER FROM {labelled}"
        )

    def patterns(self, ranked_by: Weights | None) -> Patterns:
        """Group the pairs, and scale each stratum up to its true size. With weights, rank the pairs by them."""
        fields, width = self._fields, len(self._fields)
        compared = f"SELECT *, -1 AS rank, 0 AS one, 0 AS other FROM ({self._compared})"
        if ranked_by:
            compared = self._ranked_sql(ranked_by)
        # Rounding keeps the number of patterns small.
        columns = ["round(2 * rarity) / 2", "rank", "one", "other", "blocked", "label"]
        columns += [f"{field.column}_level" for field in fields]
        columns += [f"round(2 * {field.column}_share) / 2" if field.gram_text else "0.0" for field in fields]
        rows = self._engine.rows(
            f"SELECT count(*), {', '.join(f'({column})::DOUBLE' for column in columns)} FROM ({compared}) "
            f"JOIN {self._sample} ON l = join_key_l AND r = join_key_r GROUP BY ALL ORDER BY ALL"
        )
        table = np.array(rows, dtype=np.float64).reshape(-1, 7 + 2 * width)
        counts, integers = table[:, 0], table.astype(np.int64)
        is_blocked, label, levels = integers[:, 5] == 1, integers[:, 6], integers[:, 7 : 7 + width]
        for field, field_levels in zip(fields, levels.T, strict=True):
            for number, level in enumerate(field.levels):
                if level.contradicts:
                    field_levels[field_levels == number] = level_number(field, DIFFERENT)

        # Labelled pairs were not drawn at random, and so stand for none.
        pairs = counts * (label < 0)
        for stratum, size in ((is_blocked, self._blocked_count), (~is_blocked, self._count_other_pairs())):
            pairs[stratum] *= size / max(pairs[stratum].sum(), 1)
        shares, rarity, rank, mappings = table[:, 7 + width :], table[:, 1], integers[:, 2], integers[:, 3:5]
        return Patterns(levels, shares, rarity, rank, mappings, is_blocked, label, counts, pairs)

    def likely_matches(self, weights: Weights) -> str:
        """Return a table of the compared pairs, as `l` and `r`, that are likely matches if their rank is the best."""
        at_best = f"{self._weight_sql(weights)} + {rivals.most_bits(weights)}"
        return self._engine.materialize(f"SELECT l, r FROM ({self._compared}) WHERE {at_best} >= 0")

    def _weight_sql(self, weights: Weights) -> str:
        terms = " + ".join(interpolated_bits_sql(field, weights) for field in self._fields)
        return f"round({weights.prior} + rarity + {terms}, 6)"

    def _ranked_sql(self, weights: Weights) -> str:
        """Return the query for the compared pairs with their `rank`, and their mappings as `one` and `other`."""
        has_evidence = " OR ".join(f"{field.column}_level >= 0" for field in self._fields)
        weight = f"if({has_evidence}, {self._weight_sql(weights)}, '-inf')"
        contenders = self._engine.materialize(
            f"SELECT l, r, {weight} AS weight, false AS is_rejected, {rivals.SIDE_COLUMNS} FROM ({self._compared}) "
            f"JOIN {self._rows} a ON a.unique_id = l JOIN {self._rows} b ON b.unique_id = r"
        )
        numbers = ", ".join(f"list_position({literal(list(self.mapping_sizes))}, {side}_mapping) - 1" for side in "lr")
        ranks = rivals.rank_sql(self._engine, contenders, self._distinct_within, _RIVAL_FLOOR)
        return (
            f"SELECT c.*, rank, least({numbers}) AS one, greatest({numbers}) AS other "
            f"FROM ({self._compared}) c JOIN ({ranks}) USING (l, r)"
        )

    def _count_other_pairs(self) -> int:
        """Return the number of pairs that no block gives, without those inside a mapping that has no duplicates."""
        records = sum(self.mapping_sizes.values())
        within = sum(size * (size - 1) for name, size in self.mapping_sizes.items() if name in self._distinct_within)
        return (records * (records - 1) - within) // 2 - self._blocked_count
