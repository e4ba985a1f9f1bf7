"""Irregular tables. Where one is rejected, the test applies the advice in the error message."""

import numpy as np
import pandas as pd
import pytest
from advice_checks import (
    assert_same_data,
    capture_error_message,
    evaluate_advised_code,
    parse_advised_parameter,
)
from sample_tables import DENSE_RATINGS, PARAMETERS, RATINGS, RNG, SPARSE_RATINGS, VALUES_ONLY, X, Y
from scipy import sparse
from scipy.io import mmwrite

import repjax
from repjax import InputError, RepjaxWarning
from repjax.envs import Labelled, Ratings


def test_matrix_market_and_sparse_arrays_are_read(tmp_path):
    mmwrite(tmp_path / "r.mtx", SPARSE_RATINGS, comment="stars, 2024")
    for table in (
        tmp_path / "r.mtx",
        SPARSE_RATINGS,
        SPARSE_RATINGS.tocsr(),
        sparse.csc_matrix(SPARSE_RATINGS),
    ):
        assert_same_data(Ratings(table, **PARAMETERS), Ratings(RATINGS, **PARAMETERS))


@pytest.mark.parametrize("separator", [" ", ",", "\t"])
def test_a_line_of_sizes_advises_first_line(write_file, separator):
    text = f"24 15 {len(RATINGS)}\n" + RATINGS.to_csv(sep=" ", **VALUES_ONLY)
    path = write_file(text.replace(" ", separator))
    parameters = PARAMETERS | {"columns": [1, 2, 3]}
    message = capture_error_message(Ratings, path, **parameters)
    assert "line 1 " in message
    parameters |= parse_advised_parameter(message, "first_line")
    assert_same_data(Ratings(path, **parameters), Ratings(RATINGS, **PARAMETERS))


@pytest.mark.parametrize("code", [99, -999, -1, "?", ""])
def test_a_sentinel_rating_is_rejected_until_missing_lists_it(write_file, code):
    filled = DENSE_RATINGS.astype(object).fillna(code).stack().reset_index(name="rating")
    for table in (filled, write_file(filled.to_csv(index=False))):
        message = capture_error_message(Ratings, table, **PARAMETERS)
        for parameters in (parse_advised_parameter(message, "missing"), {"missing": code}):
            assert_same_data(
                Ratings(table, **PARAMETERS, **parameters), Ratings(RATINGS, **PARAMETERS)
            )


def test_empty_missing_keeps_a_rating_that_equals_a_sentinel():
    table = RATINGS.replace({"rating": {5: 99}})
    assert "missing = []" in capture_error_message(Ratings, table, **PARAMETERS)
    assert Ratings(table, missing=[], **PARAMETERS).read["ratings"]["rows"] == len(RATINGS)


def test_a_file_without_a_header_warns_of_the_assumed_column_order(write_file):
    path = write_file(RATINGS[["item", "user", "rating"]].to_csv(**VALUES_ONLY))
    with pytest.warns(RepjaxWarning, match='15 users, such as "1".* 24 items') as caught:
        Ratings(path, **PARAMETERS)
    parameters = parse_advised_parameter(str(caught[0].message), "columns")
    assert_same_data(Ratings(path, **PARAMETERS, **parameters), Ratings(RATINGS, **PARAMETERS))


@pytest.mark.parametrize(
    "make_table",
    [
        lambda write_file: DENSE_RATINGS,
        lambda write_file: DENSE_RATINGS.reset_index(),
        lambda write_file: write_file(DENSE_RATINGS.to_csv()),
        lambda write_file: write_file(DENSE_RATINGS.to_csv(sep="\t")),
        lambda write_file: write_file(
            DENSE_RATINGS.add_prefix("m").rename_axis(None).to_csv(sep=";", decimal=",")
        ),
        lambda write_file: write_file(DENSE_RATINGS.to_csv(na_rep="NA", sep=" ", **VALUES_ONLY)),
    ],
    ids=range(6),
)
def test_a_dense_matrix_is_rejected_with_an_expression_that_melts_it(write_file, make_table):
    table = make_table(write_file)
    message = capture_error_message(Ratings, table, **PARAMETERS)
    assert "matrix of users by items" in message
    assert_same_data(
        Ratings(evaluate_advised_code(message, table), **PARAMETERS), Ratings(RATINGS, **PARAMETERS)
    )


def test_two_tabs_are_one_separator(write_file):
    path_with_header = write_file(RATINGS.to_csv(index=False).replace(",", "\t\t"))
    assert_same_data(Ratings(path_with_header, **PARAMETERS), Ratings(RATINGS, **PARAMETERS))
    path_without_header = write_file(RATINGS.to_csv(**VALUES_ONLY).replace(",", "\t\t"))
    with pytest.warns(RepjaxWarning, match="24 users"):
        assert_same_data(Ratings(path_without_header, **PARAMETERS), Ratings(RATINGS, **PARAMETERS))


def test_the_table_may_be_a_positional_argument():
    assert Ratings(RATINGS, columns=["user", "item", "rating"], **PARAMETERS).columns[0] == "user"
    assert_same_data(Labelled(X, Y), Labelled(features=X, labels=Y))


def test_the_intercept_is_a_last_constant_feature_and_keeps_the_scale():
    without_intercept = Ratings(RATINGS, **PARAMETERS)
    with_intercept = Ratings(RATINGS, intercept=True, **PARAMETERS)
    assert with_intercept.problem.d == 4
    np.testing.assert_allclose(with_intercept._features[:, 3], 0.5)
    np.testing.assert_allclose(
        with_intercept._features[:, :3], without_intercept._features * 0.75**0.5
    )


