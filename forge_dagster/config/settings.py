"""forge.yaml"""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from forge_dagster.config.spec import Names, Spec

EngineName = Literal["duckdb", "spark"]


class EngineSettings(Spec):
    name: EngineName = "duckdb"
    memory_limit: str | None = None
    """Such as 2GB. Work beyond it spills to disk. On Spark it is that of each task."""
    threads: int | None = Field(default=None, ge=1)
    """On Spark, a task has as many as spark.task.cpus says."""

    @field_validator("memory_limit")
    @classmethod
    def _size(cls, text: str) -> str:
        if not re.fullmatch(r"\d+(\.\d+)? ?[MGT]i?B", text or "", re.IGNORECASE):
            raise ValueError(f'"{text}" is not a size. Write it as in 2GB or 512MB.')
        return text

    @property
    def options(self) -> dict[str, Any]:
        return self.model_dump(exclude={"name"}, exclude_none=True)


class SparkSettings(Spec):
    master: str = "local[*]"
    """Spark's address for the cluster, such as spark://host:7077."""
    conf: dict[str, str | int | float | bool] = {}
    """Spark's own settings."""
    rows_per_task: int = Field(default=5_000_000, ge=1)
    """A full build of a larger table is divided."""

    @property
    def is_local(self) -> bool:
        return self.master.startswith("local")


def _web_address(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", url):
        raise ValueError("This is not a web address. Write it as in https://dagster.example.org.")
    return url.rstrip("/")


class Addresses(Spec):
    """Where people's browsers find the two, which link to each other."""

    console: Annotated[str, AfterValidator(_web_address)] = "http://127.0.0.1:3001"
    dagster: Annotated[str, AfterValidator(_web_address)] = "http://127.0.0.1:3000"


class Review(Spec):
    """Who lets a change into production. What counts is this block as the released commit has it."""

    signers: str | None = None
    """A file in the project, in the format of Git's SSH allowed signers."""
    approvers: Names = ()
    """The addresses of those who may approve another's change."""
    mergers: Names = ()
    """The addresses of those who may merge an approved change."""
    protected_branch: str | None = Field(default=None, pattern=r"^[^/\s]+/\S+$")
    """In place of the three above: a branch such as origin/main, whose host enforces the review."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        own = [bool(self.signers), bool(self.approvers), bool(self.mergers)]
        if any(own) if self.protected_branch else not all(own):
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
