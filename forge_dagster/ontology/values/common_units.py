"""The units that most projects use. Converting between them needs no Pint, which takes half a second to load."""

import re
from fractions import Fraction

_POUND = Fraction("0.45359237")
_INCH = Fraction("0.0254")

#: For each dimension, the size of its units. The tests compare every pair with Pint.
SIZES: dict[str, dict[str, Fraction | int]] = {
    "mass": {"mg": Fraction(1, 10**6), "g": Fraction(1, 1000), "kg": 1, "t": 1000, "oz": _POUND / 16, "lb": _POUND},
    "length": {
        "mm": Fraction(1, 1000),
        "cm": Fraction(1, 100),
        "m": 1,
        "km": 1000,
        "in": _INCH,
        "ft": 12 * _INCH,
        "mi": 63_360 * _INCH,
    },
    "time": {"ms": Fraction(1, 1000), "s": 1, "min": 60, "h": 3600, "d": 86_400},
    "volume": {"ml": Fraction(1, 1000), "l": 1},
    "energy": {"Wh": 1, "kWh": 1000, "MWh": 10**6},
}


def common_factor(from_unit: str, to_unit: str) -> Fraction | None:
    """Return the factor that converts one common unit to another, or None if Pint has to be asked."""
    # Three capitals are always a unit, since they count as a currency if they are nothing else.
    if from_unit == to_unit and re.fullmatch("[A-Z]{3}", from_unit):
        return Fraction(1)
    for sizes in SIZES.values():
        if from_unit in sizes and to_unit in sizes:
            return Fraction(sizes[from_unit], sizes[to_unit])
    return None
