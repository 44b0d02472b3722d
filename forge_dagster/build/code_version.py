"""Where a build's code comes from: the working tree, a commit, or the archive that a release has kept."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from forge_dagster.build.git import git
from forge_dagster.core.errors import Diagnostics, ForgeError, InvalidError, Location
from forge_dagster.core.project_files import CONFIG_FILE, is_code
from forge_dagster.core.tables import new_id
from forge_dagster.ingest.landing.zone import matching_files
from forge_dagster.store.records import Release
from forge_dagster.store.store import Store

_SUBMODULE = "160000"


@dataclass(frozen=True)
class CodeVersion:
    """A folder with a project's files. The working tree names no `commit`, and only production's a `release`."""

    folder: Path
    commit: str | None = None
    dirty: bool = False
    release: int | None = None


def unpack_release(store: Store, release: Release) -> CodeVersion:
    """It needs no Git, so production goes on whatever happens to the repository."""
    folder = store.cache_folder / "code" / release.archive[:20]
    if not (folder / CONFIG_FILE).is_file():
        from zipfile import BadZipFile

        draft = folder.with_name(new_id())
        try:
            shutil.unpack_archive(store.fetch_raw_file(release.archive), draft, "zip")
        except (OSError, BadZipFile) as error:
            message = f"The code of release {release.id} cannot be unpacked: {error}."
            raise ForgeError(message, hint="Check the disk, or restore .forge/ from a backup.") from None
        if not (folder / CONFIG_FILE).is_file():
            shutil.rmtree(folder, ignore_errors=True)
        # Another process may have been first.
        with suppress(OSError):
            draft.rename(folder)
        shutil.rmtree(draft, ignore_errors=True)
    return CodeVersion(folder, release.commit, release=release.restores or release.id)


def archive_code(store: Store, code: CodeVersion) -> str:
    """Keep the files in the store, under the digest that this returns."""
    with TemporaryDirectory(prefix="forge-") as scratch:
        return store.add_raw_bytes(Path(shutil.make_archive(f"{scratch}/code", "zip", code.folder)).read_bytes())


@contextmanager
def check_out(root: Path, commit: str) -> Iterator[CodeVersion]:
    """The project's folder as a commit has it, without its landing files. Git's index and working tree stay."""
    with TemporaryDirectory(prefix="forge-") as name:
        scratch = Path(name).resolve()
        index = {"GIT_INDEX_FILE": str(scratch / "index")}
        git(root, "read-tree", commit, env=index)
        git(root, "checkout-index", "--all", f"--prefix={scratch}/tree/", env=index)
        tree = scratch / "tree" / git(root, "rev-parse", "--show-prefix")
        if not (tree / CONFIG_FILE).is_file():
            raise InvalidError(
                f"Commit {commit[:8]} has no {CONFIG_FILE} in this folder.", hint="Commit the project first."
            )
        for line in git(root, "ls-files", "--stage", "-z", env=index).split("\0"):
            about, _, path = line.partition("\t")
            _validate(tree, path, about.startswith(_SUBMODULE))
        for file in landing_files(tree):
            file.unlink(missing_ok=True)
        yield CodeVersion(shutil.copytree(tree, scratch / "code"), commit)


def _validate(tree: Path, path: str, is_submodule: bool) -> None:
    """What is not in the commit was not reviewed. Links within the project become copies."""
    file = tree / path
    if file.is_symlink():
        with suppress(OSError, RuntimeError):
            target = file.resolve(strict=True)
            if target.is_relative_to(tree) and target not in file.parents:
                return
        file.unlink()
    elif not is_submodule:
        return
    if is_code(path):
        message = (
            f"This {'is a submodule' if is_submodule else 'links to nothing in the project'}, so no commit fixes it."
        )
        raise InvalidError(message, Location(path), "Put the files in the project, or install them as a package.")


def landing_files(tree: Path) -> list[Path]:
    """Those inside a project's folder."""
    from forge_dagster.build.declarations import read_config

    config = read_config(tree, Diagnostics())
    paths = (
        path for source in (config.sources.values() if config else ()) for path in matching_files(tree, source.path)
    )
    return [tree / path for path in paths if (tree / path).resolve().is_relative_to(tree) and not is_code(path)]
