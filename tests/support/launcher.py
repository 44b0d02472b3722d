"""Stands for a container platform: each run is a process with folders of its own, which go when it ends."""

import os
import shutil
import subprocess
import threading
from pathlib import Path
from tempfile import mkdtemp

from dagster._core.launcher import RunLauncher
from dagster._grpc.types import ExecuteRunArgs
from dagster._serdes import ConfigurableClass


class FolderLauncher(RunLauncher, ConfigurableClass):
    inst_data = None

    @classmethod
    def config_type(cls):
        return {}

    @classmethod
    def from_config_value(cls, inst_data, config_value):
        return cls()

    def launch_run(self, context):
        folder = Path(shutil.copytree(os.environ["IMAGE"], mkdtemp(dir=os.environ["RUNS"]), dirs_exist_ok=True))
        (folder / "tmp").mkdir()
        own = {"PROJECT": str(folder), "DAGSTER_HOME": str(folder), "TMPDIR": str(folder / "tmp")}
        command = ExecuteRunArgs(context.job_code_origin, context.dagster_run.run_id, None).get_command_args()

        def run():
            subprocess.run(command, cwd=folder, env=os.environ | own)
            shutil.rmtree(folder)

        threading.Thread(target=run, daemon=True).start()

    def terminate(self, run_id):
        return False
