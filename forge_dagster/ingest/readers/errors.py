"""The errors for a file that cannot be split into rows and cells, or not by a shortcut."""

from forge_dagster.core.errors import ErrorCode, ForgeError


class UnreadableFileError(ForgeError):
    """A data file is damaged, or its layout is not clear without a setting."""

    default_code = ErrorCode.UNREADABLE_FILE


class NoHeaderError(UnreadableFileError):
    """The first row of a table reads like data."""


class NoShortcutError(Exception):
    """Files that were opened `for_shortcut` have to be read the ordinary way, which also finds any fault."""
