"""The command `query`."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from forge_dagster.cli.app import (
    KnownAtOption,
    RoleOption,
    ValidAtOption,
    app,
    examples,
    open_project,
    parse_assignments,
)
from forge_dagster.core.errors import InvalidError


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"
    parquet = "parquet"
    xlsx = "xlsx"


@app.command(
    epilog=examples(
        'query "FROM orders LIMIT 5"',
        'query "FROM orders" --known-at 2025-03-01',
        'query "FROM objects.Customer" --valid-at 2025-03-15',
        'query "FROM objects.Customer" --role analyst',
        'query "FROM orders" --branch new-tax',
        'query "FROM objects.Customer" --format csv --output customers.csv',
    )
)
def query(
    context: typer.Context,
    sql: Annotated[str, typer.Argument(metavar="SQL", help="One SELECT in DuckDB's dialect, or a named query.")],
    assignments: Annotated[
        list[str] | None, typer.Option("--param", metavar="NAME=VALUE", help="The value of $NAME. May be repeated.")
    ] = None,
    known_at: KnownAtOption = None,
    valid_at: ValidAtOption = None,
    role: RoleOption = None,
    requested_format: Annotated[
        Format | None, typer.Option("--format", help="By default a table, or what the output file's suffix says.")
    ] = None,
    target: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write to this file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format json.")] = False,
) -> None:
    """Read the published tables."""
    from forge_dagster.cli.printing.export import export_rows, print_rows

    # In the C locale, Python keeps an argument's non-ASCII bytes as surrogates, which DuckDB does not accept.
    sql = os.fsencode(sql).decode(errors="replace")
    output_format = requested_format or _default_format(target, as_json=as_json)
    if output_format in (Format.parquet, Format.xlsx) and target is None:
        raise InvalidError(f"--format {output_format} needs --output FILE.", hint="Try --format csv.")
    if output_format is Format.table and target is not None:
        raise InvalidError("--format table cannot go to --output FILE.", hint="Try --format csv.")

    params = parse_assignments("--param", assignments or ())
    with open_project(context)._prepare_query(sql, valid_at, known_at, role, params) as (engine, rows):
        if output_format is Format.table:
            print_rows(engine, rows)
        else:
            export_rows(engine, rows, output_format, target)


def _default_format(target: Path | None, *, as_json: bool) -> Format:
    if as_json:
        return Format.json
    if target is None:
        return Format.table
    return Format.__members__.get(target.suffix.lstrip(".").lower(), Format.csv)
