"""Sorts the graph of steps into the order of building, and finds its cycles."""

from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter


def find_cycles(dependencies: Mapping[str, Iterable[str]]) -> list[list[str]]:
    """Return cycles that share no node. Each runs in the direction of the data, and ends where it starts."""
    remaining = dict(dependencies)
    cycles = []
    while True:
        try:
            TopologicalSorter(remaining).prepare()
        except CycleError as error:
            cycle = error.args[1]
            cycles.append(cycle)
            remaining = {name: before for name, before in remaining.items() if name not in cycle}
        else:
            return cycles


def topological_order(
    required: Mapping[str, Iterable[str]], preferred: Mapping[str, Iterable[str]]
) -> dict[str, tuple[str, ...]]:
    """Return the nodes in order, each with the nodes that go before it.

    A `required` node always goes before. A `preferred` one does unless that would close a cycle.
    """
    before = {name: list(dict.fromkeys(others)) for name, others in required.items()}
    for name, others in preferred.items():
        for other in others:
            if other not in before[name] and not _depends_on(before, other, name):
                before[name].append(other)
    return {name: tuple(before[name]) for name in TopologicalSorter(before).static_order()}


def _depends_on(before: Mapping[str, list[str]], start: str, goal: str) -> bool:
    seen, waiting = {start}, [start]
    while waiting and goal not in seen:
        new = set(before[waiting.pop()]) - seen
        seen |= new
        waiting += new
    return goal in seen
