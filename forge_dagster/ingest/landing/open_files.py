"""Which files are open for writing, where the system tells: on Linux, for the processes that the user may see."""

import os
import stat
from contextlib import suppress
from pathlib import Path


def files_open_for_writing() -> set[str]:
    """Their real paths."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError), os.scandir(process / "fd") as descriptors:
            for each in descriptors:
                with suppress(OSError):
                    # The mode of the link is that in which the file was opened.
                    if each.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        found.add(str(Path(each).readlink()))
    return found
