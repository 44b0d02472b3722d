from itertools import product

import pytest

from forge_dagster.core.errors import InvalidError, Location
from forge_dagster.ontology.values import units
from forge_dagster.ontology.values.common_units import SIZES

HERE = Location("t.yaml")
COMMON_PAIRS = [("EUR", "EUR"), *(pair for sizes in SIZES.values() for pair in product(sizes, repeat=2))]


def test_common_units_convert_as_in_pint_without_asking_it(tmp_path, monkeypatch):
    expected = [units.UnitScaling(*units._ask_pint(*pair, HERE)) for pair in COMMON_PAIRS]
    monkeypatch.delattr(units, "_ask_pint")
    converter = units.UnitConverter(tmp_path / "units.json")
    assert [converter.scaling(*pair, HERE) for pair in COMMON_PAIRS] == expected


@pytest.mark.parametrize("pair", [("kg", "m"), ("EUR", "USD")])
def test_common_units_of_different_dimensions_do_not_convert(tmp_path, pair):
    with pytest.raises(InvalidError, match="cannot be converted"):
        units.UnitConverter(tmp_path / "units.json").scaling(*pair, HERE)
