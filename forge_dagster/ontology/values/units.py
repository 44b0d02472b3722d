"""Conversions between units, worked out by Pint once and then done in SQL."""

import re
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from importlib.util import find_spec
from math import lcm
from pathlib import Path
from typing import Any

from forge_dagster.core.errors import InvalidError, Location
from forge_dagster.core.project_files import read_cache, write_cache
from forge_dagster.core.quoting import literal
from forge_dagster.core.wording import suggest

#: A value keeps nine decimal places on its way to an exact decimal in another unit.
INPUT_DECIMAL = "DECIMAL(27,9)"
_LARGEST_DENOMINATOR = 10**16


@dataclass(frozen=True)
class UnitScaling:
    """(value * factor + offset) / divisor. Whole numbers keep 212 °F at exactly 100 °C."""

    factor: int
    offset: int
    divisor: int

    @property
    def changes_value(self) -> bool:
        return (self.factor, self.offset) != (self.divisor, 0)

    def double_sql(self, value: str) -> str:
        factor, offset, divisor = (literal(float(part)) for part in (self.factor, self.offset, self.divisor))
        return f"({value} * {factor} + {offset}) / {divisor}"

    def decimal_sql(self, value: str, scale: int) -> str:
        """Rounds half away from zero. NULL if the result is too large."""
        ratio = Fraction(10**scale, self.divisor * 10**9)
        digits = f"replace({value}::TEXT, '.', '')::HUGEINT"
        total = f"({digits} * {self.factor} + {literal(self.offset * 10**9)}) * {ratio.numerator}"
        rounded = f"sign({total}) * ((abs({total}) + {ratio.denominator // 2}) // {ratio.denominator})"
        return f"try(({rounded})::DECIMAL(38,0) * '1e-{scale}'::DECIMAL({scale + 1},{scale}))"


class UnitConverter:
    """Pint takes longer to load than a small build takes to run, so its answers are cached."""

    def __init__(self, cached: Path) -> None:
        self._path = cached
        pint = find_spec("pint")
        self._stamp = str(pint and pint.origin and Path(pint.origin).stat().st_mtime_ns)
        self._known: dict[str, list[int]] = (read_cache(cached) or {}).get(self._stamp, {})

    def scaling(self, given: str, wanted: str, location: Location) -> UnitScaling:
        question = f"{given}\n{wanted}"
        if question not in self._known:
            self._known[question] = _ask_pint(given, wanted, location)
            write_cache(self._path, {self._stamp: self._known})
        return UnitScaling(*self._known[question])


@cache
def _registry() -> Any:
    import pint

    return pint.UnitRegistry(non_int_type=Fraction)


def _unit(text: str, location: Location) -> Any:
    import pint

    registry = _registry()
    for code in re.findall(r"\b[A-Z]{3}\b", text):
        if code not in registry:
            registry.define(f"{code} = [{code}]")
    try:
        # Pint computes powers as it parses.
        if not text.strip() or re.search(r"\d{3}|\d\W*(\*\*|\^)", text):
            raise ValueError(text)
        return registry.parse_units(text)
    except pint.UndefinedUnitError as error:
        hint = suggest(error.unit_names[0], registry)
    except Exception:  # Its parser lets errors of any kind through.
        hint = ""
    hint = hint if hint.endswith("?") else "Write it as in kg, km/h, degF or EUR."
    raise InvalidError(f'"{text}" is not a unit.', location, hint)


def _ask_pint(given: str, wanted: str, location: Location) -> list[int]:
    import pint

    source, target = _unit(given, location), _unit(wanted, location)
    if source == target:
        return [1, 0, 1]
    if source.dimensionality != target.dimensionality:
        message = f"{given} cannot be converted to {wanted}: their dimensions are {source.dimensionality} and "
        raise InvalidError(f"{message}{target.dimensionality}.", location, "Correct the unit, or convert with sql.")
    try:
        one, two, three = (Fraction(_registry().convert(Fraction(n), source, target)) for n in (1, 2, 3))
        linear = abs((three - two) / (two - one) - 1) < Fraction(1, 10**9)
    except (pint.PintError, TypeError):
        linear = False
    if not linear:
        raise InvalidError(
            f"{given} is no multiple of {wanted}, with or without an offset.", location, "Convert with sql."
        )
    factor, offset = (_shortened(part) for part in (two - one, 2 * one - two))
    divisor = lcm(factor.denominator, offset.denominator)
    return [int(factor * divisor), int(offset * divisor), divisor]


def _shortened(number: Fraction) -> Fraction:
    """Pint has fifty digits of π. Powers of ten stay exact however small."""
    return number if min(abs(number.numerator), number.denominator) < _LARGEST_DENOMINATOR else Fraction(float(number))
