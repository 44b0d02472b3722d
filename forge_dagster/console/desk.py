"""What one request reads from: the project at one moment, as its visitor may see it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import Any

from starlette.exceptions import HTTPException

from forge_dagster.console.guard import Visitor
from forge_dagster.datatypes import INSTANT
from forge_dagster.engine.session import Engine
from forge_dagster.errors import RefusedError
from forge_dagster.lineage.markings import NO_SECRETS, TypeSecrets
from forge_dagster.ontology.model import Model
from forge_dagster.project import Project
from forge_dagster.quoting import ident
from forge_dagster.run.moment import Moment, Time
from forge_dagster.run.reading import access_of
from forge_dagster.run.tables import Tables
from forge_dagster.store.records import Decision
from forge_dagster.tables import find_name

PAGE = 50
Row = dict[str, Any]


@dataclass(frozen=True)
class Paged:
    """`number` counts from 1."""

    rows: list[Row]
    total: int
    number: int
    size: int

    @property
    def last(self) -> int:
        return max(ceil(self.total / self.size), 1)


class Desk:
    """`asked` holds the query of the address, or the fields of a form."""

    def __init__(self, project: Project, engine: Engine, visitor: Visitor, asked: Mapping[str, str]) -> None:
        self.project, self.engine, self.asked = project, engine, asked
        self.workspace = project._workspace
        self.plan, self.ledger = self.workspace.plan(), self.workspace.store.ledger
        self.role = next(filter(None, (find_name(n, self.plan.consumers.roles) for n in visitor.roles or ())), None)
        if visitor.roles is not None and self.role is None:
            raise RefusedError("You have no role in this project.", hint="Ask those who run it for one.")
        self.access = access_of(self.workspace, self.role, engine)
        self.tables = self.at(None, None)

    def at(self, valid_at: Time | None, known_at: Time | None) -> Tables:
        return Tables(self.engine, self.ledger, Moment.of(self.ledger, valid_at, known_at))

    def require(self, name: str) -> str:
        if name not in self.asked:
            raise HTTPException(400, f'This needs "{name}".')
        return self.asked[name]

    def number(self, name: str, default: int = 1) -> int:
        text = self.asked.get(name, "")
        return int(text) if text.isascii() and text.isdigit() and len(text) < 15 else default

    def table(self, name: str, tables: Tables | None = None) -> str:
        """The query for its rows, masked."""
        tables = tables or self.tables
        if name not in tables.queries:
            raise HTTPException(404, f"There is no table {name}.")
        return self.access.rows(name, tables) if self.access else tables.queries[name]()

    def rows(self, query: str) -> list[Row]:
        """Times come as text, since Python has none beyond the year 9999."""
        picks = (
            f"{ident(name)}{'::TEXT' * (type_ == INSTANT)} AS {ident(name)}"
            for name, type_ in self.engine.describe(query)
        )
        rows: list[Row] = self.engine.arrow(f"SELECT {', '.join(picks)} FROM ({query})").to_pylist()
        return rows

    def paged(self, query: str, order: str, picks: str = "*", size: int = PAGE) -> Paged:
        total = self.engine.count(query)
        number = min(max(self.number("page"), 1), max(ceil(total / size), 1))
        rows = f"FROM ({query}) ORDER BY {order} LIMIT {size} OFFSET {(number - 1) * size}"
        return Paged(self.rows(f"SELECT {picks} FROM ({rows})") if total else [], total, number, size)

    def allows(self, table: str) -> bool:
        return self.access is None or self.access.allows(table, self.tables)

    @cached_property
    def models(self) -> dict[str, Model]:
        """The published types and many-to-many links that the visitor may read, by table."""
        return {table: each.model for table, each in sorted(self.tables.published.items()) if self.allows(table)}

    @property
    def types(self) -> list[Model]:
        return [model for model in self.models.values() if not model.is_link]

    def hidden(self, model: Model) -> TypeSecrets:
        return self.access.hidden(model, self.tables) if self.access else NO_SECRETS

    def masked_in_trace(self, table: str, tables: Tables) -> set[str]:
        """The columns of a raw row that the visitor is not shown."""
        return self.access.masked_in_trace(table, tables) if self.access else set()

    def may(self, kind: str, table: str, action: str = "") -> bool:
        """Whether the visitor may make, or undo, a decision of this kind. Nobody decides what they cannot name."""
        if self.access is None:
            return True
        spec, model = self.access.role.spec, self.models.get(table)
        if model is None or (hidden := self.hidden(model)).key:
            return False
        if kind in ("confirm", "reject"):
            return "matches" in spec.decides and not hidden.record
        return "conflicts" in spec.decides if kind == "conflict" else action in spec.actions

    @cached_property
    def decisions(self) -> list[Decision]:
        return self.ledger.decisions()
