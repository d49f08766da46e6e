"""Fields are read as people type them."""

import pytest

from opserve_core.errors import ArgumentError
from opserve_core.operators import OPERATORS
from opserve_files.fields import parse_fields

CROSS = [[0, 1, 0], [1, 1, 1], [0, 1, 0]]


@pytest.mark.parametrize(
    ("name", "texts", "value"),
    [
        ("kernel_size", ["3", " 3 ", "3,", "3.0"], 3),
        ("kernel_size", ["3,5", "3x5", "3X5", "3 x 5", "3, 5", "3 5", "[3, 5]", "(3, 5)", "(3,5,)", "[3 5]"], [3, 5]),
        ("padding", ["0:1,2:3", "0:1 2:3", "[[0, 1], [2, 3]]", "(0,1),(2,3)"], [[0, 1], [2, 3]]),
        ("padding", ["0:1", "[[0,1]]", "[0:1]"], [[0, 1]]),
        ("padding", ["same"], "same"),
        ("q", ["0.25", ".25", "2.5e-1"], 0.25),
        ("ceil_mode", ["true", "True", "1", ""], True),
        ("ceil_mode", ["false", "0", "no"], False),
        ("nodata", ["nan", "NaN"], "NaN"),
        ("nodata", ["-9999", "-9.999e3"], -9999),
        ("nodata", ["none", "None"], None),
        ("footprint", ["disc"], "disc"),
        ("footprint", ["f.npy"], "f.npy"),
        ("footprint", ["1,0,1", "[1, 0, 1]"], [1, 0, 1]),
        (
            "footprint",
            [
                "0,1,0; 1,1,1; 0,1,0",
                "0 1 0;1 1 1;0 1 0;",
                "[[0,1,0],\n[1,1,1],\n[0,1,0]]",
                '"0","1","0"\r\n,,\r\n"1","1","1"\r\n\r\n"0","1","0"\r\n,,\r\n',
                "sep=;\n0;1;0;\n1;1;1;\n0;1;0;",
                "FALSE\tTRUE\tFALSE\rTRUE\tTRUE\tTRUE\rFALSE\tTRUE\tFALSE",
                "0.0e+00 1.0e+00 0.0e+00\n1  1  1\n0 1 0\n",
            ],
            CROSS,
        ),
    ],
)
def test_every_spelling_gives_the_same_value(name, texts, value):
    for text in texts:
        assert parse_fields(OPERATORS["quantilepool2d"], {name.replace("_", "-"): text}) == {name: value}


@pytest.mark.parametrize(
    ("texts", "field", "cause"),
    [
        ({"strid": "1"}, "strid", "did you mean 'stride'"),
        ({"input": "x.npy"}, "input", "no field"),
        ({"ceil_mode": "maybe"}, "ceil_mode", "true or false"),
        ({"ceil_mode": "1", "ceil-mode": "0"}, "ceil_mode", "twice"),
        ({"footprint": "1,1\nn/a,1"}, "footprint", "'n/a,1' as its row 2"),
        ({"footprint": "1,1;1"}, "footprint", "different lengths"),
    ],
)
def test_a_refusal_names_the_field(texts, field, cause):
    with pytest.raises(ArgumentError, match=cause) as refusal:
        parse_fields(OPERATORS["maxpool2d"], texts)
    assert refusal.value.field == field
