"""`min_rating`, `layout = "lists"`, arrays of pairs, matrices, and summary rows among ratings."""

import itertools

import numpy as np
import pandas as pd
import pytest
from advice_checks import (
    assert_same_data,
    capture_error_message,
    evaluate_advised_code,
    parse_advised_parameter,
)
from sample_tables import PARAMETERS, RATINGS, SPARSE_RATINGS, VALUES_ONLY
from scipy import sparse
from scipy.io import mmwrite

from repjax.envs import Ratings
from repjax.sweep.run import Sweep
from repjax.sweep.spec import read_spec

pytestmark = pytest.mark.filterwarnings("ignore:.*has no header")

# With `noise` and `norm_max` given, construction fits nothing.
PARAMETERS = PARAMETERS | {"noise": 1, "norm_max": 1}
IMPLICIT_PARAMETERS = PARAMETERS | {"K": 3, "offer": "one_positive"}
LIST_PARAMETERS = IMPLICIT_PARAMETERS | {"layout": "lists"}
CLICKS = RATINGS.assign(rating=(RATINGS.rating >= 4).astype(int))
PAIRS = RATINGS.loc[RATINGS.rating >= 4, ["user", "item"]]
EXPECTED = Ratings(PAIRS, **IMPLICIT_PARAMETERS)
BINARY_MATRIX = pd.crosstab(PAIRS.user, PAIRS.item)


def to_lists(pairs):
    return [[user, *items] for user, items in pairs.groupby("user", sort=False).item]


def format_lists(pairs, separator=" "):
    return "".join(separator.join(map(str, row)) + "\n" for row in to_lists(pairs))


@pytest.mark.parametrize("prefix", ["", "x"], ids=["numeric ids", "text ids"])
@pytest.mark.parametrize(
    "footer", ["Total,6000,{sum}", "Gesamtsumme,6000,{sum}", "7,6000,{sum}", "MEAN,6000,3.01"]
)
def test_a_summary_row_is_rejected(write_file, prefix, footer):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(list(np.ndindex(100, 60)), columns=["user", "item"])
    table = (prefix + table.astype(str)).assign(rating=rng.integers(1, 6, 6000))
    path = write_file(table.to_csv(index=False) + footer.format(sum=table.rating.sum()))
    assert "line 6002" in capture_error_message(Ratings, path, **PARAMETERS)
    assert "row 6001" in capture_error_message(Ratings, pd.read_csv(path), missing=[], **PARAMETERS)


def test_a_summary_row_is_rejected_in_any_position_and_among_pairs(write_file):
    text = RATINGS.to_csv(index=False).replace("\n2,", "\n1,Total,31\n2,", 1)
    assert 'the item "Total"' in capture_error_message(Ratings, write_file(text), **PARAMETERS)
    text = PAIRS.to_csv(index=False) + f"Total,{len(PAIRS)}\n"
    assert 'the user "Total"' in capture_error_message(
        Ratings, write_file(text), **IMPLICIT_PARAMETERS
    )


def test_a_text_id_may_be_a_summary_word():
    table = RATINGS.assign(user=("u" + RATINGS.user.astype(str)).replace("u9", "all"))
    assert Ratings(table, **PARAMETERS).read["ratings"]["rows"] == len(RATINGS)


def test_clicks_advise_min_rating(write_file):
    positives_first = pd.concat([CLICKS[CLICKS.rating == 1]] * 3 + [CLICKS])
    for table in (
        CLICKS,
        CLICKS.rename(columns={"rating": "clicked"}).astype({"clicked": bool}),
        write_file(CLICKS.assign(timestamp=881250949).to_csv(sep=";")),
        write_file(CLICKS.to_csv(**VALUES_ONLY)),
        write_file(positives_first.to_csv(**VALUES_ONLY)),
    ):
        message = capture_error_message(Ratings, table, **IMPLICIT_PARAMETERS)
        assert "columns =" not in message
        assert_same_data(
            Ratings(table, **IMPLICIT_PARAMETERS, **parse_advised_parameter(message, "min_rating")),
            EXPECTED,
        )
    table = CLICKS.set_axis(["a", "b", "c"], axis=1)
    message = capture_error_message(Ratings, table, **IMPLICIT_PARAMETERS)
    parameters = parse_advised_parameter(message, "min_rating") | parse_advised_parameter(
        message, "columns"
    )
    assert_same_data(Ratings(table, **IMPLICIT_PARAMETERS, **parameters), EXPECTED)


