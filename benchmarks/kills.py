"""Kills builds at random moments, and checks after each that nothing is lost, doubled or half published."""

import argparse
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import FORGE, print_table, write

from forge_dagster import Project

FILES = {
    "forge.yaml": "name: kills\nsources: {lines: {path: '*.csv', columns: {town: int, total: int}}}",
    "transforms/towns.sql": "SELECT town, sum(total)::BIGINT AS total FROM lines GROUP BY town",
    "ontology/town.yaml": """
{object: Town, key: number, properties: {number: {type: integer}, total: {type: integer}, visits: {type: integer}}}
---
{mapping: lines, object: Town, reads: towns, key: town, properties: {number: town, total: total}}
---
{action: visit, object: Town@1, set: {visits: "coalesce(visits, 0) + 1"}}
""",
}
TABLES = ("raw.lines", "datasets.lines", "datasets.towns", "objects.Town")
#: Imports take a third of a build, and a kill among them proves little.
READY = "import sys, forge_dagster.build.publisher, forge_dagster.store.iceberg.mirror, forge_dagster.cli.main as cli"
BUILD = f"{READY}; print(flush=True); sys.argv = ['forge', 'build']; cli.main()"


def totals(project: Project) -> list[int]:
    names = (name.removeprefix("datasets.") for name in TABLES)
    return [int(project.query(f"SELECT sum(total) FROM {name}")[0][0].as_py()) for name in names]


def totals_in_iceberg(project: Project) -> list[int]:
    return [sum(project.catalog().load_table(name).scan().to_arrow()["total"].to_pylist()) for name in TABLES]


def build(folder: Path, killed_after: float | None) -> float | None:
    """The seconds that it took, or None if it was killed."""
    quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", BUILD], cwd=folder, **quiet) as process:
        process.stdout.readline()
        start = time.monotonic()
        try:
            process.wait(killed_after)
        except subprocess.TimeoutExpired:
            process.kill()
            return None
    return time.monotonic() - start


def series(folder: Path, kills: int, chance: random.Random) -> Counter[int]:
    """Counts the kills by the number of tables that had their new state."""
    write(folder, {**FILES, "0.csv": "town,total\n" + "".join(f"{n % 200},1\n" for n in range(2000))})
    subprocess.run([FORGE, "build"], cwd=folder, check=True, capture_output=True)
    project, found, old, rounds, seconds = Project.open(folder), Counter(), 2000, 0, None
    while found.total() < kills:
        rounds += 1
        amounts = [chance.randint(1, 10**6) for _ in range(5)]
        write(folder, {f"{rounds}.csv": "town,total\n" + "".join(f"{chance.randrange(200)},{n}\n" for n in amounts)})
        project.act("visit", 7)
        new = old + sum(amounts)
        took = build(folder, seconds and chance.uniform(0, seconds))
        seconds, left = seconds or took, totals(project)
        found.update([] if took else [left.count(new)])
        is_sound = set(left) <= {old, new} and project.build().ok
        visits = project.query("SELECT visits FROM objects.Town WHERE number = 7")[0][0].as_py()
        if not is_sound or {*totals(project), *totals_in_iceberg(project)} != {new} or visits != rounds:
            sys.exit(f"Round {rounds} left {left}, between {old} and {new}, and then {totals(project)}.")
        old = new
    if not project.verify().ok:
        sys.exit("forge verify found a fault.")
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", type=int)
    total, chance = Counter(), random.Random()
    wanted = parser.parse_args().kills
    while total.total() < wanted:
        with TemporaryDirectory() as temporary:
            total += series(Path(temporary), min(50, wanted - total.total()), chance)
    print_table(["Tables that were published", "Kills, all sound"], sorted(total.items()))
