"""Groups keys into objects, the strongest reason first. Keys are numbered, and so is each edge."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

#: The two keys, and the edge's number.
Edge = tuple[int, int, int]


class UnionFind:
    def __init__(self, size: int) -> None:
        self._parent = list(range(size))

    def find(self, member: int) -> int:
        parent = self._parent
        while parent[member] != member:
            parent[member] = parent[parent[member]]
            member = parent[member]
        return member

    def join(self, kept: int, other: int) -> None:
        self._parent[self.find(other)] = self.find(kept)


class Clustering:
    """`sources` holds for each key a bit for each mapping without duplicates that it has a record of."""

    def __init__(self, sources: Sequence[int], apart: Iterable[tuple[int, int]]) -> None:
        self.groups = UnionFind(len(sources))
        #: The edges that joined two groups, in order.
        self.joins: list[Edge] = []
        self._sources = list(sources)
        self._apart: dict[int, set[int]] = defaultdict(set)
        for one, other in apart:
            self._apart[one].add(other)
            self._apart[other].add(one)

    def join_certain(self, edges: Iterable[Edge]) -> None:
        """Only a person's rejection stops these."""
        for edge in edges:
            one, other = self.groups.find(edge[0]), self.groups.find(edge[1])
            if self._may_join(one, other):
                self._join(one, other, edge)

    def join_scored(
        self, edges: Sequence[tuple[int, int, int, float]], records: Sequence[int], link_above: float
    ) -> None:
        """Edges come with their probability, the highest first. `records` counts each key's that have any edge.

        Two groups join only if their pairs are more likely than not on average, so one record cannot chain them.
        """
        find, least = self.groups.find, min(0.5, link_above - 1e-9)
        sums: dict[int, dict[int, float]] = defaultdict(dict)
        for left, right, _, chance in edges:
            if (one := find(left)) != (other := find(right)):
                sums[one][other] = sums[other][one] = sums[one].get(other, 0) + chance
        sizes: Counter[int] = Counter()
        for key, count in enumerate(records):
            sizes[find(key)] += count
        for left, right, number, chance in edges:
            if chance < link_above:
                break
            one, other = find(left), find(right)
            if not self._may_join(one, other) or self._sources[one] & self._sources[other]:
                continue
            if sums[one][other] > least * sizes[one] * sizes[other]:
                one, other = (one, other) if len(sums[one]) >= len(sums[other]) else (other, one)
                self._join(one, other, (left, right, number))
                sizes[one] += sizes.pop(other)
                del sums[one][other], sums[other][one]
                for third, total in sums.pop(other).items():
                    del sums[third][other]
                    sums[one][third] = sums[third][one] = sums[one].get(third, 0) + total

    def _may_join(self, one: int, other: int) -> bool:
        return one != other and not any(self.groups.find(key) == other for key in self._apart.get(one, ()))

    def _join(self, kept: int, other: int, edge: Edge) -> None:
        self.groups.join(kept, other)
        self._sources[kept] |= self._sources[other]
        if other in self._apart:
            self._apart[kept] |= self._apart.pop(other)
        self.joins.append(edge)
