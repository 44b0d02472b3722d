"""A scratch project, driven as a user would drive it."""

import os
import shutil
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import pytest
from forked import run_forge

from forge_dagster import ForgeError, Project

REPOSITORY = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
ORDERS = "id,customer,amount,status\n"

SHOP = {
    "forge.yaml": """
        name: shop
        sources:
          orders:
            path: data/orders/*.csv
            key: [id]
            columns: {id: bigint, customer: bigint, amount: 'decimal(12,2)'}
          people:
            path: data/people/*.csv
            mode: snapshot
            columns: {id: bigint}
        """,
    "data/orders/1.csv": ORDERS + "1,1,20.00,paid\n2,2,4.00,paid\n3,2,9.00,open\n",
    "data/people/1.csv": "id,name,town\n1,Ada,Bonn\n2,Bo,Kiel\n",
    "transforms/parameters.yaml": "rate: 1\nunused: 5\n",
    "transforms/sales.sql": "SELECT id, customer, amount\nFROM orders\nWHERE status = 'paid'\n",
    "transforms/sales.yaml": "key: [id]\nexpect:\n  - range: {column: amount, min: 0}\n",
    "transforms/towns.sql": """
        SELECT town, sum(amount) * $rate AS total
        FROM sales JOIN people ON people.id = sales.customer GROUP BY town
        """,
}
MANY = {"data/orders/0.csv": ORDERS + "".join(f"{n},1,0.00,paid\n" for n in range(10, 60))}
MORE = {"data/orders/2.csv": ORDERS + "1,1,5.00,paid\n4,2,1.00,paid\n"}
TOWN = """
    {object: Town, key: name, properties: {name: {type: text}, total: {type: number}, note: {type: text}}}
    ---
    {mapping: shop, object: Town, reads: towns, key: town, properties: {name: town, total: total}}
    ---
    {action: note, object: Town@1, set: {note: "'seen'"}}
    """
TOTAL = "SELECT sum(total) FROM towns"


class Built(dict):
    def __init__(self, report):
        super().__init__((dataset.name, dataset) for dataset in report.datasets)
        self.report = report

    def having(self, status):
        return {name for name, dataset in self.items() if dataset.status == status}

    def check(self, dataset, name):
        return next(check for check in self[dataset].checks if check.name == name)


class Scratch:
    def __init__(self, root, branch=None):
        self.root, self.branch = Path(root), branch
        self.root.mkdir(parents=True, exist_ok=True)

    @property
    def project(self):
        return Project.open(self.root, branch=self.branch)

    @property
    def main(self):
        """The same folder, on production."""
        return Scratch(self.root, "main")

    def copy_to(self, folder):
        """The same project with its store and Git repository in another folder."""
        return type(self)(shutil.copytree(self.root, folder, symlinks=True, dirs_exist_ok=True), self.branch)

    def write(self, files):
        for name, content in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(textwrap.dedent(content).lstrip("\n").encode() if isinstance(content, str) else content)
        return self

    def source(self, settings, files=()):
        """Declare the one source `s`."""
        return self.write({"forge.yaml": f"name: t\nsources:\n  s: {{{settings}}}\n", **dict(files)})

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new))
        return self

    def remove(self, *names):
        for name in names:
            (self.root / name).unlink()
        return self

    def build(self, *names, ok=True, full=False):
        report = self.project.build(*names, full=full)
        assert report.ok == ok, [(d.name, d.status, d.error) for d in report.datasets]
        return Built(report)

    def status(self):
        return {each.name: (each.status, each.reason) for each in self.project.status() if each.status != "current"}

    def rows(self, sql, **moment):
        table = self.project.query(sql, **moment)
        return list(zip(*(column.to_pylist() for column in table.columns), strict=True))

    def value(self, sql, **moment):
        [(value,)] = self.rows(sql, **moment)
        return value

    def errors(self):
        with pytest.raises(ForgeError) as raised:
            self.project.check()
        return [str(problem) for problem in raised.value.problems]

    def shell(self, *command, status=0, env=None):
        environment = _environment(env or {})
        done = subprocess.run(command, cwd=self.root, env=environment, capture_output=True, text=True, timeout=500)
        return _require_status(done, status)

    def forge(self, *arguments, status=0, env=None):
        """Run a command. With `env`, even an empty one, it starts a new interpreter as the installed script does."""
        if env is None:
            done = _require_status(run_forge(arguments, self.root, _environment({})), status)
        else:
            done = self.shell("forge", *arguments, status=status, env=env)
        assert "Traceback" not in done.stderr
        return done

    def git(self, *arguments, status=0):
        done = self.shell("git", *arguments, status=status)
        if arguments[0] == "init" and "--bare" not in arguments:
            self.git("config", "user.name", "Test")
            self.git("config", "user.email", "test@example.org")
        return done

    def commit(self):
        if not (self.root / ".git").exists():
            self.git("init", "-q", "-b", "main")
        self.git("add", "-A")
        self.git("commit", "-qm", "Change")
        return self.git("rev-parse", "HEAD").stdout.strip()

    def switch(self, branch, new=False):
        self.git("switch", "-qc" if new else "-q", branch)
        return self

    def release(self):
        self.project.check()
        if not (self.root / ".git").exists() or self.git("status", "--short").stdout:
            self.commit()
        report = self.project.release()
        assert report.status == "released", report
        return self


def _environment(variables):
    return {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **variables}


def _require_status(done, status):
    assert done.returncode == status, f"{done.args}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done


def until(condition):
    deadline = time.monotonic() + 180
    while time.monotonic() < deadline:
        with suppress(OSError, LookupError):
            if condition():
                return
        time.sleep(1)
    pytest.fail("Dagster did not get there in time.")
