"""Finds out whether a new decision about two records contradicts the earlier ones, and explains how.

Confirmations and shared primary keys force records into one object. A rejection is impossible if such a chain connects
its two records. A confirmation is impossible if it would complete such a chain between a pair that was rejected.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from forge_dagster.store.records import Decision

#: For each record, the records that must be one object with it, each with a sentence that says why.
_Graph = Mapping[str, list[tuple[str, str]]]


def find_contradiction(new: Decision, others: Sequence[Decision], keys: Mapping[str, str]) -> list[str]:
    """Return the chain of facts that speaks against a new decision, as sentences. It is empty if there is none.

    `keys` holds each record's own key. A decision about a record that no longer exists does not count.
    """
    relevant = [decision for decision in others if all(record in keys for record in decision.about["records"])]
    graph = _forced_merges(relevant, keys)
    left, right = new.about["records"]
    from_left = _shortest_chains(graph, left)
    if new.kind == "reject":
        return from_left.get(right, [])
    from_right = _shortest_chains(graph, right)
    for decision in relevant:
        if decision.kind != "reject":
            continue
        first, second = decision.about["records"]
        for one, other in ((first, second), (second, first)):
            if one in from_left and other in from_right:
                return [*from_left[one], _describe(decision), *reversed(from_right[other])]
    return []


def _forced_merges(decisions: Sequence[Decision], keys: Mapping[str, str]) -> _Graph:
    graph: dict[str, list[tuple[str, str]]] = defaultdict(list)

    def connect(one: str, other: str, fact: str) -> None:
        graph[one].append((other, fact))
        graph[other].append((one, fact))

    first_with_key: dict[str, str] = {}
    for record, key in sorted(keys.items()):
        first = first_with_key.setdefault(key, record)
        if first != record:
            connect(first, record, f"{first} and {record} give the same key {key}")
    for decision in decisions:
        if decision.kind == "confirm":
            one, other = decision.about["records"]
            connect(one, other, _describe(decision))
    return graph


def _describe(decision: Decision) -> str:
    one, other = decision.about["records"]
    return f"{one} and {other} were {decision.kind}ed in decision {decision.id}"


def _shortest_chains(graph: _Graph, start: str) -> dict[str, list[str]]:
    """Return each record that must be one object with `start`, with the shortest chain of facts that leads to it."""
    chains: dict[str, list[str]] = {start: []}
    queue = [start]
    for record in queue:
        for neighbour, fact in graph.get(record, ()):
            if neighbour not in chains:
                chains[neighbour] = [*chains[record], fact]
                queue.append(neighbour)
    return chains