@pytest.mark.parametrize("separator", ",|; \t")
def test_labels_beside_another_column_are_the_same_classes(write_file, separator):
    frame = pd.DataFrame({"split": np.repeat(["train", "test"], 30), "label": Y})
    path = write_file(frame.to_csv(sep=separator, index=False))
    assert_same_data(Labelled(X, labels=path), Labelled(X, labels=Y))


def test_labels_that_contain_spaces_are_not_split(write_file):
    path = write_file("\n".join(["species", *np.char.add("the ", Y)]))
    assert_same_data(Labelled(X, labels=path), Labelled(X, labels=Y))


def test_one_hot_labels_are_their_classes(write_file):
    one_hot = pd.get_dummies(Y)
    for labels in (
        one_hot,
        one_hot.to_numpy(int),
        write_file(one_hot.to_csv()),
        write_file((1 * one_hot).to_csv(**VALUES_ONLY)),
    ):
        assert_same_data(Labelled(X, labels=labels), Labelled(X, labels=Y))


def test_a_column_that_dominates_the_variance_advises_standardise():
    skewed = X.assign(x3=1000 * X.x3 + 5000)
    with pytest.raises(InputError, match=r'column "x3".*standardise = true.*standardise = false'):
        Labelled(skewed, labels=Y)
    assert Labelled(skewed, labels=Y, standardise=False).d == 12
    assert_same_data(
        Labelled(skewed, labels=Y, standardise=True), Labelled((X - X.mean()) / X.std(), labels=Y)
    )


def test_true_and_false_are_read(write_file):
    assert_same_data(
        Labelled(write_file((X > 0).to_csv(index=False)), labels=Y), Labelled(X > 0, labels=Y)
    )


@pytest.mark.parametrize("as_file", [False, True])
def test_text_columns_advise_both_exclusion_and_one_hot_encoding(write_file, as_file):
    def convert_frame(frame):
        return write_file(frame.to_csv(index=False)) if as_file else frame

    colours = RNG.choice(["red", "blue", "green"], 60)
    mixed = X.assign(colour=colours)
    table = convert_frame(mixed)
    message = capture_error_message(Labelled, table, labels=Y)
    assert '["colour"]' in message
    assert_same_data(
        Labelled(table, labels=Y, **parse_advised_parameter(message, "columns")),
        Labelled(X, labels=Y),
    )
    encoded = Labelled(pd.get_dummies(mixed), labels=Y)
    assert_same_data(Labelled(evaluate_advised_code(message, table), labels=Y), encoded)

    table = convert_frame(mixed.assign(kind=Y))
    message = capture_error_message(Labelled, table, label_column="kind")
    assert_same_data(
        Labelled(
            evaluate_advised_code(message, table),
            **parse_advised_parameter(message, "label_column"),
        ),
        encoded,
    )

    text_only = pd.DataFrame({"colour": colours, "size": RNG.choice(["big", "small"], 60)})
    table = convert_frame(text_only)
    message = capture_error_message(Labelled, table, labels=Y)
    assert_same_data(
        Labelled(evaluate_advised_code(message, table), labels=Y),
        Labelled(pd.get_dummies(text_only), labels=Y),
    )


def test_libsvm_is_rejected_with_an_expression_that_loads_it(write_file):
    lines = [f"{index % 2} 1:{row[0]} 3:{row[1]}\n" for index, row in enumerate(X.values)]
    path = write_file("".join(lines))
    message = capture_error_message(Labelled, path, label_column=1)
    assert "LIBSVM" in message and f"load_svmlight_file({str(path)!r})" in message


@pytest.mark.parametrize("name", ["age", "count"])
def test_a_first_column_of_integers_is_a_feature(name):
    table = pd.concat([pd.Series(RNG.integers(18, 25, 60), name=name), X], axis=1)
    assert Labelled(table, labels=Y).read["features"]["columns"][0] == name


def test_an_id_column_before_many_features_advises_columns(write_file):
    path = write_file(X.set_axis(X.index + 101).to_csv(header=False))
    parameters = parse_advised_parameter(capture_error_message(Labelled, path, labels=Y), "columns")
    assert_same_data(Labelled(path, labels=Y, **parameters), Labelled(X, labels=Y))


@pytest.mark.parametrize(
    "footer", ["Total" + ",1.5" * 12, ",".join(["sum up", *map(str, X.sum())])]
)
def test_a_last_row_of_totals_advises_lines(write_file, footer):
    path = write_file(X.rename("case {}".format).rename_axis("name").to_csv() + "\n" + footer)
    parameters = parse_advised_parameter(capture_error_message(Labelled, path, labels=Y), "lines")
    assert_same_data(Labelled(path, labels=Y, **parameters), Labelled(X, labels=Y))


def test_patience_sets_the_first_steps_and_its_default_is_twice_the_pace():
    def compute_first_mean(**parameters):
        prior = repjax.priors.Learned(**parameters).bind(repjax.protocols.Problem(1, 1, 9))
        posterior = repjax.posterior.Gaussian.init(np.ones(1), np.eye(1))
        return float(prior.learn(prior.init(None), posterior).mean[0])

    assert [compute_first_mean(pace=3), compute_first_mean(pace=3, patience=20)] == pytest.approx(
        [3 / 7, 3 / 21]
    )
    with pytest.raises(InputError, match="patience = 2 is less than pace = 3"):
        compute_first_mean(pace=3, patience=2)
