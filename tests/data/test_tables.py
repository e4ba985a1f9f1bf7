"""Reading a table of vectors from CSV files, NPY files, DataFrames and arrays."""

import contextlib
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from repjax import InputError
from repjax.data.tables import Selection, _read_source, read_vectors
from repjax.envs import Dataset
from repjax.policies import RE
from repjax.sweep.run import Sweep
from repjax.sweep.spec import read_spec

MATRIX = [[0.5, -1.25], [2.0, 0.003], [-0.75, 4.5]]


@pytest.fixture(scope="module")
def read_csv_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("csv") / "tasks.csv"

    def read_csv_text(content, **parameters):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        # Two writes may fall within one tick of the file system's clock.
        _read_source.cache_clear()
        return read_vectors(path, Selection(**parameters)).values

    return read_csv_text


@pytest.mark.parametrize(
    "text",
    [
        "0.5,-1.25\n2.0,3e-3\n-.75,4.5",
        "\ufeffx,y\r\n0.5,-1.25\r\n2,0.003\r\n-0.75,4.5\r\n",
        "0,5;-1,25\n2;0,003\n-0,75;4,5\n",
        "sep=;\nMy tasks, 2024;\n\nx;y;\n0,5;-1,25;\n;;\n2;3E-03;\n-0,75;4,5;\n;;\n",
        '"0,5","-1,25"\n"2","0,003"\n"-0,75","4,5"\n',
        "# made by savetxt\n0.5  -1.25\n2.0   0.003\n-0.75 4.5\n",
        "x\ty\n0.5\t−1.25\n2\t0.003\n-0.75\t4.5\n",
        ",0,1\n0,0.5,-1.25\n1,2,0.003\n2,-0.75,4.5\n",
        "task_id,a,b\n1,0.5,-1.25\n2,2,0.003\n4,-0.75,4.5\n",
        "Task ID;a;b\n101;0,5;-1,25\n102;2;0,003\n103;-0,75;4,5\n",
        ",item_id,a,b\n0,101,0.5,-1.25\n1,102,2,0.003\n2,103,-0.75,4.5\n",
        "a,b,userId\n0.5,-1.25,7\n2,0.003,8\n-0.75,4.5,u9\n",
        "# id a b\n1.0e+00 0.5 -1.25\n2.0e+00 2 0.003\n3.0e+00 -0.75 4.5\n",
        "name,2019,2020\nann,0.5,-1.25\nbob,2,0.003\neve,-0.75,4.5\n",
        "#1,0.5,-1.25\n#2b,2,0.003\n# a note, with a comma\n#c,-0.75,4.5\n",
        "0.5,-1.25\n# 9.5,9.5\n2,0.003\n-0.75,4.5\n",
        'Run 7\nName,Group,x,y\n"Doe, J.",a,0.5,-1.25\nRoe,b,2,0.003\nPoe,c,-0.75,4.5\n',
        '"x" "y"\n"1" 0.5 -1.25\n"2" 2 0.003\n"3" -0.75 4.5\n',
        "id,x,y\n17,0.5,-1.25\n4,2,0.003\n9,-0.75,4.5\n",
        '"x","y"\n"1",0.5,-1.25\n"2",2,0.003\n"3",-0.75,4.5\n',
        "Run 7\n0.5, -1.25,,,\n2, 0.003,,,\n-0.75, 4.5,,,\n,,,,,,\n",
        "task a,0.5,-1.25\ntask b,2,0.003\ntask c,-0.75,4.5\n",
        "größe,é\n0.5,-1.25\n2,0.003\n-0.75,4.5\n".encode("cp1252"),
    ],
)
def test_every_csv_dialect_gives_the_same_matrix(read_csv_text, text):
    np.testing.assert_array_equal(read_csv_text(text), MATRIX)


@settings(max_examples=150)
@given(
    arrays(float, st.tuples(st.integers(2, 5), st.integers(2, 4)), elements=st.floats(-1e6, 1e6)),
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ".")]),
    st.booleans(),
    st.booleans(),
)
def test_a_csv_from_pandas_round_trips(read_csv_text, matrix, dialect, header, index):
    separator, decimal_mark = dialect
    text = pd.DataFrame(matrix).to_csv(
        sep=separator, decimal=decimal_mark, header=header, index=index
    )
    first_column = 1 + index
    columns = tuple(range(first_column, first_column + matrix.shape[1]))
    selection = {"columns": columns, "lines": (1 + header,)}
    with contextlib.suppress(InputError):  # It may raise, but never misread.
        np.testing.assert_array_equal(read_csv_text(text), matrix)
    try:
        np.testing.assert_array_equal(read_csv_text(text, **selection), matrix)
    except InputError as error:
        assert dialect == (";", ".") and "decimals or thousands" in str(error)


