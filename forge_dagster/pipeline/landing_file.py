"""A file that waits to be loaded into a source."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LandingFile:
    """One version of a file in a source's landing zone, as a connector has listed it."""

    #: Its name in messages and deliveries: relative to the project or its landing, or else a full address.
    path: str
    #: A value that is cheap to get, and changes whenever the content may have changed.
    signature: str
    #: False for a file that was written so recently that another write could still leave the same signature.
    signature_is_reliable: bool
    #: When its content was last modified. Whoever copies a file can set this.
    modified_ns: int
    #: When anything about it last changed here, including its arrival.
    changed_ns: int
    #: What its connector needs to fetch this version. None for a file on this machine.
    remote: object | None = None
