from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from forge_dagster.console.diagram import Arrow, Box, Diagram, Line
from forge_dagster.console.formatting import highlight_differences


@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=9), st.lists(st.tuples(st.integers(), st.integers()), max_size=15)
)
def test_boxes_never_overlap_or_leave_the_picture(sizes, pairs):
    boxes = [Box(f"box {size}", [Line(str(row)) for row in range(size)]) for size in sizes]
    arrows = [Arrow(boxes[one % len(boxes)], "1", boxes[other % len(boxes)], None) for one, other in pairs]
    diagram = Diagram(boxes, arrows)
    for box in boxes:
        assert 0 < box.x < diagram.width - box.width
        assert 0 < box.y < diagram.height - box.height
    for one, other in combinations(boxes, 2):
        assert one.x != other.x or one.y + one.height < other.y or other.y + other.height < one.y
    assert all(arrow.path.startswith("M") for arrow in arrows)


def test_differences_are_marked_and_escaped():
    assert highlight_differences("Meier <b>", "Meyer <b>") == "Me<mark>i</mark>er &lt;b&gt;"
    assert highlight_differences("Bonn", "Kiel") == "<mark>Bonn</mark>"
    assert highlight_differences("<i>", None) == "&lt;i&gt;"
