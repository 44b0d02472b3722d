"""Blocking chooses the pairs of records that are compared at all, since there are too many pairs to score them all.

A rule such as `[last, born]` puts the records that agree in those properties into one block, and every two records
of a block are a pair. Users may write the rules. Otherwise FORGE proposes many, so that a typing error spoils only some
of them, and leaves out the largest blocks until the pairs fit a budget.

The rules and the blocks that are left out are frozen with the match model. So a new record meets the same partners in
an incremental build as in a full one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from forge_dagster.core.quoting import literal
from forge_dagster.ontology.matching.comparisons import ComparedField
from forge_dagster.ontology.matching.grams import neighbour_members_sql
from forge_dagster.sql.engine import Engine

#: Terms such as `name` or `name.start`. Two records are in one block if they agree in all of them.
BlockingRule = tuple[str, ...]
MAX_RULES = 48
#: Blocks of up to this many records are kept even if that exceeds the budget.
SMALL_BLOCK = 8
#: The term for all fields together. Unlike in other terms, two missing values agree in it.
WHOLE_RECORD = "*"


def pair_budget(records: int) -> int:
    """Return how many pairs FORGE's own rules may give: 100 for each of 50,000 records, and 15 for each further one.

    A pair counts once for each block that it is in.
    """
    return max(200_000, min(100 * records, 4_250_000 + 15 * records))


def propose_rules(fields: Sequence[ComparedField]) -> list[BlockingRule]:
    """Return rules of each field and each part alone, and then of their combinations, the most useful first."""
    names = [field.name for field in fields if not field.is_detail]
    # A part is known by its field's name and its term.
    parts = {(field.name, f"{field.name}.{key}"): part for field in fields for key, part in field.parts.items()}
    single_parts = [key for key, part in parts.items() if part.is_combined and not part.is_list]
    list_parts = [key for key, part in parts.items() if part.is_combined and part.is_list]

    def with_another_field(some_parts: Sequence[tuple[str, str]]) -> list[BlockingRule]:
        return [(other, term) for name, term in some_parts for other in names if other != name]

    rules: list[BlockingRule] = [(WHOLE_RECORD,)]
    rules += [(name,) for name in names]
    rules += [(term,) for _, term in parts]
    rules += [neighbour_rule(field) for field in fields if field.gram_text]
    rules += combinations(names, 2)
    rules += with_another_field(single_parts)
    rules += combinations(names, 3)
    rules += with_another_field(list_parts)
    for (name, term), (other_name, other_term) in combinations(single_parts, 2):
        if name != other_name:
            rules.append((term, other_term))
    return rules[:MAX_RULES]


def neighbour_rule(field: ComparedField) -> BlockingRule:
    """Return the rule that pairs each text with its nearest neighbours, which `grams` explains. It makes no blocks."""
    return (f"{field.name}.neighbours",)


def rule_label(rule: BlockingRule) -> str:
    """Return a rule as text such as `[last, born]`. Messages show it, and a model's frequencies store it."""
    return f"[{', '.join(rule)}]"


