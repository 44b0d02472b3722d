"""What happens as the data outgrows memory, as builds pile up, and as a project grows."""

import argparse
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

import orders
import tools
from measure import FORGE, median_cpu, print_table, run, write


def memory(folder: Path) -> None:
    write(folder, tools.forge(engine="{memory_limit: 2GB}").files)
    orders.deliver(folder, 20_000_000)
    first = run(folder, FORGE, "build")
    orders.deliver_change(folder, 0.01)
    rows = [["First build", first.memory], ["1% changed", run(folder, FORGE, "build").memory]]
    print_table(["20M orders, limit 2 GB", "Peak resident GB"], rows)


def builds(folder: Path) -> None:
    """Compaction makes single builds uneven, so the mean of the last twenty is shown too."""
    write(folder, tools.forge().files)
    orders.deliver(folder, 200_000)
    run(folder, FORGE, "build")
    costs = []
    for number in range(1, 201):
        orders.deliver_change(folder, 0.001, number)
        costs.append(run(folder, FORGE, "build").cpu)
    fifth = statistics.median(costs[2:7])
    rows = [["200th", costs[-1] / fifth], ["Mean of the last 20", statistics.mean(costs[-20:]) / fifth]]
    print_table(["Small build", "CPU time, to the 5th"], rows)


def transforms(folder: Path) -> None:
    """Each transform joins two earlier ones, and has a key and an expectation."""
    costs = []
    for size, marked in ((50, False), (500, False), (500, True)):
        files = {"forge.yaml": "name: wide\nsources: {t0: {path: t0.csv, columns: {id: bigint, v: double}}}\n"}
        files |= {"t0.csv": "id,v\n1,1\n", "transforms/t0.yaml": "markings: {v: [secret]}" * marked}
        for n in range(1, size + 1):
            files[f"transforms/t{n}.sql"] = f"SELECT id, a.v + b.v AS v FROM t{n - 1} a JOIN t{n // 2} b USING (id)"
            files[f"transforms/t{n}.yaml"] = "key: [id]\nexpect: [{range: {column: v, min: 0}}]\n"
        costs.append(median_cpu(write(folder / f"{size}-{marked}", files), FORGE, "check"))
    rows = [["500 transforms", costs[1] / costs[0]], ["500 with a marking", costs[2] / costs[0]]]
    print_table(["forge check", "CPU time, to 50 transforms"], rows)


def lineage(folder: Path) -> None:
    """The traced value is a sum, below a join and a window."""
    ontology = """
{object: Day, key: id, properties: {id: {type: text}, turnover: {type: number, scale: 2}}}
---
{mapping: m, object: Day, reads: area_days, key: [placed_on, area], properties: {turnover: turnover}}
"""
    told = {
        "transforms/buyers.yaml": "markings: {name: [personal]}",
        "openlineage.yml": "transport: {type: file, log_file_path: events.jsonl, append: true}",
    }
    orders.deliver(folder, 2_000_000)
    costs = []
    for number in range(6):
        project = write(folder / str(number), tools.forge().files | {"ontology/day.yaml": ontology})
        (write(project, told if number % 2 else {}) / "landing").symlink_to(folder / "landing")
        costs.append(run(project, FORGE, "build").cpu)
    plain, marked = statistics.median(costs[::2]), statistics.median(costs[1::2])
    trace = median_cpu(project, FORGE, "trace", "Day", "m:2024-06-01|Area 3", "turnover")
    rows = [["With a marking and OpenLineage", marked / plain], ["forge trace", trace / plain]]
    print_table(["2M orders", "CPU time, to a first build without either"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, builds, transforms, lineage)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts, nargs="+")
    for name in parser.parse_args().part:
        with TemporaryDirectory() as temporary:
            parts[name](Path(temporary))
