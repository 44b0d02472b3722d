"""What a step is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from forge_dagster.digest import digest
from forge_dagster.engine.session import Engine
from forge_dagster.errors import Findings, ForgeError, Place, suggest
from forge_dagster.expectations.kinds import Expectation
from forge_dagster.lineage.recipes import Recipe
from forge_dagster.plan.landing import Landing
from forge_dagster.plan.outline import Kind
from forge_dagster.specs.dataset import DatasetSpec
from forge_dagster.steps.work import Staged, Work
from forge_dagster.store.ledger import Head
from forge_dagster.store.store import Store
from forge_dagster.tables import Shape, find_name


@dataclass(frozen=True)
class Look:
    """What a step may consult to tell its columns.

    `same_code` says that its published tables came from this code, and `current` that a build would leave them.
    """

    engine: Engine
    store: Store
    landing: Landing
    head: Head
    shapes: Mapping[str, Shape]
    findings: Findings
    same_code: bool = False
    current: bool = False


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
    def helper(self) -> str | None:
        return None

    @property
    def serves(self) -> str | None:
        return None

    @property
    def description(self) -> str:
        return self.spec.description

    @property
    def recipe(self) -> Recipe | None:
        """None for a helper."""
        return None

    @property
    def marks(self) -> dict[str, Any]:
        """What every recipe of a dataset takes."""
        return self.spec.model_dump(include={"markings", "unmark"})

    @property
    @abstractmethod
    def code(self) -> dict[str, str]:
        """A digest of each thing besides the inputs that decides the result."""

    @abstractmethod
    def shapes(self, look: Look) -> dict[str, Shape]:
        """The columns of its tables. Raises if the step cannot work on its inputs' columns."""

    @abstractmethod
    def stage(self, work: Work) -> Staged: ...

    def may_read(self, column: str) -> bool:
        """False if building it is certain not to touch a column of this name, so that no error can quote it."""
        return True

    def vet_for_spark(self, look: Look) -> None:
        """Warn of what keeps its full builds in one task, if its user can change that."""
        return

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
