"""Finds the Git commits that a review looks at, and makes the temporary ones that it builds.

A temporary commit is on no branch, and making one changes neither the index nor the working tree.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from forge_dagster.build.code_version import landing_files
from forge_dagster.build.git import DETACHED, branch_tip, commit_of, contains, current_branch, git, run, try_git
from forge_dagster.core.errors import ErrorCode, ForgeError, InvalidError
from forge_dagster.core.project_files import CONFIG_FILE, is_code, is_hidden
from forge_dagster.core.wording import format_list, suggest

#: Git needs an identity for a temporary commit, and the user may not have set one.
_PLACEHOLDER_IDENTITY = {
    f"GIT_{role}_{part}": "forge" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")
}
#: With these, Git's diff commands list the paths of changed files within the project, separated by NUL.
_LIST_PATHS = ("--name-only", "--no-renames", "--relative", "-z")


def require_commit(root: Path, name: str) -> str:
    """Return the commit that a user means by a name, or raise an error that says why there is none."""
    if commit := commit_of(root, name):
        return commit
    if current_branch(root) is None:
        hint = "Run git init, and commit it."
        raise InvalidError("The project is not in a Git repository.", hint=hint, code=ErrorCode.GIT_FAILED)
    if name == DETACHED:
        hint = "Commit the project first."
        raise InvalidError("The repository has no commit yet.", hint=hint, code=ErrorCode.GIT_FAILED)
    branches = git(root, "for-each-ref", "--format=%(refname:short)", "refs/heads").split()
    raise InvalidError(
        f'Git has no branch or commit "{name}".',
        hint=suggest(name, branches),
        code=ErrorCode.UNKNOWN_NAME,
        fields={"name": name},
    )


def require_mainline(root: Path, mainline: str) -> str:
    """Return the mainline's last commit, or raise if Git has no such branch."""
    if commit := branch_tip(root, mainline):
        return commit
    require_commit(root, DETACHED)
    raise InvalidError(
        f"The mainline is {mainline}, but Git has no such branch.",
        hint=f"Fetch it, or name the right branch in {CONFIG_FILE}, as in mainline: develop.",
        code=ErrorCode.UNKNOWN_NAME,
        fields={"name": mainline},
    )


def uncommitted_files(root: Path) -> list[str]:
    """Return the project's changed files and its new code files. Landing files do not count."""
    changed = _git_paths(root, "--no-optional-locks", "diff", *_LIST_PATHS, "HEAD", "--")
    untracked = _git_paths(root, "ls-files", "--others", "--exclude-standard", "-z")
    landing = set(landing_files(root)) if changed else set()
    return [path for path in (*changed, *filter(_is_project_code, untracked)) if root / path not in landing]


def _is_project_code(path: str) -> bool:
    return is_code(path) and not any(is_hidden(part) or part == "site-packages" for part in Path(path).parts)


def changed_files(root: Path, base: str, commit: str) -> list[str]:
    """Return the files in the project's folder that differ between two commits."""
    return _git_paths(root, "diff-tree", "-r", *_LIST_PATHS, base, commit, "--")


def commit_with_files(root: Path, commit: str, paths: list[str]) -> str:
    """Return a temporary commit on top of `commit` in which these files are as in the working tree."""
    with TemporaryDirectory(prefix="forge-") as scratch:
        index = {"GIT_INDEX_FILE": f"{scratch}/index"}
        git(root, "read-tree", commit, env=index)
        git(root, "update-index", "--add", "--remove", "--replace", "-z", "--stdin", text="\0".join(paths), env=index)
        return _temporary_commit(root, git(root, "write-tree", env=index), commit)


def trial_merge(root: Path, base: str, commit: str) -> str:
    """Return a commit with the files that merging `commit` into `base` would give.

    A diff of the branch as it is would seem to undo whatever `base` has gained since the branch began.
    """
    if contains(root, commit, base):
        return commit
    return _temporary_commit(root, merged_tree(root, base, commit), commit)


def merged_tree(root: Path, base: str, commit: str) -> str:
    """Return the id of the Git tree that merging two commits gives. Raises if they conflict."""
    if contains(root, commit, base):
        return git(root, "rev-parse", f"{commit}^{{tree}}")
    result = run(root, "merge-tree", "--write-tree", "--name-only", "--no-messages", "-z", base, commit)
    tree, *conflicts = result.stdout.rstrip("\0").split("\0")
    if not result.returncode:
        return tree
    hint = "Merge the mainline into the branch first."
    if conflicts:
        message = f"The change conflicts with commit {base[:8]} in {format_list(conflicts)}."
    else:
        message = f"Git cannot merge the change with {base[:8]}. That takes a shared history and Git 2.38."
        if try_git(root, "rev-parse", "--is-shallow-repository") == "true":
            hint = "Run git fetch --unshallow."
    raise ForgeError(message, hint=hint, code=ErrorCode.GIT_FAILED)


def _git_paths(root: Path, *arguments: str) -> list[str]:
    return [path for path in git(root, *arguments).split("\0") if path]


def _temporary_commit(root: Path, tree: str, parent: str) -> str:
    return git(root, "commit-tree", "--no-gpg-sign", "-p", parent, "-m", "For review", tree, env=_PLACEHOLDER_IDENTITY)
