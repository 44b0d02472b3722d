"""Keeps marked values out of what a build stores and tells: samples of failing rows, verdicts and errors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.core.errors import ForgeError, InvalidError, Problem, redacted_text
from forge_dagster.core.wording import pluralize
from forge_dagster.expectations.kinds import Expectation, NoRowsListed, NoRowsSelected
from forge_dagster.lineage.markings import Markings
from forge_dagster.ontology.masking import mask_of_type
from forge_dagster.ontology.model import TypeModel
from forge_dagster.pipeline.manifest import Node
from forge_dagster.pipeline.masking import mask_if
from forge_dagster.pipeline.step import Step
from forge_dagster.store.records import CheckResult

Sample = list[dict[str, str | None]]


def mask_sample(masked_columns: Markings, table: str, sample: Sample) -> Sample:
    return [
        {name: mask_if(value, bool(masked_columns.of_column(table, name))) for name, value in row.items()}
        for row in sample
    ]


@dataclass(frozen=True)
class Redactor:
    """Masks the verdicts on one step's table."""

    masked_columns: Markings
    step: Step

    def error(self, check: Expectation, error: ForgeError) -> str:
        """The text for an error in a check, which is only its kind if the check can read a marked column."""
        if not any(
            self.masked_columns.in_table(table) for table in (self.step.name, check.node.referenced_table) if table
        ):
            return str(error)
        redacted = redacted_text(error)
        if not redacted and isinstance(error, InvalidError):
            return str(error)
        hint = "The rest may quote marked values. To see it, list their markings under unmasked_in_reports."
        return str(Problem(redacted or "An error.", check.location, hint))

    def verdicts(self, results: Sequence[CheckResult]) -> tuple[CheckResult, ...]:
        pairs = zip(self.step.expectations, results, strict=True)
        return tuple(
            result if result.passed or not each.node.masks else self._verdict(each, result) for each, result in pairs
        )

    def _verdict(self, check: Expectation, result: CheckResult) -> CheckResult:
        model = self.step.recipe
        if isinstance(check, NoRowsListed | NoRowsSelected) and isinstance(model, TypeModel):
            return replace(result, sample=[self._listed(model, check, row) for row in result.sample])
        detail = result.detail
        is_about_marked = not check.columns or any(
            self.masked_columns.of_column(self.step.name, name) for name in check.columns
        )
        if detail.startswith("Expected ") and is_about_marked:
            outcome = f"{pluralize(result.failing_rows, 'row')} failed" if result.failing_rows else "that does not hold"
            detail = f"Expected {check.requirement}, but {outcome}."
        return replace(result, detail=detail, sample=mask_sample(self.masked_columns, self.step.name, result.sample))

    def _listed(self, model: TypeModel, check: Expectation, row: Mapping[str, str | None]) -> dict[str, str | None]:
        hidden, name = mask_of_type(self.masked_columns, model), row.get("property")
        value = hidden.hides(name) if "property" in row else any(map(hidden.hides, check.related_columns))
        masks = {
            **dict.fromkeys(("record", "records"), hidden.record),
            **dict.fromkeys(("value", "names"), value),
            **dict.fromkeys(("object", "candidates"), hidden.key or (value and "candidates" in row)),
            "subject": value or hidden.record,
            "reason": name is not None and hidden.hides_reject_reason(model, name),
        }
        return {column: mask_if(text, masks.get(column, False)) for column, text in row.items()}


def redact_step_error(error: ForgeError, compiled: CompiledProject, node: Node, command: str) -> ForgeError:
    """Return the error of a step in the form that may be stored and shown. `command` would show all of it.

    An error can quote a value in any form: scaled, sliced or inside another. So if the step read a marked column,
    only the kind of error and its location are reported.
    """
    step, tables = compiled.steps[node.name], [*node.inputs, node.dataset]
    if node.helper:
        tables += compiled.steps[node.helper].inputs
    columns = ((table, name) for table in dict.fromkeys(tables) for name in compiled.masked_columns.in_table(table))
    marked = next((f"{table}.{name}" for table, name in columns if step.may_read(name)), None)
    if not marked or not (redacted := redacted_text(error)):
        return error
    hint = f"The rest may quote marked values, such as those of {marked}. To see it, run {command}."
    return ForgeError(redacted, error.problems[0].location or step.location, hint, code=error.code)
