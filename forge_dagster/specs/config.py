"""forge.yaml"""

import codecs
import re
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from forge_dagster.errors import suggest
from forge_dagster.specs.base import ColumnType, Duration, Markings, Names, Spec
from forge_dagster.specs.site import Site


def _known_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f'"{name}" is not a time zone. {suggest(name, available_timezones())}') from None
    return name


SERIAL = "excel"
Zone = Annotated[str, AfterValidator(_known_zone)]


class ReadSettings(Spec):
    """How to read a file. FORGE works out what is left unset, and refuses what stays ambiguous."""

    encoding: str | None = None
    """A Python codec name, such as utf-8 or cp1252."""
    delimiter: str | None = None
    quote: Literal['"', "'", "none"] = '"'
    """What stands around a cell that holds the delimiter. With none, quotes are ordinary characters."""
    sheet: str | None = None
    """The sheet of a workbook."""
    header_line: int | None = Field(default=None, ge=1)
    """The line that holds the column names."""
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None
    """A strptime format, such as %d.%m.%Y, or excel for its serial numbers."""
    timezone: Zone | None = None
    """The zone of times without an offset. UTC by default."""
    nulls: tuple[str, ...] = ()
    """Texts that mean NULL, besides the empty cell."""

    @property
    def date_pattern(self) -> str | None:
        return None if self.date_format == SERIAL else self.date_format

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
            return codecs.lookup(name).name
        except (LookupError, TypeError):
            hint = suggest(name, ["utf-8", "utf-16", "cp1252", "latin-1", "cp850"])
            raise ValueError(f'"{name}" is not an encoding. {hint}') from None

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, text: str) -> str:
        text = "\t" if text in ("tab", "\\t") else text
        if not text or len(text) != 1 or text in '"\r\n':
            raise ValueError('A delimiter is one character, such as ";", or the word tab.')
        return text

    @field_validator("date_format")
    @classmethod
    def _full_date(cls, text: str) -> str:
        if text != SERIAL and (not re.search("%[Yy]", text or "") or re.search("%[^aAbBdfHIjmMpSyYz%-]|%$", text)):
            raise ValueError(f'"{text}" is not a date format. Use strptime codes, as in "%d.%m.%Y".')
        return text


class Source(Spec):
    path: str = Field(min_length=1)
    """A glob for the landing files, relative to the project or its landing, or an address on S3."""
    mode: Literal["append", "snapshot"] = "append"
    """append: each file adds rows. snapshot: the newest file is the whole state."""
    key: Names = ()
    """A later delivery's row replaces an earlier one with this key."""
    order_by: Names = ()
    """Decides among rows with one key in one delivery: the greatest wins. _line is the row's line."""
    deleted_when: str | None = None
    """An SQL condition that marks a row as the deletion of its key."""
    order: Literal["path", "arrival"] = "path"
    on_rewrite: Literal["replace", "append"] = "replace"
    """What new content under a known path does to that path's earlier rows."""
    on_duplicate: Literal["skip", "count"] = "skip"
    """Whether the rows of a file count a second time if another has the same bytes. Only without key and dated_by."""
    on_invalid: Literal["refuse", "quarantine"] = "refuse"
    """Whether a bad row refuses its file, or goes to forge.quarantine while the others are taken."""
    may_be_empty: bool = False
    """Whether a snapshot without rows may delete all of them."""
    settle: Duration | None = None
    """Take a file once it has not changed for this long, such as 2m. By default once no process here writes to it."""
    dated_by: str | None = None
    """A strptime format that reads a delivery's date from its file name."""
    columns: dict[str, ColumnType] = {}
    may_lack: Names = ()
    """Columns that are NULL in a file without them, although they are declared or in use."""
    read: ReadSettings = Field(default_factory=ReadSettings)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for setting in ("order_by", "deleted_when"):
            if getattr(self, setting) and not self.key:
                raise ValueError(f"{setting} needs a key. Add key: [...] with the columns that identify a row.")
        if self.mode == "snapshot" and self.on_rewrite == "append":
            raise ValueError("A snapshot is the whole state, so on_rewrite: append cannot apply. Remove one of them.")
        return self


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


def _named(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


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


class Config(Site, MainlineSetting):
    name: str
    sources: dict[str, Source] = {}
    engine: Annotated[EngineSettings, BeforeValidator(_named, json_schema_input_type=EngineName | EngineSettings)] = (
        Field(default_factory=EngineSettings)
    )
    spark: SparkSettings = Field(default_factory=SparkSettings)
    urls: Addresses = Field(default_factory=Addresses)
    review: Review | None = None
    unmasked_in_reports: Markings = ()
    """Markings whose values may show in samples of failing rows, errors and logs."""

    @property
    def places(self) -> list[str]:
        return [*super().places, *(source.path for source in self.sources.values())]

    @field_validator("sources", mode="before")
    @classmethod
    def _none_yet(cls, value: Any) -> Any:
        return {} if value is None else value
