"""Groups keys into objects by following their edges, the strongest first. Keys and edges are numbered from here on.

Plain connected components would let one doubtful record chain two groups of strangers. So a scored edge joins two
groups only if the pairs between them are, on average, more likely to match than not (average linkage).

Two invariants hold after every join. No group has both keys of a pair that a person rejected. And no scored edge has
brought two records of a mapping without duplicates into one group.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

#: The two keys, and the edge's number.
Edge = tuple[int, int, int]
#: The same, and the probability of a match.
ScoredEdge = tuple[int, int, int, float]


class UnionFind:
    """Disjoint sets of the numbers from 0 to `size` - 1. Each set is known by one of its members, its root."""

    def __init__(self, size: int) -> None:
        self._parent = list(range(size))

    def find(self, member: int) -> int:
        """Return the root of a member's set."""
        parent = self._parent
        while parent[member] != member:
            parent[member] = parent[parent[member]]
            member = parent[member]
        return member

    def join(self, kept: int, other: int) -> None:
        """Merge two sets. The root of the first stays the root."""
        self._parent[self.find(other)] = self.find(kept)


class Clustering:
    """The groups so far. Call `join_certain` and then `join_scored`."""

    def __init__(self, mapping_bits: Sequence[int], rejected: Iterable[tuple[int, int]]) -> None:
        """`mapping_bits` holds for each key one bit for each mapping without duplicates of which it has a record."""
        self.groups = UnionFind(len(mapping_bits))
        #: The edges that joined two groups, in order.
        self.joins: list[Edge] = []
        self._mapping_bits = list(mapping_bits)
        #: For each group, the keys that must stay out of it.
        self._rejected: dict[int, set[int]] = defaultdict(set)
        for one, other in rejected:
            self._rejected[one].add(other)
            self._rejected[other].add(one)

    def join_certain(self, edges: Iterable[Edge]) -> None:
        """Follow edges that have no score. Only a person's rejection stops these."""
        for edge in edges:
            one, other = self.groups.find(edge[0]), self.groups.find(edge[1])
            if self._may_join(one, other):
                self._join(one, other, edge)

    def join_scored(self, edges: Sequence[ScoredEdge], record_counts: Sequence[int], link_above: float) -> None:
        """Follow the scored edges that reach `link_above`. They must be sorted, with the most probable first.

        `record_counts` holds for each key how many of its records have a scored edge. A pair of such records that has
        no edge counts as 0 in the average.
        """
        find = self.groups.find
        # Two single records that reach a low threshold must be able to join.
        min_average = min(0.5, link_above - 1e-9)
        # For two groups, the sum of the probabilities of all edges between them.
        sums: dict[int, dict[int, float]] = defaultdict(dict)
        for left, right, _, probability in edges:
            one, other = find(left), find(right)
            if one != other:
                sums[one][other] = sums[other][one] = sums[one].get(other, 0) + probability
        sizes: Counter[int] = Counter()
        for key, count in enumerate(record_counts):
            sizes[find(key)] += count

        for left, right, number, probability in edges:
            if probability < link_above:
                break
            one, other = find(left), find(right)
            if not self._may_join(one, other) or self._mapping_bits[one] & self._mapping_bits[other]:
                continue
            if sums[one][other] <= min_average * sizes[one] * sizes[other]:
                continue
            # Keep the group with more neighbours, so that fewer sums have to move.
            if len(sums[one]) < len(sums[other]):
                one, other = other, one
            self._join(one, other, (left, right, number))
            sizes[one] += sizes.pop(other)
            _move_sums(sums, one, other)

    def _may_join(self, one: int, other: int) -> bool:
        return one != other and not any(self.groups.find(key) == other for key in self._rejected.get(one, ()))

    def _join(self, kept: int, other: int, edge: Edge) -> None:
        self.groups.join(kept, other)
        self._mapping_bits[kept] |= self._mapping_bits[other]
        if other in self._rejected:
            self._rejected[kept] |= self._rejected.pop(other)
        self.joins.append(edge)


def _move_sums(sums: dict[int, dict[int, float]], kept: int, absorbed: int) -> None:
    """Add the sums between an absorbed group and its neighbours to those of the group that absorbed it."""
    del sums[kept][absorbed], sums[absorbed][kept]
    for neighbour, total in sums.pop(absorbed).items():
        del sums[neighbour][absorbed]
        sums[kept][neighbour] = sums[neighbour][kept] = sums[kept].get(neighbour, 0) + total
