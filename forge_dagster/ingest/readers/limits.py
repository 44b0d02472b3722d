"""Limits on a data file, far above real use. A file beyond them would take all memory or disk, so it is refused."""

from forge_dagster.core.errors import ErrorCode, ForgeError, Location

#: This also applies to a CSV cell and to a JSON row.
MAX_LINE_LENGTH = 32 << 20
MAX_COLUMNS = 5_000
MAX_DEPTH = 100
#: A compressed file may unpack to this size, or to that many times its own, whichever is more.
ALWAYS_ALLOWED_UNPACKED_SIZE = 256 << 20
MAX_COMPRESSION_RATIO = 200


def too_long_error(
    noun: str, location: Location, hint: str = "Check that its lines end and its quotes close."
) -> ForgeError:
    message = f"This {noun} is longer than the limit of {MAX_LINE_LENGTH >> 20} MB."
    return _limit_error(message, location, hint, MAX_LINE_LENGTH)


def too_deep_error(location: Location) -> ForgeError:
    message = f"This nests deeper than the limit of {MAX_DEPTH} levels."
    return _limit_error(message, location, "Flatten it, or export it as text.", MAX_DEPTH)


def validate_column_count(columns: int, location: Location) -> None:
    if columns > MAX_COLUMNS:
        message = f"The file has more columns than the limit of {MAX_COLUMNS:,}."
        raise _limit_error(message, location, "Export fewer, or as rows of name and value.", MAX_COLUMNS)


def validate_unpacked_size(unpacked_size: int, packed_size: int, label: str) -> None:
    limit = max(ALWAYS_ALLOWED_UNPACKED_SIZE, MAX_COMPRESSION_RATIO * packed_size)
    if unpacked_size > limit:
        message = (
            f"The file unpacks beyond the limit of {ALWAYS_ALLOWED_UNPACKED_SIZE >> 20} MB "
            f"and {MAX_COMPRESSION_RATIO} times its size."
        )
        raise _limit_error(message, Location(label), "If that is real data, deliver it as plain CSV.", limit)


def _limit_error(message: str, location: Location, hint: str, limit: int) -> ForgeError:
    return ForgeError(message, location, hint, code=ErrorCode.LIMIT_EXCEEDED, fields={"limit": limit})
