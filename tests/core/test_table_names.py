import pytest

from forge_dagster.core.table_names import Namespace, TableName


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("orders", (Namespace.DATASETS, "orders", None)),
        ("raw", (Namespace.DATASETS, "raw", None)),
        ("raw.orders@2", (Namespace.RAW, "orders@2", None)),
        ("objects.Part@12", (Namespace.OBJECTS, "Part", 12)),
        ("links.owns@01", (Namespace.LINKS, "owns@01", None)),
        ("other.orders", (Namespace.DATASETS, "other.orders", None)),
        (".orders", (Namespace.DATASETS, ".orders", None)),
    ],
)
def test_a_name_splits_into_its_parts_and_gives_the_same_text_back(text, parts):
    assert TableName.parse(text) == TableName(*parts)
    assert str(TableName(*parts)) == text
