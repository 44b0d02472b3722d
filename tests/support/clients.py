"""Writes a Python client for a project, and imports or checks it as an application would."""

import importlib
import subprocess
import sys
from contextlib import contextmanager

import pytest
from projects import BIN, REPOSITORY

from forge_dagster.api.client.package import write_package


@contextmanager
def client_package(scratch, folder, role=None):
    """Write a package to a folder, and yield it as a module."""
    write_package(scratch.project._workspace, role, folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder.parent)
        patch.setenv("no_proxy", "127.0.0.1")
        try:
            yield importlib.import_module(folder.name)
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == folder.name]:
                del sys.modules[name]


def token_of(api):
    return api.session.headers["Authorization"].removeprefix("Bearer ")


def connect(package, api, **options):
    """Return the package's client for the server and the token of an `ApiClient`."""
    return package.Client(api.url, token_of(api), **options)


def mypy_errors(folder, *paths):
    """Return the errors of strict mypy. It finds no installed package, and so not FORGE either."""
    command = [BIN / "mypy", "--strict", "--no-site-packages", "--no-error-summary", "--config-file=", *paths]
    done = subprocess.run(command, cwd=folder, env={}, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return [line for line in done.stdout.splitlines() if ": error:" in line]


def ruff_complaints(package_folder):
    """Return what ruff says against a package, with FORGE's own settings."""
    options = ["--quiet", "--no-cache", "--config", REPOSITORY / "pyproject.toml", package_folder]
    commands = ([BIN / "ruff", "check", *options], [BIN / "ruff", "format", "--diff", *options])
    runs = [subprocess.run(command, capture_output=True, text=True) for command in commands]
    return "".join(done.stdout + done.stderr for done in runs if done.returncode)
