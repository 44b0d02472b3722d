"""What a build has to do for one node."""

from collections.abc import Sequence
from typing import NamedTuple

from forge_dagster.core.reasons import Reason
from forge_dagster.pipeline.landing_file import LandingFile
from forge_dagster.pipeline.manifest import Node


class Work(NamedTuple):
    """A node that has to be built, and why."""

    node: Node
    reasons: Sequence[Reason]
    #: The new landing files, for a node that takes deliveries.
    pending: Sequence[LandingFile]
    #: Whether to compute its tables anew, even if they could be updated.
    full: bool
