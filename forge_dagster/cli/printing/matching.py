"""Prints a match model's weights, and the evidence about a pair of records."""

from collections.abc import Mapping
from typing import Any

from forge_dagster.cli.output import BOLD, print_labeled, print_line, print_table, print_warning, print_warnings
from forge_dagster.core.wording import pluralize
from forge_dagster.ontology.matching.rivals import RIVALS
from forge_dagster.pipeline.masking import MASK
from forge_dagster.services.results import MatchEvaluation, MatchExplanation, TrainingReport

_MAX_BAR_LENGTH = 20
_PAST_TENSE = {"confirm": "confirmed", "reject": "rejected"}


def print_training(report: TrainingReport) -> None:
    rows = [["", "prior", *_weight_cells(report.prior)]]
    for name, levels in report.levels.items():
        rows += [[name, level, *_weight_cells(bits)] for level, bits in levels.items()]
    print_table(["property", "level", "bits", ""], rows, right=["bits"])
    if report.shortfall:
        print_warning(f"These are default weights: {report.shortfall}.")
    labels = f" and {pluralize(report.labels, 'decided pair')}" if report.labels else ""
    print_line(f"\nWrote {report.file} for {report.records:,} records{labels}. The next build uses it.")


def print_evaluation(report: MatchEvaluation) -> None:
    """Print a row for each threshold, and mark the present one and the best."""
    rows = []
    for row in report.thresholds:
        marks = {"link_above": report.link_above, "best F1": report.best_threshold}
        shares = ("-" if share is None else f"{share:.3f}" for share in (row.precision, row.recall, row.f1))
        counts = (f"{count:,}" for count in (row.found, row.wrong, row.missed))
        mark = ", ".join(name for name, threshold in marks.items() if threshold == row.threshold)
        rows.append([f"{row.threshold:g}", *shares, *counts, mark])
    numbers = ["precision", "recall", "F1", "found", "wrong", "missed"]
    print_table(["threshold", *numbers, ""], rows, right=numbers)
    print()
    pairs = f"{report.matches:,} matching and {report.non_matches:,} other pairs"
    print_line(f"Model {report.model}, without decisions, against {pairs} in {report.against or 'the decisions'}.")
    print_warnings(report.warnings)


def print_explanation(pair: MatchExplanation) -> None:
    """Print whether two records are one object, how the model scores them, and what else decides that."""
    left, right = pair.objects
    outcome = f" are one {pair.type}, {left}" if left == right else f" are two objects, {left} and {right}"
    print_labeled(" and ".join(pair.records), BOLD, outcome)

    is_scored = pair.evidence is not None
    if is_scored:
        _print_score(pair)
    for reason in pair.shared:
        print_line(f"Fixed reason to merge: {reason}.")
    for decision in pair.decisions:
        sentence = f"Decision {decision['id']}: {_PAST_TENSE[decision['kind']]} by {decision['decided_by']}."
        print_line(f"{sentence} {decision['reason']}".strip())
    if pair.kept_apart:
        print_line(f"They stay apart all the same: {pair.kept_apart}.")
    if is_scored and pair.distinct:
        print("Their mapping is in distinct_within, so no build scores this pair.")
    elif is_scored and pair.blocked is False:
        print("They share no block, so no build scores this pair.")


def _print_score(pair: MatchExplanation) -> None:
    """Print the evidence and the probability. Whatever would reveal a masked value is None, and shows as masked."""
    rows = [
        [row["property"], *_value_cells(row), row["level"] or MASK, *_weight_cells(row["weight"])]
        for row in pair.evidence or ()
    ]
    rows.append(["prior", "", "", "", *_weight_cells(pair.prior)])
    rows.append(["weight", "", "", "", *_weight_cells(pair.weight)])
    print()
    print_table(["property", *pair.records, "level", "bits", ""], rows, right=["bits"])
    print()
    probability = MASK if pair.probability is None else f"{pair.probability:.4f}"
    thresholds = f"FORGE links from {pair.link_above:g} on, and asks from {pair.never_below:g} on."
    print_line(f"The probability is {probability} by model {pair.model}. {thresholds}")


def _value_cells(row: Mapping[str, Any]) -> list[str | None]:
    return ["", ""] if row["property"] == RIVALS else [row["left_value"], row["right_value"]]


def _weight_cells(bits: float | None) -> list[str]:
    """Return a weight as a number, and as a bar with one + or - for each bit."""
    if bits is None:
        return [MASK, ""]
    sign = "+" if bits > 0 else "-"
    return [f"{bits:+.2f}", sign * min(round(abs(bits)), _MAX_BAR_LENGTH)]
