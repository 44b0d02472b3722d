"""What went wrong, where, and what to do about it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Place:
    """A file, relative to the project, and a line from 1."""

    file: str
    line: int | None = None

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Problem:
    what: str
    place: Place | None = None
    hint: str = ""

    def __str__(self) -> str:
        text = f"{self.what} {self.hint}".strip()
        return f"{self.place}: {text}" if self.place else text

    def to_dict(self) -> dict[str, object]:
        file, line = (self.place.file, self.place.line) if self.place else (None, None)
        return {"file": file, "line": line, "message": self.what, "hint": self.hint}


class ForgeError(Exception):
    """The root of every error that FORGE raises on purpose. Its text is meant for the user."""

    #: Whether the machine is at fault, not the project or its data.
    systemic = False
    #: Set where the text may quote values from the data, as DuckDB's and users' code do: the kind of error alone.
    redacted = ""

    def __init__(self, what: str, place: Place | None = None, hint: str = "") -> None:
        self.problems: tuple[Problem, ...] = (Problem(what, place, hint),)
        super().__init__(what, place, hint)

    def at(self, place: Place) -> "ForgeError":
        """The same error with a place, for code that knows more than the code that raised it."""
        return ForgeError(self.problems[0].what, place, self.problems[0].hint)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class InvalidError(ForgeError):
    """The project or the call is invalid, so nothing ran."""


class RefusedError(InvalidError):
    """A role may not do this."""


class OvertakenError(ForgeError):
    """Another decision came between reading those so far and making this one."""


class OutageError(ForgeError):
    """A server or the ledger cannot be used now."""

    systemic = True


class DiscreetError(ForgeError):
    """Its text is known to hold no marked value."""


class UnstorableError(DiscreetError):
    """An Iceberg table cannot have these columns. That fails their dataset alone, not the whole project."""

    def at(self, place: Place) -> "UnstorableError":
        return UnstorableError(self.problems[0].what, place, self.problems[0].hint)


class ColumnError(ForgeError):
    """A file lacks a column, or has it in another type. `redacted` says the same as `what` without the value."""

    def __init__(self, column: str, what: str, place: Place, hint: str = "", redacted: str = "") -> None:
        super().__init__(what, place, hint)
        self.column, self.redacted = column, redacted


def is_systemic(error: BaseException | None) -> bool:
    """Whether the machine is at fault. Giving an error its place raises another, with the first as its context."""
    while error and not (isinstance(error, MemoryError) or (isinstance(error, ForgeError) and error.systemic)):
        error = error.__context__
    return error is not None


def redacted_text(error: BaseException | None) -> str:
    """What to say in place of an error's text if that may quote values from the data, and else nothing.

    An error that rewords another or gives it a place has the first as its context, and may quote whatever that does.
    """
    while error and not isinstance(error, DiscreetError):
        if isinstance(error, ForgeError) and error.redacted:
            return error.redacted
        error = error.__context__
    return ""


@dataclass
class Findings:
    """Gathers problems, so that one run reports all of them."""

    errors: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)

    def error(self, what: str, place: Place | None, hint: str = "") -> None:
        self.errors.append(Problem(what, place, hint))

    def warn(self, what: str, place: Place | None, hint: str = "") -> None:
        self.warnings.append(Problem(what, place, hint))

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Note a ForgeError that the block raises, and go on after the block."""
        try:
            yield
        except OutageError:
            raise
        except ForgeError as error:
            self.errors.extend(error.problems)

    def raise_errors(self) -> None:
        if self.errors:
            error = InvalidError("The project is invalid.")
            error.problems = tuple(sorted(dict.fromkeys(self.errors), key=_position))
            raise error


@contextmanager
def needing_extra(extra: str, feature: str) -> Iterator[None]:
    """For the imports of an optional part."""
    try:
        yield
    except ImportError as error:
        what = f"{feature} needs {error.name or 'a package'}, which is not installed."
        raise InvalidError(what, hint=f'Install FORGE with its extra, as in pip install ".[{extra}]".') from None


def _position(problem: Problem) -> tuple[str, int]:
    return (problem.place.file, problem.place.line or 0) if problem.place else ("", 0)


def nearest(word: str, known: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    folded = {name.lower(): name for name in known}
    found = get_close_matches(word.lower(), folded, n=1)
    return folded[found[0]] if found else None


def suggest(word: str, known: Iterable[str]) -> str:
    """A hint for a name that does not exist: the nearest one that does, or else the choices."""
    names = list(dict.fromkeys(known))
    if match := nearest(word, names):
        return f'Did you mean "{match}"?'
    if not names:
        return ""
    return f"Choose from: {listed(names, 12)}."


def listed(names: Iterable[str], most: int = 3) -> str:
    items = list(names)
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
