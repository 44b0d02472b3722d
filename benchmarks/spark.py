"""The time that builds take on a Spark cluster of two executors on this machine, as a ratio to FORGE on DuckDB."""

import argparse
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import orders
import tools
from measure import print_table, run, write
from pipeline import compare

MASTER = "local-cluster[2,1,2048]"


def on_spark(rows_per_task: int) -> tools.Tool:
    tool = tools.forge("spark")
    settings = f"spark: {{master: '{MASTER}', rows_per_task: {rows_per_task}}}\n"
    files = {**tool.files, "forge.yaml": settings + tool.files["forge.yaml"]}
    return replace(tool, name="FORGE on Spark", files=files)


def measure(size: int, rows_per_task: int) -> None:
    plain, measured = tools.plain(), [tools.forge(), on_spark(rows_per_task), tools.spark_sql(MASTER)]
    with TemporaryDirectory() as temporary:
        root = write(Path(temporary), plain.files)
        orders.deliver(root, size)
        folders = [write(root / str(index), tool.files) for index, tool in enumerate(measured)]
        times = []
        for tool, folder in zip(measured, folders, strict=True):
            (folder / "landing").symlink_to(root / "landing")
            times.append([run(folder, *tool.build).seconds])
        orders.deliver_change(root, 0.01)
        run(root, *plain.build)
        for tool, folder, own in zip(measured, folders, times, strict=True):
            own.append(run(folder, *tool.update).seconds)
            compare(folder, tool, root)
    print(f"{size:,} orders. The first build on DuckDB took {times[0][0]:.1f} seconds.\n")
    rows = ([tool.name, *(seconds / times[0][0] for seconds in own)] for tool, own in zip(measured, times, strict=True))
    print_table(["", "First build", "1% changed"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("orders", type=int, nargs="+")
    parser.add_argument("--rows-per-task", type=int, default=5_000_000)
    arguments = parser.parse_args()
    for size in arguments.orders:
        measure(size, arguments.rows_per_task)
