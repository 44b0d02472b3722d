"""The calls into Great Expectations, which is imported on first use and with its telemetry off."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from decimal import Decimal
from typing import Any

from forge_dagster.core.errors import ErrorCode, ForgeError, InvalidError
from forge_dagster.core.wording import suggest


@contextmanager
def _great_expectations() -> Iterator[Any]:
    """Provide the library, and keep it from logging, warning or printing to standard output meanwhile."""
    os.environ["GX_ANALYTICS_ENABLED"] = "false"
    logging.getLogger("great_expectations").setLevel(logging.CRITICAL)
    with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        # It imports PySpark if that is installed, which ends a program whose main module has no file, with status 0.
        main = vars(sys.modules["__main__"])
        lacks_file = "__file__" not in main
        main.setdefault("__file__", None)
        try:
            import great_expectations
        finally:
            if lacks_file:
                del main["__file__"]

        yield great_expectations


def expectation_classes() -> dict[str, Any]:
    """Return each class of the installed release by its type, such as expect_column_to_exist."""
    with _great_expectations() as gx:
        classes = (getattr(gx.expectations, name) for name in dir(gx.expectations) if name.startswith("Expect"))
        return {class_.expectation_type: class_ for class_ in classes if getattr(class_, "expectation_type", None)}


def create_expectation(type_: str, arguments: Mapping[str, Any]) -> Any:
    """Return the expectation with these arguments. Raise if Great Expectations does not accept them."""
    known = expectation_classes()
    if type_ not in known:
        message = f'Great Expectations has no "{type_}".'
        raise InvalidError(message, hint=suggest(type_, known), code=ErrorCode.UNKNOWN_NAME, fields={"type": type_})
    accepted = known[type_].__fields__
    for name, value in arguments.items():
        if isinstance(value, dict) and "$PARAMETER" in value:
            raise InvalidError(f"{name} cannot be a suite parameter.", hint="Write $NAME, from parameters.yaml.")
        if name not in accepted:
            message, hint = f'{type_} takes no "{name}".', suggest(name, accepted)
            raise InvalidError(
                message, hint=hint, code=ErrorCode.UNKNOWN_NAME, fields={"type": type_, "argument": name}
            )
    try:
        with _great_expectations():
            converted = {
                name: _without_decimals(value, keep_digits=name == "row_condition") for name, value in arguments.items()
            }
            return known[type_](**converted)
    except Exception as error:
        refusal = InvalidError(f"{type_} refuses its arguments: {' '.join(str(error).split())}.")
        refusal.redacted = f"{type_} refuses its arguments."
        raise refusal from None


def run(expectation: Any, columns: Mapping[str, Any]) -> tuple[bool, dict[str, Any]]:
    """Return whether the expectation holds for a data frame of these columns, and the details of its result."""
    import pandas as pd

    with _great_expectations() as gx:
        context = gx.get_context(mode="ephemeral")
        asset = context.data_sources.add_pandas("forge").add_dataframe_asset("rows")
        batch = asset.add_batch_definition_whole_dataframe("all").get_batch({"dataframe": pd.DataFrame(columns)})
        try:
            # It draws progress bars here whatever the context's settings say.
            with redirect_stderr(io.StringIO()):
                outcome = batch.validate(expectation, result_format="SUMMARY")
        except Exception as error:
            raise _library_error(str(error)) from None
    # It reports most of its own errors as a plain failure, with either one note or one for each metric.
    info = outcome.exception_info or {}
    notes = [info] if "raised_exception" in info else info.values()
    for note in notes:
        if note["raised_exception"]:
            raise _library_error(note["exception_message"])
    return bool(outcome.success), outcome.result


def _library_error(message: str) -> ForgeError:
    """Return an error of Great Expectations, whose message may quote values from the data."""
    error = ForgeError(f"Great Expectations failed: {message}")
    error.redacted = "Great Expectations failed."
    return error


def _without_decimals(value: Any, keep_digits: bool) -> Any:
    """Turn decimals into floats. With `keep_digits`, a decimal that would lose some becomes text instead."""
    if isinstance(value, list):
        return [_without_decimals(item, keep_digits) for item in value]
    if isinstance(value, dict):
        return {key: _without_decimals(item, keep_digits) for key, item in value.items()}
    if not isinstance(value, Decimal):
        return value
    return str(value) if keep_digits and Decimal(repr(float(value))) != value else float(value)
