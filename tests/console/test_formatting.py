import pytest

from forge_dagster.console.formatting import highlight_differences, percent


def test_differences_are_marked_and_escaped():
    assert highlight_differences("Meier <b>", "Meyer <b>") == "Me<mark>i</mark>er &lt;b&gt;"
    assert highlight_differences("Bonn", "Kiel") == "<mark>Bonn</mark>"
    assert highlight_differences("<i>", None) == "&lt;i&gt;"


@pytest.mark.parametrize(
    ("share", "bound", "shown"),
    [
        (0.99898, 0.999, "99.898%"),
        (0.99898, 0.5, "99.9%"),
        (0.8996, 0.9, "89.96%"),
        (0.9, 0.9, "90%"),
        (0.731, 0.9, "73%"),
        (0.002, 0.9, "0.2%"),
        (1 - 1e-9, 0.9, "over 99.9999%"),
        (1.0, 0.9, "100%"),
    ],
)
def test_a_percentage_stays_on_its_side_of_each_bound(share, bound, shown):
    assert percent(share, bound) == shown
