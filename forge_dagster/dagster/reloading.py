"""Reloads the code location when the project's files have changed, so that new and changed assets appear.

This is what the button "Reload" does. It reaches the code server that runs the sensor, and needs one that can reload:
that of `dagster dev`, or `dagster code-server start`. Dagster's webserver and daemon then notice by themselves.
"""

from collections.abc import Mapping

import dagster as dg

from forge_dagster.core.project_files import LOCK_FILE
from forge_dagster.pipeline.manifest import Manifest


class Reloader:
    """Asks for one reload for each change. A server that cannot reload ignores that, and keeps this object."""

    def __init__(self, loaded: Manifest) -> None:
        self._files = _source_files(loaded)

    def reload_if_changed(self, context: dg.SensorEvaluationContext, manifest: Manifest) -> bool:
        """Ask for a reload if one is due and the location has a server of its own, and return whether it did."""
        files = _source_files(manifest)
        # Dagster documents the origin, but does not export the class of those that have a server.
        create_client = getattr(context.code_location_origin, "create_client", None)
        if files == self._files or create_client is None:
            return False
        self._files = files
        create_client().reload_code(timeout=context.instance.code_server_reload_timeout)
        return True


def _source_files(manifest: Manifest) -> Mapping[str, str]:
    """Return the digests of the files that users edit. The lock file only follows from them."""
    return {file: digest for file, digest in manifest.files.items() if file != LOCK_FILE}
