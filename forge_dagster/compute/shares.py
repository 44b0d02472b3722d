"""Deals out the rows of tables. Rows that change their task travel as Parquet, so every value stays DuckDB's."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path

from forge_dagster.engine.session import POSITION, Engine, path_list
from forge_dagster.quoting import idents, literal
from forge_dagster.steps.division import Cut
from forge_dagster.steps.work import Work
from forge_dagster.tables import INTERNAL, DataFile, TableState

_TASK = f"{INTERNAL}task"


@dataclass(frozen=True)
class Stretch:
    """The rows from one position in the first of some files to one in the last."""

    files: tuple[DataFile, ...]
    start: int
    end: int

    def rows(self, engine: Engine, state: TableState) -> str:
        if not self.files:
            return engine.scan(replace(state, files=()))
        first, *others = self.files
        parts: list[tuple[tuple[DataFile, ...], int, int | None]]
        parts = [((first,), self.start, first.rows if others else self.end)]
        parts += [(tuple(others[:-1]), 0, None)] if others[:-1] else []
        parts += [((others[-1],), 0, self.end)] if others else []
        return " UNION ALL ".join(
            f"SELECT {idents(state.columns)} FROM ({engine.scan(replace(state, files=files), positions=True)}) "
            f"WHERE {POSITION} >= {start}{'' if end is None else f' AND {POSITION} < {end}'}"
            for files, start, end in parts
        )


def stretches(state: TableState, number: int) -> list[Stretch]:
    """So many of about one length, which hold each row once."""
    length = max(ceil(sum(file.rows for file in state.files) / number), 1)
    pieces: list[list[tuple[DataFile, int, int]]] = [[] for _ in range(number)]
    before = 0
    for file in state.files:
        for index in range(before // length, ceil((before + file.rows) / length)):
            start = index * length - before
            pieces[index].append((file, max(start, 0), min(start + length, file.rows)))
        before += file.rows
    return [
        Stretch(tuple(file for file, _, _ in own), own[0][1], own[-1][2]) if own else Stretch((), 0, 0)
        for own in pieces
    ]


def parcels(work: Work, cut: Cut, stretch: Stretch, tasks: int) -> list[tuple[int, bytes]]:
    """A stretch's rows, each for the task that its hash names."""
    engine = work.engine
    rows, folder = cut.prepared(work, stretch.rows(engine, cut.state)), engine.temporary_folder()
    # A second round of hashing, or each task's own hash tables would fill only every so many slots.
    placed = f"SELECT *, hash(hash({cut.by}), 0) % {tasks} AS {_TASK} FROM ({rows})"
    engine.execute(f"COPY ({placed}) TO {literal(folder)} (FORMAT parquet, PARTITION_BY {_TASK})")
    return [(int(file.parent.name.partition("=")[2]), file.read_bytes()) for file in folder.glob("*/*")]


def shares(work: Work, cuts: Mapping[str, Cut], task: int, tasks: int, received: Iterable[tuple[str, bytes]]) -> Work:
    """The work with one task's share of each cut."""
    engine, folder = work.engine, work.engine.temporary_folder()
    files: dict[str, list[Path]] = {name: [] for name in cuts}
    for number, (name, content) in enumerate(received):
        files[name].append(folder / f"{number}.parquet")
        files[name][-1].write_bytes(content)

    def share(name: str, cut: Cut) -> str:
        if files[name]:
            return f"FROM read_parquet({path_list(files[name])}, hive_partitioning = false)"
        own = Stretch((), 0, 0) if cut.by else stretches(cut.state, tasks)[task]
        return cut.prepared(work, own.rows(engine, cut.state))

    return replace(work, shares={name: share(name, cut) for name, cut in cuts.items()})


def joined(parts: Sequence[Mapping[str, TableState]]) -> dict[str, TableState] | None:
    """Each table with the files of all parts. None if these have other columns, or none has a table."""
    tables = {}
    for name in {name: None for part in parts for name in part}:
        states = [part[name] for part in parts if name in part]
        if any(state.fields != states[0].fields for state in states):
            return None
        files = tuple(file for state in states for file in state.files)
        tables[name] = TableState(states[0].fields, states[0].last_field_id, files)
    return tables or None