def test_min_rating_equals_filtering_the_table(tmp_path):
    mmwrite(tmp_path / "r.mtx", SPARSE_RATINGS)
    low_only = pd.DataFrame({"user": [0, 1], "item": [1, 0], "rating": [1, 2]})
    for table in (RATINGS, pd.concat([RATINGS, low_only]), SPARSE_RATINGS, tmp_path / "r.mtx"):
        assert_same_data(Ratings(table, min_rating=4, **IMPLICIT_PARAMETERS), EXPECTED)
        env = Ratings(table, min_rating=3, **PARAMETERS)
        assert_same_data(env, Ratings(RATINGS[RATINGS.rating >= 3], **PARAMETERS))
        assert env.read["ratings"]["rows"] == (RATINGS.rating >= 3).sum()
    single_precision = RATINGS.assign(
        rating=np.where(RATINGS.rating >= 4, 0.7, 0.2).astype("float32")
    )
    assert_same_data(Ratings(single_precision, min_rating=0.7, **IMPLICIT_PARAMETERS), EXPECTED)


def test_min_rating_applies_to_the_last_of_repeated_ratings():
    revised = pd.concat([RATINGS.assign(rating=5), RATINGS])
    assert_same_data(
        Ratings(revised, min_rating=4, repeated="last", **IMPLICIT_PARAMETERS), EXPECTED
    )


@pytest.mark.parametrize(
    ("table", "parameters", "expected_message"),
    [
        (RATINGS, IMPLICIT_PARAMETERS | {"min_rating": 6}, "Lower it to 5"),
        (PAIRS, IMPLICIT_PARAMETERS | {"min_rating": 1}, "Remove min_rating"),
        (RATINGS, IMPLICIT_PARAMETERS | {"min_rating": 1, "columns": [1, 2]}, "min_rating needs"),
        (RATINGS, IMPLICIT_PARAMETERS | {"columns": [1, 2, 3]}, "set min_rating"),
        (PAIRS, PARAMETERS | {"layout": "lists"}, 'offer = "one_positive"'),
        (PAIRS, LIST_PARAMETERS | {"min_rating": 1}, "min_rating has no effect"),
        (PAIRS, LIST_PARAMETERS | {"columns": [1, 2]}, "columns has no effect"),
        (sparse.eye_array(3), LIST_PARAMETERS, "Remove layout"),
        (BINARY_MATRIX, LIST_PARAMETERS, "reset_index"),
        (BINARY_MATRIX.to_numpy(), LIST_PARAMETERS, "Remove layout"),
        (PAIRS.groupby("user").item.agg(list).reset_index(), LIST_PARAMETERS, "explode"),
    ],
    ids=range(11),
)
def test_parameters_that_do_not_fit_the_table_are_rejected(table, parameters, expected_message):
    assert expected_message in capture_error_message(Ratings, table, **parameters)


def test_a_binary_matrix_is_rejected_with_an_expression_that_lists_its_pairs(write_file):
    for table in (
        BINARY_MATRIX,
        BINARY_MATRIX.reset_index(),
        BINARY_MATRIX.astype(bool),
        BINARY_MATRIX.to_numpy(),
        write_file(BINARY_MATRIX.to_csv()),
        write_file(BINARY_MATRIX.add_prefix("m").to_csv(sep=";")),
        write_file(BINARY_MATRIX.to_csv(sep=" ", **VALUES_ONLY)),
        write_file(BINARY_MATRIX.astype(bool).to_csv(**VALUES_ONLY)),
        write_file(BINARY_MATRIX.replace(0, np.nan).add_prefix("m").to_csv()),
    ):
        message = capture_error_message(Ratings, table, **IMPLICIT_PARAMETERS)
        assert "columns = [1, 2]" not in message
        assert_same_data(
            Ratings(evaluate_advised_code(message, table), **IMPLICIT_PARAMETERS), EXPECTED
        )
    for table in (BINARY_MATRIX.to_numpy(), write_file(BINARY_MATRIX.to_csv(**VALUES_ONLY))):
        message = capture_error_message(Ratings, table, columns=[1, 2], **IMPLICIT_PARAMETERS)
        assert_same_data(
            Ratings(evaluate_advised_code(message, table), **IMPLICIT_PARAMETERS), EXPECTED
        )


@pytest.mark.parametrize("separator", [" ", "\t", ",", ";"])
@pytest.mark.parametrize("item_count", [2, 3, 6, None], ids=str)
def test_lists_advise_layout_and_equal_their_pairs(write_file, separator, item_count):
    pairs = PAIRS
    if item_count:
        pairs = RATINGS.sample(frac=1, random_state=0).groupby("user").head(item_count).iloc[:, :2]
    path = write_file(format_lists(pairs, separator))
    message = capture_error_message(Ratings, path, **IMPLICIT_PARAMETERS)
    assert 'layout = "lists"' in message and "columns =" not in message
    assert_same_data(Ratings(path, **LIST_PARAMETERS), Ratings(pairs, **IMPLICIT_PARAMETERS))


