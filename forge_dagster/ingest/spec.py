"""A source as forge.yaml declares it."""

from typing import Literal, Self

from pydantic import Field, model_validator

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.config.spec import ColumnType, Duration, Names, Spec


class Source(Spec):
    """A set of files that is loaded into one table, and the rules by which their rows add up."""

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

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        for setting in ("order_by", "deleted_when"):
            if getattr(self, setting) and not self.key:
                raise ValueError(f"{setting} needs a key. Add key: [...] with the columns that identify a row.")
        if self.mode == "snapshot" and self.on_rewrite == "append":
            raise ValueError("A snapshot is the whole state, so on_rewrite: append cannot apply. Remove one of them.")
        return self
