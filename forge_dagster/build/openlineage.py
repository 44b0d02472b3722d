"""Tells a build to an OpenLineage receiver, if one is configured. Nothing that goes wrong here fails the build."""

import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forge_dagster.core.errors import ForgeError

if TYPE_CHECKING:
    from openlineage.client import OpenLineageClient

    from forge_dagster.build.compiler import CompiledProject
    from forge_dagster.store.ledger.ledger import Head
    from forge_dagster.store.records import Entry, Run

FILE = "openlineage.yml"
#: How long the end of a build waits for the receiver to take one more event, in seconds.
PATIENCE = 5


def is_configured(root: Path) -> bool:
    """Looks where the client does, and in the project. Without any of these the client would print each event."""
    if os.environ.get("OPENLINEAGE_DISABLED", "").strip().lower() == "true":
        return False
    variables = any(
        name in ("OPENLINEAGE_URL", "OPENLINEAGE_CONFIG") or name.startswith("OPENLINEAGE__TRANSPORT")
        for name in os.environ
    )
    return variables or any((folder / FILE).is_file() for folder in (root, Path(), Path("~/.openlineage").expanduser()))


class Emitter:
    """Sends from a thread of its own, so that a slow receiver does not hold the build up."""

    def __init__(self, root: Path, compiled: "CompiledProject", run: "Run") -> None:
        from forge_dagster.build.openlineage_events import EventFactory

        self._root, self._events = root, EventFactory(root, compiled, run)
        self._open: set[str] = set()
        self._queue: queue.Queue[Any] = queue.Queue()
        self._problem = ""
        self._thread = threading.Thread(target=self._send, daemon=True)
        self._thread.start()

    def start(self, dataset: str, head: "Head") -> None:
        if dataset not in self._open:
            self._open.add(dataset)
            self._put(lambda: self._events.start(dataset, head))

    def finish(self, entry: "Entry", head: "Head") -> None:
        if entry.dataset in self._open:
            self._open.remove(entry.dataset)
            self._put(lambda: self._events.end(entry, head))

    def close(self) -> str:
        """Returns a warning, if not all events were sent."""
        for dataset in self._open:
            self._put(lambda dataset=dataset: self._events.abort(dataset))  # type: ignore[misc]
        self._queue.put(None)
        left = None
        while self._thread.is_alive() and left != self._queue.qsize():
            left = self._queue.qsize()
            self._thread.join(PATIENCE)
        if self._thread.is_alive():
            self._problem = f"the receiver took none for {PATIENCE} seconds"
        return self._problem and f"Not all OpenLineage events were sent: {self._problem}."

    def _put(self, make: Callable[[], Any]) -> None:
        if not self._problem:
            self._queue.put(make())

    def _send(self) -> None:
        try:
            client = _client(self._root)
            while (event := self._queue.get()) is not None and not self._problem:
                client.emit(event)
            if not client.close(PATIENCE):
                self._problem = "the client did not finish"
        except ForgeError as error:
            self._problem = str(error).rstrip(".")
        except Exception as error:
            # The text of a transport's error may hold its URL, and with it a secret.
            self._problem = f"the client failed with {type(error).__name__}. Check the receiver and its configuration"


def _client(root: Path) -> "OpenLineageClient":
    import json

    from openlineage.client import OpenLineageClient

    from forge_dagster.config.yaml import read_document

    config = None
    if (root / FILE).is_file() and "OPENLINEAGE_CONFIG" not in os.environ:
        config = json.loads(json.dumps(read_document(root, FILE), default=float))
    return OpenLineageClient(config=config, source_code_location_dir=str(root))
