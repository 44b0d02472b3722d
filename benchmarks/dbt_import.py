"""The CPU time of building a project that forge import dbt has brought over, as a ratio to dbt build."""

import argparse
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import orders
import peers
from measure import FORGE, print_table, run, write

_SHOPS = 12
_ORDERS_PER_SHOP = 20_000


def write_shops(folder: Path) -> None:
    """Each shop has a seed, a staging view, and the four models of the orders workload with their tests."""
    files = dict(peers.DBT_FILES)
    for shop in range(_SHOPS):
        refs = {name: f"{{{{ ref('{name}_{shop}') }}}}" for name in ("orders", *orders.QUERIES)}
        files[f"models/orders_{shop}.sql"] = f"{{{{ config(materialized='view') }}}} FROM {{{{ ref('till_{shop}') }}}}"
        for name, query in orders.QUERIES.items():
            tested = [
                (kind, of[name])
                for kind, of in (("unique", orders.UNIQUE), ("not_null", orders.NOT_NULL))
                if name in of
            ]
            tests = ", ".join(f"{kind}: {{arguments: {{column_name: {column}}}}}" for kind, column in tested)
            files[f"models/{name}_{shop}.sql"] = query.format(buyers="{{ ref('buyers') }}", **refs)
            files[f"models/{name}_{shop}.yml"] = f"models: [{{name: {name}_{shop}, data_tests: [{tests}]}}]"
    write(folder, files)
    orders.deliver(folder, _SHOPS * _ORDERS_PER_SHOP)
    (folder / "seeds").mkdir()
    duckdb.sql(f"FROM '{folder / orders.SOURCES['buyers']}'").write_csv(f"{folder}/seeds/buyers.csv")
    for shop in range(_SHOPS):
        rows = duckdb.sql(f"FROM '{folder / orders.SOURCES['orders']}' WHERE id % {_SHOPS} = {shop}")
        rows.write_csv(f"{folder}/seeds/till_{shop}.csv")


def drop_last_rows(seed: Path, imported: Path) -> None:
    """Remove 1% of a seed's rows, in both projects."""
    lines = seed.read_text().splitlines(keepends=True)
    for file in (seed, next(imported.rglob(seed.name))):
        file.write_text("".join(lines[: len(lines) * 99 // 100]))


def measure(original: Path | None, database: str, seeds: str) -> None:
    dbt, *build = peers.dbt_build()
    with TemporaryDirectory() as temporary:
        theirs, ours = Path(temporary, "dbt"), Path(temporary, "forge")
        if original:
            shutil.copytree(original, theirs, ignore=shutil.ignore_patterns("target", database))
        else:
            write_shops(theirs)
        ours.mkdir()
        # Compiling also fills dbt's cache of the parsed project, so its first build does not pay for that.
        run(theirs, dbt, "compile", "--no-version-check")
        import_seconds = run(ours, FORGE, "import", "dbt", theirs).cpu
        changing = sorted(theirs.glob(seeds))
        rows = []
        for label, changed in (("First build", []), ("One seed changed", changing[:1]), ("All changed", changing)):
            for seed in changed:
                drop_last_rows(seed, ours)
            baseline, seconds = run(theirs, dbt, *build).cpu, run(ours, FORGE, "build").cpu
            run(ours, FORGE, "import", "dbt", theirs, "--compare", f"duckdb:///{theirs / database}")
            rows.append([label, baseline, seconds / baseline])
    print(f"The import took {import_seconds:.1f} CPU seconds.\n")
    print_table(["", "dbt build, CPU seconds", "FORGE, relative to dbt"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path, nargs="?", help="A dbt-duckdb project on seeds. By default one is made.")
    parser.add_argument("--database", default="dbt.duckdb", help="The file that its profile names.")
    parser.add_argument("--seeds", default="seeds/till_*.csv", help="The seeds that lose their last rows.")
    arguments = parser.parse_args()
    measure(arguments.project, arguments.database, arguments.seeds)
