"""Orders the graph and finds its cycles."""

from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter


def cycles(needs: Mapping[str, Iterable[str]]) -> list[list[str]]:
    """Cycles in the direction that data flows, each ending where it starts. No two share a node."""
    remaining, found = dict(needs), []
    while True:
        try:
            TopologicalSorter(remaining).prepare()
        except CycleError as error:
            found.append(error.args[1])
            remaining = {name: before for name, before in remaining.items() if name not in error.args[1]}
        else:
            return found


def in_order(needs: Mapping[str, Iterable[str]], prefers: Mapping[str, Iterable[str]]) -> dict[str, tuple[str, ...]]:
    """Each node after those that it needs, and after those that it prefers unless that would close a cycle."""
    after = {name: list(dict.fromkeys(before)) for name, before in needs.items()}
    for name, preferred in prefers.items():
        for other in preferred:
            if other not in after[name] and not _reaches(after, other, name):
                after[name].append(other)
    return {name: tuple(after[name]) for name in TopologicalSorter(after).static_order()}


def _reaches(after: Mapping[str, list[str]], start: str, goal: str) -> bool:
    seen, waiting = {start}, [start]
    while waiting and goal not in seen:
        new = set(after[waiting.pop()]) - seen
        seen |= new
        waiting += new
    return goal in seen
