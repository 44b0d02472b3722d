"""A source as forge.yaml declares it."""

from typing import Literal, Self

from pydantic import Field, model_validator

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.config.spec import ColumnType, Duration, Names, Spec
from forge_dagster.ingest.fetch_spec import DatabaseSettings, FunctionReference, Interval
from forge_dagster.ingest.landing.fetched import is_fetched, origin_path


class Source(Spec):
    """Files, a database's table or a function that is loaded into one table, and the rules by which rows add up."""

    path: str = Field("", min_length=1)
    """A glob for the landing files, relative to the project or its landing, or an address on S3."""
    database: DatabaseSettings | None = None
    """The table or query that forge fetch reads."""
    python: FunctionReference | None = None
    """The function or dlt resource that forge fetch reads, as module:name."""
    every: Interval | None = None
    """How often Dagster fetches it, such as 15m."""
    mode: Literal["append", "snapshot"] = "append"
    """append: each file adds rows. snapshot: the newest file is the whole state."""
    key: Names = ()
    """A later delivery's row replaces an earlier one with this key."""
    order_by: Names = ()
    """Decides among rows with one key in one delivery: the greatest wins. _line is the row's line."""
    deleted_when: str | None = None
    """An SQL condition that marks a row as the deletion of its key."""
    order: Literal["path", "arrival"] = "path"
    """Which of two files is the later: the one whose path sorts last, or the one that arrived last."""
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
    """The types of columns that every file must have. Other columns are loaded too, in CSV as text."""
    may_lack: Names = ()
    """Columns that are NULL in a file without them, although they are declared or in use."""
    read: ReadSettings = Field(default_factory=ReadSettings)
    """How the files are written, where FORGE cannot detect that."""

    @property
    def quarantines(self) -> bool:
        return self.on_invalid == "quarantine"

    @property
    def is_fetched(self) -> bool:
        return self.database is not None or self.python is not None

    def completed(self, name: str) -> Self:
        """Return a fetched source with the `path` under which its deliveries land, and with its own defaults."""
        if not self.is_fetched:
            return self
        origin = self.database.origin if self.database else self.python or ""
        settings: dict[str, object] = {"path": origin_path(name, origin)}
        if self.database and not self.database.cursor and "mode" not in self.model_fields_set:
            settings["mode"] = "snapshot"
        if self.python and self.key and not self.order_by:
            # An API gives a row twice if it changes between two pages.
            settings["order_by"] = ("_line",)
        return self.model_copy(update=settings)

    @model_validator(mode="after")
    def _validate_origin(self) -> Self:
        # A stored recipe has the path that `completed` gave it.
        has_files = bool(self.path) and not is_fetched(self.path)
        if [has_files, self.database is not None, self.python is not None].count(True) != 1:
            raise ValueError("A source needs one of path, database and python.")
        if has_files:
            if self.every:
                raise ValueError("every is for sources that are fetched. Files are taken in when they arrive.")
            return self
        for setting in ("order", "on_rewrite", "settle", "dated_by"):
            if setting in self.model_fields_set:
                raise ValueError(f"{setting} is for files, and does not apply to a fetched source. Remove it.")
        if self.database and self.database.cursor and self.mode == "snapshot":
            raise ValueError("A snapshot is the whole table, so it cannot have a cursor. Remove one of them.")
        appends = self.mode == "append" and "mode" in self.model_fields_set
        if self.database and appends and not self.database.cursor and not self.key:
            raise ValueError("Each fetch would add all rows again. Add a cursor or a key, or use mode: snapshot.")
        return self

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        for setting in ("order_by", "deleted_when"):
            if getattr(self, setting) and not self.key:
                raise ValueError(f"{setting} needs a key. Add key: [...] with the columns that identify a row.")
        if self.mode == "snapshot" and self.on_rewrite == "append":
            raise ValueError("A snapshot is the whole state, so on_rewrite: append cannot apply. Remove one of them.")
        return self
