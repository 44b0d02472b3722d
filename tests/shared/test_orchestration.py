"""The production set-up: Dagster on PostgreSQL, its daemon, and runs that share no disk with it or each other."""

import os
import shutil
import signal
import subprocess

import dagster as dg
import pytest
from projects import BIN, ORDERS, REPOSITORY, Scratch, until

pytestmark = pytest.mark.shared

DEFINITIONS = """
    import os
    from forge_dagster import load_definitions
    defs = load_definitions(os.environ["PROJECT"], branch="main")
    """
INSTANCE = """
    telemetry: {{enabled: false}}
    storage:
      postgres:
        postgres_db:
          {{scheme: postgresql+psycopg2, hostname: 127.0.0.1, port: {port}, db_name: {name},
           username: forge, password: {{env: PGPASSWORD}}}}
    run_launcher: {{module: launcher, class: FolderLauncher}}
    """


@pytest.fixture
def instance(shop, tmp_path, postgres, monkeypatch):
    """The image has forge.yaml, but no transform and no Git."""
    shop.release()
    postgres.run(f"CREATE DATABASE {(name := f'{shop.site.name}_dagster')}")
    files = {
        name: (folder / name).read_bytes()
        for folder, name in ((shop.root, "forge.yaml"), (REPOSITORY, "workspace.yaml"))
    }
    files |= {"definitions.py": DEFINITIONS, "dagster.yaml": INSTANCE.format(port=postgres.port, name=name)}
    image = Scratch(tmp_path / "image").write(files).root
    home = shutil.copytree(image, tmp_path / "daemon")
    own = {"IMAGE": image, "RUNS": Scratch(tmp_path / "runs").root, "PROJECT": home, "DAGSTER_HOME": home}
    own |= {"PYTHONPATH": REPOSITORY / "tests/support", "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    with dg.DagsterInstance.from_config(str(home)) as instance, (tmp_path / "daemon.log").open("w") as log:
        environment = os.environ | {name: str(value) for name, value in own.items()}
        daemon = subprocess.Popen(
            [BIN / "dagster-daemon", "run"], cwd=home, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        yield instance
        os.killpg(daemon.pid, signal.SIGKILL)
        daemon.wait()


def test_files_and_releases_reach_runs_in_folders_of_their_own(shop, instance, tmp_path):
    def shown(asset):
        event = instance.get_latest_materialization_event(dg.AssetKey(asset))
        return event and event.asset_materialization.metadata["dagster/row_count"].value

    def finished(number):
        runs = instance.get_runs()
        assert not [run for run in runs if run.is_failure]
        return [run.is_success for run in runs] == [True] * number

    until(lambda: shown("sales") == 2)
    shop.write({"data/orders/2.csv": ORDERS + "4,2,1.00,paid\n"})
    until(lambda: finished(1))
    assert (shown("sales"), shop.value("SELECT sum(total) FROM towns")) == (3, 25)
    shop.edit("transforms/parameters.yaml", "rate: 1", "rate: 2").release()
    shop.edit("transforms/parameters.yaml", "rate: 2", "rate: 9").write(
        {"data/orders/3.csv": ORDERS + "5,2,1.00,paid\n"}
    )
    until(lambda: finished(2))
    assert (shown("sales"), shop.value("SELECT sum(total) FROM towns")) == (4, 52)
    modes = "SELECT list(mode ORDER BY started_at) FROM forge.runs WHERE dataset = 'sales' AND status = 'built'"
    assert shop.value(modes) == ["full", "incremental", "incremental"]
    assert not list((tmp_path / "daemon").rglob("*.parquet"))
