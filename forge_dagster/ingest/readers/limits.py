"""Bounds on a data file, far above real use. Past them a file would take all memory or disk, so it is refused."""

from forge_dagster.core.errors import ForgeError, Location

#: Of a line, a CSV cell and a JSON row.
MAX_LINE_LENGTH = 32 << 20
MAX_COLUMNS = 5_000
MAX_DEPTH = 100
#: A packed file may unpack to this size, or to that many times its own.
ALWAYS_ALLOWED_UNPACKED_SIZE, MAX_COMPRESSION_RATIO = 256 << 20, 200


def too_long_error(
    what: str, location: Location, hint: str = "Check that its lines end and its quotes close."
) -> ForgeError:
    return ForgeError(f"This {what} is longer than the limit of {MAX_LINE_LENGTH >> 20} MB.", location, hint)


def too_deep_error(location: Location) -> ForgeError:
    return ForgeError(
        f"This nests deeper than the limit of {MAX_DEPTH} levels.", location, "Flatten it, or export it as text."
    )


def validate_column_count(columns: int, location: Location) -> None:
    if columns > MAX_COLUMNS:
        message = f"The file has more columns than the limit of {MAX_COLUMNS:,}."
        raise ForgeError(message, location, "Export fewer, or as rows of name and value.")


def validate_unpacked_size(size: int, packed: int, label: str) -> None:
    if size > max(ALWAYS_ALLOWED_UNPACKED_SIZE, MAX_COMPRESSION_RATIO * packed):
        message = f"The file unpacks beyond the limit of {ALWAYS_ALLOWED_UNPACKED_SIZE >> 20} MB and {MAX_COMPRESSION_RATIO} times its size."
        raise ForgeError(message, Location(label), "If that is real data, deliver it as plain CSV.")
