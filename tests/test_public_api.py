"""The names that `forge_dagster` exports, and the signatures of `Project`."""

import inspect
import subprocess
import sys
from dataclasses import is_dataclass
from typing import get_args, get_type_hints

import forge_dagster
from forge_dagster import Project, results

#: The methods that take no role. Any other public method reads rows or decides, and must take one.
WITHOUT_ROLE = {
    # They show only names and code, which are masked for nobody.
    *("open", "check", "status", "lineage", "impact", "releases", "branches"),
    # They run the project's code, and their reports are masked for everybody.
    *("test", "build", "fetch", "expect", "verify", "diff"),
    # They need the rights of review, or access to the store itself.
    *("approve", "merge", "release", "rollback", "delete_branch", "maintain", "backup", "move_store"),
    *("catalog", "tables"),
}


def functions_of(cls):
    members = inspect.getmembers(cls, lambda member: inspect.isroutine(member) or isinstance(member, property))
    return {name: getattr(member, "fget", member) for name, member in members if name in vars(cls)}


def test_every_method_that_reads_or_decides_takes_a_role():
    public = {name: inspect.signature(method) for name, method in functions_of(Project).items() if name[0] != "_"}
    assert {name for name, signature in public.items() if "role" not in signature.parameters} == WITHOUT_ROLE
    for name in public.keys() - WITHOUT_ROLE:
        role = public[name].parameters["role"]
        assert (role.kind, role.default) == (inspect.Parameter.KEYWORD_ONLY, None), name


def test_every_class_that_project_returns_has_type_hints_and_is_exported():
    hints = {name: get_type_hints(function) for name, function in functions_of(Project).items()}
    assert [hints[name]["return"].__name__ for name in ("query", "catalog")] == ["Table", "Catalog"]
    waiting = [hint for name in hints if name[0] != "_" for hint in hints[name].values()]
    returned = set()
    while waiting:
        hint = waiting.pop()
        waiting += hint if isinstance(hint, list) else get_args(hint)
        if is_dataclass(hint) and hint not in returned:
            returned.add(hint)
            waiting += get_type_hints(hint).values()
    for cls in returned:
        assert getattr(forge_dagster, cls.__name__) is cls
        assert all(get_type_hints(function) is not None for function in functions_of(cls).values())
    assert {cls.__name__ for cls in returned} >= set(results.__all__)


def test_every_exported_name_exists():
    assert all(hasattr(forge_dagster, name) for name in forge_dagster.__all__)
    assert set(forge_dagster.__all__) <= set(dir(forge_dagster))
    assert not hasattr(forge_dagster, "Workspace")


def test_importing_the_result_classes_loads_no_heavy_library():
    script = (
        "import sys; from forge_dagster import Project; print('forge_dagster.results' in sys.modules); "
        "from forge_dagster import DiffReport; print({'duckdb', 'pyarrow', 'pyiceberg', 'dagster'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["False", "set()"]
