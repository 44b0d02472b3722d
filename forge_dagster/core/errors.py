"""FORGE's errors. Each says what is wrong, where, and what to do about it.

An error holds one or more `Problem`s. A problem has a sentence for people, and a code and fields for programs. Code
decides by the class of an error or by its `ErrorCode`, never by its text.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, ClassVar, Self


class ErrorCode(StrEnum):
    """The kind of a problem. The values are public and stored, so they never change."""

    FAILED = "failed"
    INVALID = "invalid"
    WARNING = "warning"
    INTERNAL = "internal"

    # The project's files, or the arguments of a call
    SYNTAX = "syntax"
    UNKNOWN_NAME = "unknown_name"
    DUPLICATE_NAME = "duplicate_name"
    UNKNOWN_COLUMN = "unknown_column"
    INVALID_SETTING = "invalid_setting"
    CYCLE = "cycle"
    NOT_REPEATABLE = "not_repeatable"
    BREAKING_CHANGE = "breaking_change"
    LOCK_OUTDATED = "lock_outdated"
    MISSING_TEST = "missing_test"
    LIMIT_EXCEEDED = "limit_exceeded"

    # The data
    UNREADABLE_FILE = "unreadable_file"
    DELIVERY_REFUSED = "delivery_refused"
    FETCH_FAILED = "fetch_failed"
    INVALID_VALUE = "invalid_value"
    SQL_FAILED = "sql_failed"
    TRANSFORM_FAILED = "transform_failed"
    CONTRACT_BROKEN = "contract_broken"
    CHECK_FAILED = "check_failed"
    MIGRATION_FAILED = "migration_failed"
    UNSUPPORTED_SCHEMA = "unsupported_schema"
    NOT_BUILT = "not_built"
    NOT_FETCHED = "not_fetched"
    NOT_FOUND = "not_found"

    # Decisions and reviews
    ACCESS_DENIED = "access_denied"
    DECISION_REFUSED = "decision_refused"
    COMMIT_CONFLICT = "commit_conflict"
    REVIEW_REFUSED = "review_refused"

    # The machine and its servers
    UNAVAILABLE = "unavailable"
    DAMAGED_STORE = "damaged_store"
    MISSING_EXTRA = "missing_extra"
    GIT_FAILED = "git_failed"


#: The names and numbers that a problem is about, such as {"table": "orders", "column": "amout"}.
#: They are never values from the data, which may be marked.
Fields = Mapping[str, str | int]


@dataclass(frozen=True)
class Location:
    """A file, relative to the project, and a line that counts from 1."""

    file: str
    line: int | None = None

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Problem:
    """One error or warning. `message` says what is wrong, and `hint` what to do about it."""

    message: str
    location: Location | None = None
    hint: str = ""
    code: ErrorCode = ErrorCode.FAILED
    fields: Fields = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        text = f"{self.message} {self.hint}".strip()
        return f"{self.location}: {text}" if self.location else text

    @property
    def what(self) -> str:
        """The first release's name for `message`."""
        return self.message

    @property
    def place(self) -> Location | None:
        """The first release's name for `location`."""
        return self.location

    def to_dict(self) -> dict[str, object]:
        """Return the form that JSON reports and the ledger use."""
        return {
            "file": self.location.file if self.location else None,
            "line": self.location.line if self.location else None,
            "message": self.message,
            "hint": self.hint,
            "code": self.code.value,
            "fields": dict(self.fields),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        location = Location(stored["file"], stored["line"]) if stored["file"] is not None else None
        return cls(stored["message"], location, stored["hint"], ErrorCode(stored["code"]), stored["fields"])


class ForgeError(Exception):
    """The base of every error that FORGE raises on purpose. Its text is meant for the user."""

    default_code: ClassVar[ErrorCode] = ErrorCode.FAILED
    #: Whether the machine is at fault, and not the project or its data. Trying again later may then help.
    systemic = False
    #: Set if the text may quote values from the data. It names the kind of error alone, and is safe to show instead.
    redacted = ""

    def __init__(
        self,
        what: str,
        place: Location | None = None,
        hint: str = "",
        *,
        code: ErrorCode | None = None,
        fields: Fields | None = None,
    ) -> None:
        self.problems: tuple[Problem, ...] = (Problem(what, place, hint, code or self.default_code, fields or {}),)
        super().__init__(what, place, hint)

    @classmethod
    def of(cls, *problems: Problem) -> Self:
        """Return an error that reports these problems, with their codes and fields."""
        error = cls(problems[0].message, problems[0].location, problems[0].hint)
        error.problems = problems
        return error

    @property
    def code(self) -> ErrorCode:
        """The code of the first problem."""
        return self.problems[0].code if self.problems else self.default_code

    def at(self, place: Location) -> "ForgeError":
        """Return the same error with a location, for a caller that knows more than the code that raised it."""
        return ForgeError.of(replace(self.problems[0], location=place))

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class InvalidError(ForgeError):
    """The project or the call is invalid, so nothing ran."""

    default_code = ErrorCode.INVALID


class AccessDeniedError(InvalidError):
    """The role may not read or decide this."""

    default_code = ErrorCode.ACCESS_DENIED


class CommitConflictError(ForgeError):
    """Someone else recorded a decision while this one was being checked."""

    default_code = ErrorCode.COMMIT_CONFLICT


class OutageError(ForgeError):
    """A server or the ledger cannot be used at the moment."""

    default_code = ErrorCode.UNAVAILABLE
    systemic = True


class SafeTextError(ForgeError):
    """An error whose text is known to quote no marked value, so it is never redacted."""


class UnsupportedSchemaError(SafeTextError):
    """An Iceberg table cannot have these columns. That fails their dataset alone, and not the whole project."""

    default_code = ErrorCode.UNSUPPORTED_SCHEMA

    def at(self, place: Location) -> "UnsupportedSchemaError":
        return UnsupportedSchemaError.of(replace(self.problems[0], location=place))


class ColumnError(ForgeError):
    """A file lacks a column, or has a value of another type in it. `redacted` is the message without that value."""

    default_code = ErrorCode.INVALID_VALUE

    def __init__(
        self,
        column: str,
        message: str,
        location: Location,
        hint: str = "",
        redacted: str = "",
        *,
        code: ErrorCode | None = None,
    ) -> None:
        super().__init__(message, location, hint, code=code, fields={"column": column})
        self.column = column
        self.redacted = redacted


class NotIncrementalError(Exception):
    """A table cannot be updated from the changes of its inputs, so it is built in full. Users never see it raised.

    Its text completes the sentence "built in full because of ...".
    """


def is_systemic(error: BaseException | None) -> bool:
    """Return whether the machine is at fault for this error, or for one that led to it."""
    while error is not None:
        if isinstance(error, MemoryError) or (isinstance(error, ForgeError) and error.systemic):
            return True
        error = error.__context__
    return False


def redacted_text(error: BaseException | None) -> str:
    """Return what to show instead of an error's text if that may quote values from the data, and otherwise "".

    An error that rewords another may quote whatever the first one does, so the whole chain is searched.
    """
    while error is not None and not isinstance(error, SafeTextError):
        if isinstance(error, ForgeError) and error.redacted:
            return error.redacted
        error = error.__context__
    return ""


@dataclass
class Diagnostics:
    """Collects errors and warnings, so that one run can report all of them."""

    errors: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)

    def error(
        self,
        message: str,
        location: Location | None,
        hint: str = "",
        *,
        code: ErrorCode = ErrorCode.INVALID,
        fields: Fields | None = None,
    ) -> None:
        self.errors.append(Problem(message, location, hint, code, fields or {}))

    def warn(
        self,
        message: str,
        location: Location | None,
        hint: str = "",
        *,
        code: ErrorCode = ErrorCode.WARNING,
        fields: Fields | None = None,
    ) -> None:
        self.warnings.append(Problem(message, location, hint, code, fields or {}))

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Record a ForgeError that the block raises, and carry on after the block."""
        try:
            yield
        except OutageError:
            raise
        except ForgeError as error:
            self.errors.extend(error.problems)

    def raise_if_errors(self) -> None:
        """Raise one InvalidError with all errors so far, in the order of their files and lines."""
        if self.errors:
            raise InvalidError.of(*sorted(dict.fromkeys(self.errors), key=_position))


def _position(problem: Problem) -> tuple[str, int]:
    if problem.location is None:
        return "", 0
    return problem.location.file, problem.location.line or 0


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a failed import of an optional dependency into an error that says how to install it."""
    try:
        yield
    except ImportError as error:
        raise InvalidError(
            f"{feature} needs {error.name or 'a package'}, which is not installed.",
            hint=f'Install FORGE with its extra, as in pip install ".[{extra}]".',
            code=ErrorCode.MISSING_EXTRA,
            fields={"extra": extra},
        ) from None
