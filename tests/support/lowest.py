"""Builds a copy of the example and runs its Dagster definitions, for `make test-lowest`.

That environment has only what users install, so this is a script and not a pytest module.
"""

import importlib
import pkgutil
import runpy
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import dagster as dg

import forge_dagster

QUIET = {"loggers": {"console": {"config": {"log_level": "ERROR"}}}}
#: FORGE imports these only when a project uses them.
IMPORTED_ON_USE = (
    "boto3",
    "dagster_webserver.cli",
    "great_expectations",
    "openlineage.client",
    "psycopg",
    "pyspark",
    "splink",
    "time_machine",
    "uvicorn",
)


def import_everything() -> None:
    own = [module.name for module in pkgutil.walk_packages(forge_dagster.__path__, "forge_dagster.")]
    own.remove("forge_dagster.pytest_plugin")
    for name in (*own, *IMPORTED_ON_USE):
        importlib.import_module(name)


def forge(*arguments: str | Path) -> None:
    subprocess.run([Path(sys.executable).with_name("forge"), *arguments], check=True)


def use_the_command_line(folder: Path) -> None:
    forge("--help")
    forge("init", folder)
    for command in ("check", "test", "build", "verify"):
        forge("-C", folder, command)
    forge("-C", folder, "query", "FROM objects.Product ORDER BY sku LIMIT 3")
    forge("-C", folder, "trace", "Product", "00100", "sold")


def use_dagster(folder: Path, home: Path) -> None:
    forge("init", folder)
    home.mkdir()
    definitions = runpy.run_path(str(folder / "definitions.py"))["defs"]
    dg.Definitions.validate_loadable(definitions)
    with dg.DagsterInstance.local_temp(str(home), overrides={"telemetry": {"enabled": False}}) as instance:

        def tick():
            context = dg.build_sensor_context(instance=instance, definitions=definitions)
            return definitions.resolve_sensor_def("forge_sensor").evaluate_tick(context)

        assert tick().run_requests
        for job in (definitions.resolve_implicit_global_asset_job_def(), definitions.resolve_job_def("forge_checks")):
            assert job.execute_in_process(QUIET, instance).success
        assert instance.get_latest_materialization_event(dg.AssetKey(["objects", "Customer"]))
        assert tick().skip_message == "Everything is current."


if __name__ == "__main__":
    import_everything()
    with TemporaryDirectory(prefix="forge-") as scratch:
        use_the_command_line(Path(scratch, "by-hand"))
        use_dagster(Path(scratch, "by-dagster"), Path(scratch, "dagster-home"))
    print("The example works on the lowest versions.")
