import pytest

from slidefree import InputError
from slidefree.tables import read_table


@pytest.mark.parametrize(
    "text",
    [
        "slide,x_um\n007,1.5\nNA,-2\n",
        "\ufeffSlide;X (µm)\r\n007;1,5\r\n;\r\nNA;-2\r\n",
        'Export of Monday\n\n SLIDE\tx-um\t\n"007"\t1.50 \t\nslide\tx_um\t\nNA\t−2',
        'sep=,\nnote, x_um, slide\n"a, b", "1,5", 007\n, -2.0, NA\n',
    ],
)
def test_spreadsheets_give_the_clean_result(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())

    rows = read_table(tmp_path / "t.csv", ["slide", "x_um"])

    assert [(row["slide"], row.number("x_um")) for row in rows] == [("007", 1.5), ("NA", -2)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a;x\n1;1.234\n", "line 2.*two ways"),
        (b'a,x\n1,"1,234"\n', "line 2.*two ways"),
        (b"a,x\n1,3 mm\n", "line 2.*plain number"),
        (b"a,x\n1,2,5\n", "line 2.*more cells"),
        (b"a,x,X\n1,2,3\n", "two columns"),
        (b"a,y\n1,2\n", "no line names"),
        (b"a,x\n", "no rows"),
        ("a,x\né,1".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_an_ambiguous_table_names_the_cause(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)

    with pytest.raises(InputError, match=message):
        [row.number("x") for row in read_table(tmp_path / "t.csv", ["a", "x"])]
