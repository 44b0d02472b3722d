"""The settings in forge.yaml for the engine, Spark, web addresses, reviews, the mainline and retention."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from forge_dagster.config.spec import Duration, Names, Spec
from forge_dagster.core.errors import ErrorCode, InvalidError

EngineName = Literal["duckdb", "spark"]


class EngineSettings(Spec):
    """Where builds run, and what DuckDB may use."""

    name: EngineName = "duckdb"
    memory_limit: str | None = None
    """A size such as 2GB. Work that needs more spills to disk. On Spark it applies to each task."""
    threads: int | None = Field(default=None, ge=1)
    """How many threads DuckDB may use. On Spark, spark.task.cpus decides instead."""
    parallel_steps: int | None = Field(default=None, ge=1)
    """How many independent steps may run side by side. By default one for each thread, up to 4. 1 turns this off."""
    incremental: Literal["auto", "always"] = "auto"
    """With auto, each dataset is updated or built in full, whichever should cost less. With always, it is updated
    wherever it can be, so that small data can test that way. The variable FORGE_INCREMENTAL overrides this."""

    @field_validator("memory_limit")
    @classmethod
    def _size(cls, text: str) -> str:
        if not re.fullmatch(r"\d+(\.\d+)? ?[MGT]i?B", text or "", re.IGNORECASE):
            raise ValueError(f'"{text}" is not a size. Write it as in 2GB or 512MB.')
        return text

    @property
    def options(self) -> dict[str, Any]:
        """The settings to pass to DuckDB."""
        return self.model_dump(include={"memory_limit", "threads"}, exclude_none=True)

    @property
    def always_incremental(self) -> bool:
        """Whether `incremental` is always, here or in the environment."""
        choice = os.environ.get("FORGE_INCREMENTAL") or self.incremental
        if choice not in ("auto", "always"):
            message = f'FORGE_INCREMENTAL is "{choice}".'
            raise InvalidError(message, hint="Set it to auto or always.", code=ErrorCode.INVALID_SETTING)
        return choice == "always"


class SparkSettings(Spec):
    """The cluster for `engine: spark`."""

    master: str = "local[*]"
    """Spark's address for the cluster, such as spark://host:7077."""
    conf: dict[str, str | int | float | bool] = {}
    """Spark's own settings."""
    rows_per_task: int = Field(default=5_000_000, ge=1)
    """The full build of a table with more rows than this is split among several tasks."""

    @property
    def is_local(self) -> bool:
        return self.master.startswith("local")


def _web_address(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", url):
        raise ValueError("This is not a web address. Write it as in https://dagster.example.org.")
    return url.rstrip("/")


class Addresses(Spec):
    """Where browsers find the console and Dagster, which link to each other."""

    console: Annotated[str, AfterValidator(_web_address)] = "http://127.0.0.1:3001"
    dagster: Annotated[str, AfterValidator(_web_address)] = "http://127.0.0.1:3000"


class Review(Spec):
    """Who may let a change into production. These settings count as the released commit has them."""

    signers: str | None = None
    """A file in the project, in the format of Git's SSH allowed signers."""
    approvers: Names = ()
    """The e-mail addresses of those who may approve somebody else's change."""
    mergers: Names = ()
    """The e-mail addresses of those who may merge an approved change."""
    protected_branch: str | None = Field(default=None, pattern=r"^[^/\s]+/\S+$")
    """Instead of signers, approvers and mergers: a branch such as origin/main, whose host enforces the review."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        signing = (self.signers, self.approvers, self.mergers)
        is_consistent = not any(signing) if self.protected_branch else all(signing)
        if not is_consistent:
            raise ValueError("review takes signers, approvers and mergers, or else protected_branch alone.")
        return self


#: Fewer characters than Git allows, so that the name means the same in a shell and in a host's branch filter.
BRANCH_NAME = r"(?!HEAD$|refs/|.*\.\.)\w[\w.-]*(/\w[\w.-]*)*(?<!\.)(?<!\.lock)"


def _branch_name(name: str) -> str:
    if not re.fullmatch(BRANCH_NAME, name):
        raise ValueError(f'"{name}" cannot be the mainline. Name a Git branch, with only letters, digits and . _ - /.')
    if name.startswith("origin/"):
        raise ValueError(f'"{name}" names the remote too. Write mainline: {name.removeprefix("origin/")}.')
    return name


class MainlineSetting(Spec):
    """The part of forge.yaml that decides which data branch a command works on."""

    mainline: Annotated[str, AfterValidator(_branch_name)] | None = None
    """The Git branch that builds production, and that releases come from. By default main or master."""


class Keep(Spec):
    """How long the store keeps what is no longer current. Without it, the store keeps everything."""

    states: Duration
    """How long after it was replaced an earlier state of a dataset stays, such as 90d. forge maintain removes it."""
