"""Runs the steps of training, and falls back on default weights where the records do not suffice."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log2
from typing import NamedTuple

import numpy as np

from forge_dagster.core.caching import cached_property
from forge_dagster.core.wording import pluralize
from forge_dagster.ontology.matching import rivals
from forge_dagster.ontology.matching.chance import share_beyond_chance
from forge_dagster.ontology.matching.comparison_kinds import EDITION
from forge_dagster.ontology.matching.comparisons import DIFFERENT, ComparedField, scored_fields
from forge_dagster.ontology.matching.scoring import Scorer
from forge_dagster.ontology.matching.spec import Weights
from forge_dagster.ontology.matching.training.anchors import find_anchors
from forge_dagster.ontology.matching.training.calibration import Calibration
from forge_dagster.ontology.matching.training.mixture import Distributions, Mixture
from forge_dagster.ontology.matching.training.sample import Floats, Patterns, Sample

#: With fewer records, or fewer matches among them, the default weights are used.
MIN_RECORDS = 100
MIN_MATCHES = 15
#: The more similar of two texts scores higher, by at least this many bits for each level.
_MIN_STEP = 0.1


class Trained(NamedTuple):
    weights: Weights
    #: Why the weights are defaults, or "".
    shortfall: str
    #: If they are trained: a table of the likely matches among the sampled pairs.
    matches: str | None = None


def default_weights(type_name: str, fields: Sequence[ComparedField], records: int) -> Weights:
    """Return untrained weights. Their prior expects about one matching pair for every two records."""
    fields = scored_fields(fields)
    has_enough = records >= MIN_RECORDS
    empty = Weights(
        weights=type_name, edition=EDITION, records=records, prior=0, term_frequencies=has_enough, levels={}
    )
    return _with_bits(empty, fields, _double_differences(fields, _default_bits(fields, records)))


def train(scorer: Scorer, start: Weights, blocked: str, labelled: str, distinct_within: Sequence[str]) -> Trained:
    """Train from default weights. `blocked` and `labelled` are the tables of pairs that `Sample` takes."""
    fields = scored_fields(scorer.fields)
    too_few = f"{pluralize(start.records, 'record')} {'is' if start.records == 1 else 'are'} too few to train on"
    if start.records < MIN_RECORDS and not scorer.engine.exists(f"FROM {labelled}"):
        return Trained(start, too_few)
    trainer = _Trainer(
        scorer, fields, start, Sample(scorer, start, blocked, labelled, distinct_within), distinct_within
    )
    if start.records < MIN_RECORDS:
        return trainer.with_defaults(_default_bits(fields, start.records), too_few)
    return trainer.train()


@dataclass(frozen=True)
class _Trainer:
    scorer: Scorer
    fields: Sequence[ComparedField]
    start: Weights
    sample: Sample
    distinct_within: Sequence[str]

    def train(self) -> Trained:
        bits = _default_bits(self.fields, self.start.records)
        # Ranks come from weights, and weights from ranks. A second round ranks by what the first has learnt.
        for _ in range(2 if self.distinct_within else 1):
            patterns = self.sample.patterns(_with_bits(self.start, self.fields, bits) if self.distinct_within else None)
            anchors = find_anchors(patterns, self.fields, self._beyond_chance)
            if self._count_properties(patterns) < 2 and not anchors.bounds and not self._has_ranked_text:
                shortfall = "one property alone does not show which of its equal values are matches"
                return self.with_defaults(_default_bits(self.fields, self.start.records), shortfall)

            mixture = Mixture(patterns, self.fields, anchors, self.sample.mapping_sizes, self.distinct_within)
            probabilities = mixture.match_probabilities()
            matches = patterns.pairs * probabilities
            prior = max(matches.sum(), MIN_MATCHES) / (patterns.pairs.sum() + MIN_MATCHES + 1)
            u = mixture.u_of(patterns.pairs - matches)
            if matches.sum() < MIN_MATCHES:
                shortfall = "the records hold too few duplicates to train on"
                return self.with_defaults(self._restrained(_bits(prior, mixture.default_m, u), patterns), shortfall)
            calibration = Calibration(patterns, self.fields)
            bits = calibration.fit(probabilities, self._restrained(_bits(prior, mixture.m_of(matches), u), patterns))
        bits = calibration.fit_labels(bits)
        weights = _with_bits(self.start, self.fields, bits, has_rivals=bool(self.distinct_within))
        return Trained(weights, "", self.sample.likely_matches(weights))

    def with_defaults(self, bits: Floats, shortfall: str) -> Trained:
        """Return untrained bits, corrected only by people's labels."""
        calibration = Calibration(self.sample.patterns(None), self.fields)
        corrected = calibration.fit_labels(_double_differences(self.fields, bits))
        return Trained(_with_bits(self.start, self.fields, corrected), shortfall)

    def _restrained(self, bits: Floats, patterns: Patterns) -> Floats:
        """Limit the bits of rare levels, whose tiny `u` would give them far too many.

        None gets more than the rarest equal value does. A disagreement that no pair has keeps its default.
        """
        limits = [bits[0]]
        for field, levels, most_rarity in zip(self.fields, patterns.levels.T, self.sample.most_rarity, strict=True):
            most = bits[len(limits)] + most_rarity
            for number, level in enumerate(field.levels):
                keeps_default = not level.agrees and number not in levels
                limits.append(min(most, log2(level.m / level.u)) if keeps_default else most)
        return np.minimum(bits, [*limits, *bits[len(limits) :]])

    @cached_property
    def _beyond_chance(self) -> list[float]:
        scorer = self.scorer
        return [share_beyond_chance(scorer.engine, scorer.rows, field, self.distinct_within) for field in self.fields]

    @property
    def _has_ranked_text(self) -> bool:
        return bool(self.distinct_within) and any(field.gram_text for field in self.fields)

    def _count_properties(self, patterns: Patterns) -> int:
        """Count the properties that have values."""
        by_field = zip(self.fields, patterns.levels.T, strict=True)
        return len({field.property_name for field, levels in by_field if (levels >= 0).any()})


