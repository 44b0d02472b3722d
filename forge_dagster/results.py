"""The classes that `Project` returns, and those of their parts. `forge_dagster` exports each of them.

They are frozen dataclasses, defined beside the code that fills them. None of their modules imports DuckDB, pyarrow or
pyiceberg, so a program may import them without slowing down a build that has nothing to do.
"""

from forge_dagster.build.reports import BuildReport, CheckReport, DatasetReport, DatasetStatus, FetchReport, SourceFetch
from forge_dagster.lineage.results import ColumnLineage, Impact
from forge_dagster.release.report import (
    CheckSummary,
    ColumnDiff,
    DatasetDiff,
    DatasetFailure,
    DiffReport,
    ExpectationDiff,
    ObjectEffects,
    SettingChange,
    ValueChange,
)
from forge_dagster.release.results import Approval, BranchRow, Merge, ReleaseReport, ReleaseRow, RollbackReport
from forge_dagster.services.results import (
    ActionReport,
    DatasetVerification,
    ErasedTable,
    ErasureReport,
    MaintenanceReport,
    MatchEvaluation,
    MatchExplanation,
    ObjectReport,
    TableAddress,
    TableSize,
    TablesReport,
    ThresholdQuality,
    TraceReport,
    TrainingReport,
    VerifyReport,
)
from forge_dagster.store.backup import BackupReport
from forge_dagster.store.integrity import BadFile
from forge_dagster.store.move import MoveReport
from forge_dagster.transforms.unit_tests.results import TestReport, TestResult

__all__ = [
    "ActionReport",
    "Approval",
    "BackupReport",
    "BadFile",
    "BranchRow",
    "BuildReport",
    "CheckReport",
    "CheckSummary",
    "ColumnDiff",
    "ColumnLineage",
    "DatasetDiff",
    "DatasetFailure",
    "DatasetReport",
    "DatasetStatus",
    "DatasetVerification",
    "DiffReport",
    "ErasedTable",
    "ErasureReport",
    "ExpectationDiff",
    "FetchReport",
    "Impact",
    "MaintenanceReport",
    "MatchEvaluation",
    "MatchExplanation",
    "Merge",
    "MoveReport",
    "ObjectEffects",
    "ObjectReport",
    "ReleaseReport",
    "ReleaseRow",
    "RollbackReport",
    "SettingChange",
    "SourceFetch",
    "TableAddress",
    "TableSize",
    "TablesReport",
    "TestReport",
    "TestResult",
    "ThresholdQuality",
    "TraceReport",
    "TrainingReport",
    "ValueChange",
    "VerifyReport",
]
