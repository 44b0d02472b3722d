"""Compares two built sides of a project: their data, their verdicts and what they declare."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.build.signers import read_signers
from forge_dagster.core.digest import digest
from forge_dagster.core.table_names import is_private, unversioned
from forge_dagster.core.tables import VALID_RANGE_NOTE, TableState
from forge_dagster.ingest.source_step import SourceStep
from forge_dagster.lineage.impact import dataset_edges
from forge_dagster.lineage.markings import Markings
from forge_dagster.ontology.masking import mask_of_type
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.published import PublishedType, is_object_state
from forge_dagster.ontology.spec import LINK_ENDS
from forge_dagster.pipeline.staleness import code_changes
from forge_dagster.pipeline.step import Transform
from forge_dagster.release.compare_objects import TypeComparison
from forge_dagster.release.compare_rows import RowComparison
from forge_dagster.release.report import CheckSummary, DatasetDiff, DatasetFailure, ExpectationDiff, SettingChange
from forge_dagster.services.point_in_time import PointInTime
from forge_dagster.services.readable_tables import ReadableTables
from forge_dagster.sql.engine import Engine, SqlError
from forge_dagster.sql.writer import TableWriter, empty_state
from forge_dagster.store.ledger.ledger import Head, Ledger
from forge_dagster.store.records import CheckResult, now


@dataclass(frozen=True)
class BuiltProject:
    compiled: CompiledProject
    head: Head


def _is_shown(table: str) -> bool:
    """Of the tables that are datasets of their own."""
    return not is_private(table) and not table.startswith(("raw.", "history.")) and unversioned(table) == table


def _settings(before: Mapping[str, str], after: Mapping[str, str]) -> list[SettingChange]:
    names = sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
    return [SettingChange(name, before.get(name), after.get(name)) for name in names]


def _verdict(check: CheckResult | None) -> CheckSummary | None:
    return CheckSummary(check.severity, check.passed, check.failing_rows) if check else None


@dataclass(frozen=True)
class ProjectComparison:
    engine: Engine
    ledger: Ledger
    before: BuiltProject
    after: BuiltProject
    progress: Callable[[str], None]

    @cached_property
    def _masked_columns(self) -> tuple[Markings, Markings]:
        """What either side marks is masked on both."""
        old, new = self.before.compiled, self.after.compiled
        return old.lineage.merge_markings(old.masked_columns, new.lineage, new.masked_columns), new.masked_columns

    @cached_property
    def datasets(self) -> list[DatasetDiff]:
        old, new = self.before.head.states, self.after.head.states
        found = []
        for name in filter(_is_shown, dict.fromkeys([*self.after.compiled.manifest.nodes, *old])):
            if old.get(name) != new.get(name):
                self.progress(f"comparing {name}")
                with self.engine.scratch():
                    found.append(self._dataset(name, old.get(name), new.get(name)))
                    found += [] if found[-1].rows_differ else self._other_views(name)
        return [each for each in found if each.differs]

    def _other_views(self, name: str) -> Iterator[DatasetDiff]:
        """A source's history and a type's old versions may differ although its rows do not."""
        instant = now()
        old, new = (
            ReadableTables(self.engine, self.ledger, PointInTime(side.head, instant, instant)).queries
            for side in (self.before, self.after)
        )
        for view in (
            each
            for each in new
            if each in old and each != name and name in (unversioned(each), each.removeprefix("history."))
        ):
            try:
                states = [TableWriter(self.engine, view).rewrite(side[view](), None) for side in (old, new)]
            except SqlError as error:
                if error.systemic:
                    raise
                # A backward that fails on an object shows in the type's expectations.
                continue
            key = (*self._key(name), "_from") if view.startswith("history.") else self._key(name)
            yield RowComparison(self.engine, states[0], states[1], partial(self._hides, view)).diff(view, key)

    def _hides(self, table: str, column: str) -> bool:
        return any(masked_columns.of_column(table, column) for masked_columns in self._masked_columns)

    def _dataset(self, name: str, old: TableState | None, new: TableState | None) -> DatasetDiff:
        types = [
            PublishedType(self.engine, self.ledger, state) for state in (old, new) if state and is_object_state(state)
        ]
        shapes = {prop.name for each in types for prop in each.model.slots if prop.kind == "geometry"}
        hides = partial(self._hides, name)
        found = RowComparison(self.engine, old or empty_state({}, None), new or empty_state({}, None), hides, shapes)
        if not old or not new:
            return found.one_sided(name)
        if old.version == new.version:
            diff = DatasetDiff(name, "changed", old.rows, new.rows)
        else:
            diff = found.diff(name, self._key(name))
        if len(types) < 2:
            return diff
        secrets = tuple(
            mask_of_type(each, published.model) for each, published in zip(self._masked_columns, types, strict=True)
        )
        return replace(diff, objects=TypeComparison(types[0], types[1], secrets).effects())

    def _key(self, name: str) -> tuple[str, ...]:
        """A link that a reference holds is nothing but its ends."""
        for step in (side.compiled.steps[name] for side in (self.after, self.before) if name in side.compiled.steps):
            if isinstance(step.recipe, TypeModel):
                return step.recipe.keys
            if key := step.spec.key or (step.source.key if isinstance(step, SourceStep) else ()):
                return key
            if step.kind == "link":
                return LINK_ENDS
        return ()

    @property
    def failures(self) -> list[DatasetFailure]:
        """A helper's failure shows as that of the dataset that it serves."""
        found = []
        for name in (name for name, node in self.after.compiled.manifest.nodes.items() if not node.helper_for):
            last, was = self.after.head.latest.get(name), self.before.head.latest.get(name)
            if last and last.status in ("failed", "blocked"):
                known = was is not None and (was.status, was.attempt, was.error) == (
                    last.status,
                    last.attempt,
                    last.error,
                )
                found.append(DatasetFailure(name, last.error or f"{last.reason}.", known))
        return found

    def expectations(self) -> Iterator[ExpectationDiff]:
        for name, node in self.after.compiled.manifest.nodes.items():
            last, was = self.after.head.latest.get(name), self.before.head.latest.get(name)
            if last is None or last.id <= self.before.head.entry:
                continue
            old, new = ({check.name: check for check in each.checks} if each else {} for each in (was, last))
            declared = {check.name for check in node.checks}
            for check in (*new, *(each for each in old if each not in declared)):
                one, other = old.get(check), new.get(check)
                redefined = bool(one and other and one.basis["expectation"] != other.basis["expectation"])
                detail, sample = (other.detail, other.sample) if other and not other.passed else ("", [])
                yield ExpectationDiff(name, check, _verdict(one), _verdict(other), redefined, detail, sample)

    @cached_property
    def _recoded(self) -> list[str]:
        return [
            name for name, node in self.after.compiled.manifest.nodes.items() if code_changes(node, self.before.head)
        ]

    @property
    def untested(self) -> list[str]:
        steps = (self.after.compiled.steps[name] for name in self._recoded)
        return [step.name for step in steps if isinstance(step, Transform) and not step.spec.tests]

    @cached_property
    def _timed(self) -> list[str]:
        """The types whose rules have changed, and whose objects are others at other valid times."""
        states = ((name, self.before.head.states.get(name), self.after.head.states.get(name)) for name in self._recoded)
        return [
            name
            for name, old, new in states
            if old and new and is_object_state(old) and any(new.notes[VALID_RANGE_NOTE]) and _rules(old) != _rules(new)
        ]

    @property
    def notes(self) -> list[str]:
        return [
            f"The rules of {name} have changed. It is compared as it holds now, and may differ at other valid times."
            for name in self._timed
        ]

    @property
    def _affected(self) -> list[str]:
        return [*(unversioned(each.name).removeprefix("history.") for each in self.datasets), *self._timed]

    @property
    def unchanged(self) -> list[str]:
        told = {*self._affected, *(each.dataset for each in self.failures)}
        return [name for name in self._recoded if _is_shown(name) and name not in told]

    @cached_property
    def _reached(self) -> list[str]:
        """All that rests on a dataset that differs or fails, before the change or after it."""
        below: dict[str, list[str]] = {}
        for edge in (edge for side in (self.after, self.before) for edge in dataset_edges(side.compiled.lineage)):
            below.setdefault(str(edge["from"]), []).append(str(edge["to"]))
        start = [*self._affected, *(each.dataset for each in self.failures if not each.known)]
        found = list(dict.fromkeys(name for each in start for name in below.get(each, ())))
        for name in found:
            found += [each for each in dict.fromkeys(below.get(name, ())) if each not in found]
        return found

    @property
    def dependents(self) -> list[str]:
        return [name for name in self.after.compiled.manifest.nodes if name in self._reached and _is_shown(name)]

    def consumers(self, kind: str) -> list[str]:
        """Of the `kind` query or action."""
        old, new = (_consumers(side.compiled, kind) for side in (self.before, self.after))
        return sorted(
            name for name in {*old, *new} if f"{kind} {name}" in self._reached or old.get(name) != new.get(name)
        )

    @property
    def parameters(self) -> list[SettingChange]:
        old, new = (
            {name: _text(v) for name, v in side.compiled.parameters.items()} for side in (self.before, self.after)
        )
        return _settings(old, new)

    @property
    def access(self) -> list[SettingChange]:
        return _settings(_access(self.before.compiled), _access(self.after.compiled))


