"""What a step is, what it is given, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from forge_dagster.digest import digest
from forge_dagster.engine import changes
from forge_dagster.engine.session import Engine
from forge_dagster.errors import Findings, ForgeError, Place, suggest
from forge_dagster.expectations.kinds import Expectation
from forge_dagster.incremental.relation import NotIncrementalError
from forge_dagster.plan.landing import Landing, LandingFile
from forge_dagster.plan.outline import Kind
from forge_dagster.specs.dataset import DatasetSpec
from forge_dagster.store.ledger import Head
from forge_dagster.store.records import Delivery
from forge_dagster.store.store import Store
from forge_dagster.tables import WEIGHT, Shape, TableState, find_name

#: The share of an input's rows that may change before a build is full: for a small table, and for a large one.
SMALL_SHARE, LARGE_SHARE, LARGE_TABLE = 0.5, 0.2, 100_000


@dataclass(frozen=True)
class Look:
    """What a step may consult to tell its columns. `same_code` says that its published tables came from this code."""

    engine: Engine
    store: Store
    landing: Landing
    head: Head
    shapes: Mapping[str, Shape]
    same_code: bool
    findings: Findings


@dataclass(frozen=True)
class Work:
    """What a step builds from. `states` holds its inputs and its own earlier tables.

    `since` holds the input states that those tables were built from. It is None if they cannot be built upon.
    """

    engine: Engine
    store: Store
    states: Mapping[str, TableState]
    since: Mapping[str, TableState] | None = None
    landing: Landing | None = None
    pending: Sequence[LandingFile] = ()
    progress: Callable[[str], None] = lambda _: None
    #: Entered around each call of a user's function.
    guard: Callable[[], AbstractContextManager[None]] = nullcontext
    #: Whether a large change may be answered with a full build. Tests want the incremental way at any size.
    economical: bool = True
    _changes: dict[str, str] = field(default_factory=dict, init=False)

    def rows(self, table: str) -> str:
        return self.engine.scan(self.states[table])

    def _old(self, table: str) -> TableState:
        assert self.since is not None
        return self.since[table]

    def old_rows(self, table: str) -> str:
        return self.engine.scan(self._old(table))

    def has_moved(self, table: str) -> bool:
        return self._old(table).version != self.states[table].version

    def change(self, table: str) -> str:
        """The query for an input's net change since the step's tables were built."""
        if table not in self._changes:
            later = self.store.ledger.states_after(table, self._old(table).id)
            self._changes[table] = changes.between(self.engine, self._old(table), later, self.states[table])
        return self._changes[table]

    def require_same_columns(self, tables: Iterable[str]) -> None:
        for table in tables:
            if not self._old(table).has_columns(self.states[table].columns):
                raise NotIncrementalError(f"new columns in {table}")

    def require_small_changes(self, tables: Iterable[str]) -> None:
        """Beyond a point, computing rows before and after costs more than computing all of them once."""
        for table in filter(self.has_moved, tables if self.economical else ()):
            old, new = self._old(table).rows, self.states[table].rows
            most = (old + new) * (LARGE_SHARE if new > LARGE_TABLE else SMALL_SHARE)
            if (
                abs(new - old) > most
                or (self.engine.value(f"SELECT sum(abs({WEIGHT})) FROM ({self.change(table)})") or 0) > most
            ):
                raise NotIncrementalError(f"the size of the change in {table}")


@dataclass(frozen=True)
class Staged:
    """New states that are not published yet.

    Only a raw step has an `error` as well: it publishes the files that it accepted, and lists the others in `left`.
    """

    tables: Mapping[str, TableState]
    incremental: bool = False
    #: Completes "built in full because of ...", where there was a state to build upon.
    cause: str = ""
    warnings: Sequence[str] = ()
    deliveries: Sequence[Delivery] = ()
    left: Sequence[LandingFile] = ()
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Step(ABC):
    kind: ClassVar[Kind]

    name: str
    place: Place
    inputs: tuple[str, ...] = ()
    spec: DatasetSpec = field(default_factory=DatasetSpec)
    expectations: tuple[Expectation, ...] = ()

    @property
    def tables(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def description(self) -> str:
        return self.spec.description

    @property
    @abstractmethod
    def code(self) -> dict[str, str]:
        """A digest of each thing besides the inputs that decides the result."""

    @abstractmethod
    def shapes(self, look: Look) -> dict[str, Shape]:
        """The columns of its tables. Raises if the step cannot work on its inputs' columns."""

    @abstractmethod
    def stage(self, work: Work) -> Staged: ...

    def foresee(self, work: Work) -> None:
        """Raise NotIncrementalError if the inputs that have moved call for a full build whatever their change."""
        return


@dataclass(frozen=True, kw_only=True)
class Transform(Step):
    """A step that the user wrote, and can test."""

    parameters: Mapping[str, Any]

    def with_parameters(self, overrides: Mapping[str, Any]) -> Self:
        return replace(self, parameters={**self.parameters, **overrides})

    def parameter_code(self, names: Sequence[str]) -> dict[str, str]:
        return {f"parameter {name}": digest(self.parameters.get(name)) for name in sorted(names)}

    @property
    def contract_code(self) -> dict[str, str]:
        return {"contract": digest(sorted(self.spec.columns.items()))} if self.spec.columns else {}

    def honour_contract(self, columns: Mapping[str, str]) -> None:
        for name, promised in self.spec.columns.items():
            place = self.spec.at("columns", name)
            if (found := find_name(name, columns)) is None:
                raise ForgeError(f'{self.name} has no column "{name}".', place, suggest(name, columns))
            if columns[found] != promised:
                what = f'Column "{name}" of {self.name} is {columns[found]}, but its contract says {promised}.'
                raise ForgeError(what, place, "Cast it in the transform, or change the contract.")
