"""Keeps marked values out of what a build stores and tells: samples of failing rows, verdicts and errors."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from forge_dagster.engine.session import Engine, SqlError
from forge_dagster.errors import counted
from forge_dagster.expectations.kinds import Expectation, NoneListed, RowsOf
from forge_dagster.lineage.markings import MASK, Markings, masked
from forge_dagster.ontology.model import Model
from forge_dagster.quoting import ident, literal
from forge_dagster.steps.base import Step
from forge_dagster.store.records import CheckResult
from forge_dagster.tables import TableState, find_name

Sample = list[dict[str, str | None]]
#: How DuckDB and Python quote a value that they could not work with.
_QUOTED = re.compile(r"""(?<!\w)(['"])(.+?)\1(?!\w)|(?<=value )-?\d[\d.e+-]*""")


def masked_sample(secrets: Markings, table: str, sample: Sample) -> Sample:
    return [{name: masked(value, bool(secrets.of(table, name))) for name, value in row.items()} for row in sample]


@dataclass(frozen=True)
class Discretion:
    """`states` holds the tables that the step reads."""

    secrets: Markings
    engine: Engine
    step: Step
    states: Mapping[str, TableState]

    def verdicts(self, results: Sequence[CheckResult]) -> tuple[CheckResult, ...]:
        pairs = zip(self.step.expectations, results, strict=True)
        return tuple(
            result if result.passed or not each.node.masks else self._verdict(each, result) for each, result in pairs
        )

    def _verdict(self, check: Expectation, result: CheckResult) -> CheckResult:
        model = self.step.recipe
        if isinstance(check, NoneListed | RowsOf) and isinstance(model, Model):
            return replace(result, sample=[self._listed(model, check, row) for row in result.sample])
        detail = result.detail
        if not detail.startswith("Expected "):
            detail = self.text(detail, [self.step.name])
        elif not check.columns or any(self.secrets.of(self.step.name, name) for name in check.columns):
            outcome = f"{counted(result.failing_rows, 'row')} failed" if result.failing_rows else "that does not hold"
            detail = f"Expected {check.says}, but {outcome}."
        return replace(result, detail=detail, sample=masked_sample(self.secrets, self.step.name, result.sample))

    def _listed(self, model: Model, check: Expectation, row: Mapping[str, str | None]) -> dict[str, str | None]:
        hidden, name = self.secrets.in_type(model), row.get("property")
        value = hidden.hides(name) if "property" in row else any(map(hidden.hides, check.concerns))
        masks = {
            **dict.fromkeys(("record", "records"), hidden.record),
            **dict.fromkeys(("value", "names"), value),
            **dict.fromkeys(("object", "candidates"), hidden.key or (value and "candidates" in row)),
            "subject": value or hidden.record,
            "reason": name is not None and hidden.tells(model, name),
        }
        return {column: masked(text, masks.get(column, False)) for column, text in row.items()}

    def text(self, message: str, tables: Sequence[str]) -> str:
        """Of an error in code that read these tables. Where one has a marked column, whatever the message quotes is
        masked unless it is a name, and so is each marked value that it holds.
        """
        read = {table: self.states[table] for table in tables if table in self.states}
        hidden = [
            (state, name) for table, state in read.items() for name in state.columns if self.secrets.of(table, name)
        ]
        if not hidden:
            return message
        names = [*read, *self.step.spec.columns, *(name for state in read.values() for name in state.columns)]
        place, colon, rest = message.partition(": ")
        is_about_names = re.search(r"has no (column|parameter)|There is no column|has two columns", rest)
        if not is_about_names:
            quoted = [found[2] for found in _QUOTED.finditer(rest) if found[2] and not find_name(found[2], names)]
            rest = _QUOTED.sub(lambda found: found[0] if find_name(found[2] or "", names) else MASK, rest)
            rest = _without(rest, quoted)
        for state, name in hidden:
            text = f"{ident(name)}::TEXT"
            with suppress(SqlError):
                filled = f"FROM ({self.engine.scan(state)}) WHERE trim({text}) <> ''"
                inside = f"{filled} AND contains(lower({literal(rest)}), lower({text}))"
                rest = _without(rest, [value for (value,) in self.engine.rows(f"SELECT DISTINCT {text} {inside}")])
        return place + colon + rest


def _without(text: str, values: Sequence[str]) -> str:
    for value in sorted(values, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", MASK, text, flags=re.IGNORECASE)
    return text