@pytest.mark.parametrize("shape", [(3, 3), (40, 1), (40, 2), (300, 7)])
@pytest.mark.parametrize("index", [False, True])
def test_a_table_of_measurements_needs_no_parameters(read_csv_text, shape, index):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=shape)).add_prefix("x")
    np.testing.assert_array_equal(read_csv_text(frame.to_csv(index=index)), frame)
    np.testing.assert_array_equal(read_csv_text(frame.to_csv(index=False, header=False)), frame)


@pytest.mark.parametrize(
    ("text", "message", "value"),
    [
        ("x,y,z\n1,0.5,-1.25\n2,2,0.003\n4,-0.75,4.5\n", 'column 1, "x",.* columns = ', ["Y", "z"]),
        ("1,0.5,-1.25\n2,2.0,0.003\n3,-0.75,4.5\n", r"column 1 may .* columns = \[2, 3\]", [2, 3]),
        ("a,b,year\n0.5,-1.25,2019\n2,0.003,2020\n-0.75,4.5,2019\n", '"year"', ["a", "b"]),
        ("a,b,Total\n0.5,-1.25,-0.75\n2,0.003,2.003\n-0.75,4.5,3.75\n", "a total", ["a", 2]),
        ("a,b,note\n0.5,-1.25,ok\n2,0.003,\n-0.75,4.5,ok\n", 'text such as "ok"', ["a", "b"]),
        ("b,day,a\n-1.25,1/2/24,0.5\n0.003,2/2/24,2\n4.5,3/2/24,-0.75\n", "1/2/24", ["a", "b"]),
        ("0,1\n0.5,-1.25\n2.0,0.003\n-0.75,4.5\n", r"line 1 may be a header.* = \[2\]", (2,)),
        ("land,2019,2020\na,0.5,-1.25\nb,2,0.003\nc,-0.75,4.5\n", "line 1 may be a header", (2,)),
        ("400.5,410.5\n0.5,-1.25\n2,0.003\n-0.75,4.5\n", "line 1 may be a header", (2,)),
        ("a,0.5,-1.25\nb,2,0.003\nc,-0.75,4.5\nTotal,1.75,3.25\n", r"line 4 .*\[1, 3\]", (1, 3)),
        ("x,y\n0.5,-1.25\n2,0.003\n-0.75,4.5\n\n1.75,3.253\n", r"line 6 is the sum", (2, 4)),
        ("x,y\n0.5,-1.25\n2,0.003\n-0.75,4.5\nSource: us\n", "line 5, column 2", (2, 4)),
    ],
)
def test_an_ambiguous_csv_is_rejected_until_columns_or_lines_is_given(
    read_csv_text, text, message, value
):
    with pytest.raises(InputError, match=message):
        read_csv_text(text)
    name = "columns" if isinstance(value, list) else "lines"
    np.testing.assert_array_equal(read_csv_text(text, **{name: tuple(value)}), MATRIX)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"columns": (0,)}, "columns has 0. Give a number from 1 to 3"),
        ({"columns": ("wieght",)}, 'Did you mean "weight"'),
        ({"columns": ("x",)}, "matches several"),
        ({"columns": (1, "weight")}, "repeats one"),
        ({"lines": (9,)}, "no rows of numbers from line 9"),
        ({"lines": (3, 2)}, r"Give \[first\] or"),
    ],
)
def test_an_invalid_selection_is_rejected(read_csv_text, parameters, message):
    with pytest.raises(InputError, match=message):
        read_csv_text("weight,x,x\n0.5,1.5,2.5\n", **parameters)


