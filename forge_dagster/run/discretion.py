"""Keeps marked values out of what a build stores and tells: samples of failing rows, verdicts and errors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from forge_dagster.compiler.plan import Plan
from forge_dagster.errors import ForgeError, InvalidError, Problem, counted, redacted_text
from forge_dagster.expectations.kinds import Expectation, NoneListed, RowsOf
from forge_dagster.lineage.markings import Markings, masked
from forge_dagster.ontology.model import Model
from forge_dagster.plan.outline import Node
from forge_dagster.steps.base import Step
from forge_dagster.store.records import CheckResult

Sample = list[dict[str, str | None]]


def masked_sample(secrets: Markings, table: str, sample: Sample) -> Sample:
    return [{name: masked(value, bool(secrets.of(table, name))) for name, value in row.items()} for row in sample]


@dataclass(frozen=True)
class Discretion:
    """Masks the verdicts on one step's table."""

    secrets: Markings
    step: Step

    def error(self, check: Expectation, error: ForgeError) -> str:
        """The text for an error in a check, which is only its kind if the check can read a marked column."""
        if not any(self.secrets.in_table(table) for table in (self.step.name, check.node.refers) if table):
            return str(error)
        redacted = redacted_text(error)
        if not redacted and isinstance(error, InvalidError):
            return str(error)
        hint = "The rest may quote marked values. To see it, list their markings under unmasked_in_reports."
        return str(Problem(redacted or "An error.", check.place, hint))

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
        is_about_marked = not check.columns or any(self.secrets.of(self.step.name, name) for name in check.columns)
        if detail.startswith("Expected ") and is_about_marked:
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


def reported_error(error: ForgeError, plan: Plan, node: Node, command: str) -> str:
    """The text to store and show for the failure of a step. `command` would show all of it.

    An error can quote a value in any form: scaled, sliced or inside another. So where the step read a marked column,
    all that is told is the kind of error and its place.
    """
    step, tables = plan.steps[node.name], [*node.inputs, node.dataset]
    if node.helper:
        tables += plan.steps[node.helper].inputs
    columns = ((table, name) for table in dict.fromkeys(tables) for name in plan.secrets.in_table(table))
    marked = next((f"{table}.{name}" for table, name in columns if step.may_read(name)), None)
    if not marked or not (redacted := redacted_text(error)):
        return str(error)
    hint = f"The rest may quote marked values, such as those of {marked}. To see it, run {command}."
    return str(Problem(redacted, error.problems[0].place or step.place, hint))
