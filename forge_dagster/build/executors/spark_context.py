"""The connection to Spark. Only its core is used: it carries functions and bytes, and computes no value itself."""

import json
import os
import re
import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from forge_dagster.config.settings import SparkSettings
from forge_dagster.core.errors import SafeTextError, require_extra

_LOOPBACK = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}
_LOGGING = Path(__file__).with_name("log.properties")
_DEFAULTS = {
    "spark.app.name": "forge",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.driver.defaultJavaOptions": f"-Dlog4j2.configurationFile={_LOGGING.as_uri()}",
}
#: The setting under which a context that FORGE made holds what it was made from.
_MADE_FROM = "spark.forge.settings"


class SparkError(SafeTextError):
    """Spark could not run a task. What a task's own work raises is no such error."""

    systemic = True


def pyspark() -> Any:
    with require_extra("spark", "engine: spark"):
        import pyspark.cloudpickle

    # That concerns only parts of it that are not used.
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas", FutureWarning)
    return pyspark


def context_for(settings: SparkSettings) -> Any:
    """It lasts as long as the process, since starting one takes seconds. One that others have started is used."""
    wanted = json.dumps([settings.master, settings.conf], sort_keys=True)
    if active := pyspark().SparkContext._active_spark_context:
        if active.getConf().get(_MADE_FROM, wanted) == wanted and not active._jsc.sc().isStopped():
            return active
        active.stop()
    if not (shutil.which("java") or os.environ.get("JAVA_HOME")):
        raise SparkError("Spark needs Java 17 or newer, and there is none.", hint="Install it, or set JAVA_HOME.")
    conf = {**_DEFAULTS, **(_LOOPBACK if settings.is_local else {}), **settings.conf, _MADE_FROM: wanted}
    own = {"PYSPARK_PYTHON": str(conf.get("spark.pyspark.python", sys.executable))}
    with _unless_set(own | ({"SPARK_LOCAL_IP": "127.0.0.1"} if settings.is_local else {})), spark_errors(settings):
        texts = [(name, str(value).lower() if isinstance(value, bool) else str(value)) for name, value in conf.items()]
        return pyspark().SparkContext(conf=pyspark().SparkConf().setMaster(settings.master).setAll(texts))


@contextmanager
def _unless_set(variables: dict[str, str]) -> Iterator[None]:
    missing = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(missing)
    try:
        yield
    finally:
        for name in missing:
            del os.environ[name]


@contextmanager
def spark_errors(settings: SparkSettings) -> Iterator[None]:
    """Only the first line is told. The rest is a stack trace, and may quote values."""
    from py4j.protocol import Py4JError
    from pyspark.errors import PySparkException

    try:
        yield
    except (Py4JError, PySparkException) as error:
        text = str(error)
        said = str(error.java_exception.getMessage()) if hasattr(error, "java_exception") else text
        what, hint = said.strip().partition("\n")[0].rstrip(".:"), "Check the cluster and its log, and build again."
        if missing := re.search(r"^ModuleNotFoundError: (.*)", text, re.MULTILINE):
            what, hint = missing[1], "Install FORGE on the executors, and name that Python in spark.pyspark.python."
        elif re.search("exited unexpectedly|ExecutorLostFailure|OutOfMemoryError", text):
            hint = "If memory ran out, lower spark.rows_per_task or engine.memory_limit, or give the executors more."
        raise SparkError(f"Spark at {settings.master} failed: {what}.", hint=hint) from None
