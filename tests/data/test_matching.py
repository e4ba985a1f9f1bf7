"""Two tables are paired by name, and a row of units does not replace the names."""

import numpy as np
import pandas as pd
import pytest
from advice_checks import (
    assert_same_data,
    capture_error_message,
    evaluate_advised_code,
    parse_advised_parameter,
)
from sample_tables import PARAMETERS, RATINGS, X, Y

from repjax import InputError
from repjax.data.tables import Selection, read_vectors
from repjax.envs import Dataset, Labelled, Ratings

FEATURES = X.iloc[:, :2].set_axis(["a", "b"], axis=1)
EXPECTED = Labelled(FEATURES.to_numpy(), labels=Y)
FILENAMES = np.array([f"img{index}.png" for index in range(60)])
ORDER = np.random.default_rng(1).permutation(60)


@pytest.fixture(params=["DataFrame", "file", "file with index"])
def convert_frame(request, write_file):
    if request.param == "DataFrame":
        return lambda frame: frame
    return lambda frame: write_file(frame.to_csv(index=request.param == "file with index"))


@pytest.mark.parametrize(
    ("feature_header", "label_header", "ids"),
    [
        ("filename", "filename", FILENAMES),
        ("Filename", "image", FILENAMES),
        ("id", "sample_id", np.arange(60)),
        ("id", "sample_id", np.arange(60) * 7 + 1),
    ],
)
def test_rows_are_matched_by_name(convert_frame, feature_header, label_header, ids):
    features = convert_frame(FEATURES.assign(**{feature_header: ids}))
    labels = pd.DataFrame({label_header: ids[ORDER], "label": Y[ORDER]})
    one_hot = labels[[label_header]].join(pd.get_dummies(labels.label))
    for table in (labels, labels.iloc[:, ::-1], one_hot):
        assert_same_data(Labelled(features, labels=convert_frame(table)), EXPECTED)
    labels.loc[0, label_header] = "other.png" if ids is FILENAMES else 999
    assert "only one has" in capture_error_message(Labelled, features, labels=convert_frame(labels))


def test_a_shared_column_that_is_not_selected_matches_rows(convert_frame):
    features = convert_frame(FEATURES.assign(sample=np.arange(60) * 3))
    labels = convert_frame(pd.DataFrame({"sample": ORDER * 3, "label": Y[ORDER]}))
    assert_same_data(Labelled(features, labels=labels, columns=["a", "b"]), EXPECTED)


def test_an_id_column_is_matched_with_an_index():
    labels = pd.Series(Y[ORDER], index=FILENAMES[ORDER])
    assert_same_data(Labelled(FEATURES.assign(filename=FILENAMES), labels=labels), EXPECTED)


def test_rows_are_paired_by_position_if_one_table_has_no_names(convert_frame):
    labels = convert_frame(pd.DataFrame({"label": Y}))
    assert_same_data(Labelled(convert_frame(FEATURES.assign(id=ORDER)), labels=labels), EXPECTED)


def test_two_id_columns_that_disagree_are_rejected():
    features = FEATURES.assign(id=np.arange(60), filename=FILENAMES)
    labels = pd.DataFrame({"id": np.arange(60), "filename": FILENAMES[ORDER], "label": Y[ORDER]})
    assert "Keep one id column" in capture_error_message(Labelled, features, labels=labels)
    assert_same_data(Labelled(features, labels=labels.drop(columns="id")), EXPECTED)


@pytest.mark.parametrize("headers", [(2019, 2020), ("y2019", "y2020"), (0, 1), (1, 2)])
def test_columns_are_matched_by_name(convert_frame, headers):
    tasks = pd.DataFrame([["t", 1.5, 0.5]], columns=["name", *headers])
    arms = pd.DataFrame([["a", 0.25, 1.0], ["b", 2.25, 0.5]], columns=["name", *headers[::-1]])
    env = Dataset(tasks=convert_frame(tasks), arms=convert_frame(arms))
    np.testing.assert_array_equal(env._arms, [[1.0, 0.25], [0.5, 2.25]])


def test_year_headers_give_the_expected_regret(write_file):
    tasks = write_file("name,2019,2020\nt,1.0,0.0\n")
    env = Dataset(tasks=tasks, arms=write_file("name,2020,2019\na,0.25,1.0\nb,2.25,0.5\n"))
    means = env._arms @ env._thetas[0]
    assert 1000 * (means.max() - means.mean()) == 250


def test_other_integer_headers_are_rejected_and_default_ones_are_positions():
    tasks = FEATURES.set_axis([2019, 2020], axis=1)
    arms = FEATURES.set_axis([2020, 2021], axis=1)
    with pytest.raises(InputError, match='only one has "2021"') as caught:
        Dataset(tasks=tasks, arms=arms)
    env = Dataset(
        tasks=tasks, arms=arms, **parse_advised_parameter(str(caught.value), "arm_columns")
    )
    np.testing.assert_array_equal(env._arms, FEATURES)
    env = Dataset(tasks=tasks, arms=pd.DataFrame(FEATURES.to_numpy()))
    np.testing.assert_array_equal(env._arms, FEATURES)


def test_a_header_of_decimals_is_rejected_until_lines_is_given(write_file):
    path = write_file("name,0.5,1.5\nt,1.0,0.0\nu,0.25,2.5\n")
    lines = parse_advised_parameter(capture_error_message(read_vectors, path), "lines")["lines"]
    assert read_vectors(path, Selection(lines=tuple(lines))).columns == ["0.5", "1.5"]


@pytest.mark.parametrize(
    "units", [",m,s", "text,m,m", ",m,", "-,%,-", "-,-,-", ",1,m", ",[m],(1/s)"]
)
def test_a_row_of_units_advises_lines(write_file, units):
    body = FEATURES.set_axis(FILENAMES).to_csv(header=False)
    path = write_file(f"Measurements\nname,a,b\n{units}\n{body}")
    message = capture_error_message(Labelled, path, labels=Y)
    assert "units" in message and "categories" not in message
    env = Labelled(path, labels=Y, **parse_advised_parameter(message, "lines"))
    assert env.read["features"]["columns"] == ["a", "b"]
    assert_same_data(env, EXPECTED)


def test_a_row_of_units_in_a_data_frame_or_in_ratings_is_rejected(write_file):
    frame = pd.read_csv(write_file("a,b\nm,s\n" + FEATURES.to_csv(header=False, index=False)))
    message = capture_error_message(Labelled, frame, labels=Y)
    assert_same_data(Labelled(evaluate_advised_code(message, frame), labels=Y), EXPECTED)
    path = write_file(RATINGS.to_csv(index=False).replace("\n", "\nid,id,stars\n", 1))
    parameters = parse_advised_parameter(
        capture_error_message(Ratings, path, **PARAMETERS), "first_line"
    )
    assert_same_data(Ratings(path, **PARAMETERS, **parameters), Ratings(RATINGS, **PARAMETERS))


@pytest.mark.parametrize("header", ["name,b,a", "name,2020,2019"])
def test_a_skipped_row_is_not_the_header(write_file, header):
    path = write_file(f"{header}\nt,3,4\nu,2,0\nv,1,5\n")
    assert read_vectors(path, Selection(lines=(3,))).columns == header.split(",")[1:]
