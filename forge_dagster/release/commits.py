"""The commits that a review looks at, and those that it makes only to build them."""

from pathlib import Path
from tempfile import TemporaryDirectory

from forge_dagster.build.code_version import landing_files
from forge_dagster.build.git import DETACHED, ask, commit_of, contains, current_branch, git, run, tip
from forge_dagster.core.errors import ForgeError, InvalidError
from forge_dagster.core.project_files import CONFIG_FILE, is_code, is_hidden
from forge_dagster.core.wording import format_list, suggest

_NOBODY = {f"GIT_{who}_{what}": "forge" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}


def require_commit(root: Path, name: str) -> str:
    """The commit of a name that a user gave."""
    if commit := commit_of(root, name):
        return commit
    if current_branch(root) is None:
        raise InvalidError("The project is not in a Git repository.", hint="Run git init, and commit it.")
    if name == DETACHED:
        raise InvalidError("The repository has no commit yet.", hint="Commit the project first.")
    known = git(root, "for-each-ref", "--format=%(refname:short)", "refs/heads").split()
    raise InvalidError(f'Git has no branch or commit "{name}".', hint=suggest(name, known))


def require_mainline(root: Path, mainline: str) -> str:
    """The mainline's commit."""
    if commit := tip(root, mainline):
        return commit
    require_commit(root, DETACHED)
    hint = f"Fetch it, or name the right branch in {CONFIG_FILE}, as in mainline: develop."
    raise InvalidError(f"The mainline is {mainline}, but Git has no such branch.", hint=hint)


def _paths(root: Path, *arguments: str) -> list[str]:
    return [path for path in git(root, *arguments).split("\0") if path]


def uncommitted_files(root: Path) -> list[str]:
    """Changed files and new code. Landing files do not count."""
    changed = _paths(
        root, "--no-optional-locks", "diff", "--name-only", "--no-renames", "--relative", "-z", "HEAD", "--"
    )
    new = _paths(root, "ls-files", "--others", "--exclude-standard", "-z")
    new = [
        path
        for path in new
        if is_code(path) and not any(is_hidden(p) or p == "site-packages" for p in Path(path).parts)
    ]
    landing = set(landing_files(root)) if changed else set()
    return [path for path in (*changed, *new) if root / path not in landing]


def commit_with_files(root: Path, commit: str, paths: list[str]) -> str:
    """A commit on no branch that has these files as the working tree does."""
    with TemporaryDirectory(prefix="forge-") as scratch:
        index = {"GIT_INDEX_FILE": f"{scratch}/index"}
        git(root, "read-tree", commit, env=index)
        git(root, "update-index", "--add", "--remove", "--replace", "-z", "--stdin", text="\0".join(paths), env=index)
        return _commit(root, git(root, "write-tree", env=index), commit)


def _commit(root: Path, tree: str, parent: str) -> str:
    return git(root, "commit-tree", "--no-gpg-sign", "-p", parent, "-m", "For review", tree, env=_NOBODY)


def merged_tree(root: Path, base: str, commit: str) -> str:
    if contains(root, commit, base):
        return git(root, "rev-parse", f"{commit}^{{tree}}")
    done = run(root, "merge-tree", "--write-tree", "--name-only", "--no-messages", "-z", base, commit)
    tree, *conflicts = done.stdout.rstrip("\0").split("\0")
    if not done.returncode:
        return tree
    is_shallow = ask(root, "rev-parse", "--is-shallow-repository") == "true"
    hint = "Run git fetch --unshallow." if is_shallow and not conflicts else "Merge the mainline into the branch first."
    if conflicts:
        raise ForgeError(f"The change conflicts with commit {base[:8]} in {format_list(conflicts)}.", hint=hint)
    raise ForgeError(
        f"Git cannot merge the change with {base[:8]}. That takes a shared history and Git 2.38.", hint=hint
    )


def trial_merge(root: Path, base: str, commit: str) -> str:
    """The change as merging would leave it. A branch that is behind would else seem to undo what came since."""
    return commit if contains(root, commit, base) else _commit(root, merged_tree(root, base, commit), commit)


def changed_files(root: Path, base: str, commit: str) -> list[str]:
    """In the project's folder."""
    return _paths(root, "diff-tree", "-r", "--name-only", "--no-renames", "--relative", "-z", base, commit, "--")