def _rules(state: TableState) -> object:
    """What makes objects of a type's records."""
    model = TypeModel.model_validate(state.notes["model"])
    return [(prop.name, prop.resolve, prop.leading) for prop in model.slots], model.derivation, model.constraints


def _text(value: Any) -> str:
    return json.dumps(value, default=str, ensure_ascii=False) if isinstance(value, list | dict | bool) else str(value)


def _consumers(compiled: CompiledProject, kind: str) -> dict[str, object]:
    """With their parameters filled in."""
    if kind == "query":
        return {name: query.sql for name, query in compiled.consumers.queries.items()}
    return {name: (each.spec.model_dump(), each.values, each.when) for name, each in compiled.consumers.actions.items()}


def _access(compiled: CompiledProject) -> dict[str, str]:
    """Who may see and do what, by names that a reviewer can read."""
    listed: dict[str, list[str]] = {"unmasked_in_reports": list(compiled.config.unmasked_in_reports)}
    for words, marks in (("markings of", compiled.lineage.marks), ("unmark of", compiled.lineage.unmarks)):
        for column, marking in (each for each in marks if _is_shown(each[0].table)):
            listed.setdefault(f"{words} {column}", []).append(marking)
    for name, role in compiled.consumers.roles.items():
        listed[f"role {name}"] = [*role.spec.objects, *role.spec.markings]
    listed["mainline"] = [compiled.config.mainline] if compiled.config.mainline else []
    if review := compiled.config.review:
        listed |= {"approvers": list(review.approvers), "mergers": list(review.mergers)}
        listed["protected_branch"] = [review.protected_branch] if review.protected_branch else []
        for who, key in read_signers(compiled.folder, review):
            listed.setdefault(f"keys of {who}", []).append(f"digest {digest(key)[:12]}")
    return {name: ", ".join(sorted(set(values))) for name, values in listed.items() if values}
