"""Where a build's code comes from: the working tree, a commit, or the archive that a release has kept."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from forge_dagster.build.git import git
from forge_dagster.core.errors import Diagnostics, ErrorCode, ForgeError, InvalidError, Location
from forge_dagster.core.project_files import CONFIG_FILE, is_code
from forge_dagster.core.tables import new_id
from forge_dagster.ingest.landing.patterns import matching_files
from forge_dagster.store.records import Release
from forge_dagster.store.store import Store

#: The file mode by which Git marks a submodule.
_SUBMODULE = "160000"


@dataclass(frozen=True)
class CodeVersion:
    """A folder with one version of a project's files."""

    folder: Path
    #: None for the working tree.
    commit: str | None = None
    dirty: bool = False
    #: Set only for the code that production runs.
    release: int | None = None


def unpack_release(store: Store, release: Release) -> CodeVersion:
    """Return a release's code from the store's archive. This needs no Git, so production outlives the repository."""
    folder = store.cache_folder / "code" / release.archive[:20]
    if not (folder / CONFIG_FILE).is_file():
        from zipfile import BadZipFile

        draft = folder.with_name(new_id())
        try:
            shutil.unpack_archive(store.fetch_raw_file(release.archive), draft, "zip")
        except (OSError, BadZipFile) as error:
            message = f"The code of release {release.id} cannot be unpacked: {error}."
            raise ForgeError(
                message, hint="Check the disk, or restore .forge/ from a backup.", code=ErrorCode.DAMAGED_STORE
            ) from None
        if not (folder / CONFIG_FILE).is_file():
            shutil.rmtree(folder, ignore_errors=True)
        # Another process may have been first.
        with suppress(OSError):
            draft.rename(folder)
        shutil.rmtree(draft, ignore_errors=True)
    return CodeVersion(folder, release.commit, release=release.restores or release.id)


def archive_code(store: Store, code: CodeVersion) -> str:
    """Add a zip file of the code to the store, and return the digest under which it is kept."""
    with TemporaryDirectory(prefix="forge-") as scratch:
        return store.add_raw_bytes(Path(shutil.make_archive(f"{scratch}/code", "zip", code.folder)).read_bytes())


@contextmanager
def check_out(root: Path, commit: str) -> Iterator[CodeVersion]:
    """Copy the project as a commit has it to a temporary folder, without landing files.

    Git's own index and the working tree are not touched.
    """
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
            mode_and_id, _, path = line.partition("\t")
            _require_in_commit(tree, path, is_submodule=mode_and_id.startswith(_SUBMODULE))
        for file in landing_files(tree):
            file.unlink(missing_ok=True)
        yield CodeVersion(shutil.copytree(tree, scratch / "code"), commit)


def _require_in_commit(tree: Path, path: str, is_submodule: bool) -> None:
    """Raise for code that a commit only points to, since nobody has reviewed its content.

    A symbolic link within the project is fine, and becomes a copy. Other links that are not code are dropped.
    """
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
        cause = "is a submodule" if is_submodule else "links to nothing in the project"
        message = f"This {cause}, so no commit fixes it."
        raise InvalidError(message, Location(path), "Put the files in the project, or install them as a package.")


def landing_files(tree: Path) -> list[Path]:
    """Return the landing files that lie inside a project's folder."""
    from forge_dagster.build.declarations import read_config

    config = read_config(tree, Diagnostics())
    if config is None:
        return []
    paths = (path for source in config.sources.values() for path in matching_files(tree, source.path))
    return [tree / path for path in paths if (tree / path).resolve().is_relative_to(tree) and not is_code(path)]
