"""What a diff costs beside a first build, and a rollback at several sizes."""

import argparse
import json
import statistics
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import orders
import tools
from measure import FORGE, print_table, run, write

#: For each leaf of the pipeline, a change to all of its rows and to a column's type.
CHANGES = {
    "area_days": ("sum(total)", "sum(total * 1.19)"),
    "last_orders": ("total FROM", "total * 1.19 AS total FROM"),
}


def commit(folder: Path) -> None:
    run(folder, "git", "add", "-A")
    run(
        folder,
        "git",
        "-c",
        "user.name=Bench",
        "-c",
        "user.email=bench@example.org",
        "commit",
        "--no-gpg-sign",
        "-m",
        "Change",
    )


def diff_cost(folder: Path, name: str) -> float:
    """On a new data branch each time. It counts only if it finds the change."""
    costs = []
    for _ in range(3):
        costs.append(run(folder, FORGE, "diff", name, "--output", "report.json").cpu)
        run(folder, FORGE, "branch", "delete", name)
    [found] = json.loads((folder / "report.json").read_text())["datasets"]
    if found["name"] != name or found["added"] + found["changed"] != found["rows_after"]:
        sys.exit(f"The diff of {name} is wrong: {found}")
    return statistics.median(costs)


def measure(size: int) -> tuple[float, list[float], float]:
    """A first build, the diff of each leaf, and a rollback of one with a later delivery."""
    files = tools.forge().files | {".gitignore": "landing/\nreport.json\n"}
    with TemporaryDirectory() as temporary:
        folder = write(Path(temporary), files)
        orders.deliver(folder, size)
        run(folder, "git", "init", "-b", "main")
        commit(folder)
        first = run(folder, FORGE, "build").cpu
        run(folder, FORGE, "release")
        diffs = []
        for name, (old, new) in CHANGES.items():
            run(folder, "git", "switch", "-c", name, "main")
            write(folder, {f"transforms/{name}.sql": files[f"transforms/{name}.sql"].replace(old, new)})
            commit(folder)
            diffs.append(diff_cost(folder, name))
        run(folder, "git", "switch", "main")
        run(folder, "git", "merge", "--ff-only", "last_orders")
        rollbacks = []
        for number in range(1, 6):
            run(folder, FORGE, "release")
            orders.deliver_change(folder, 0.01, number)
            run(folder, FORGE, "build")
            rollbacks.append(run(folder, FORGE, "rollback").cpu)
        return first, diffs, statistics.median(rollbacks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("orders", type=int, nargs="+")
    results = {size: measure(size) for size in parser.parse_args().orders}
    smallest = results[min(results)][2]
    print(f"A rollback of {min(results):,} orders took {smallest:.1f} CPU seconds.\n")
    rows = (
        [f"{size:,}", *(cost / first for cost in diffs), rollback / smallest]
        for size, (first, diffs, rollback) in results.items()
    )
    print_table(
        ["Orders", *(f"Diff of {name}, to a first build" for name in CHANGES), "Rollback, to the smallest"], rows
    )
