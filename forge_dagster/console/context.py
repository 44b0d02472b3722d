"""What one request reads from: the project at one moment, as its visitor may see it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import Any

from starlette.exceptions import HTTPException

from forge_dagster.console.auth import Visitor
from forge_dagster.core.datatypes import INSTANT
from forge_dagster.core.errors import AccessDeniedError
from forge_dagster.core.quoting import ident
from forge_dagster.core.table_names import find_name
from forge_dagster.ontology.masking import NOTHING_MASKED, TypeMask
from forge_dagster.ontology.model import TypeModel
from forge_dagster.project import Project
from forge_dagster.services.point_in_time import PointInTime, TimeLike
from forge_dagster.services.query import access_of
from forge_dagster.services.readable_tables import ReadableTables
from forge_dagster.sql.engine import Engine
from forge_dagster.store.records import Decision

PAGE_SIZE = 50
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


class RequestContext:
    """`asked` holds the query of the address, or the fields of a form."""

    def __init__(self, project: Project, engine: Engine, visitor: Visitor, asked: Mapping[str, str]) -> None:
        self.project, self.engine, self.asked = project, engine, asked
        self.workspace = project._workspace
        self.compiled, self.ledger = self.workspace.compiled(), self.workspace.store.ledger
        self.role = next(filter(None, (find_name(n, self.compiled.consumers.roles) for n in visitor.roles or ())), None)
        if visitor.roles is not None and self.role is None:
            raise AccessDeniedError("You have no role in this project.", hint="Ask those who run it for one.")
        self.access = access_of(self.workspace, self.role, engine)
        self.tables = self.at(None, None)

    def at(self, valid_at: TimeLike | None, known_at: TimeLike | None) -> ReadableTables:
        return ReadableTables(self.engine, self.ledger, PointInTime.of(self.ledger, valid_at, known_at))

    def require(self, name: str) -> str:
        if name not in self.asked:
            raise HTTPException(400, f'This needs "{name}".')
        return self.asked[name]

    def number(self, name: str, default: int = 1) -> int:
        text = self.asked.get(name, "")
        return int(text) if text.isascii() and text.isdigit() and len(text) < 15 else default

    def table(self, name: str, tables: ReadableTables | None = None) -> str:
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

    def paged(self, query: str, order: str, picks: str = "*", size: int = PAGE_SIZE) -> Paged:
        total = self.engine.count(query)
        number = min(max(self.number("page"), 1), max(ceil(total / size), 1))
        rows = f"FROM ({query}) ORDER BY {order} LIMIT {size} OFFSET {(number - 1) * size}"
        return Paged(self.rows(f"SELECT {picks} FROM ({rows})") if total else [], total, number, size)

    def allows(self, table: str) -> bool:
        return self.access is None or self.access.allows(table, self.tables)

    @cached_property
    def models(self) -> dict[str, TypeModel]:
        """The published types and many-to-many links that the visitor may read, by table."""
        return {table: each.model for table, each in sorted(self.tables.published.items()) if self.allows(table)}

    @property
    def types(self) -> list[TypeModel]:
        return [model for model in self.models.values() if not model.is_link]

    def hidden(self, model: TypeModel) -> TypeMask:
        return self.access.hidden(model, self.tables) if self.access else NOTHING_MASKED

    def masked_in_trace(self, table: str, tables: ReadableTables) -> set[str]:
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
