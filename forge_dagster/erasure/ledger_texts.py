"""Cleans what the ledger itself may hold of erased data: decisions, errors, samples and reasons."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from functools import cache
from typing import Any

from forge_dagster.core.errors import Problem
from forge_dagster.core.table_names import Namespace, TableName
from forge_dagster.erasure.raw_zone import ERASED_ERROR
from forge_dagster.erasure.type_tables import TypeTables
from forge_dagster.ontology.model import TypeModel, split_composite_key
from forge_dagster.ontology.objects.state import MODEL_NOTE
from forge_dagster.ontology.type_decisions import ACTION, edit_mapping_and_record, is_creation
from forge_dagster.store.records import ERASED, PRODUCTION, Decision, Entry

#: A word, or an address or a number that is written as one. Plain numbers tell nobody apart, and nor do words of
#: two letters, unless they are in a script such as Chinese.
_WORD = re.compile(r"\w[\w@.+-]+\w|[^\W\x00-\u052f]{2}")
_PLAIN_NUMBER = re.compile(r"[\d.]{,5}|\d{4}-\d\d-\d\d")
_GAP = "[erased]"


class Words:
    """Takes the words of erased values out of free text, unless other data has them too, as it has a town's name."""

    def __init__(self, values: Iterable[str], occurs_elsewhere: Callable[[str], bool]) -> None:
        words = {word.lower() for value in values for word in _WORD.findall(value)}
        self._words = {word for word in words if not _PLAIN_NUMBER.fullmatch(word)}
        self._occurs_elsewhere = cache(occurs_elsewhere)

    def _replacement(self, match: re.Match[str]) -> str:
        word = match[0].lower()
        return _GAP if word in self._words and not self._occurs_elsewhere(word) else match[0]

    def scrub(self, value: Any) -> Any:
        """Return a text, or JSON with texts in it, without those words."""
        if isinstance(value, str):
            return _WORD.sub(self._replacement, value)
        if isinstance(value, Mapping):
            return {name: self.scrub(item) for name, item in value.items()}
        return list(map(self.scrub, value)) if isinstance(value, list | tuple) else value


def without_values(entry: Entry, words: Words, recheck_at: datetime | None) -> Entry:
    """Return the entry of a dataset that has had erased data. With `recheck_at`, its failed checks have expired then.

    An error or a sample may hold a value in any form, so they go whole.
    """
    checks = tuple(
        replace(check, sample=[], detail=words.scrub(check.detail), fields=words.scrub(check.fields))
        for check in entry.checks
    )
    if recheck_at:
        checks = tuple(check if check.passed else replace(check, expires_at=recheck_at.isoformat()) for check in checks)
    reasons = tuple(replace(reason, detail=words.scrub(reason.detail)) for reason in entry.reasons)
    entry = replace(entry, checks=checks, reasons=reasons, warnings=tuple(words.scrub(entry.warnings)))
    if not entry.problems:
        return entry
    # Without the digest of its attempt, the next build tries again, and says what is still wrong.
    return replace(entry, attempt="").with_problems([Problem(ERASED_ERROR, code=entry.problems[0].code)])


class DecisionCleaner:
    """Tells which decisions are about erased objects. It must see each before the decision that undoes it."""

    def __init__(self, types: Mapping[str, TypeTables]) -> None:
        self._types = types
        self._erased: set[tuple[str, int]] = set()
        #: By type, the keys of the erased objects that no build has seen.
        self.created_keys: dict[str, set[str]] = {}

    def is_erased(self, branch: str, decision: Decision) -> bool:
        if decision.undoes:
            is_erased = not self._erased.isdisjoint([(branch, decision.undoes), (PRODUCTION, decision.undoes)])
        else:
            is_erased = self._is_about_erased(decision)
        if is_erased:
            self._erased.add((branch, decision.id))
        return is_erased

    def _is_about_erased(self, decision: Decision) -> bool:
        table, about = TableName.parse(decision.dataset), decision.about
        tables = self._types.get(table.name)
        if tables is None or table.namespace not in (Namespace.RECORDS, Namespace.OBJECTS, Namespace.LINKS):
            return False
        if table.namespace is Namespace.RECORDS:
            return not tables.records.gone.isdisjoint(about["records"])
        if table.is_link:
            model = TypeModel.model_validate(tables.publications[-1].state.notes[MODEL_NOTE])
            ends = zip(model.key_properties, split_composite_key(about["object"]), strict=False)
            return any(self._has_key(prop.target.name, [end], None) for prop, end in ends if prop.target)
        if is_creation(decision) and edit_mapping_and_record(decision)[1] in tables.records.gone:
            self.created_keys.setdefault(table.name, set()).add(about["object"])
            return True
        is_own = decision.kind == ACTION or about["property"] == about["reference"]
        return self._has_key(table.name, [about["object"]] if is_own else about["candidates"], about["version"])

    def _has_key(self, type_name: str, keys: Collection[str], version: int | None) -> bool:
        by_version = self._types[type_name].erased_keys if type_name in self._types else {}
        erased = [own for number, own in by_version.items() if version in (None, number)]
        return any(not own.isdisjoint(keys) for own in [*erased, self.created_keys.get(type_name, set())])


def emptied(decision: Decision) -> Decision:
    """Return what is left of an erased decision. It keeps its id, since the others count on from it."""
    return Decision(
        Namespace.FORGE.table("erasures"), ERASED, {}, decision.decided_by, decision.decided_at, "", id=decision.id
    )
