"""Suggests a type for each column of some files, for `forge source add`.

A build never guesses: an undeclared column of a CSV file is text. Here a column gets a type that holds every one of its
values exactly, for the user to review. The type leaves room for what later files are likely to bring, such as cents
after 1500.5, or a time of day after midnight.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core import datatypes
from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.quoting import literal
from forge_dagster.ingest.readers.cells import FileColumn, RowSpool
from forge_dagster.ingest.readers.data_file import DataFile
from forge_dagster.ingest.readers.json_parser import parse_json
from forge_dagster.ingest.readers.json_values import to_json
from forge_dagster.ingest.readers.table.rows import PLACEHOLDERS
from forge_dagster.sql.casts import amounts, dates, numbers
from forge_dagster.sql.casts.values import Conventions, convert_cell_sql, trimmed_cell_sql
from forge_dagster.sql.engine import Engine

#: Words in a column's name that say more than its first values do.
_MONEY_WORDS = {"amount", "balance", "betrag", "cost", "credit", "debit", "fee", "preis", "price", "revenue", "salary"}
_COUNTING_WORDS = {"cents", "code", "count", "id", "key", "no", "number", "score", "type", "year"}
_CODE_WORDS = {"ean", "gtin", "isbn", "phone", "plz", "postal", "postcode", "zip", "zipcode"}
_TIME_WORDS = {"at", "datetime", "time", "timestamp"}
#: An object with more keys, or with digits for a key, is a dictionary and no record.
_MAX_FIELDS = 100


@dataclass(frozen=True)
class _Values:
    """The distinct values of one column, in a temporary table whose column is named `v`."""

    engine: Engine
    table: str

    def any(self, condition: str) -> bool:
        return self.engine.exists(f"FROM {self.table} WHERE {condition}")

    def all(self, condition: str) -> bool:
        return not self.any(f"({condition}) IS NOT TRUE")

    def all_fit(self, type_: str, conventions: Conventions) -> bool:
        return self.all(f"{convert_cell_sql('v', TEXT, type_, ReadSettings(), conventions)} IS NOT NULL")


@dataclass
class TypeInference:
    """Collects the columns of several files, and widens their types as files are added."""

    engine: Engine
    #: Sentences about the columns that stay text because a file does not show how to read them.
    doubts: list[str] = field(default_factory=list)
    #: The first spelling and the type so far, by name in lower case. The type is None until a value has been seen.
    _columns: dict[str, tuple[str, str | None]] = field(default_factory=dict)
    #: The decimal mark of each file, from its first column that shows one.
    _decimal_marks: dict[str, str] = field(default_factory=dict)

    @property
    def columns(self) -> dict[str, str]:
        return {name: type_ or TEXT for name, type_ in self._columns.values()}

    def add(self, file: DataFile, label: str) -> None:
        for column in file.parsed.columns:
            name, earlier_type = self._columns.get(column.name.lower(), (column.name, None))
            type_ = self._infer(file, column, label)
            if earlier_type and type_:
                type_ = datatypes.common_type(earlier_type, type_) or TEXT
            self._columns[name.lower()] = name, type_ or earlier_type

    def _infer(self, file: DataFile, column: FileColumn, label: str) -> str | None:
        known_type = file.columns[column.name]
        if column.cell_type != TEXT:
            return known_type
        if known_type == "DATE" and _words(column) & _TIME_WORDS:
            # A workbook does not tell a date from its midnight.
            return "TIMESTAMP"
        # A number from JSON or a workbook is looked at again, since it may be an amount that a DECIMAL holds exactly.
        if known_type not in (TEXT, "DOUBLE", "BIGINT"):
            return known_type
        values = self._distinct(file.parsed.query, column.cell)
        is_json = file.parsed.sparse
        if is_json and values.any("true") and values.all("v[1] IN ('{', '[') AND json_valid(v)"):
            parsed = [parse_json(text) for (text,) in self.engine.rows(f"FROM {values.table}")]
            return self._infer_nested(parsed, column, label)
        return self._infer_plain(values, column, label, is_quoted=is_json and known_type == TEXT)

    def _distinct(self, rows: str, cell: str) -> _Values:
        distinct = (
            f"SELECT DISTINCT {trimmed_cell_sql(cell, TEXT, ReadSettings())} AS v FROM ({rows}) WHERE v IS NOT NULL"
        )
        return _Values(self.engine, self.engine.materialize(distinct))

    def _infer_nested(self, items: Sequence[Any], column: FileColumn, label: str) -> str | None:
        """Return the type of these JSON values. `column` is named after the field in which they are."""
        items = [item for item in items if item is not None]
        if not items:
            return None
        if all(isinstance(item, list) for item in items):
            return f"{self._infer_nested([each for item in items for each in item], column, label) or TEXT}[]"
        if all(isinstance(item, dict) for item in items):
            keys = list(dict.fromkeys(key for item in items for key in item))
            is_record = 0 < len({key.lower() for key in keys}) == len(keys) <= _MAX_FIELDS
            if not is_record or not all(key and not key[0].isdigit() for key in keys):
                return TEXT
            fields = {
                key: self._infer_nested([item.get(key) for item in items], replace(column, name=key), label)
                for key in keys
            }
            return datatypes.nested_type("struct", [(key, type_ or TEXT) for key, type_ in fields.items()])
        texts = sorted({item if isinstance(item, str) else to_json(item) for item in items})
        if any("," in text for text in texts):
            return TEXT
        spool = RowSpool(self.engine)
        for text in texts:
            spool.add(0, [text])
        values, column = self._distinct(spool.query(1), "c0"), replace(column, machine_numbers=True)
        if values.any(amounts.is_amount("v")):
            return TEXT
        return self._infer_plain(values, column, label, is_quoted=any(isinstance(item, str) for item in items))

    def _infer_plain(self, values: _Values, column: FileColumn, label: str, *, is_quoted: bool) -> str | None:
        """Return the type of a column's values. `is_quoted` says that the file has them as strings on purpose."""
        if not values.any("true"):
            return None
        is_placeholder = f"lower(v) IN {literal(sorted(PLACEHOLDERS))}"
        if values.any(is_placeholder) and values.any(f"NOT {is_placeholder}"):
            others = self._distinct(f"FROM {values.table} WHERE NOT {is_placeholder}", "v")
            if (type_ := self._infer_plain(others, column, label, is_quoted=is_quoted)) == TEXT:
                return type_
            if values.all_fit("DOUBLE", Conventions(".")):
                return "DOUBLE"
            found = self.engine.value(f"SELECT min(v) FROM {values.table} WHERE {is_placeholder}")
            return self._stay_text(column, label, f'it holds "{found}". Declare it with read.nulls.')
        if values.all("lower(v) IN ('true', 'false')"):
            return "BOOLEAN"
        if values.any("regexp_full_match(v, '[-+]?0\\d+|\\+\\d+')"):
            # A leading zero or plus sign makes a code, such as a postcode or a phone number.
            return TEXT
        is_money = bool(_words(column) & _MONEY_WORDS) and not _words(column) & _COUNTING_WORDS
        if values.all("regexp_full_match(v, '-?\\d+')"):
            if is_money:
                return _decimal_with_room(values, ".", 0) or TEXT
            is_code = is_quoted or (not column.machine_numbers and bool(_words(column) & _CODE_WORDS))
            return "BIGINT" if values.all_fit("BIGINT", Conventions()) and not is_code else TEXT
        if values.any(amounts.is_amount("v")):
            currencies = self.engine.rows(f"SELECT DISTINCT {amounts.currency_of('v')} FROM {values.table}")
            codes = {amounts.currency_code(written) for (written,) in currencies if written}
            plain = self._distinct(f"SELECT {amounts.plain_number('v')} AS plain FROM {values.table}", "plain")
            if len(codes) <= 1 and (codes or is_money or values.any("regexp_matches(v, '[.,]')")):
                values, is_money = plain, True
        marks = [mark for mark in numbers.DECIMAL_MARKS if values.all(numbers.is_number("v", mark))]
        if len(marks) == 1 or (marks and column.machine_numbers):
            return self._infer_number(values, marks[0], column, label, is_money=is_money)
        if marks and is_money and not values.any("regexp_matches(v, '[.,]')"):
            return _decimal_with_room(values, ".", 0) or TEXT
        if marks and values.any("regexp_matches(v, '[.,]')"):
            return self._stay_text(column, label, "its decimal mark is unclear. Declare it with read.decimal.")
        return self._infer_date(values, column, label)

    def _infer_number(self, values: _Values, mark: str, column: FileColumn, label: str, *, is_money: bool) -> str:
        if not is_money and not values.any(f"contains(v, '{mark}')") and not values.all("length(v) < 8"):
            # Long groups of three without a fraction are as likely an address or a code.
            return TEXT
        if not column.machine_numbers and mark != self._decimal_marks.setdefault(label, mark):
            return self._stay_text(column, label, "its decimal mark is not that of the other columns.")
        scale = self.engine.value(f"SELECT max(length(regexp_extract(v, '[{mark}](\\d*)', 1))) FROM {values.table}")
        # Many places, but no more digits than a DOUBLE has, are the mark of measurements and not of amounts.
        if scale > 6 and values.all("length(regexp_replace(v, '[eE].*|\\D', '', 'g').trim('0')) <= 17"):
            return "DOUBLE"
        return _decimal_with_room(values, mark, scale) or ("DOUBLE" if values.any("v ILIKE '%e%'") else TEXT)

    def _infer_date(self, values: _Values, column: FileColumn, label: str) -> str:
        day_first = self.engine.value(f"SELECT min({dates.detect_day_first('v')}) FROM {values.table}")
        candidates = ["TIMESTAMP"] if values.any("contains(v, ':')") else ["DATE", "TIMESTAMP"]
        if values.any(dates.has_offset("v")):
            candidates = [INSTANT]
        for type_ in candidates:
            if values.all_fit(type_, Conventions(day_first=day_first)):
                return type_
        if day_first is None and values.all_fit("TIMESTAMP", Conventions(day_first=True)):
            return self._stay_text(column, label, "day and month may be swapped. Declare it with read.date_format.")
        return TEXT

    def _stay_text(self, column: FileColumn, label: str, reason: str) -> str:
        self.doubts.append(f'{label}: "{column.name}" stays text, as {reason}')
        return TEXT


def _decimal_with_room(values: _Values, mark: str, scale: int) -> str | None:
    """Return a decimal type for values with up to `scale` places, and for some that are larger or finer."""
    # Where all have two places, the file writes cents. Otherwise it drops zeros, and the next may need more places.
    has_cents = values.all(f"regexp_matches(v, '[{mark}]\\d\\d$')")
    places = 2 if has_cents else max(scale, 4 if scale <= 2 else 6)
    for digits, spare_digits, kept_places in ((18, 2, places), (38, 0, places), (38, 0, scale)):
        fitted = f"DECIMAL({digits - spare_digits},{kept_places})"
        if kept_places <= digits - spare_digits and values.all_fit(fitted, Conventions(decimal=mark)):
            return f"DECIMAL({digits},{kept_places})"
    return None


def _words(column: FileColumn) -> set[str]:
    """Return the words of a column's name, such as `unit` and `price` for `unitPrice`."""
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", column.name)}
