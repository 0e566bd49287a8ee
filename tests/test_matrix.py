"""The file of `--matrix`, as people and spreadsheets save it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from allreduce_bench.errors import InputError
from allreduce_bench.studies.matrix import MAX_RANKS, read_matrix

TABLE = np.array([[0, 5, 15], [2.5, 0, 20], [10, 7.5, 0]])


def read(folder, text):
    (folder / "m.csv").write_bytes(text.encode())
    return read_matrix(str(folder / "m.csv"))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff0;5;15\r\n2,5;0;20\r\n10;7,5;0",
        '0,5,15\n"2,5",0,20\n10,"7,5",0\n',
        "  0  5 15\n2.5  0 20\n 10 7.5 0\n",
        "# from numpy, 3 ranks\n0.0e+00 5.0e+00 1.5e+01\n2.5e+00 0 2e1\n10 7.5 0\n",
        "\t5\t15\n2.5\t-\t20\n10\t7.5\t\n",
        "0%,5%,15%\n2.5 %,,20%\n10%,7.5%,0\n",
        "Tokens, layer 3\nStep,100\n\nfrom,a,b,c\na,0,5,15\n,,,\nb,2.5,0,20\nc,10,7.5,0\nMade up\n",
        ",,,,\n,Tokens,,,\n,0,5,15,\n,2.5,0,20,\n,10,7.5,0,\n",
        ",0,1,2\n0,0,5,15\n1,2.5,0,20\n2,10,7.5,0\n",
        "0,1,2\n0,5,15\n2.5,0,20\n10,7.5,0\n",
        "1,0,5,15\n2,2.5,0,20\n3,10,7.5,0\n",
        "to 0,to 1,to 2\n0,5,15\n2.5,0,20\n10,7.5,0\n",
        "from,0,1,2,Total\n0,0,5,15,20\n1,2.5,0,20,22.5\n2,10,7.5,0,17.5\nTotal,12.5,12.5,35,60\n",
        ",gpu2,gpu0,gpu1\ngpu1,20,2.5,0\ngpu2,0,10,7.5\ngpu0,15,0,5\n",
        "c,from,a,b,remark\n15,a,0,5,\n20,b,2.5,0,checked\n0,c,10,7.5,\n",
        "0;500;1\xa0500\n250;0;2\xa0000\n1\xa0000;750;0\n",
        ",c,a,b\na,15,0,5\nb,20,2.5,0\nc,0,10,7.5\n",
        "| | a | b | c |\n|---|---|---|---|\n| a | 0 | 5 | 15 |\n|b|2.5|0|20|\n|c|10|7.5|0|\n",
    ],
)
def test_every_form_gives_the_same_matrix(text, tmp_path):
    found = read(tmp_path, text)
    assert np.array(found.values) == pytest.approx(TABLE / 20)
    assert found == read(tmp_path, "0,10,30\n5,0,40\n20,15,0\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no numbers"),
        ("1,2,3\n4,5,6\n", "2 rows and 3 columns"),
        ("0,0\n0,0\n", "every number is 0"),
        ("1,2\n3,-4\n", "line 2: '-4' must be finite and not negative"),
        ("1,2\n3,1e999\n", "must be finite"),
        ("1,2\n3,4 MB\n", "line 2: '4 MB' is not an amount"),
        ("1,2\n#N/A,4\n", "'#N/A' is not an amount"),
        ("900;1,024\n3;4\n", "line 1: '1,024' may have a decimal mark or a thousands separator"),
        ("900;1.024\n3;4\n", "thousands separator"),
        ("1,5;2.5\n3;4\n", "one decimal mark"),
        ("50%,50\n1,2\n", "use one unit"),
        ("a,b\n1,2\n3,4\na,b\n5,6\n7,8\n", "line 4: 'a' is not an amount"),
        pytest.param(("1," * 600 + "\n") * 1000, f"limit of {MAX_RANKS}", id="large"),
    ],
)
def test_an_unclear_table_is_refused_with_the_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@given(st.data(), st.integers(1, 4), st.sampled_from(",;\t "))
def test_a_bare_table_is_never_taken_for_labels(tmp_path_factory, data, ranks, separator):
    row = st.lists(st.integers(0, 3), min_size=ranks, max_size=ranks)
    table = np.array(data.draw(st.lists(row, min_size=ranks, max_size=ranks).filter(np.any)))
    text = "\n".join(separator.join(map(str, line)) for line in table)
    found = read(tmp_path_factory.getbasetemp(), text)
    assert np.array(found.values) == pytest.approx(table / table.max())


@given(st.text('0123,;.%-\n"ab ', max_size=30))
def test_any_text_gives_a_square_table_or_a_message(tmp_path_factory, text):
    try:
        values = np.array(read(tmp_path_factory.getbasetemp(), text).values)
    except InputError as error:
        assert "m.csv: " in str(error)
    else:
        assert values.shape == (len(values), len(values)) and values.max() == 1
