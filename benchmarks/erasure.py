"""The CPU time of erasing objects, as a ratio to their first build, and how a store grows with the setting `keep`."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import FORGE, print_table, run, write
from objects import PROJECT, deliver

from forge_dagster import Project

SMALL_PROJECT = {
    "forge.yaml": "name: small\nkeep: {states: 0s}\nsources:\n  orders: {path: data/*.csv, key: [id]}\n",
    "transforms/ranked.sql": "SELECT *, rank() OVER (ORDER BY amount) AS place FROM orders",
    "transforms/totals.sql": "SELECT town, sum(amount::BIGINT) AS total FROM orders GROUP BY town",
}


def erase(size: int) -> None:
    with TemporaryDirectory() as temporary:
        folder = write(Path(temporary), PROJECT)
        deliver(folder, size, 0)
        first, rows = run(folder, FORGE, "build").cpu, []
        for keys in (["C1"], [f"C{number}" for number in range(2, size, size // 1000)]):
            cost = run(folder, FORGE, "erase", "Customer", *keys, "--reason", "Benchmark", "--yes")
            rows.append([f"{len(keys):,}", cost.cpu, cost.cpu / first])
    print_table(["Erased objects", "CPU seconds", "To the first build"], rows)


def _megabytes(folder: Path, *parts: str) -> float:
    files = (file for part in parts for file in folder.glob(part) if file.is_file())
    return sum(file.stat().st_size for file in files) / 1e6


def grow(builds: int) -> None:
    with TemporaryDirectory() as temporary:
        folder, rows = write(Path(temporary), SMALL_PROJECT), []
        for build in range(1, builds + 1):
            ids = range(5000) if build == 1 else range(build, 5000, 500)
            lines = "".join(f"{number},town {number % 50},{number * build % 9973}\n" for number in ids)
            write(folder, {f"data/{build:04}.csv": "id,town,amount\n" + lines})
            assert Project.open(folder).build().ok
            if build % (builds // 3) == 0:
                Project.open(folder).maintain()
                raw = _megabytes(folder, ".forge/warehouse/deliveries/**/*", ".forge/warehouse/raw/**/*")
                others = _megabytes(folder, ".forge/warehouse/**/*") - raw
                rows.append([build, others, raw, _megabytes(folder, ".forge/ledger.db*")])
    print_table(["Builds", "Datasets, MB", "Raw zone, MB", "Ledger, MB"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, default=1_000_000)
    parser.add_argument("--builds", type=int, default=300)
    options = parser.parse_args()
    if options.objects:
        erase(options.objects)
    if options.builds:
        grow(options.builds)
