"""Describes a build as OpenLineage events. Each dataset is one job, and each build of it is one run of that job."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path, PurePath
from typing import Any
from uuid import NAMESPACE_URL, uuid5

from openlineage.client import event_v2, facet_v2
from openlineage.client.event_v2 import InputDataset, Job, OutputDataset, RunEvent, RunState

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.config.text import read_text
from forge_dagster.core.table_names import Namespace, iceberg_identifier, is_private
from forge_dagster.core.tables import TableState
from forge_dagster.ingest.recipes import LookupRecipe, SourceRecipe
from forge_dagster.pipeline.dataset_spec import DatasetSpec
from forge_dagster.pipeline.recipe import SqlRecipe
from forge_dagster.pipeline.step import Step, Transform
from forge_dagster.sql.column_lineage.edges import ROWS, Column, Edge
from forge_dagster.store.ledger.ledger import Head
from forge_dagster.store.records import Entry, Run, now
from forge_dagster.version import __version__

PRODUCER = f"pkg:pypi/forge-dagster@{__version__}"
#: OpenLineage's name for each way in which a column affects another without its values flowing into it.
_INDIRECT_SUBTYPES = {"filter": "FILTER", "join": "JOIN", "group": "GROUP_BY", "order": "SORT", "identity": "JOIN"}


@dataclass(frozen=True)
class EventFactory:
    """Makes the events of one build."""

    root: Path
    compiled: CompiledProject
    run: Run

    def start(self, dataset: str, head: Head) -> RunEvent:
        output = OutputDataset(self._namespace, _dataset_name(dataset))
        return self._event(RunState.START, dataset, now(), self._inputs(dataset, head), [output])

    def abort(self, dataset: str) -> RunEvent:
        return self._event(RunState.ABORT, dataset, now(), [], [])

    def end(self, entry: Entry, head: Head) -> RunEvent:
        """Return the COMPLETE or FAIL event for a ledger entry."""
        dataset = entry.dataset
        inputs = self._inputs(dataset, head)
        if entry.status not in ("failed", "blocked"):
            output = self._output(entry, head.states[dataset])
            return self._event(RunState.COMPLETE, dataset, entry.finished_at, inputs, [output])
        event = self._event(RunState.FAIL, dataset, entry.finished_at, inputs, [self._output(entry, None)])
        message = entry.error or entry.reason
        error = facet_v2.error_message_run.ErrorMessageRunFacet(message, "python", producer=PRODUCER)
        event.run.facets = {**(event.run.facets or {}), "errorMessage": error}
        return event

    @property
    def _namespace(self) -> str:
        return os.environ.get("OPENLINEAGE_NAMESPACE") or self.compiled.name or "forge"

    def _event(self, state: RunState, dataset: str, time: datetime, inputs: list[Any], outputs: list[Any]) -> RunEvent:
        return RunEvent(
            eventType=state,
            eventTime=time.isoformat(),
            run=self._job_run(dataset),
            job=Job(self._namespace, dataset, self._job_facets(self.compiled.steps[dataset])),
            inputs=inputs,
            outputs=outputs,
            producer=PRODUCER,
        )

    def _job_run(self, dataset: str) -> event_v2.Run:
        """Return the run of a dataset's job. Its id is derived from the build's, so all of its events agree."""
        run_id = str(uuid5(NAMESPACE_URL, f"forge:{self.run.id}/{dataset}"))
        values = {"forge.run": self.run.id, "forge.commit": self.run.commit, "forge.dirty": str(self.run.dirty).lower()}
        tags = [facet_v2.tags_run.TagsRunFacetFields(key, value, "FORGE") for key, value in values.items() if value]
        return event_v2.Run(run_id, {"tags": facet_v2.tags_run.TagsRunFacet(tags, producer=PRODUCER)})

    def _job_facets(self, step: Step) -> dict[str, Any]:
        job_type = facet_v2.job_type_job.JobTypeJobFacet("BATCH", "FORGE", step.kind.upper(), producer=PRODUCER)
        facets: dict[str, Any] = {"jobType": job_type}
        # Sources and lookup tables have no code. A lookup table's file is data, which may be marked.
        if self._data_path(step) is None:
            folder, file = self.compiled.folder, step.location.file
            code = read_text(folder, file) if (folder / file).is_file() else ""
            language = _language(step)
            facets["sourceCode"] = facet_v2.source_code_job.SourceCodeJobFacet(language, code, producer=PRODUCER)
            if language == "sql":
                facets["sql"] = facet_v2.sql_job.SQLJobFacet(code, "duckdb", producer=PRODUCER)
        if step.description:
            documentation = facet_v2.documentation_job.DocumentationJobFacet(step.description, producer=PRODUCER)
            facets["documentation"] = documentation
        return facets

    def _data_path(self, step: Step) -> str | None:
        """Return the path of the files that a source or lookup table reads, and None for any other step."""
        match step.recipe:
            case SourceRecipe(source=source):
                if "://" in source.path:
                    return source.path
                if (landing := self.compiled.config.landing) and not PurePath(source.path).is_absolute():
                    return f"{landing}/{source.path}"
                return (self.root / source.path).as_posix()
            case LookupRecipe():
                return (self.root / step.location.file).as_posix()
        return None

    def _inputs(self, dataset: str, head: Head) -> list[InputDataset]:
        step = self.compiled.steps[dataset]
        if path := self._data_path(step):
            # OpenLineage names a file in a bucket by the namespace s3://bucket and its key.
            if remote := re.fullmatch(r"(\w+://[^/]+)/(.*)", path):
                return [InputDataset(remote[1], remote[2])]
            return [InputDataset("file", path)]
        # An object type reads its datasets in its helper step.
        tables = self.compiled.steps[step.helper].inputs if step.helper else step.inputs
        inputs = []
        for table in tables:
            if not is_private(table):
                facets = self._dataset_facets(table, head.states.get(table))
                inputs.append(InputDataset(self._namespace, _dataset_name(table), facets=facets))
        return inputs

    def _output(self, entry: Entry, state: TableState | None) -> OutputDataset:
        """Return the dataset that an entry is about. `state` is None if the build published none."""
        facets = self._dataset_facets(entry.dataset, state)
        facets["columnLineage"] = self._column_lineage_facet(entry.dataset)
        if entry.checks:
            facets["dataQualityAssertions"] = self._assertions_facet(entry)
        output = OutputDataset(self._namespace, _dataset_name(entry.dataset), facets=facets)
        if state and not state.view:
            counts = state.rows, sum(file.size for file in state.files), len(state.files)
            metrics = facet_v2.data_quality_metrics_dataset.DataQualityMetricsDatasetFacet
            statistics = facet_v2.output_statistics_output_dataset.OutputStatisticsOutputDatasetFacet
            facets["dataQualityMetrics"] = metrics({}, *counts, producer=PRODUCER)
            output.outputFacets = {"outputStatistics": statistics(*counts, producer=PRODUCER)}
        return output

    def _dataset_facets(self, table: str, state: TableState | None) -> dict[str, Any]:
        """Return a table's schema, version and markings. Without a state, the schema is the inferred one."""
        columns = state.columns if state else self.compiled.schemas[table].columns
        spec = self.compiled.steps[table].spec if table in self.compiled.steps else DatasetSpec()
        fields = [
            facet_v2.schema_dataset.SchemaDatasetFacetFields(name, type_, spec.description_of(name))
            for name, type_ in columns.items()
        ]
        facets: dict[str, Any] = {"schema": facet_v2.schema_dataset.SchemaDatasetFacet(fields, producer=PRODUCER)}
        if state:
            version = facet_v2.dataset_version_dataset.DatasetVersionDatasetFacet(state.version, producer=PRODUCER)
            facets["version"] = version
        tags = [
            facet_v2.tags_dataset.TagsDatasetFacetFields(marking, "true", "FORGE", name)
            for name in columns
            for marking in sorted(self.compiled.lineage.markings.of_column(table, name))
        ]
        tags += [facet_v2.tags_dataset.TagsDatasetFacetFields(tag, "true", "FORGE") for tag in spec.tags]
        if tags:
            facets["tags"] = facet_v2.tags_dataset.TagsDatasetFacet(tags, producer=PRODUCER)
        return facets

    def _column_lineage_facet(self, table: str) -> Any:
        lineage, graph = facet_v2.column_lineage_dataset, self.compiled.lineage.graph
        by_column = {
            column.name: lineage.Fields(self._input_fields(table, graph.inputs_of(table, column.name)))
            for column in graph.columns(table)
        }
        of_all_rows = self._input_fields(table, graph.inputs_of(table, ROWS))
        return lineage.ColumnLineageDatasetFacet(by_column, of_all_rows, producer=PRODUCER)

    def _input_fields(self, dataset: str, edges: Iterable[Edge]) -> list[Any]:
        """Return one input field for each column that these edges come from. A source's come from its files."""
        lineage = facet_v2.column_lineage_dataset
        transformations: dict[Column, list[Any]] = defaultdict(list)
        for edge in sorted(edges):
            type_ = "DIRECT" if edge.way == "value" else "INDIRECT"
            subtype = _INDIRECT_SUBTYPES.get(edge.way)
            description = None if edge.sure else "may depend on"
            transformations[edge.source].append(lineage.Transformation(type_, subtype, description))

        path = self._data_path(self.compiled.steps[dataset])
        fields = []
        for (table, name), ways in transformations.items():
            if path and table == Namespace.RAW.table(dataset):
                fields.append(lineage.InputField("file", path, name, ways))
            else:
                fields.append(lineage.InputField(self._namespace, _dataset_name(table), name, ways))
        return fields

    def _assertions_facet(self, entry: Entry) -> Any:
        quality = facet_v2.data_quality_assertions_dataset
        columns, requirements = {}, {}
        for expectation in self.compiled.steps[entry.dataset].expectations:
            requirements[expectation.node.name] = f"Expects {expectation.requirement}."
            if len(expectation.columns) == 1:
                columns[expectation.node.name] = expectation.columns[0]
        assertions = [
            quality.Assertion(
                check.name,
                check.passed,
                columns.get(check.name),
                severity="error" if check.severity == "abort" else "warn",
                description=check.detail or requirements.get(check.name),
            )
            for check in entry.checks
        ]
        return quality.DataQualityAssertionsDatasetFacet(assertions, producer=PRODUCER)


def _dataset_name(table: str) -> str:
    """Return a table's name in events, which is its name in the Iceberg catalog."""
    return ".".join(iceberg_identifier(table))


def _language(step: Step) -> str:
    """Return the language of the file that declares a step."""
    if not isinstance(step, Transform):
        return "yaml"
    return "sql" if isinstance(step.recipe, SqlRecipe) else "python"
