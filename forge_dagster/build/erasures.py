"""Finishes the erasures that were interrupted. Every command that writes to the store does so first."""

from collections.abc import Callable

from forge_dagster.build.workspace import Workspace
from forge_dagster.store.records import PRODUCTION


def finish_erasures(workspace: Workspace, progress: Callable[[str], None]) -> None:
    """The caller must hold no lock, since this takes those of all branches."""
    if not workspace.store.erasures.has_unfinished():
        return
    # A build with nothing to do imports none of this.
    from forge_dagster.erasure.run import Cleaning, finish, whole_store
    from forge_dagster.erasure.targets import Targets
    from forge_dagster.sql.engine import Engine
    from forge_dagster.store.history import History

    production = workspace.on_branch(PRODUCTION)
    store = production.store
    with whole_store(store, progress) as branches:
        for erasure in store.erasures.all():
            if erasure.stage != "finished":
                progress(f"finishing erasure {erasure.id}")
            if erasure.stage == "begun":
                compiled, history = production.compile(), History(store)
                with Engine(store.warehouse, compiled.engine_options, spill=store.scratch_folder) as engine:
                    targets = Targets.recover(engine, history, erasure.id)
                    Cleaning(engine, history, targets, compiled.steps, erasure.erased_at).commit(erasure)
            if erasure.stage != "finished":
                finish(store, branches, erasure.id)
