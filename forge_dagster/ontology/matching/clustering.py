"""Groups keys into objects by following their edges, the strongest first. Keys and edges are numbered from here on.

Plain connected components would let one doubtful record chain two groups of strangers. So a scored edge joins two
groups only if all pairs between them speak for that, in one of two ways:

- They are, on average, more likely to match than not (average linkage).
- Their certain matches outvote the pairs that do not match, such as one that a typing error has spoilt.

A confirmation joins whole objects, and takes no part in that vote. Otherwise the records of one side would count
against the partners of the other, and push them out. So there are two partitions: the *groups* that the data makes, and
the *objects*, each of which is one or more groups that people have joined.

Two invariants hold after every join. No object has both keys of a pair that a person rejected. And no scored edge has
brought two records of a mapping without duplicates into one object, unless a person has joined two such records in it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

#: The two keys, and the edge's number.
Edge = tuple[int, int, int]
#: The same, followed by the probability of a match and by its weight in bits.
ScoredEdge = tuple[int, int, int, float, float]
#: A match of this weight is wrong once in a million times. It outvotes one other pair for every so many bits.
CERTAIN_WEIGHT = 20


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


class _Votes(NamedTuple):
    """The sums over the edges between two groups."""

    probability: float
    #: The bits of the certain matches.
    certainty: float

    def speak_for_joining(self, pairs: int, min_average: float) -> bool:
        return self.probability > min_average * pairs or self.certainty >= CERTAIN_WEIGHT * (pairs - self.probability)


_NO_VOTES = _Votes(0, 0)


class Clustering:
    """The objects so far. Call `join_confirmed`, `join_certain` and `join_scored`, in this order."""

    def __init__(self, mapping_bits: Sequence[int], rejected: Iterable[tuple[int, int]]) -> None:
        """`mapping_bits` holds for each key one bit for each mapping without duplicates of which it has a record."""
        self.objects = UnionFind(len(mapping_bits))
        #: The edges that joined two objects, in order.
        self.joins: list[Edge] = []
        self._groups = UnionFind(len(mapping_bits))
        self._object_bits = list(mapping_bits)
        self._group_bits = list(mapping_bits)
        #: The objects in which a person has joined two records of a mapping without duplicates.
        self._with_duplicates: set[int] = set()
        #: For each object, the keys that must stay out of it.
        self._rejected: dict[int, set[int]] = defaultdict(set)
        for one, other in rejected:
            self._rejected[one].add(other)
            self._rejected[other].add(one)

    def join_confirmed(self, edges: Iterable[Edge]) -> None:
        """Follow people's confirmations. Only a rejection stops these."""
        for edge in edges:
            one, other = self.objects.find(edge[0]), self.objects.find(edge[1])
            if one == other or self._is_rejected(one, other):
                continue
            if self._object_bits[one] & self._object_bits[other]:
                self._with_duplicates.add(one)
            self._join_objects(edge)

    def join_certain(self, edges: Iterable[Edge]) -> None:
        """Follow the edges that need no score. Only a rejection stops these."""
        for edge in edges:
            if not self._is_rejected(self.objects.find(edge[0]), self.objects.find(edge[1])):
                self._join_groups(self._groups.find(edge[0]), self._groups.find(edge[1]))
                self._join_objects(edge)

    def join_scored(self, edges: Sequence[ScoredEdge], record_counts: Sequence[int], link_above: float) -> None:
        """Follow the scored edges that reach `link_above`. They must be sorted, with the most probable first.

        `record_counts` holds for each key how many of its records have a scored edge. Only those have a vote.
        """
        find = self._groups.find
        # Two single records that reach a low threshold must be able to join.
        min_average = min(0.5, link_above - 1e-9)
        votes: dict[int, dict[int, _Votes]] = defaultdict(dict)
        for left, right, _, probability, weight in edges:
            one, other = find(left), find(right)
            if one != other:
                _add_votes(votes, one, other, probability, weight if weight >= CERTAIN_WEIGHT else 0)
        sizes: Counter[int] = Counter()
        for key, count in enumerate(record_counts):
            sizes[find(key)] += count

        waiting = [edge[:3] for edge in edges if edge[3] >= link_above]
        # Later joins can turn the vote on an earlier edge, so those that lost are tried until nothing changes.
        while waiting:
            outvoted, has_joined = [], False
            for edge in waiting:
                one, other = find(edge[0]), find(edge[1])
                if one == other or not self._may_join_by_score(one, other):
                    continue
                if not votes[one][other].speak_for_joining(sizes[one] * sizes[other], min_average):
                    outvoted.append(edge)
                    continue
                # Keep the group with more neighbours, so that fewer votes have to move.
                if len(votes[one]) < len(votes[other]):
                    one, other = other, one
                self._join_groups(one, other)
                self._join_objects(edge)
                sizes[one] += sizes.pop(other)
                _move_votes(votes, one, other)
                has_joined = True
            waiting = outvoted if has_joined else []

    def _may_join_by_score(self, one_group: int, other_group: int) -> bool:
        if self._group_bits[one_group] & self._group_bits[other_group]:
            return False
        one, other = self.objects.find(one_group), self.objects.find(other_group)
        if one == other:
            return True
        if self._object_bits[one] & self._object_bits[other] and self._with_duplicates.isdisjoint((one, other)):
            return False
        return not self._is_rejected(one, other)

    def _is_rejected(self, one: int, other: int) -> bool:
        """Return whether a rejection lies between two different objects."""
        return one != other and any(self.objects.find(key) == other for key in self._rejected.get(one, ()))

    def _join_groups(self, kept: int, other: int) -> None:
        self._groups.join(kept, other)
        self._group_bits[kept] |= self._group_bits[other]

    def _join_objects(self, edge: Edge) -> None:
        kept, other = self.objects.find(edge[0]), self.objects.find(edge[1])
        if kept == other:
            return
        self.objects.join(kept, other)
        self._object_bits[kept] |= self._object_bits[other]
        if other in self._with_duplicates:
            self._with_duplicates.add(kept)
        if other in self._rejected:
            self._rejected[kept] |= self._rejected.pop(other)
        self.joins.append(edge)


def _add_votes(votes: dict[int, dict[int, _Votes]], one: int, other: int, probability: float, certainty: float) -> None:
    so_far = votes[one].get(other, _NO_VOTES)
    votes[one][other] = votes[other][one] = _Votes(so_far.probability + probability, so_far.certainty + certainty)


def _move_votes(votes: dict[int, dict[int, _Votes]], kept: int, absorbed: int) -> None:
    """Add the votes between an absorbed group and its neighbours to those of the group that absorbed it."""
    del votes[kept][absorbed], votes[absorbed][kept]
    for neighbour, between in votes.pop(absorbed).items():
        del votes[neighbour][absorbed]
        _add_votes(votes, kept, neighbour, *between)
