"""Keeps marked values out of what a build stores and prints: check results, their samples, and errors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.core.errors import ForgeError, InvalidError, Problem, redacted_text
from forge_dagster.core.tables import States
from forge_dagster.expectations.base import Expectation, Sample
from forge_dagster.expectations.checks import NoRowsListed, NoRowsSelected
from forge_dagster.lineage.markings import Markings
from forge_dagster.ontology.masking import mask_of_type
from forge_dagster.ontology.model import TypeModel
from forge_dagster.pipeline.manifest import Node
from forge_dagster.pipeline.masking import mask_if
from forge_dagster.pipeline.step import Step
from forge_dagster.store.records import CheckResult


def mask_sample(masked_columns: Markings, table: str, sample: Sample) -> Sample:
    """Return some rows of a table with the values of its marked columns masked."""
    return [
        {name: mask_if(value, bool(masked_columns.of_column(table, name))) for name, value in row.items()}
        for row in sample
    ]


@dataclass(frozen=True)
class Redactor:
    """Removes marked values from the check results of one step."""

    masked_columns: Markings
    step: Step
    states: States

    def describe_error(self, check: Expectation, error: ForgeError) -> str:
        """Return the text for an error in a check. If the check can read a marked column, that is only its kind."""
        tables = [name for name in (self.step.name, check.node.referenced_table) if name]
        views = [view for name in tables if name in self.states and (view := self.states[name].view)]
        tables += [name for view in views for name in view.names]
        if not any(map(self.masked_columns.in_table, tables)):
            return str(error)
        redacted = redacted_text(error)
        if not redacted and isinstance(error, InvalidError):
            # This is a mistake in the expectation itself, and its text comes from the project's files.
            return str(error)
        hint = "The rest may quote marked values. To see it, list their markings under unmasked_in_reports."
        return str(Problem(redacted or "An error.", check.location, hint))

    def redact_results(self, results: Sequence[CheckResult]) -> tuple[CheckResult, ...]:
        """Return the results of the step's expectations in the form that may be stored and shown."""
        return tuple(self._redact(check, result) for check, result in zip(self.step.expectations, results, strict=True))

    def _redact(self, check: Expectation, result: CheckResult) -> CheckResult:
        if result.passed or not check.node.masks:
            return result
        model = self.step.recipe
        if isinstance(check, NoRowsListed | NoRowsSelected) and isinstance(model, TypeModel):
            return replace(result, sample=[self._mask_listed_row(model, check, row) for row in result.sample])
        if result.code.is_violation and self._may_be_about_marked_column(check):
            # The finding may quote a value, such as the newest date or an observed mean.
            count = result.failing_rows
            finding = f"{check.format_count(count)} failed" if count else "that does not hold"
            result = replace(result, detail=check.failure(finding).detail)
        return replace(result, sample=mask_sample(self.masked_columns, self.step.name, result.sample))

    def _may_be_about_marked_column(self, check: Expectation) -> bool:
        """A check that names no columns may read any of them."""
        return not check.columns or any(self.masked_columns.of_column(self.step.name, name) for name in check.columns)

    def _mask_listed_row(
        self, model: TypeModel, check: Expectation, row: Mapping[str, str | None]
    ) -> dict[str, str | None]:
        """Mask a row from the check of an object type. Its columns are FORGE's own, and not the type's properties."""
        mask = mask_of_type(self.masked_columns, model)
        property_name = row.get("property")
        properties = [property_name] if "property" in row else check.related_columns
        hides_value = any(map(mask.hides, properties))
        # In a conflict about a reference, the object and the candidates may each be that reference's value.
        hides_object = mask.key or (hides_value and "candidates" in row)
        is_hidden = {
            "record": mask.record,
            "records": mask.record,
            "value": hides_value,
            "names": hides_value,
            "object": hides_object,
            "candidates": hides_object,
            "subject": hides_value or mask.record,
            "reason": property_name is not None and mask.hides_reject_reason(model, property_name),
        }
        return {column: mask_if(text, is_hidden.get(column, False)) for column, text in row.items()}


def redact_step_error(error: ForgeError, compiled: CompiledProject, node: Node, command: str) -> ForgeError:
    """Return the error of a step in the form that may be stored and shown. `command` would show all of it.

    An error can quote a value in any form: scaled, sliced or inside another. So if the step read a marked column,
    only the kind of error and its location are reported.
    """
    marked_column = _first_marked_column_read(compiled, node)
    redacted = redacted_text(error)
    if not marked_column or not redacted:
        return error
    hint = f"The rest may quote marked values, such as those of {marked_column}. To see it, run {command}."
    location = error.problems[0].location or compiled.steps[node.name].location
    return ForgeError(redacted, location, hint, code=error.code)


def _first_marked_column_read(compiled: CompiledProject, node: Node) -> str | None:
    """Return a marked column that building the node may touch, as `table.column`."""
    # The query of a view runs as a part of its reader's.
    steps = [compiled.steps[node.name]]
    for step in steps:
        views = (
            compiled.steps[name] for name in step.inputs if name in compiled.steps and compiled.steps[name].spec.view
        )
        steps += [view for view in views if not any(view is other for other in steps)]
        tables = [*step.inputs, step.helper_for or step.name]
        if step.helper:
            tables += compiled.steps[step.helper].inputs
        for table in tables:
            for column in compiled.masked_columns.in_table(table):
                if step.may_read(column):
                    return f"{table}.{column}"
    return None
