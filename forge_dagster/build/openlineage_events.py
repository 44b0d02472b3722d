"""A dataset's build as OpenLineage events: one job for each dataset, and one run of it in each build."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from uuid import NAMESPACE_URL, uuid5

from openlineage.client import facet_v2 as facets
from openlineage.client.event_v2 import InputDataset, Job, OutputDataset, RunEvent, RunState
from openlineage.client.event_v2 import Run as JobRun

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.config.text import read_text
from forge_dagster.core.table_names import iceberg_identifier, is_private
from forge_dagster.ingest.recipes import SourceRecipe
from forge_dagster.pipeline.step import Step
from forge_dagster.sql.column_lineage.edges import ROWS, Column, Edge
from forge_dagster.store.ledger.ledger import Head
from forge_dagster.store.records import Entry, Run, now
from forge_dagster.version import __version__

PRODUCER = f"pkg:pypi/forge-dagster@{__version__}"
_OWN: dict[str, Any] = {"producer": PRODUCER}
_SUBTYPES = {"filter": "FILTER", "join": "JOIN", "group": "GROUP_BY", "order": "SORT", "identity": "JOIN"}
_LANGUAGES = {"sql": "sql", "python": "python"}


@dataclass(frozen=True)
class EventFactory:
    root: Path
    compiled: CompiledProject
    run: Run

    def start(self, dataset: str, head: Head) -> RunEvent:
        output = OutputDataset(self._namespace, self._name(dataset))
        return self._event(RunState.START, dataset, now(), self._inputs(dataset, head), [output])

    def abort(self, dataset: str) -> RunEvent:
        return self._event(RunState.ABORT, dataset, now(), [], [])

    def end(self, entry: Entry, head: Head) -> RunEvent:
        name, failed = entry.dataset, entry.status in ("failed", "blocked")
        described = self._described(name, None if failed else head) | {"columnLineage": self._column_lineage(name)}
        if entry.checks:
            described["dataQualityAssertions"] = self._assertions(entry)
        output = OutputDataset(self._namespace, self._name(name), facets=described)
        if not failed:
            state = head.states[name]
            size = sum(file.size for file in state.files)
            metrics = facets.data_quality_metrics_dataset.DataQualityMetricsDatasetFacet
            described["dataQualityMetrics"] = metrics({}, state.rows, size, len(state.files), **_OWN)
            statistics = facets.output_statistics_output_dataset.OutputStatisticsOutputDatasetFacet
            output.outputFacets = {"outputStatistics": statistics(state.rows, size, len(state.files), **_OWN)}
        outcome = RunState.FAIL if failed else RunState.COMPLETE
        event = self._event(outcome, name, entry.finished_at, self._inputs(name, head), [output])
        if failed:
            error = facets.error_message_run.ErrorMessageRunFacet(entry.error or entry.reason, "python", **_OWN)
            event.run.facets = {**(event.run.facets or {}), "errorMessage": error}
        return event

    @property
    def _namespace(self) -> str:
        return os.environ.get("OPENLINEAGE_NAMESPACE") or self.compiled.name or "forge"

    @staticmethod
    def _name(table: str) -> str:
        return ".".join(iceberg_identifier(table))

    def _event(self, state: RunState, dataset: str, time: datetime, inputs: list[Any], outputs: list[Any]) -> RunEvent:
        run_id = str(uuid5(NAMESPACE_URL, f"forge:{self.run.id}/{dataset}"))
        tags = {"run": self.run.id, "commit": self.run.commit, "dirty": str(self.run.dirty).lower()}
        told = [
            facets.tags_run.TagsRunFacetFields(f"forge.{key}", value, "FORGE") for key, value in tags.items() if value
        ]
        run = JobRun(run_id, {"tags": facets.tags_run.TagsRunFacet(told, **_OWN)})
        job = Job(self._namespace, dataset, self._job(self.compiled.steps[dataset]))
        return RunEvent(
            eventType=state, eventTime=time.isoformat(), run=run, job=job, inputs=inputs, outputs=outputs, **_OWN
        )

    def _job(self, step: Step) -> dict[str, Any]:
        """A lookup table's file is data, and may be marked."""
        described: dict[str, Any] = {
            "jobType": facets.job_type_job.JobTypeJobFacet("BATCH", "FORGE", step.kind.upper(), **_OWN)
        }
        if step.kind not in ("lookup", "source"):
            folder = self.compiled.folder
            code = read_text(folder, step.location.file) if (folder / step.location.file).is_file() else ""
            language = _LANGUAGES.get(step.kind, "yaml")
            described["sourceCode"] = facets.source_code_job.SourceCodeJobFacet(language, code, **_OWN)
            if step.kind == "sql":
                described["sql"] = facets.sql_job.SQLJobFacet(code, "duckdb", **_OWN)
        if step.description:
            described["documentation"] = facets.documentation_job.DocumentationJobFacet(step.description, **_OWN)
        return described

    def _inputs(self, dataset: str, head: Head) -> list[InputDataset]:
        step = self.compiled.steps[dataset]
        if isinstance(step.recipe, SourceRecipe) or step.kind == "lookup":
            return [InputDataset("file", self._files(dataset))]
        tables = self.compiled.steps[step.helper].inputs if step.helper else step.inputs
        return [
            InputDataset(self._namespace, self._name(table), facets=self._described(table, head))
            for table in tables
            if not is_private(table)
        ]

    def _files(self, dataset: str) -> str:
        step = self.compiled.steps[dataset]
        return (
            self.root / (step.recipe.source.path if isinstance(step.recipe, SourceRecipe) else step.location.file)
        ).as_posix()

    def _described(self, table: str, head: Head | None) -> dict[str, Any]:
        state = head.states.get(table) if head else None
        columns = state.columns if state else self.compiled.schemas[table].columns
        fields = [facets.schema_dataset.SchemaDatasetFacetFields(name, type_) for name, type_ in columns.items()]
        described: dict[str, Any] = {"schema": facets.schema_dataset.SchemaDatasetFacet(fields, **_OWN)}
        if state:
            described["version"] = facets.dataset_version_dataset.DatasetVersionDatasetFacet(state.version, **_OWN)
        tags = [
            facets.tags_dataset.TagsDatasetFacetFields(marking, "true", "FORGE", name)
            for name in columns
            for marking in sorted(self.compiled.lineage.markings.of_column(table, name))
        ]
        return described | ({"tags": facets.tags_dataset.TagsDatasetFacet(tags, **_OWN)} if tags else {})

    def _column_lineage(self, table: str) -> Any:
        kinds, inputs = facets.column_lineage_dataset, self.compiled.lineage.graph.inputs_of
        columns = (column.name for column in self.compiled.lineage.graph.columns(table))
        fields = {name: kinds.Fields(self._fields(table, inputs(table, name))) for name in columns}
        return kinds.ColumnLineageDatasetFacet(fields, self._fields(table, inputs(table, ROWS)), **_OWN)

    def _fields(self, dataset: str, edges: Iterable[Edge]) -> list[Any]:
        kinds = facets.column_lineage_dataset
        by_column: dict[Column, list[Any]] = {}
        for edge in sorted(edges):
            type_ = "DIRECT" if edge.way == "value" else "INDIRECT"
            way = kinds.Transformation(type_, _SUBTYPES.get(edge.way), None if edge.sure else "may depend on")
            by_column.setdefault(edge.source, []).append(way)
        return [
            kinds.InputField("file", self._files(dataset), name, ways)
            if table == f"raw.{dataset}"
            else kinds.InputField(self._namespace, self._name(table), name, ways)
            for (table, name), ways in by_column.items()
        ]

    def _assertions(self, entry: Entry) -> Any:
        kinds, declared = facets.data_quality_assertions_dataset, self.compiled.steps[entry.dataset].expectations
        columns = {each.node.name: each.columns[0] for each in declared if len(each.columns) == 1}
        says = {each.node.name: f"Expects {each.requirement}." for each in declared}
        assertions = [
            kinds.Assertion(
                check.name,
                check.passed,
                columns.get(check.name),
                severity="error" if check.severity == "abort" else "warn",
                description=check.detail or says.get(check.name),
            )
            for check in entry.checks
        ]
        return kinds.DataQualityAssertionsDatasetFacet(assertions, **_OWN)
