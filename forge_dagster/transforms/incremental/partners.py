"""Cuts the large slots of a SELECT down to the rows that its few changed rows can meet.

**Idea.** A term such as `<added orders> JOIN items JOIN products` would scan all items and products. Following the
SELECT's `links` from the added orders, it gets only their items, and then only the products of those. For an input,
that is a slice which other terms and steps share. A subquery is computed for these keys alone.

**Invariant.** The SELECT gives the same result as before. This only saves work.
"""

from collections.abc import Collection, Mapping, Sequence

from forge_dagster.transforms.incremental.links import Link
from forge_dagster.transforms.incremental.relation import KeySet
from forge_dagster.transforms.incremental.template import SlotRows, TemplateRelation, as_version

#: The slots at the two ends of some links, and the source's column for each of the target's.
_Edges = dict[tuple[int, int], dict[str, str]]


def restrict_partners(
    select: TemplateRelation, links: Sequence[Link], slot_rows: SlotRows, known_keys: Mapping[int, KeySet] | None = None
) -> dict[int, str]:
    """Replace each large slot that has all its rows by those that the slots with few rows can meet.

    `known_keys` has the keys to which some of the slots with few rows were restricted.
    """
    rows, keys_of = dict(slot_rows), dict(known_keys or {})
    edges: _Edges = {}
    for (source, source_column), (target, target_column) in links:
        edges.setdefault((source, target), {})[target_column] = source_column
    large = {index for index, slot in enumerate(select.slots) if slot.relation.is_large}

    while edge := _next_edge(edges, [index for index in rows if not as_version(rows[index])], large):
        (source, target), columns = edge, edges.pop(edge)
        known = keys_of.get(source)
        if known and set(columns.values()) <= known.columns.keys():
            # With the very same keys, a CTE that is joined to itself is computed once.
            keys = KeySet(known.table, {name: known.columns[partner] for name, partner in columns.items()})
        else:
            table = select.context.table_of(rows[source])
            rows[source], keys = f"FROM {table}", KeySet(table, columns)
        version = as_version(rows[target])
        assert version is not None
        if restricted := select.slots[target].relation.table_with_keys(version, keys):
            rows[target], keys_of[target] = f"FROM {restricted}", keys
    return rows


def _next_edge(edges: _Edges, restricted: Sequence[int], large: Collection[int]) -> tuple[int, int] | None:
    """Return the first edge on the shortest way from a restricted slot to a large one that is not restricted yet."""
    first_edge_to: dict[int, tuple[int, int] | None] = dict.fromkeys(restricted)
    waiting = list(restricted)
    for slot in waiting:
        for source, target in edges:
            if source == slot and target not in first_edge_to:
                first_edge_to[target] = first_edge_to[slot] or (source, target)
                if target in large:
                    return first_edge_to[target]
                waiting.append(target)
    return None
