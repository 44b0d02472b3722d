"""Keeps each type's overlay (see `ontology/live.py`), so that an action makes only its own object be resolved again."""

import threading
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from forge_dagster.core.quoting import literal
from forge_dagster.ontology.live import OVERLAY_KEY, LiveType
from forge_dagster.ontology.type_decisions import edit_valid_from
from forge_dagster.services.serving.engines import EnginePool, SharedTable

#: How many overlays are kept, of all types. Besides the latest, these serve the later pages of a search.
_MAX_KEPT = 64


@dataclass(frozen=True)
class _Overlay:
    state_id: str
    #: The id of the last decision that it shows.
    until: int
    #: The instants at which the type's actions begin, in order, and how many of them had begun.
    starts: list[datetime]
    begun: int
    #: From `LiveType.pending_objects`.
    objects: Mapping[str, object]
    table: SharedTable

    def serves(self, live: LiveType, instant: datetime) -> bool:
        is_same_type = (self.state_id, self.until) == (live.state.id, live.last_pending)
        return is_same_type and bisect_right(self.starts, instant) == self.begun


class OverlayCache:
    def __init__(self, pool: EnginePool) -> None:
        self._pool = pool
        self._lock = threading.Lock()
        #: The newest first.
        self._kept: list[_Overlay] = []

    def table_for(self, live: LiveType, instant: datetime) -> SharedTable:
        if found := self._find(live, instant):
            return found.table
        with self._lock:
            overlay = self._find(live, instant)
            if overlay is None:
                overlay = self._make(live, instant)
                self._kept = [overlay, *self._kept[: _MAX_KEPT - 1]]
            return overlay.table

    def _find(self, live: LiveType, instant: datetime) -> _Overlay | None:
        return next((each for each in self._kept if each.serves(live, instant)), None)

    def _make(self, live: LiveType, instant: datetime) -> _Overlay:
        objects = live.pending_objects(instant)
        earlier = next((each for each in self._kept if each.state_id == live.state.id), None)
        known = earlier.objects if earlier else {}
        changed = [key for key, signature in objects.items() if known.get(key) != signature]
        parts = [live.overlay_sql(changed, instant)] if changed else []
        if earlier:
            outdated = literal([*changed, *(known.keys() - objects.keys())])
            parts.append(f"FROM {earlier.table.name} WHERE {OVERLAY_KEY} NOT IN (SELECT unnest({outdated}::TEXT[]))")
        table = self._pool.share(live.engine, " UNION ALL ".join(f"FROM ({part})" for part in parts))
        starts = sorted(map(edit_valid_from, live.type_decisions.actions))
        return _Overlay(live.state.id, live.last_pending, starts, bisect_right(starts, instant), objects, table)