def test_a_data_frame_is_read_like_a_file_and_recorded_in_data_read(tmp_path):
    frame = pd.DataFrame(MATRIX, columns=["a", "b"])
    frame[["b", "a"]].to_csv(tmp_path / "arms.csv")
    env = Dataset(tasks=frame.assign(task_id=[101, 102, 104]), arms=tmp_path / "arms.csv")
    np.testing.assert_allclose(env.draw_arms(None), MATRIX)
    layout = Sweep(read_spec({"env": env, "policy": [RE()]})).layout
    summary = {"rows": 3, "columns": ["a", "b"]}
    assert json.loads(layout.attrs["data_read"]) == [
        {
            "tasks": summary | {"sha256": env.tasks.digest, "left_out": ["task_id"]},
            "arms": summary | {"file": env.arms, "left_out": [1]},
        }
    ]
    with pytest.raises(InputError, match=r'arms column 3, "who", may be .* arm_columns = '):
        Dataset(tasks=frame, arms=frame.assign(who=[101, 102, 104]))
    assert Dataset(tasks=np.array(MATRIX), columns=[2]).read["tasks"] == {"rows": 3, "columns": [2]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "x,y\n1.5,2\n\n3.5\n5.5,6\n",
            "line 4, column 2: the row has 1 cells, and the others have 2",
        ),
        ("1.5,2\n3.5,4,9\n5.5,6\n", "line 2, column 3: the row has 3 cells"),
        ("1.5,2,3\n3.5,,9\n", "line 2, column 2: the empty cell"),
        ("x,y,z\n1.5,2,\n3.5,4,\n", "line 2, column 3: the empty cell"),
        ("1.5,2\n,4\n", "line 2, column 1: the empty cell"),
        ("1.5,2\n3.5,inf\n", 'line 2, column 2: "inf" is not a finite'),
        ("nan,nan\n3.5,1\n", 'line 1, column 1: "nan" is not a finite'),
        ("NA,NA\n3.5,1\n", 'line 1, column 1: "NA"'),
        ("x,y\n#N/A,#N/A\n3.5,1\n", 'line 2, column 1: "#N/A"'),
        ("a,NA,NA\nb,3.5,1\n", 'line 1, column 2: "NA"'),
        ("name,x,y\na,,\nb,3.5,1\n", "line 2, column 2: the empty cell"),
        ("NA,0.5,2\nNA,3.5,1\n", 'line 1, column 1: "NA"'),
        ("x,y\n12%,0.5\n7%,1.5\n", 'line 2, column 1: "12%"'),
        (",1\n0.5,1.5\n", "line 1, column 1: the empty cell"),
        ("x;y\n1.234;5\n2.500;7\n", "decimals or thousands"),
        ("1.5,2\n1e999,1\n", 'line 2, column 1: "(1e999|inf)"'),
        ("1.5,n/a\n3.5,4\n", 'line 1, column 2: "n/a"'),
        ("1.5,2\n#N/A,4\n", 'line 2, column 1: "#N/A"'),
        ("1,5;2,5\n1.234;4,5\n", 'line 2, column 1: "1.234"'),
        ('"1,234",5.5\n"2,000",1.5\n', "decimals or thousands"),
        ("1,7,3\n2,5,1\n3,0,0\n", "an index or data"),
        ("0,1\n1,0\n", "may be a header or data"),
        ("x,y\n", "no rows of numbers"),
        ("", "no rows of numbers"),
        ("1.5,2\n".encode("utf-16"), "Save it as CSV in UTF-8"),
    ],
)
def test_an_invalid_or_ambiguous_csv_reports_the_location_and_the_cause(
    read_csv_text, text, message
):
    with pytest.raises(InputError, match=message):
        read_csv_text(text)


@settings(max_examples=500)
@given(st.text('01.,;-e"x \t\n\r#', max_size=30))
def test_any_text_gives_a_matrix_or_an_input_error(read_csv_text, text):
    try:
        assert np.isfinite(read_csv_text(text)).all()
    except InputError as error:
        assert "tasks.csv" in str(error)


def test_npy_is_read_without_pickle(tmp_path):
    np.save(tmp_path / "valid.npy", np.array(MATRIX, "float32", order="F"))
    np.testing.assert_allclose(read_vectors(tmp_path / "valid.npy").values, MATRIX)
    np.save(tmp_path / "objects.npy", np.array(MATRIX, object))
    (tmp_path / "truncated.npy").write_bytes((tmp_path / "valid.npy").read_bytes()[:-5])
    for name in ("objects.npy", "truncated.npy"):
        with pytest.raises(InputError, match="damaged, or holds Python objects"):
            read_vectors(tmp_path / name)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1.0, 2.0], r"shape \(2,\)"),
        ([[1.0], [2.0, 3.0]], "different lengths"),
        ([[1j]], '"1j" is not'),
        ([[1.0, 2.0], [np.inf, 3.0]], 'row 2, column 1: "inf"'),
    ],
)
def test_an_array_must_be_a_finite_real_matrix(values, message):
    with pytest.raises(InputError, match=message):
        read_vectors(values)
