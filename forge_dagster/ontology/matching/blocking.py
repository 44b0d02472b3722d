"""Which pairs of records are compared at all."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from forge_dagster.core.quoting import literal
from forge_dagster.ontology.matching.comparisons import LISTED_PARTS, ComparedField
from forge_dagster.sql.engine import Engine

#: Properties, each perhaps with a part. Two records are in one block if they agree in all of them.
BlockingRule = tuple[str, ...]
MOST_RULES = 48
#: However many pairs that gives, blocks of this size are kept.
SMALL_BLOCK = 8
#: In a rule, this makes a missing value equal to another.
WHOLE_RECORD = "*"


def pair_budget(records: int) -> int:
    """How many pairs FORGE's own blocks may give, counting a pair once for each block that it is in."""
    return max(200_000, min(100 * records, 4_250_000 + 15 * records))


def propose_rules(fields: Sequence[ComparedField]) -> list[BlockingRule]:
    """Every field and part alone, then in twos, the strictest first. A typing error then spoils only some."""
    whole = [field.name for field in fields]
    parts = [(field.name, f"{field.name}.{part}") for field in fields for part in field.parts]
    plain = [(name, part) for name, part in parts if part.rpartition(".")[2] not in LISTED_PARTS]
    rules: list[BlockingRule] = [(WHOLE_RECORD,), *((name,) for name in whole), *((part,) for _, part in parts)]
    rules += combinations(whole, 2)
    rules += [(other, part) for name, part in plain for other in whole if other != name]
    rules += combinations(whole, 3)
    rules += [(other, part) for name, part in parts if (name, part) not in plain for other in whole if other != name]
    rules += [(one, two) for (first, one), (second, two) in combinations(plain, 2) if first != second]
    return rules[:MOST_RULES]


def rule_label(rule: BlockingRule) -> str:
    return f"[{', '.join(rule)}]"


@dataclass(frozen=True)
class Blocker:
    """`rows` names a table of normalised records with a `unique_id` and a `mapping`."""

    engine: Engine
    fields: Sequence[ComparedField]
    rules: Sequence[BlockingRule]
    rows: str

    def block_values_sql(self, rule: BlockingRule, rows: str | None = None) -> str:
        """Each record with its blocks under a rule, as text."""
        if rule == (WHOLE_RECORD,):
            texts = [f"coalesce({field.column}, '')" for field in self.fields]
            value = f"nullif(concat_ws(', ', {', '.join(texts)}), {literal(', ' * (len(texts) - 1))})"
        else:
            value = " || ', ' || ".join(map(self._term, rule))
        return f"FROM (SELECT unique_id, {value} AS value FROM {rows or self.rows}) WHERE value IS NOT NULL"

    def _term(self, name: str) -> str:
        own, _, part = name.partition(".")
        field = next(field for field in self.fields if field.name == own)
        return f"unnest({field.parts[part]})" if part in LISTED_PARTS else field.parts[part] if part else field.column

    def block_sizes_table(self) -> str:
        """A table of each block with more than one record."""
        counts = (
            f"SELECT {literal(rule_label(rule))} AS of, value, count(*) AS records FROM ({self.block_values_sql(rule)}) "
            "GROUP BY value HAVING count(*) > 1"
            for rule in self.rules
        )
        return self.engine.materialize(" UNION ALL ".join(counts))

    def largest_block_within_budget(self, sizes: str, most_pairs: int) -> int:
        """The size up to which blocks fit the budget. The smallest say the most about their records."""
        running = "sum(count(*) * records * (records - 1) // 2) OVER (ORDER BY records)"
        pairs = f"SELECT records, {running} AS pairs FROM {sizes}"
        over = self.engine.value(f"SELECT min(records) FROM ({pairs} GROUP BY records) WHERE pairs > {most_pairs}")
        return max(SMALL_BLOCK, over - 1) if over else int((2 * most_pairs) ** 0.5)

    def members_table(self, closed: str, touched: str | None) -> str:
        """A table of each `block` with its records. With `touched`, only the blocks of those records."""
        parts = []
        for number, rule in enumerate(self.rules):
            own = f"SELECT value FROM ({closed}) WHERE of = {literal(rule_label(rule))}"
            rows = f"FROM ({self.block_values_sql(rule, touched)}) ANTI JOIN ({own}) USING (value)"
            if touched:
                rows = f"FROM ({self.block_values_sql(rule)}) SEMI JOIN ({rows}) USING (value)"
            parts.append(f"SELECT hash(value, {number}) AS block, unique_id FROM ({rows})")
        every = self.engine.materialize(" UNION ALL ".join(parts))
        shared = f"SELECT block FROM {every} GROUP BY block HAVING count(*) > 1"
        return self.engine.materialize(f"FROM {every} SEMI JOIN ({shared}) USING (block)")

    def pairs_sql(self, members: str, touched: str | None, distinct_within: Sequence[str]) -> str:
        """Each pair once, as Splink takes them. With `touched`, those with one such record."""
        left = f"(FROM {members} SEMI JOIN {touched} USING (unique_id))" if touched else members
        pairs = (
            "SELECT DISTINCT least(a.unique_id, b.unique_id) AS join_key_l, "
            f"greatest(a.unique_id, b.unique_id) AS join_key_r FROM {left} a JOIN {members} b "
            f"ON a.block = b.block AND a.unique_id {'<>' if touched else '<'} b.unique_id"
        )
        return eligible_pairs_sql(pairs, self.rows, distinct_within)


def eligible_pairs_sql(pairs: str, rows: str, distinct_within: Sequence[str]) -> str:
    if not distinct_within:
        return pairs
    return (
        f"SELECT p.* FROM ({pairs}) p JOIN {rows} a ON a.unique_id = join_key_l "
        f"JOIN {rows} b ON b.unique_id = join_key_r "
        f"WHERE a.mapping <> b.mapping OR a.mapping NOT IN {literal(list(distinct_within))}"
    )