@dataclass(frozen=True)
class Blocker:
    """Makes the blocks and the pairs that some rules give."""

    engine: Engine
    fields: Sequence[ComparedField]
    rules: Sequence[BlockingRule]
    #: A table of the records with their features, a `unique_id` and a `mapping`.
    rows: str

    @property
    def _neighbour_fields(self) -> list[ComparedField]:
        return [field for field in self.fields if neighbour_rule(field) in self.rules]

    @property
    def block_rules(self) -> list[BlockingRule]:
        """The rules that make blocks of equal values."""
        return [rule for rule in self.rules if rule not in map(neighbour_rule, self.fields)]

    def block_values_sql(self, rule: BlockingRule, rows: str | None = None) -> str:
        """Return the query for each record's blocks under a rule. `rows` is a table of only some records.

        FROM (SELECT unique_id, f1 || ', ' || left(f2, 4) AS value FROM rows) WHERE value IS NOT NULL
        """
        if rule == (WHOLE_RECORD,):
            texts = [f"coalesce({field.column}, '')" for field in self.fields if not field.is_detail]
            all_missing = ", " * (len(texts) - 1)
            value = f"nullif(concat_ws(', ', {', '.join(texts)}), {literal(all_missing)})"
        else:
            value = " || ', ' || ".join(map(self._term_sql, rule))
        return f"FROM (SELECT unique_id, {value} AS value FROM {rows or self.rows}) WHERE value IS NOT NULL"

    def _term_sql(self, term: str) -> str:
        name, _, key = term.partition(".")
        field = next(field for field in self.fields if field.name == name)
        if not key:
            return field.column
        part = field.parts[key]
        return f"unnest({part.sql})" if part.is_list else part.sql

    def block_sizes_table(self) -> str:
        """Return a table of the blocks with several records: the rule's label as `of`, the `value`, and `records`."""
        counts = (
            f"SELECT {literal(rule_label(rule))} AS of, value, count(*) AS records "
            f"FROM ({self.block_values_sql(rule)}) GROUP BY value HAVING count(*) > 1"
            for rule in self.block_rules
        )
        return self.engine.materialize(" UNION ALL ".join(counts))

    def largest_block_within_budget(self, sizes: str, budget: int) -> int:
        """Return the size up to which blocks are kept. The smallest go first, since a rare value says the most."""
        running_total = "sum(count(*) * records * (records - 1) // 2) OVER (ORDER BY records)"
        pairs_by_size = f"SELECT records, {running_total} AS pairs FROM {sizes} GROUP BY records"
        too_large = self.engine.value(f"SELECT min(records) FROM ({pairs_by_size}) WHERE pairs > {budget}")
        if too_large:
            return int(max(SMALL_BLOCK, too_large - 1))
        # All blocks fit. The limit is then the size at which one block would use up the whole budget.
        return int((2 * budget) ** 0.5)

    def members_table(self, frequencies: str, changed: str | None) -> str:
        """Return a table of each `block` with the `unique_id` of each of its records, and whether that `looks_up` it.

        Two records of a block are a pair if either looks it up. That is all of them, except for nearest neighbours.
        `frequencies` is the model's table, which lists the blocks to leave out. If `changed` names a table of some
        records, only their blocks are made.
        """
        queries = []
        for number, rule in enumerate(self.block_rules):
            excluded = f"SELECT value FROM {frequencies} WHERE of = {literal(rule_label(rule))}"
            members = f"FROM ({self.block_values_sql(rule, changed)}) ANTI JOIN ({excluded}) USING (value)"
            if changed:
                members = f"FROM ({self.block_values_sql(rule)}) SEMI JOIN ({members}) USING (value)"
            queries.append(f"SELECT hash(value, {number}) AS block, unique_id, true AS looks_up FROM ({members})")
        for field in self._neighbour_fields:
            members = neighbour_members_sql(self.rows, field, frequencies)
            if changed:
                members = (
                    f"FROM ({members}) SEMI JOIN ({neighbour_members_sql(changed, field, frequencies)}) USING (value)"
                )
            block = f"hash(value, {literal(field.name)})"
            queries.append(f"SELECT {block} AS block, unique_id, looks_up FROM ({members})")
        all_members = self.engine.materialize(" UNION ALL ".join(queries))
        shared_blocks = f"SELECT block FROM {all_members} GROUP BY block HAVING count(*) > 1"
        members = self.engine.materialize(f"FROM {all_members} SEMI JOIN ({shared_blocks}) USING (block)")
        # The tables of members are the largest of a build, with a row for each record and rule.
        self.engine.execute(f"DROP TABLE {all_members}")
        return members

    def largest_block_needed(self, members: str, pairs: str) -> int:
        """Return the size up to which blocks must be kept, so that each pair of a table of `l` and `r` shares one."""
        shared = (
            f"SELECT l, r, a.block FROM {pairs} JOIN {members} a ON a.unique_id = l "
            f"JOIN {members} b ON b.unique_id = r AND a.block = b.block WHERE a.looks_up OR b.looks_up"
        )
        sizes = f"SELECT block, count(*) AS size FROM {members} GROUP BY block"
        smallest = f"SELECT min(size) AS size FROM ({shared}) JOIN ({sizes}) USING (block) GROUP BY l, r"
        return int(self.engine.value(f"SELECT coalesce(max(size), 0) FROM ({smallest})"))

    def pairs_sql(self, members: str, changed: str | None, distinct_within: Sequence[str]) -> str:
        """Return the query for each pair once, in Splink's columns. With `changed`, only pairs with such a record."""
        if changed:
            left = f"(FROM {members} SEMI JOIN {changed} USING (unique_id))"
            condition = "a.unique_id <> b.unique_id AND (a.looks_up OR b.looks_up)"
        else:
            left, condition = f"(FROM {members} WHERE looks_up)", "a.unique_id < b.unique_id OR NOT b.looks_up"
        pairs = (
            "SELECT DISTINCT least(a.unique_id, b.unique_id) AS join_key_l, "
            f"greatest(a.unique_id, b.unique_id) AS join_key_r FROM {left} a JOIN {members} b USING (block) "
            f"WHERE {condition}"
        )
        return eligible_pairs_sql(pairs, self.rows, distinct_within)


def eligible_pairs_sql(pairs: str, rows: str, distinct_within: Sequence[str]) -> str:
    """Return the query for the pairs, without those whose records are both from a mapping that has no duplicates."""
    if not distinct_within:
        return pairs
    return (
        f"SELECT p.* FROM ({pairs}) p JOIN {rows} a ON a.unique_id = join_key_l "
        f"JOIN {rows} b ON b.unique_id = join_key_r "
        f"WHERE a.mapping <> b.mapping OR a.mapping NOT IN {literal(list(distinct_within))}"
    )
