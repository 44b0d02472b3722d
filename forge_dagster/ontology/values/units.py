"""Converts between units. Pint works out a factor and an offset once, and SQL applies them to the rows.

Pint takes longer to import than a small build takes to run. So it is asked only about units that are not
common, and its answers are cached.
"""

import re
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from importlib.util import find_spec
from math import lcm
from pathlib import Path
from typing import Any

from forge_dagster.core.errors import ErrorCode, InvalidError, Location
from forge_dagster.core.project_files import read_cache, write_cache
from forge_dagster.core.quoting import literal
from forge_dagster.core.wording import closest_match
from forge_dagster.ontology.values.common_units import common_factor

_INPUT_SCALE = 9
#: The type that a value has before it is converted to an exact decimal in another unit.
INPUT_DECIMAL = f"DECIMAL(27,{_INPUT_SCALE})"
#: A fraction whose numerator and denominator both reach this is approximated.
_LARGEST_EXACT_TERM = 10**16


@dataclass(frozen=True)
class UnitScaling:
    """The conversion (value * factor + offset) / divisor. Whole numbers keep 212 °F at exactly 100 °C."""

    factor: int
    offset: int
    divisor: int

    @property
    def changes_value(self) -> bool:
        return self.factor != self.divisor or self.offset != 0

    def double_sql(self, value: str) -> str:
        """Return SQL that converts a DOUBLE."""
        factor, offset, divisor = (literal(float(part)) for part in (self.factor, self.offset, self.divisor))
        return f"({value} * {factor} + {offset}) / {divisor}"

    def decimal_sql(self, value: str, scale: int) -> str:
        """Return SQL that converts an `INPUT_DECIMAL` to one with `scale` places, or to NULL if that is too large.

        DuckDB divides decimals as floats. So this computes on the digits as an integer, and rounds half away from zero.
        """
        ratio = Fraction(10**scale, self.divisor * 10**_INPUT_SCALE)
        digits = f"replace({value}::TEXT, '.', '')::HUGEINT"
        total = f"({digits} * {self.factor} + {literal(self.offset * 10**_INPUT_SCALE)}) * {ratio.numerator}"
        rounded = f"sign({total}) * ((abs({total}) + {ratio.denominator // 2}) // {ratio.denominator})"
        return f"try(({rounded})::DECIMAL(38,0) * '1e-{scale}'::DECIMAL({scale + 1},{scale}))"


class UnitConverter:
    """Finds the scaling between two units. It keeps the answers in a file until Pint is installed anew."""

    def __init__(self, cache_file: Path) -> None:
        self._cache_file = cache_file
        pint = find_spec("pint")
        self._pint_stamp = str(pint and pint.origin and Path(pint.origin).stat().st_mtime_ns)
        self._answers: dict[str, list[int]] = (read_cache(cache_file) or {}).get(self._pint_stamp, {})

    def scaling(self, from_unit: str, to_unit: str, location: Location) -> UnitScaling:
        """Return how to convert. Raise if a unit is unknown, or no factor and offset lead from one to the other."""
        if factor := common_factor(from_unit, to_unit):
            return UnitScaling(factor.numerator, 0, factor.denominator)
        question = f"{from_unit}\n{to_unit}"
        if question not in self._answers:
            self._answers[question] = _ask_pint(from_unit, to_unit, location)
            write_cache(self._cache_file, {self._pint_stamp: self._answers})
        return UnitScaling(*self._answers[question])


@cache
def _registry() -> Any:
    import pint

    return pint.UnitRegistry(non_int_type=Fraction)


def _parse_unit(text: str, location: Location) -> Any:
    """Return Pint's unit. Three capitals that Pint does not know are a currency, with a dimension of its own."""
    import pint

    registry = _registry()
    for currency in re.findall(r"\b[A-Z]{3}\b", text):
        if currency not in registry:
            registry.define(f"{currency} = [{currency}]")
    try:
        # Pint computes powers as it parses, so a large one would never return.
        if not text.strip() or re.search(r"\d{3}|\d\W*(\*\*|\^)", text):
            raise ValueError(text)
        return registry.parse_units(text)
    except pint.UndefinedUnitError as error:
        meant = closest_match(error.unit_names[0], registry)
    except Exception:  # Its parser lets errors of any kind through.
        meant = None
    hint = f'Did you mean "{meant}"?' if meant else "Write it as in kg, km/h, degF or EUR."
    raise InvalidError(f'"{text}" is not a unit.', location, hint, code=ErrorCode.UNKNOWN_NAME, fields={"unit": text})


def _ask_pint(from_unit: str, to_unit: str, location: Location) -> list[int]:
    """Return the factor, the offset and the divisor. They follow from what Pint makes of 1, 2 and 3."""
    import pint

    source, target = _parse_unit(from_unit, location), _parse_unit(to_unit, location)
    if source == target:
        return [1, 0, 1]
    fields = {"from_unit": from_unit, "to_unit": to_unit}
    if source.dimensionality != target.dimensionality:
        message = (
            f"{from_unit} cannot be converted to {to_unit}: "
            f"their dimensions are {source.dimensionality} and {target.dimensionality}."
        )
        hint = "Correct the unit, or convert with sql."
        raise InvalidError(message, location, hint, code=ErrorCode.INVALID_SETTING, fields=fields)
    try:
        one, two, three = (Fraction(_registry().convert(Fraction(number), source, target)) for number in (1, 2, 3))
        is_linear = abs((three - two) / (two - one) - 1) < Fraction(1, 10**9)
    except (pint.PintError, TypeError):
        is_linear = False
    if not is_linear:
        message = f"{from_unit} is no multiple of {to_unit}, with or without an offset."
        raise InvalidError(message, location, "Convert with sql.", code=ErrorCode.INVALID_SETTING, fields=fields)
    factor = _shorten(two - one)
    offset = _shorten(2 * one - two)
    divisor = lcm(factor.denominator, offset.denominator)
    return [int(factor * divisor), int(offset * divisor), divisor]


def _shorten(number: Fraction) -> Fraction:
    """Round a fraction with huge terms, as from Pint's fifty digits of π. Powers of ten stay exact however small."""
    if min(abs(number.numerator), number.denominator) < _LARGEST_EXACT_TERM:
        return number
    return Fraction(float(number))
