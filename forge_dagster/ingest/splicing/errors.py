"""The error that sends a delivery the ordinary way."""


class CannotSpliceError(Exception):
    """A file's pages cannot be copied as they are. The text is for the log, and holds no value from the file."""
