"""Fits the bits that scoring adds up: first to the probabilities that EM found, and then to people's labels.

Adding bits treats the fields as independent, which related records show that they are not. Both steps are a regularised
logistic regression with one variable for each level, solved by Newton's method.

Here `bits` is one array: the prior, the bits of each level of each field, and those of each level of `rivals`.
"""

from collections.abc import Sequence
from math import log

import numpy as np

from forge_dagster.ontology.matching import rivals
from forge_dagster.ontology.matching.comparisons import ComparedField
from forge_dagster.ontology.matching.training.sample import Floats, Patterns

_NEWTON_STEPS = 25
#: How strongly a fit is held to the bits that it starts from.
_REGULARIZATION = 0.3
#: Beside people's labels, the pairs that the model is sure of count as if there were at most this many matches in all,
_SURE_MATCHES = 500
#: and those that it is unsure of as if there were this many.
_UNSURE_MATCHES = 30
_SURE = 0.9


class Calibration:
    def __init__(self, patterns: Patterns, fields: Sequence[ComparedField]) -> None:
        self._patterns = patterns
        columns = [np.ones((len(patterns.pairs), 1))]
        for number, field in enumerate(fields):
            has_level = patterns.levels[:, [number]] == np.arange(len(field.levels))
            share = patterns.shares[:, [number]]
            columns.append((1 - share) * has_level + share * np.roll(has_level, 1, axis=1))
        columns.append(patterns.rank[:, None] == np.arange(len(rivals.LEVELS)))
        self._design = log(2) * np.hstack(columns)

    def fit(self, probabilities: Floats, start: Floats) -> Floats:
        """Return the bits whose sums come closest to a probability for each pattern."""
        return self._regress(self._patterns.pairs, probabilities, start)

    def fit_labels(self, start: Floats) -> Floats:
        """Return the bits that agree best with people's labels, and otherwise score as `start` does.

        Stewards label the few hard pairs, so labels alone would forget the many easy ones. But thousands of guesses
        must not drown out a hundred answers either. Guesses at sure matches keep more of their weight: of the merged
        pairs, stewards reject the wrong ones and leave the others unlabelled.
        """
        patterns = self._patterns
        is_labelled = patterns.label >= 0
        if not is_labelled.any():
            return start
        guesses = _probabilities(self._log_odds(start))
        scale = np.where(guesses >= _SURE, _SURE_MATCHES, _UNSURE_MATCHES) / max(float(patterns.pairs @ guesses), 1)
        counts = np.where(is_labelled, patterns.compared, np.minimum(scale, 1) * patterns.pairs)
        return self._regress(counts, np.where(is_labelled, patterns.label, guesses), start)

    def _log_odds(self, bits: Floats) -> Floats:
        return np.asarray(self._design @ bits + log(2) * self._patterns.rarity)

    def _regress(self, counts: Floats, targets: Floats, start: Floats) -> Floats:
        design = self._design

        def loss(bits: Floats) -> float:
            odds = self._log_odds(bits)
            cross_entropy = counts @ (np.logaddexp(0, odds) - targets * odds)
            return float(cross_entropy + _REGULARIZATION / 2 * np.sum((bits - start) ** 2))

        bits = start
        for _ in range(_NEWTON_STEPS):
            fitted = _probabilities(self._log_odds(bits))
            gradient = design.T @ (counts * (fitted - targets)) + _REGULARIZATION * (bits - start)
            hessian = design.T * (counts * fitted * (1 - fitted)) @ design + _REGULARIZATION * np.eye(len(bits))
            step = np.linalg.solve(hessian, gradient)
            current_loss = loss(bits)
            while loss(bits - step) > current_loss and np.abs(step).max() > 1e-4:
                step /= 2
            bits = bits - step
            if np.abs(step).max() < 1e-3:
                break
        return bits


def _probabilities(log_odds: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -log_odds)))
