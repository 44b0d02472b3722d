"""Lower bounds on the matches among pairs in which only one property identifies anything.

EM recognises matches by their agreeing in several properties at once. For a pair with nothing but a name, or a name
and some loose descriptions, it has nothing to go by. If `chance` finds that far more names are equal than would be by
chance, then the rest of those pairs are matches, and EM is held to that.

Products of one maker also share a name far beyond chance. So only the first compared property that a pair has can be
its anchor, and only if the other properties do not speak against most of the pairs in which it is equal.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from forge_dagster.ontology.matching.comparisons import DIFFERENT, ComparedField
from forge_dagster.ontology.matching.training.sample import Flags, Integers, Patterns, level_number

#: Fewer equal pairs than this prove nothing.
_MIN_EQUAL_PAIRS = 15
#: No bound is higher. At a level that chance reaches more often than equality, it stays below the usual threshold, so
#: that such a pair merges only if something else agrees too.
_MAX_SHARE, _MAX_LOOSE_SHARE = 0.99, 0.8
#: Texts below this level, which is a similarity of 30%, count as different.
_MIN_TEXT_LEVEL = 4


class Bound(NamedTuple):
    """Of the pairs with some patterns, at least this share are matches."""

    patterns: Flags
    share: float


class Anchors(NamedTuple):
    bounds: list[Bound]
    #: The patterns in which the anchor differs. They are no matches, however much else agrees.
    ruled_out: Flags


def find_anchors(patterns: Patterns, fields: Sequence[ComparedField], beyond_chance: Sequence[float]) -> Anchors:
    """`beyond_chance` holds for each field the share of its equal pairs that chance does not explain."""
    bounds: list[Bound] = []
    ruled_out = np.zeros(len(patterns.pairs), dtype=bool)
    for number, field in enumerate(fields):
        if not beyond_chance[number]:
            continue
        levels = patterns.levels[:, number]
        checks = [
            other
            for other, other_field in enumerate(fields)
            if other != number and not other_field.is_detail and (other_field.identifies or other < number)
        ]
        levels_alone = np.where((patterns.levels[:, checks] < 0).all(axis=1), levels, -1)
        if _is_credible(patterns, fields, field, levels_alone):
            bounds += _bounds(patterns, field, levels_alone, beyond_chance[number])
            ruled_out |= _is_unlike(field, levels_alone) & (patterns.rank < 0)
        # Two properties that are both equal do not tell EM either whether they mark copies or, say, a household.
        levels_of_copies = np.where((patterns.levels[:, checks] <= 0).all(axis=1) & (levels_alone < 0), levels, -1)
        if _is_credible(patterns, fields, field, levels_of_copies):
            bounds.append(Bound(levels_of_copies == 0, min(beyond_chance[number], _MAX_SHARE)))
    return Anchors(bounds, ruled_out)


def _is_credible(patterns: Patterns, fields: Sequence[ComparedField], anchor: ComparedField, levels: Integers) -> bool:
    """Return whether enough pairs are equal, and no other property sets them apart, as places do a chain's shops.

    Texts such as descriptions or lists of authors may differ in most matches. But then the anchor must come in several
    spellings, as names do that many hands have typed, and as a maker or a category from a pick list does not.
    """
    equal = patterns.pairs[levels == 0].sum()
    if equal < _MIN_EQUAL_PAIRS:
        return False
    close_levels = [number for number, level in enumerate(anchor.levels) if level.by_chance == 1]
    has_spellings = patterns.pairs[np.isin(levels, close_levels)].sum() > equal / 10
    for field, other_levels in zip(fields, patterns.levels.T, strict=True):
        if field.is_detail or (field.gram_text and has_spellings):
            continue
        if patterns.pairs[(levels == 0) & _is_unlike(field, other_levels)].sum() > 2 / 3 * equal:
            return False
    return True


def _is_unlike(field: ComparedField, levels: Integers) -> Flags:
    if field.gram_text:
        return (levels > 0) & (levels < _MIN_TEXT_LEVEL)
    return np.asarray(levels == level_number(field, DIFFERENT))


def _bounds(patterns: Patterns, field: ComparedField, levels: Integers, beyond_chance: float) -> Iterator[Bound]:
    """Yield the bound for equal values, and for each level that is close to that. None gets more matches than it."""
    equal = patterns.pairs[levels == 0].sum()
    yield Bound(levels == 0, min(beyond_chance, _MAX_SHARE))
    for number, level in enumerate(field.levels):
        if level.by_chance is None:
            continue
        observed = patterns.pairs[levels == number].sum()
        expected = level.by_chance * (1 - beyond_chance) * equal
        if observed > expected:
            most = _MAX_SHARE if level.by_chance <= 1 else _MAX_LOOSE_SHARE
            yield Bound(levels == number, min(1 - expected / observed, equal / observed, most))
