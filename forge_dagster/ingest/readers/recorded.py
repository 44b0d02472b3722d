"""Reads a delivery again as it was first read, by what was recorded with it then."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from forge_dagster.config.read_settings import ReadSettings

#: The key under which a reading notes the version of the rules that made it. The first release noted none.
RULES = "rules"
CURRENT_RULES = 2
#: The key under which it notes the currency of each column whose amounts have one.
CURRENCIES = "currencies"

#: The settings that decide which cells a file has. If one changes, its table may lie elsewhere.
_CELL_SETTINGS = ("delimiter", "sheet")


class Layout(NamedTuple):
    settings: ReadSettings
    #: The recorded header, if it is not known whether the settings are still those under which it was found.
    earlier_header_line: int | None = None


def recorded_layout(settings: ReadSettings, recorded: Mapping[str, Any] | None) -> Layout:
    """Fill the unset layout settings with those that were detected when the file was first read.

    A reading holds only what was not set. So a setting that it lacks may be the same as then, or may have changed.
    """
    if recorded is None:
        return Layout(settings)
    given = {name: value for name in (*_CELL_SETTINGS, "header_line") if (value := getattr(settings, name))}
    had_header = "data_line" not in recorded and ("header_line" in recorded or settings.header)
    has_changed = any(recorded.get(name, value) != value for name, value in given.items())
    has_changed = has_changed or had_header != settings.header

    names = ["encoding"]
    if not has_changed and given.keys() <= recorded.keys():
        names += [*_CELL_SETTINGS, "header_line", "data_line", "skip_footer"]
    layout = {name: recorded[name] for name in names if name in recorded and getattr(settings, name) is None}
    if RULES not in recorded and not has_changed and settings.skip_footer is None:
        # The first release took every line below the header for a row.
        layout["skip_footer"] = 0
    return Layout(settings.model_copy(update=layout), None if has_changed else recorded.get("header_line"))
