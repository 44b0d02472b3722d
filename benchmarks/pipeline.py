"""The CPU time of each tool's builds, as a ratio to rebuilding everything in plain DuckDB."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import orders
import tools
from measure import FORGE, median_cpu, print_table, run, write


def compare(folder: Path, tool: tools.Tool, reference: Path) -> None:
    """A fast build counts only if it gives plain DuckDB's rows."""
    with duckdb.connect() as database:
        if tool.database:
            database.execute(f"ATTACH '{folder / tool.database}' (READ_ONLY); USE {Path(tool.database).stem}")
        for name in orders.QUERIES:
            if tool.build[0] == FORGE:
                run(folder, FORGE, "query", f"FROM {name}", "--format", "parquet", "--output", f"{name}.parquet")
            found, expected = tool.result.format(folder=folder, name=name), f"FROM '{reference}/{name}.parquet'"
            for one, other in ((found, expected), (expected, found)):
                if database.execute(f"FROM ({one} EXCEPT ALL {other}) LIMIT 1").fetchall():
                    sys.exit(f"{tool.name} has other rows in {name} than plain DuckDB.")


def measure(size: int, measured: list[tools.Tool]) -> None:
    plain = tools.plain()
    with TemporaryDirectory() as temporary:
        root = write(Path(temporary), plain.files)
        orders.deliver(root, size)
        folders = [write(root / str(index), tool.files) for index, tool in enumerate(measured)]
        costs = []
        for tool, folder in zip(measured, folders, strict=True):
            (folder / "landing").symlink_to(root / "landing")
            costs.append([run(folder, *tool.build).cpu, median_cpu(folder, *tool.build)])
        orders.deliver_change(root, 0.01)
        baseline = median_cpu(root, *plain.build)
        for tool, folder, cost in zip(measured, folders, costs, strict=True):
            cost.append(run(folder, *tool.update).cpu)
            compare(folder, tool, root)
    print(f"{size:,} orders. Plain DuckDB took {baseline:.1f} CPU seconds.\n")
    rows = ([tool.name, *(seconds / baseline for seconds in cost)] for tool, cost in zip(measured, costs, strict=True))
    print_table(["", "First build", "Nothing changed", "1% changed"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("orders", type=int, nargs="+")
    parser.add_argument("--peers", action="store_true", help="Also install and measure dbt-duckdb and SQLMesh.")
    arguments = parser.parse_args()
    for size in arguments.orders:
        measure(size, [tools.forge(), *([tools.dbt(), tools.sqlmesh()] if arguments.peers else [])])
