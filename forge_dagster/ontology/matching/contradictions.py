"""Whether a decision about two records can stand beside the others."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from forge_dagster.store.records import Decision

_Steps = Mapping[str, list[tuple[str, str]]]


def find_contradiction(new: Decision, others: Sequence[Decision], keys: Mapping[str, str]) -> list[str]:
    """The chain of facts that speaks against it, or none. `keys` holds each existing record's own key."""
    others = [each for each in others if all(record in keys for record in each.about["records"])]
    steps: dict[str, list[tuple[str, str]]] = defaultdict(list)

    def connect(one: str, other: str, fact: str) -> None:
        steps[one].append((other, fact))
        steps[other].append((one, fact))

    first: dict[str, str] = {}
    for record, key in sorted(keys.items()):
        if first.setdefault(key, record) != record:
            connect(first[key], record, f"{first[key]} and {record} give the same key {key}")
    for each in others:
        if each.kind == "confirm":
            connect(each.about["records"][0], each.about["records"][1], _fact(each))
    left, right = (_chains(steps, record) for record in new.about["records"])
    if new.kind == "reject":
        return left.get(new.about["records"][1], [])
    for each in (each for each in others if each.kind == "reject"):
        for one, other in (each.about["records"], reversed(each.about["records"])):
            if one in left and other in right:
                return [*left[one], _fact(each), *reversed(right[other])]
    return []


def _fact(decision: Decision) -> str:
    one, other = decision.about["records"]
    return f"{one} and {other} were {decision.kind}ed in decision {decision.id}"


def _chains(steps: _Steps, start: str) -> dict[str, list[str]]:
    """Each record that must be one object with this one, and the shortest chain to it."""
    chains: dict[str, list[str]] = {start: []}
    waiting = [start]
    for record in waiting:
        for other, fact in steps.get(record, ()):
            if other not in chains:
                chains[other] = [*chains[record], fact]
                waiting.append(other)
    return chains