def _bits(prior: float, m: Distributions, u: Distributions) -> Floats:
    """Return the array that `calibration` describes. `prior` is the share of the matches among all pairs."""
    level_bits = [np.log2(field_m / field_u) for field_m, field_u in zip(m, u, strict=True)]
    return np.concatenate([[log2(prior / (1 - prior))], *level_bits, np.zeros(len(rivals.LEVELS))])


def _default_bits(fields: Sequence[ComparedField], records: int) -> Floats:
    m = [np.array([level.m for level in field.levels]) for field in fields]
    u = [np.array([level.u for level in field.levels]) for field in fields]
    return _bits(1 / (max(records, MIN_RECORDS) + 1), m, u)


def _double_differences(fields: Sequence[ComparedField], bits: Floats) -> Floats:
    """Make differences count double. Untrained weights cannot know which fields agree together, as in a household."""
    factors = [
        2 if level.name == DIFFERENT or (field.is_detail and level.m < level.u) else 1
        for field in fields
        for level in field.levels
    ]
    return np.asarray(bits * [1, *factors, *[1] * len(rivals.LEVELS)])


def _with_bits(weights: Weights, fields: Sequence[ComparedField], bits: Floats, has_rivals: bool = False) -> Weights:
    """Return weights with these bits. Rounding keeps the file readable, and hides the order of summation."""
    rounded = iter(np.clip(bits, -48, 48).round(2).tolist())
    prior = next(rounded)
    levels = {field.name: _in_order(field, {level.name: next(rounded) for level in field.levels}) for field in fields}
    rival_bits = dict(zip(rivals.LEVELS, rounded, strict=True)) if has_rivals else {}
    return weights.model_copy(update={"prior": prior, "levels": levels, "rivals": rival_bits})


def _in_order(field: ComparedField, bits: dict[str, float]) -> dict[str, float]:
    """Give a level that contradicts the bits of "different", and make those of a text rise with its similarity."""
    bits = bits | {level.name: bits[DIFFERENT] for level in field.levels if level.contradicts}
    if field.gram_text:
        same, *steps = bits
        for lower, higher in zip(steps, [*steps[1:], same], strict=True):
            bits[higher] = max(bits[higher], round(bits[lower] + _MIN_STEP, 2))
    return bits