def test_lists_as_users_save_them_equal_their_pairs(write_file):
    text = format_lists(PAIRS)
    padded = pd.DataFrame(list(itertools.zip_longest(*to_lists(PAIRS)))).T
    assert 'layout = "lists" and offer' in capture_error_message(
        Ratings, write_file(text), **PARAMETERS
    )
    for table in (
        padded,
        padded.to_numpy(),
        to_lists(PAIRS),
        write_file(padded.to_csv(**VALUES_ONLY)),
        write_file("\ufeff" + text.replace("\n", " \r\n\r\n")),
        write_file("Purchases, by user\n\n# 2024\nuser items\n" + text + "99\n"),
        write_file(format_lists(PAIRS[::2]) + format_lists(PAIRS[1::2])),
        write_file(format_lists("id " + PAIRS.astype(str), ",")),
    ):
        assert_same_data(Ratings(table, **LIST_PARAMETERS), EXPECTED)
    filled = padded.fillna(-1).astype(int)
    parameters = parse_advised_parameter(
        capture_error_message(Ratings, filled, **LIST_PARAMETERS), "missing"
    )
    assert_same_data(Ratings(filled, **LIST_PARAMETERS, **parameters), EXPECTED)


@pytest.mark.parametrize(
    ("first_line", "pairs"),
    [
        ("Export 12", PAIRS),
        ("2024 purchases", PAIRS),
        (f"{PAIRS.user.nunique()} 15", PAIRS),
        ("0 1 2 3", PAIRS - 1),
        ("user items", "x" + PAIRS.astype(str)),
    ],
    ids=["title", "title with a year", "sizes", "default header", "text ids"],
)
def test_an_ambiguous_first_line_of_lists_advises_first_line(write_file, first_line, pairs):
    path = write_file(f"{first_line}\n{format_lists(pairs)}")
    parameters = parse_advised_parameter(
        capture_error_message(Ratings, path, **LIST_PARAMETERS), "first_line"
    )
    assert_same_data(Ratings(path, **LIST_PARAMETERS, **parameters), EXPECTED)


@pytest.mark.parametrize("line", ["{}\t{} {}", '{},"[{}, {}]"', "{};{},{}", "u{}\ti{} i{}"])
def test_lists_with_two_separators_are_rejected(write_file, line):
    text = "\n".join(line.format(user, user % 5, user % 3 + 5) for user in range(30))
    assert "same separator" in capture_error_message(Ratings, write_file(text), **LIST_PARAMETERS)


def test_an_array_is_read_if_columns_is_given(tmp_path):
    np.save(tmp_path / "pairs.npy", PAIRS)
    for table in (PAIRS.to_numpy(), PAIRS.to_numpy(float), tmp_path / "pairs.npy"):
        parameters = parse_advised_parameter(
            capture_error_message(Ratings, table, **IMPLICIT_PARAMETERS), "columns"
        )
        assert_same_data(Ratings(table, **IMPLICIT_PARAMETERS, **parameters), EXPECTED)
    assert_same_data(
        Ratings(PAIRS.to_numpy()[:, ::-1], columns=[2, 1], **IMPLICIT_PARAMETERS), EXPECTED
    )
    assert_same_data(
        Ratings(RATINGS.to_numpy(), columns=[1, 2, 3], **PARAMETERS), Ratings(RATINGS, **PARAMETERS)
    )
    message = capture_error_message(Ratings, CLICKS.to_numpy(), **IMPLICIT_PARAMETERS)
    parameters = parse_advised_parameter(message, "columns") | parse_advised_parameter(
        message, "min_rating"
    )
    assert_same_data(Ratings(CLICKS.to_numpy(), **IMPLICIT_PARAMETERS, **parameters), EXPECTED)


def test_equal_pairs_from_a_spec_have_one_work_hash(write_file):
    def get_work_hash(text, **parameters):
        env = (
            {"name": "ratings", "ratings": str(write_file(text))} | IMPLICIT_PARAMETERS | parameters
        )
        spec = read_spec({"env": env, "policy": [{"name": "random"}]})
        return Sweep(spec).layout.work_key.values.ravel().tolist()

    expected = get_work_hash(PAIRS.to_csv(index=False))
    assert get_work_hash(format_lists(PAIRS), layout="lists") == expected
    hash_at_three, hash_at_four = get_work_hash(RATINGS.to_csv(index=False), min_rating=[3, 4])
    assert [hash_at_four] == expected != [hash_at_three]
