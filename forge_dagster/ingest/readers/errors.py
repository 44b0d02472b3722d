"""The error for a file that cannot be split into rows and cells."""

from forge_dagster.core.errors import ErrorCode, ForgeError


class UnreadableFileError(ForgeError):
    """A data file is damaged, or its layout is not clear without a setting."""

    default_code = ErrorCode.UNREADABLE_FILE
