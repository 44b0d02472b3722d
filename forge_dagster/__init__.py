"""FORGE: files in, checked Iceberg datasets and business objects out.

The names in `__all__` are the whole public Python interface. Start with `Project`. Each name is imported on first use,
because Dagster alone takes longer to import than a build with nothing to do takes to run.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from forge_dagster.version import __version__

if TYPE_CHECKING:
    from forge_dagster.core.check_codes import CheckCode
    from forge_dagster.core.errors import ErrorCode, ForgeError, Location, Problem
    from forge_dagster.core.reasons import Reason, ReasonCode
    from forge_dagster.dagster.component import ForgeProjectComponent
    from forge_dagster.dagster.definitions import load_definitions
    from forge_dagster.dagster.resource import ForgeResource
    from forge_dagster.project import Project
    from forge_dagster.results import (
        ActionReport,
        Approval,
        BackupReport,
        BadFile,
        BranchRow,
        BuildReport,
        CheckReport,
        CheckSummary,
        ColumnDiff,
        ColumnLineage,
        DatasetDiff,
        DatasetFailure,
        DatasetReport,
        DatasetStatus,
        DatasetVerification,
        DiffReport,
        ErasedTable,
        ErasureReport,
        ExpectationDiff,
        FetchReport,
        Impact,
        MaintenanceReport,
        MatchEvaluation,
        MatchExplanation,
        Merge,
        MoveReport,
        ObjectEffects,
        ObjectReport,
        ReleaseReport,
        ReleaseRow,
        RollbackReport,
        SettingChange,
        SourceFetch,
        TableAddress,
        TableSize,
        TablesReport,
        TestReport,
        TestResult,
        ThresholdQuality,
        TraceReport,
        TrainingReport,
        ValueChange,
        VerifyReport,
    )
    from forge_dagster.transforms.decorator import transform

__all__ = [
    "ActionReport",
    "Approval",
    "BackupReport",
    "BadFile",
    "BranchRow",
    "BuildReport",
    "CheckCode",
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
    "ErrorCode",
    "ExpectationDiff",
    "FetchReport",
    "ForgeError",
    "ForgeProjectComponent",
    "ForgeResource",
    "Impact",
    "Location",
    "MaintenanceReport",
    "MatchEvaluation",
    "MatchExplanation",
    "Merge",
    "MoveReport",
    "ObjectEffects",
    "ObjectReport",
    "Problem",
    "Project",
    "Reason",
    "ReasonCode",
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
    "__version__",
    "load_definitions",
    "transform",
]

#: The module of each public name. The names that are missing here are the classes of `results`.
_MODULES = {
    "CheckCode": "core.check_codes",
    "ErrorCode": "core.errors",
    "ForgeError": "core.errors",
    "Location": "core.errors",
    "Problem": "core.errors",
    "Reason": "core.reasons",
    "ReasonCode": "core.reasons",
    "ForgeProjectComponent": "dagster.component",
    "load_definitions": "dagster.definitions",
    "ForgeResource": "dagster.resource",
    "Project": "project",
    "transform": "transforms.decorator",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'results')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
