"""Match models and scored pairs, for people."""

from forge_dagster.cli.output import print_labeled, print_table, print_warnings, printable
from forge_dagster.services.results import MatchExplanation, TrainingReport


def _bar(bits: float) -> str:
    return ("+" if bits > 0 else "-") * min(round(abs(bits)), 20)


def print_training(training: TrainingReport) -> None:
    rows = [["", "prior", f"{training.prior:+.2f}", _bar(training.prior)]]
    for name, levels in training.levels.items():
        rows += [[name, level, f"{bits:+.2f}", _bar(bits)] for level, bits in levels.items()]
    print_table(["property", "level", "bits", ""], rows, right=("bits",))
    print_warnings([f"These are default weights: {training.shortfall}."] if training.shortfall else [])
    print(printable(f"\nWrote {training.file} for {training.records:,} records. It rules from the next build on."))


def print_explanation(pair: MatchExplanation) -> None:
    one, other = pair.objects
    outcome = f" are one {pair.type}, {one}" if one == other else f" are two objects, {one} and {other}"
    print_labeled(printable(" and ".join(pair.records)), "bold", outcome)
    lines = [f"Fixed reason to merge: {reason}." for reason in pair.shared]
    lines += [f"Decision {d['id']}: {d['kind']}ed by {d['decided_by']}. {d['reason']}".strip() for d in pair.decisions]
    if pair.evidence is not None and pair.weight is not None and pair.prior is not None:
        rows = [
            [e["property"], e["left_value"], e["right_value"], e["level"], f"{e['weight']:+.2f}", _bar(e["weight"])]
            for e in pair.evidence
        ]
        rows += [
            [name, "", "", "", f"{bits:+.2f}", _bar(bits)]
            for name, bits in (("prior", pair.prior), ("weight", pair.weight))
        ]
        print()
        print_table(["property", *pair.records, "level", "bits", ""], rows, right=("bits",))
        print()
        limits = f"FORGE links from {pair.link_above:g} on, and asks from {pair.never_below:g} on"
        lines.insert(0, f"The probability is {pair.probability:.4f} by model {pair.model}. {limits}.")
        if pair.distinct:
            lines.append("Their mapping is in distinct_within, so no build scores this pair.")
        elif not pair.blocked:
            lines.append("No block gives this pair, so no build scores it.")
    print(printable("\n".join(lines)))
