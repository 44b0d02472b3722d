import runpy
import shutil
import sqlite3
import sys
import sysconfig
from contextlib import closing
from pathlib import Path

import duckdb
import pytest
from projects import BIN, REPOSITORY, Scratch

FLIGHTS = REPOSITORY / "examples/flights"


def test_the_committed_data_is_the_generators(tmp_path):
    runpy.run_path(REPOSITORY / "examples/company/generate.py")["generate"](tmp_path)

    def content(path):
        if path.suffix != ".db":
            return path.read_bytes()
        # Its bytes hold SQLite's version.
        with closing(sqlite3.connect(path)) as database:
            return "\n".join(database.iterdump())

    def contents(folder):
        return {path.relative_to(folder): content(path) for path in folder.rglob("*.*")}

    assert contents(tmp_path).items() <= contents(REPOSITORY / "data").items()


@pytest.mark.slow
def test_flights_month_by_month_finds_the_real_faults_and_equals_plain_duckdb(tmp_path):
    script = runpy.run_path(FLIGHTS / "deliver.py")
    flights = Scratch(shutil.copytree(FLIGHTS, tmp_path / "flights", ignore=shutil.ignore_patterns("data", ".forge")))
    assert flights.project.test().ok
    for months in (range(1, 10), [11], [12], [10]):
        script["deliver"](flights.root / "data", months)
        build = flights.build()
    assert build["flights"].rows == 336_776
    assert {(d.name, c.name): c.failing_rows for d in build.values() for c in d.checks if not c.passed} == {
        ("flights", "references_dest"): 7_602,
        ("flights", "references_tailnum"): 50_094,
        ("weather", "unique_local_hour"): 6,
        ("weather", "range_wind_speed"): 1,
        ("objects.Plane", "cardinality_operator"): 17,
        ("links.serves", "references_to_key"): 10,
    }
    shared = "SELECT tailnum FROM flights WHERE tailnum NOTNULL GROUP BY ALL HAVING count(DISTINCT carrier) > 1"
    assert flights.rows("SELECT object FROM forge.conflicts ORDER BY 1") == flights.rows(f"{shared} ORDER BY 1")
    assert flights.project.verify("Plane", "serves").ok
    assert flights.value("SELECT count(DISTINCT dest) FROM flights ANTI JOIN airports ON dest = faa") == 4
    assert {(row["month"], row["day"]) for row in build.check("weather", "unique_local_hour").sample} == {("11", "3")}
    assert build.check("weather", "range_wind_speed").sample[0]["wind_speed"].startswith("1048.")

    plain = duckdb.connect(config={"autoinstall_known_extensions": False})
    plain.execute("SET TimeZone = 'UTC'")
    for name in ("airlines", "planes", "weather", "flights"):
        files = f"{flights.root}/data/{name}" + ("/*.csv" if name in ("weather", "flights") else ".csv")
        plain.execute(f"CREATE TABLE {name} AS FROM read_csv('{files}', nullstr = 'NA', sample_size = -1)")
    for name in ("departures", "carrier_months", "plane_use"):
        sql = (
            (FLIGHTS / f"transforms/{name}.sql")
            .read_text()
            .replace("$late_after", "15")
            .replace("$max_wind_speed", "150")
        )
        plain.execute(f"CREATE TABLE {name} AS {sql}")
        plain.register("built", flights.project.query(f"FROM {name}"))
        differing = f"(FROM {name} EXCEPT ALL FROM built) UNION ALL (FROM built EXCEPT ALL FROM {name})"
        assert plain.execute(f"FROM ({differing}) LIMIT 3").fetchall() == []


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_package_starts_and_builds_a_project(tmp_path, route):
    """The new environment borrows this one's dependencies, but not its FORGE."""
    outside = Scratch(tmp_path)
    checkout = Scratch(tmp_path / "checkout")
    for name in Scratch(REPOSITORY).git("ls-files", "-co", "--exclude-standard", "-z").stdout.strip("\0").split("\0"):
        if (REPOSITORY / name).exists():
            checkout.write({name: (REPOSITORY / name).read_bytes()})
    outside.shell(sys.executable, "-m", "venv", "--without-pip", "env")
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    if route == "wheel":
        outside.shell(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "checkout")
        [package] = tmp_path.glob("dist/*.whl")
    else:
        checkout.commit()
        package = f"git+{checkout.root.as_uri()}"
    outside.shell(
        BIN / "uv",
        "pip",
        "install",
        "--python",
        "env",
        "--no-cache",
        "--offline",
        "--no-deps",
        "--no-build-isolation",
        package,
    )
    shutil.rmtree(checkout.root)
    origin = outside.shell("env/bin/python", "-c", "import forge_dagster; print(forge_dagster.__file__)").stdout
    assert Path(origin.strip()).is_relative_to(packages)
    outside.shell("env/bin/forge", "init", "acme")
    assert "objects.Customer" in outside.shell("env/bin/forge", "-C", "acme", "build").stdout
