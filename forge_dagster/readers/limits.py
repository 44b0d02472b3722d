"""Bounds on a data file, far above real use. Past them a file would take all memory or disk, so it is refused."""

from forge_dagster.errors import ForgeError, Place

#: Of a line, a CSV cell and a JSON row.
MOST_LINE = 32 << 20
MOST_COLUMNS = 5_000
MOST_DEPTH = 100
#: A packed file may unpack to this size, or to that many times its own.
ANY_UNPACKED, MOST_RATIO = 256 << 20, 200


def too_long(what: str, place: Place, hint: str = "Check that its lines end and its quotes close.") -> ForgeError:
    return ForgeError(f"This {what} is longer than the limit of {MOST_LINE >> 20} MB.", place, hint)


def too_deep(place: Place) -> ForgeError:
    return ForgeError(
        f"This nests deeper than the limit of {MOST_DEPTH} levels.", place, "Flatten it, or export it as text."
    )


def vet_width(columns: int, place: Place) -> None:
    if columns > MOST_COLUMNS:
        what = f"The file has more columns than the limit of {MOST_COLUMNS:,}."
        raise ForgeError(what, place, "Export fewer, or as rows of name and value.")


def vet_unpacked(size: int, packed: int, label: str) -> None:
    if size > max(ANY_UNPACKED, MOST_RATIO * packed):
        what = f"The file unpacks beyond the limit of {ANY_UNPACKED >> 20} MB and {MOST_RATIO} times its size."
        raise ForgeError(what, Place(label), "If that is real data, deliver it as plain CSV.")
