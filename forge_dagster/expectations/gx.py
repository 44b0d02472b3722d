"""Any expectation of Great Expectations, run through pandas on just the columns that it names."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from forge_dagster.errors import InvalidError, counted, suggest
from forge_dagster.expectations.kinds import PASSED, SAMPLE_ROWS, Expectation, Subject, Verdict
from forge_dagster.quoting import idents
from forge_dagster.tables import find_name

_COLUMN_ARGUMENTS = ("column", "column_A", "column_B", "column_list")


def columns_named(arguments: Mapping[str, Any]) -> tuple[str, ...]:
    values = (arguments[key] for key in _COLUMN_ARGUMENTS if key in arguments)
    return tuple(
        dict.fromkeys(str(name) for value in values for name in (value if isinstance(value, list) else [value]))
    )


@contextmanager
def _great_expectations() -> Iterator[Any]:
    os.environ["GX_ANALYTICS_ENABLED"] = "false"
    logging.getLogger("great_expectations").setLevel(logging.CRITICAL)
    with redirect_stdout(sys.stderr):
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


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return float(value) if isinstance(value, Decimal) else value


@dataclass(frozen=True)
class GreatExpectation(Expectation):
    type: str
    arguments: Mapping[str, Any]

    def _try(self, subject: Subject) -> None:
        """Nothing to bind beyond the columns."""

    def validate(self) -> None:
        with _great_expectations() as gx:
            self._configured(gx)

    def _configured(self, gx: Any) -> Any:
        classes = (getattr(gx.expectations, name) for name in dir(gx.expectations) if name.startswith("Expect"))
        known = {kind.expectation_type: kind for kind in classes if getattr(kind, "expectation_type", None)}
        if self.type not in known:
            raise InvalidError(f'Great Expectations has no "{self.type}".', self.place, suggest(self.type, known))
        accepted = known[self.type].__fields__
        for name in self.arguments:
            if name not in accepted:
                raise InvalidError(f'{self.type} takes no "{name}".', self.place, suggest(name, accepted))
        try:
            return known[self.type](**_plain(dict(self.arguments)))
        except Exception as error:
            what = " ".join(str(error).split())
            raise InvalidError(f"{self.type} refuses its arguments: {what}.", self.place) from None

    def evaluate(self, subject: Subject, count: int | None = None) -> Verdict:
        engine = subject.engine
        narrow = self.columns and "row_condition" not in self.arguments
        query = f"SELECT {idents(self.columns) if narrow else '*'} FROM ({subject.rows})"
        with engine.guarded(query):
            frame = engine.connection.execute(query).df()
        frame.columns = [find_name(name, self.columns) or name for name in frame.columns]
        with _great_expectations() as gx:
            context = gx.get_context(mode="ephemeral")
            context.variables.progress_bars = {"globally": False}
            asset = context.data_sources.add_pandas("forge").add_dataframe_asset("rows")
            batch = asset.add_batch_definition_whole_dataframe("all").get_batch({"dataframe": frame})
            outcome = batch.validate(self._configured(gx), result_format="SUMMARY")
        # Great Expectations reports its own errors as a plain failure.
        info = outcome.exception_info or {}
        for raised in [info] if "raised_exception" in info else info.values():
            if raised["raised_exception"]:
                return Verdict(False, 0, f"{self.type} could not be checked: {raised['exception_message']}")
        if outcome.success:
            return PASSED
        result = outcome.result
        if "unexpected_count" not in result:
            return Verdict(False, 0, f"Expected {self.says}, but observed {result.get('observed_value')}.")
        rows = frame.loc[(result.get("partial_unexpected_index_list") or [])[:SAMPLE_ROWS]]
        sample = [
            {name: None if absent[name] else str(value) for name, value in row.items()}
            for row, absent in zip(rows.to_dict("records"), rows.isna().to_dict("records"), strict=True)
        ]
        failing = int(result["unexpected_count"])
        return Verdict(False, failing, f"Expected {self.says}, but {counted(failing, 'row')} failed.", sample)
