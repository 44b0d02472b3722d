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

from forge_dagster.core.errors import ForgeError, InvalidError
from forge_dagster.core.wording import suggest


@contextmanager
def _great_expectations() -> Iterator[Any]:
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
    """Each class of the installed release by its type, such as expect_column_to_exist."""
    with _great_expectations() as gx:
        classes = (getattr(gx.expectations, name) for name in dir(gx.expectations) if name.startswith("Expect"))
        return {kind.expectation_type: kind for kind in classes if getattr(kind, "expectation_type", None)}


def create_expectation(type_: str, arguments: Mapping[str, Any]) -> Any:
    """The expectation with these arguments. Raises if Great Expectations does not accept them."""
    known = expectation_classes()
    if type_ not in known:
        raise InvalidError(f'Great Expectations has no "{type_}".', hint=suggest(type_, known))
    accepted = known[type_].__fields__
    for name, value in arguments.items():
        if isinstance(value, dict) and "$PARAMETER" in value:
            raise InvalidError(f"{name} cannot be a suite parameter.", hint="Write $NAME, from parameters.yaml.")
        if name not in accepted:
            raise InvalidError(f'{type_} takes no "{name}".', hint=suggest(name, accepted))
    try:
        with _great_expectations():
            return known[type_](**{name: _plain(value, name == "row_condition") for name, value in arguments.items()})
    except Exception as error:
        refusal = InvalidError(f"{type_} refuses its arguments: {' '.join(str(error).split())}.")
        refusal.redacted = f"{type_} refuses its arguments."
        raise refusal from None


def run(expectation: Any, columns: Mapping[str, Any]) -> tuple[bool, dict[str, Any]]:
    """Whether the expectation holds for a data frame of these columns, and the details of its result."""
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
            raise _failure(str(error)) from None
    # It reports most of its own errors as a plain failure.
    info = outcome.exception_info or {}
    for raised in [info] if "raised_exception" in info else info.values():
        if raised["raised_exception"]:
            raise _failure(raised["exception_message"])
    return bool(outcome.success), outcome.result


def _failure(message: str) -> ForgeError:
    """An error of Great Expectations, whose message may quote values from the data."""
    error = ForgeError(f"Great Expectations failed: {message}")
    error.redacted = "Great Expectations failed."
    return error


def _plain(value: Any, keep_digits: bool) -> Any:
    """With floats for decimals. To keep its digits, one that no float stands for becomes text."""
    if isinstance(value, list):
        return [_plain(item, keep_digits) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item, keep_digits) for key, item in value.items()}
    if not isinstance(value, Decimal):
        return value
    return str(value) if keep_digits and Decimal(repr(float(value))) != value else float(value)
