"""Starts Spark, or finds the context that is running. Only Spark's core is used, and none of its SQL."""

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
from forge_dagster.core.errors import ErrorCode, SafeTextError, require_extra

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
    """Spark itself could not run a task. An error in the task's own work is reported as that error instead."""

    default_code = ErrorCode.UNAVAILABLE
    systemic = True


def pyspark() -> Any:
    """Import PySpark, or raise with a hint on how to install it."""
    with require_extra("spark", "engine: spark"):
        import pyspark.cloudpickle

    # The warning is about parts of PySpark that FORGE does not use.
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas", FutureWarning)
    return pyspark


def context_for(settings: SparkSettings) -> Any:
    """Return a SparkContext for these settings. One that the user's program has started is used as it is.

    The context lasts as long as the process, since starting one takes seconds.
    """
    wanted = json.dumps([settings.master, settings.conf], sort_keys=True)
    if active := pyspark().SparkContext._active_spark_context:
        if active.getConf().get(_MADE_FROM, wanted) == wanted and not active._jsc.sc().isStopped():
            return active
        active.stop()
    if not (shutil.which("java") or os.environ.get("JAVA_HOME")):
        raise SparkError("Spark needs Java 17 or newer, and there is none.", hint="Install it, or set JAVA_HOME.")
    conf = {**_DEFAULTS, **(_LOOPBACK if settings.is_local else {}), **settings.conf, _MADE_FROM: wanted}
    environment = {"PYSPARK_PYTHON": str(conf.get("spark.pyspark.python", sys.executable))}
    if settings.is_local:
        environment["SPARK_LOCAL_IP"] = "127.0.0.1"
    with _default_environment(environment), spark_errors(settings):
        texts = [(name, str(value).lower() if isinstance(value, bool) else str(value)) for name, value in conf.items()]
        return pyspark().SparkContext(conf=pyspark().SparkConf().setMaster(settings.master).setAll(texts))


@contextmanager
def _default_environment(variables: dict[str, str]) -> Iterator[None]:
    """Set those of the variables that are not set yet, for the length of the block."""
    missing = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(missing)
    try:
        yield
    finally:
        for name in missing:
            del os.environ[name]


@contextmanager
def spark_errors(settings: SparkSettings) -> Iterator[None]:
    """Turn Spark's errors into a SparkError with their first line. The rest is a stack trace, and may quote values."""
    from py4j.protocol import Py4JError
    from pyspark.errors import PySparkException

    try:
        yield
    except (Py4JError, PySparkException) as error:
        text = str(error)
        full_message = str(error.java_exception.getMessage()) if hasattr(error, "java_exception") else text
        cause, hint = (
            full_message.strip().partition("\n")[0].rstrip(".:"),
            "Check the cluster and its log, and build again.",
        )
        if missing := re.search(r"^ModuleNotFoundError: (.*)", text, re.MULTILINE):
            cause, hint = missing[1], "Install FORGE on the executors, and name that Python in spark.pyspark.python."
        elif re.search("exited unexpectedly|ExecutorLostFailure|OutOfMemoryError", text):
            hint = "If memory ran out, lower spark.rows_per_task or engine.memory_limit, or give the executors more."
        raise SparkError(f"Spark at {settings.master} failed: {cause}.", hint=hint) from None
