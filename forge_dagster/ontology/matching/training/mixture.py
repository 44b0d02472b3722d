"""Finds the matches among the sampled pairs, by expectation maximisation (EM).

EM sorts the pairs into three classes: matches, strangers, and related records such as neighbours, which agree in
several fields at once. With only two classes, the related ones outnumber the matches and take over their class.

Where objects have many records each, the reverse happens: the class of the related takes most of the matches, and
leaves only the exact copies. It shows in that no field tells the two classes apart. They then start again as one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from forge_dagster.core.caching import cached_property
from forge_dagster.ontology.matching import rivals
from forge_dagster.ontology.matching.comparisons import ComparedField
from forge_dagster.ontology.matching.training.anchors import Anchors
from forge_dagster.ontology.matching.training.sample import Flags, Floats, Integers, Patterns

#: A kind's default `m` counts as this many observed matches, and its default `u` as this many strangers.
PRIOR_MATCHES = 20
PRIOR_STRANGERS = 200
_ROUNDS = 80
#: Each random pair stands for thousands, so they count as matches only if at least this many of them look like one.
_MIN_UNBLOCKED_MATCHES = 30
#: Of a mapping's records, at least this share is taken to have no partner.
_MIN_WITHOUT_PARTNER = 0.1
#: The odds that a pair is a match although a rival is better.
_OUTRANKED_ODDS = 0.03

#: For each field, the probability of each of its levels.
Distributions = list[Floats]


class _Fit(NamedTuple):
    #: For each pattern, the probability that it is a match, and that it is related.
    match: Floats
    related: Floats


def _agreeing_levels(field: ComparedField) -> Flags:
    return np.array([level.agrees for level in field.levels])


@dataclass(frozen=True)
class Mixture:
    """The sampled pairs as a mixture of the three classes."""

    patterns: Patterns
    fields: Sequence[ComparedField]
    anchors: Anchors
    #: The number of records of each mapping, in the order in which the patterns number them.
    mapping_sizes: Mapping[str, int]
    distinct_within: Sequence[str]

    def match_probabilities(self) -> Floats:
        """Return for each pattern the probability of a match."""
        pairs = self.patterns.pairs
        # The first guess is one matching pair for every two records.
        fit = self._run(self.default_m, 1 / sum(self.mapping_sizes.values()))
        if self._are_related_matches(fit):
            both = pairs * (fit.match + fit.related)
            fit = self._run(self.m_of(both), min(both.sum() / pairs.sum(), 0.8))
        return fit.match

    @cached_property
    def default_m(self) -> Distributions:
        return [np.array([level.m for level in field.levels]) for field in self.fields]

    def m_of(self, matches: Floats) -> Distributions:
        """Return the distributions of the matches, given how many each pattern has."""
        return self._distributions(matches, self.default_m, PRIOR_MATCHES)

    def u_of(self, others: Floats) -> Distributions:
        defaults = [np.array([level.u for level in field.levels]) for field in self.fields]
        return self._distributions(others, defaults, PRIOR_STRANGERS)

    def _run(self, m: Distributions, match_fraction: float) -> _Fit:
        patterns, pairs = self.patterns, self.patterns.pairs
        u = self.u_of(pairs)
        # The distributions `r` of related records start halfway between the two others.
        halfway = [np.sqrt(field_m * field_u) for field_m, field_u in zip(m, u, strict=True)]
        r = default_r = [distribution / distribution.sum() for distribution in halfway]
        related_fraction = min(0.1, 20 * match_fraction)
        match = np.zeros(len(pairs))
        for _ in range(_ROUNDS):
            # Expectation: how likely each pattern is to be of each class.
            as_stranger = self._log_likelihood(u) - patterns.rarity
            as_match = match_fraction * np.exp2(np.clip(self._log_likelihood(m) - as_stranger, -200, 200))
            as_related = related_fraction * np.exp2(np.clip(self._log_likelihood(r) - as_stranger, -200, 200))
            as_no_match = as_related + 1 - match_fraction - related_fraction
            odds = self._held_to_anchors(self._given_rivals(as_match / as_no_match, pairs * match))
            match = odds / (1 + odds)
            if (patterns.compared * match)[~patterns.is_blocked].sum() < _MIN_UNBLOCKED_MATCHES:
                match *= patterns.is_blocked
            related = (1 - match) * as_related / as_no_match
            # Maximisation: the distributions and sizes of the classes. Each gets one more pair, so that none dies out.
            m = self.m_of(pairs * match)
            r = self._distributions(pairs * related, default_r, PRIOR_MATCHES)
            u = self.u_of(pairs * np.maximum(1 - match - related, 0))
            match_fraction, related_fraction = (np.array([match, related]) @ pairs + 1) / (pairs.sum() + 3)
        return _Fit(match, related)

    def _given_rivals(self, odds: Floats, matches: Floats) -> Floats:
        """Correct the odds of each pair for its rank. `matches` is the last estimate of each pattern's matches.

        A best pair is wrong only if its records have no true partner, which is the rarer the more the mappings overlap.
        So its odds are divided by the share of such records. They are divided twice: the related class also counts the
        lookalikes that crowd around a record that has a partner, and is too large for a record that has none.
        """
        if not self.distinct_within:
            return odds
        rank, (one, other) = self.patterns.rank, self.patterns.mappings.T
        sizes = np.array(list(self.mapping_sizes.values()))
        is_distinct = np.array([name in self.distinct_within for name in self.mapping_sizes])
        both = one * len(sizes) + other
        overlap = np.bincount(both, matches)[both]
        without_partner = np.ones(len(odds))
        for prize, contenders in ((one, other), (other, one)):
            share = np.maximum(1 - overlap / sizes[prize], _MIN_WITHOUT_PARTNER)
            without_partner *= np.where(is_distinct[contenders], share, 1)
        # The best of a record's candidates may still be a poor one.
        as_best = np.where(self._agrees_anywhere, odds / without_partner**2, np.minimum(odds, _OUTRANKED_ODDS))
        return np.select(
            [rank < 0, rank == rivals.TIED, rank == rivals.OUTRANKED],
            [odds, np.minimum(as_best, 1), np.minimum(odds, 1) * _OUTRANKED_ODDS],
            as_best,
        )

    def _held_to_anchors(self, odds: Floats) -> Floats:
        """Raise the odds within each anchor's bound by one factor, until its share of matches is reached."""
        odds = odds * ~self.anchors.ruled_out
        for patterns, share in self.anchors.bounds:
            bound = patterns & (self.patterns.rank < rivals.TIED)
            pairs, raised = self.patterns.pairs[bound], odds[bound]
            for _ in range(70):
                if pairs @ (raised / (1 + raised)) >= share * pairs.sum():
                    break
                raised = raised * 1.5
            odds[bound] = raised
        return odds

    def _are_related_matches(self, fit: _Fit) -> bool:
        """Return whether the related pairs agree in all that identifies, and no field parts them from the matches."""
        if self.distinct_within:
            return False
        pairs = self.patterns.pairs
        classes = self.m_of(pairs * fit.match), self.m_of(pairs * fit.related), self.u_of(pairs)
        for number, field in enumerate(self.fields):
            if field.is_detail:
                continue
            disagrees = ~_agreeing_levels(field)
            m, r, u = (distributions[number] @ disagrees for distributions in classes)
            if (field.identifies or number == 0) and r > u / 2:
                return False
            if r > 0.6 and m < r / 2:
                return False
        return True

    @cached_property
    def _agrees_anywhere(self) -> Flags:
        by_field = zip(self.fields, self._nearest_levels, strict=True)
        # The level -1 picks what is appended.
        return np.asarray(sum(np.append(_agreeing_levels(field), False)[levels] for field, levels in by_field)) > 0

    @cached_property
    def _nearest_levels(self) -> Integers:
        """The levels of each field, with a similarity that has reached the next level counted as that."""
        last = [len(field.levels) - 1 for field in self.fields]
        return np.ascontiguousarray(np.minimum(self.patterns.levels + (self.patterns.shares == 1), last).T)

    def _distributions(self, pairs: Floats, defaults: Distributions, strength: int) -> Distributions:
        """Return how some pairs are distributed over each field's levels. The defaults count as `strength` pairs."""
        distributions = []
        for levels, default in zip(self._nearest_levels, defaults, strict=True):
            counts = np.bincount(levels + 1, pairs, len(default) + 1)[1:] + strength * default
            distributions.append(counts / counts.sum())
        return distributions

    def _log_likelihood(self, distributions: Distributions) -> Floats:
        """Return the binary logarithm of each pattern's probability in a class. A missing value adds nothing."""
        # The level -1 picks the 0 that is appended.
        per_field = [
            np.append(np.log2(distribution), 0)[levels]
            for levels, distribution in zip(self._nearest_levels, distributions, strict=True)
        ]
        return np.asarray(sum(per_field))
