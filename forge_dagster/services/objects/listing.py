"""Lists the objects of one type: filtered, sorted, and either in pages or as a file."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.core.quoting import ident
from forge_dagster.ontology.model import PropertyDef
from forge_dagster.services.export import without_formulas_sql, write_rows
from forge_dagster.services.objects.filters import Where, order_sql, where_sql
from forge_dagster.services.objects.terms import parse_terms, rows_with_terms_sql, searched_properties
from forge_dagster.services.objects.visible import VisibleObjects
from forge_dagster.services.pages import Page, Paging
from forge_dagster.services.session import Session

DOWNLOAD_FORMATS = ("xlsx", "csv")
#: A workbook is written cell by cell, so a larger one would keep its reader waiting for minutes.
MAX_WORKBOOK_ROWS = 100_000
#: Without it, Excel does not read a CSV file as UTF-8.
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


@dataclass(frozen=True)
class ObjectQuery:
    """Which objects of a type to list, and how. `filters.py` describes `where` and `order_by`."""

    where: Where = field(default_factory=dict)
    #: Each of its words has to occur in one of an object's values.
    text: str = ""
    order_by: Sequence[str] = ()
    #: The properties to give. None means all that are not masked.
    select: Sequence[str] | None = None


def list_objects(session: Session, type_: str, query: ObjectQuery, paging: Paging) -> Page[dict[str, Any]]:
    """Return a page of objects, each with its `key` and its `properties` as text. The key is None if it is masked."""
    objects = VisibleObjects.of(session, type_)
    selected, order = _selected(objects, query), order_sql(objects, query.order_by)
    rows = matching_sql(objects, query)
    if query.text.strip():
        # Searching costs more than keeping its result.
        rows = f"FROM {session.engine.materialize(rows)}"
    total = session.engine.count(rows)
    paging = paging.within(total)
    items = objects.fetch(f"FROM ({rows}) ORDER BY {order} {paging.sql}", selected, as_text=True)
    return Page([{"key": key, "properties": values} for key, values in items], total, paging)


def read_objects(
    objects: VisibleObjects, query: ObjectQuery, *, limit: int, offset: int = 0, after_key: str | None = None
) -> list[dict[str, Any]]:
    """Return some objects for a program: with typed values, and without counting them all.

    If they are in the order of their keys, `after_key` leaves out those up to that one.
    """
    selected, order = _selected(objects, query), order_sql(objects, query.order_by)
    rows = matching_sql(objects, query)
    if after_key is not None:
        rows = f"FROM ({rows}) WHERE {ident(objects.key.name)} > {objects.key_sql(after_key)}"
    items = objects.fetch(f"FROM ({rows}) ORDER BY {order} LIMIT {limit} OFFSET {offset}", selected)
    return [{"key": key, "properties": values} for key, values in items]


def is_in_key_order(objects: VisibleObjects, query: ObjectQuery) -> bool:
    return not query.order_by and objects.key.name not in objects.masked


def export_objects(session: Session, type_: str, query: ObjectQuery, file_format: str, target: Path) -> None:
    """Write all objects that a query lists to a file for spreadsheets. None of its values is taken for a formula."""
    if file_format not in DOWNLOAD_FORMATS:
        raise InvalidError(f'There is no format "{file_format}".', hint=f"Choose {' or '.join(DOWNLOAD_FORMATS)}.")
    objects = VisibleObjects.of(session, type_)
    columns = [f"{_cell_sql(prop, file_format)} AS {ident(prop.name)}" for prop in _selected(objects, query)]
    if not columns:
        raise InvalidError("There is no property to download.", hint="Choose one that is not masked.")
    rows = matching_sql(objects, query)
    ordered = f"FROM ({rows}) ORDER BY {order_sql(objects, query.order_by)}"
    if file_format == "xlsx" and session.engine.count(rows) > MAX_WORKBOOK_ROWS:
        message = f"A download for Excel has at most {MAX_WORKBOOK_ROWS:,} objects."
        raise InvalidError(message, hint="Add a filter, or choose CSV.", code=ErrorCode.LIMIT_EXCEEDED)
    draft = write_rows(session.engine, f"SELECT {', '.join(columns)} FROM ({ordered})", file_format)
    with draft.open("rb") as source, target.open("wb") as file:
        if file_format == "csv":
            file.write(_BYTE_ORDER_MARK)
        shutil.copyfileobj(source, file)


def _selected(objects: VisibleObjects, query: ObjectQuery) -> list[PropertyDef]:
    if query.select is None:
        return objects.properties
    found = (objects.find(name, "see") for name in query.select)
    return list({prop.name: prop for prop in found}.values())


def matching_sql(objects: VisibleObjects, query: ObjectQuery) -> str:
    """Return the query for the objects that meet a query's `where` and `text`."""
    rows = f"FROM ({objects.sql}) WHERE {where_sql(objects, query.where)}"
    terms = parse_terms(objects.session.engine, query.text)
    texts = [prop.as_text_sql(ident(prop.name)) for prop in searched_properties(objects.comparable, terms)]
    return rows_with_terms_sql(rows, texts, terms)


def _cell_sql(prop: PropertyDef, file_format: str) -> str:
    column = ident(prop.name)
    if prop.property_type.is_wkb:
        return prop.as_text_sql(column)
    if prop.many:
        column = prop.as_text_sql(column)
    return without_formulas_sql(column) if file_format == "csv" and (prop.many or prop.type == TEXT) else column
