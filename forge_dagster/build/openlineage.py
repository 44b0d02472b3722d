"""Sends a build's events to an OpenLineage receiver, if one is configured. A failure to send never fails the build.

Every build imports this module, so the OpenLineage client is only imported once there is something to send.
"""

import json
import os
import queue
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forge_dagster.core.errors import ForgeError
from forge_dagster.store.ledger.ledger import Head
from forge_dagster.store.records import Entry, Run

if TYPE_CHECKING:
    from openlineage.client import OpenLineageClient

    from forge_dagster.build.compiler import CompiledProject

FILE = "openlineage.yml"
#: How long the end of a build waits for the receiver to take one more event.
SEND_TIMEOUT_SECONDS = 5


def is_configured(root: Path) -> bool:
    """Return whether a receiver is configured, in the project or wherever the OpenLineage client looks.

    The client cannot be left to find out, because without any configuration it prints each event.
    """
    if os.environ.get("OPENLINEAGE_DISABLED", "").strip().lower() == "true":
        return False
    for name in os.environ:
        if name in ("OPENLINEAGE_URL", "OPENLINEAGE_CONFIG") or name.startswith("OPENLINEAGE__TRANSPORT"):
            return True
    return any((folder / FILE).is_file() for folder in (root, Path(), Path("~/.openlineage").expanduser()))


class Emitter:
    """Sends the events of one build from a background thread, so that a slow receiver does not hold the build up."""

    def __init__(self, root: Path, compiled: "CompiledProject", run: Run) -> None:
        from forge_dagster.build.openlineage_events import EventFactory

        self._root = root
        self._events = EventFactory(root, compiled, run)
        #: The datasets that have had a START event and no final one yet.
        self._started: set[str] = set()
        #: The events to send. None ends the thread.
        self._queue: queue.Queue[Any] = queue.Queue()
        #: Why sending has stopped, if it has.
        self._failure = ""
        self._thread = threading.Thread(target=self._send_queued, daemon=True)
        self._thread.start()

    def start(self, dataset: str, head: Head) -> None:
        """Send a dataset's START event, unless its helper step has caused one already."""
        if dataset not in self._started:
            self._started.add(dataset)
            self._enqueue(partial(self._events.start, dataset, head))

    def finish(self, entry: Entry, head: Head) -> None:
        """Send the COMPLETE or FAIL event of a dataset that was started."""
        if entry.dataset in self._started:
            self._started.remove(entry.dataset)
            self._enqueue(partial(self._events.end, entry, head))

    def close(self) -> str:
        """Abort what has not finished, and wait for the queue to empty. Return a warning if any event was not sent."""
        for dataset in self._started:
            self._enqueue(partial(self._events.abort, dataset))
        self._queue.put(None)

        # Wait for as long as the receiver makes progress.
        queued = None
        while self._thread.is_alive() and queued != self._queue.qsize():
            queued = self._queue.qsize()
            self._thread.join(SEND_TIMEOUT_SECONDS)
        if self._thread.is_alive():
            self._failure = f"the receiver took none for {SEND_TIMEOUT_SECONDS} seconds"
        return f"Not all OpenLineage events were sent: {self._failure}." if self._failure else ""

    def _enqueue(self, make_event: Callable[[], Any]) -> None:
        """Queue an event. After a failure it is not even made."""
        if not self._failure:
            self._queue.put(make_event())

    def _send_queued(self) -> None:
        try:
            client = _open_client(self._root)
            while (event := self._queue.get()) is not None and not self._failure:
                client.emit(event)
            if not client.close(SEND_TIMEOUT_SECONDS):
                self._failure = "the client did not finish"
        except ForgeError as error:
            self._failure = str(error).rstrip(".")
        except Exception as error:
            # The text of a transport's error may hold its URL, and with it a secret.
            self._failure = f"the client failed with {type(error).__name__}. Check the receiver and its configuration"


def _open_client(root: Path) -> "OpenLineageClient":
    """Return a client that uses the project's openlineage.yml, unless OPENLINEAGE_CONFIG names another file."""
    from openlineage.client import OpenLineageClient

    from forge_dagster.config.yaml import read_document

    config = None
    if (root / FILE).is_file() and "OPENLINEAGE_CONFIG" not in os.environ:
        # The round trip through JSON turns FORGE's own YAML values into the plain ones that the client expects.
        config = json.loads(json.dumps(read_document(root, FILE), default=float))
    return OpenLineageClient(config=config, source_code_location_dir=str(root))
