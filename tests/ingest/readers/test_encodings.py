import pytest

from forge_dagster import ForgeError
from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.config.text import read_text
from forge_dagster.ingest.readers.compression import BLOCK_SIZE
from forge_dagster.ingest.readers.data_file import DataFile
from forge_dagster.ingest.readers.encoding import to_utf8

WESTERN = ["ü", "ß", "€", "Ärger", "5 °C", "½", "„Gruß“", "Ærø", "L\u2019été", "a\xa0b", "ÿþ", "£1;§2;µ3"]
BEYOND_1252 = ["Łódź", "東京", "上", "😊", "Ã¼", "a\x01é"]


@pytest.fixture
def decode(tmp_path):
    def decode(content, known_encoding=None):
        (tmp_path / "f").write_bytes(content)
        path, encoding = to_utf8(tmp_path / "f", "f.csv", known_encoding, tmp_path)
        return path.read_bytes().decode("utf-8-sig"), encoding

    return decode


@pytest.mark.parametrize(
    ("codec", "mark", "detected"),
    [
        ("utf-8", "", "utf-8"),
        ("utf-8", "\ufeff", "utf-8"),
        ("utf-16-le", "\ufeff", "utf-16"),
        ("utf-16-be", "\ufeff", "utf-16"),
        ("utf-32-le", "\ufeff", "utf-32"),
        ("utf-32-be", "\ufeff", "utf-32"),
        ("cp1252", "", "cp1252"),
    ],
)
def test_one_character_is_enough_to_tell_the_encoding(decode, tmp_path, codec, mark, detected):
    for value in WESTERN if codec == "cp1252" else WESTERN + BEYOND_1252:
        for text in (f"v\n{value}", f"v\n{value}\n", f"name\r\n{value}\r\nx\r\n", f"a{value}\n"):
            assert decode((mark + text).encode(codec)) == (text, detected)
            assert read_text(tmp_path, "f") == text.replace("\r\n", "\n")


@pytest.mark.parametrize("codec", ["utf-8", "cp1252"])
def test_the_first_umlaut_may_come_late_and_lie_across_two_blocks(decode, codec):
    text = "v\n" * (BLOCK_SIZE - 1) + "Köln\n"
    assert decode(text.encode(codec)) == (text, codec)


@pytest.mark.parametrize("codec", ["utf-8", "cp1252"])
@pytest.mark.parametrize("repeated", ["ä", "€ü", "€€ ", "ää "])
def test_a_line_may_be_longer_than_the_sample(decode, codec, repeated):
    text = "ö " + repeated * 70_000
    assert decode(text.encode(codec)) == (text, codec)


def test_a_stray_byte_does_not_turn_a_utf8_file_into_windows_1252(decode):
    with pytest.raises(ForgeError, match=rf"f.csv:{BLOCK_SIZE + 3}: The byte 0xfc is not valid utf-8"):
        decode("v\nKöln\n".encode() + b"x\n" * BLOCK_SIZE + b"\xfc\n")


def test_a_file_that_goes_on_in_utf8_is_refused_unless_its_encoding_is_set(decode):
    content = "v\nKöln\n".encode("cp1252") + b"x\n" * BLOCK_SIZE + "Jülich\n".encode()
    with pytest.raises(ForgeError, match=rf"f.csv:{BLOCK_SIZE + 3}: This line is in UTF-8"):
        decode(content)
    assert decode(content, "cp1252")[0].endswith("JÃ¼lich\n")


@pytest.mark.parametrize(
    ("content", "said"),
    [("v\nü\n".encode("cp850"), "f.csv:2: The byte 0x81"), ("v\nü\n".encode("utf-16-le"), "without a byte order mark")],
)
def test_a_file_in_another_encoding_is_refused_with_the_setting(decode, content, said):
    with pytest.raises(ForgeError, match=rf"{said}.*read: \{{encoding:"):
        decode(content)


def test_only_a_byte_order_mark_overrules_the_setting(decode):
    assert decode("v\nü\n".encode("cp850"), "cp850") == ("v\nü\n", "cp850")
    assert decode("v\nx\n".encode("utf-16-le"), "utf-16-le") == ("v\nx\n", "utf-16-le")
    assert decode("v\nü\n".encode("utf-8-sig"), "cp850") == ("v\nü\n", "utf-8")


@pytest.mark.parametrize("settings", [{}, {"delimiter": "|"}])
def test_a_delivery_keeps_its_recorded_encoding(engine, tmp_path, settings):
    # These bytes are also valid UTF-8, and would be detected as that.
    (tmp_path / "f").write_bytes("v\nCAFÉ®\n".encode("cp1252"))
    recorded = {"encoding": "cp1252", "delimiter": ",", "header_line": 1}
    file = DataFile(engine, tmp_path / "f", "f.csv", ReadSettings(**settings), {}, recorded=recorded)
    assert engine.value(f"SELECT v FROM {file.read(engine.materialize)}") == "CAFÉ®"
