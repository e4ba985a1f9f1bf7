"""A table is read exactly as it is written, or rejected with advice that works."""

import io

import jax
import numpy as np
import pandas as pd
import pytest
from advice_checks import (
    assert_same_data,
    capture_error_message,
    evaluate_advised_code,
    parse_advised_parameter,
)
from agreement import assert_mean
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_tables import DENSE_RATINGS, PARAMETERS, RATINGS, SPARSE_RATINGS, VALUES_ONLY, X, Y
from scipy.io import mmwrite

from repjax import InputError, simulate
from repjax._xla.keys import make_replicate_key
from repjax.data.labels import encode_labels
from repjax.data.tables import Selection, read_vectors
from repjax.envs import Dataset, Drifting, Labelled, Parallel, Ratings
from repjax.policies import LinTS, Random

CLASS_INDICES = np.arange(60) % 3
PAIRS = RATINGS[["user", "item"]]
IMPLICIT_PARAMETERS = {"d": 3, "K": 3, "offer": "one_positive"}


def test_a_feature_that_leaks_the_labels_is_rejected():
    table = X.assign(target=CLASS_INDICES)
    for labels in table.target, Y:
        parameters = parse_advised_parameter(
            capture_error_message(Labelled, table, labels=labels), "columns"
        )
        assert_same_data(Labelled(table, labels=labels, **parameters), Labelled(X, labels=Y))


def test_rows_are_matched_by_name(write_file):
    shuffled = X.sample(frac=1, random_state=0)
    y = pd.Series(Y, name="label")
    expected = Labelled(shuffled.to_numpy(), labels=Y[shuffled.index])
    assert_same_data(Labelled(shuffled, labels=y), expected)
    assert_same_data(
        Labelled(write_file(shuffled.to_csv()), labels=write_file(y.to_csv())), expected
    )
    paths = (
        write_file(table.set_axis(table.index + 7).to_csv(index_label="id"))
        for table in (shuffled, y)
    )
    assert_same_data(Labelled(*paths), expected)
    assert "NumPy array" in capture_error_message(Labelled, X, labels=y.set_axis(y.index + 1))


def test_tasks_and_arms_with_different_headers_are_rejected():
    tasks = X.iloc[:, :3].set_axis(["segment", "u", "v"], axis=1)
    arms = X.iloc[:5, 3:6].set_axis(["u", "v", "bias"], axis=1)
    with pytest.raises(InputError, match='only one has "bias"') as caught:
        Dataset(tasks=tasks, arms=arms)
    env = Dataset(
        tasks=tasks, arms=arms, **parse_advised_parameter(str(caught.value), "arm_columns")
    )
    np.testing.assert_allclose(env.draw_arms(None), arms, rtol=1e-6)


def test_a_feature_is_not_dropped_for_its_name():
    table = X.assign(glycemic_index=40 + np.arange(60) * 7 % 11)
    assert Labelled(table, labels=Y).read["features"]["columns"] == list(table)
    assert '"state_ID", may be' in capture_error_message(
        Labelled, X.assign(state_ID=X.x0 > 0), labels=Y
    )


def test_a_first_column_of_categories_is_rejected_like_any_other(write_file):
    table = X.assign(colour=np.where(np.arange(60) < 59, "red", "blue"), label=Y)
    path = write_file(table[["colour", *X, "label"]].to_csv())
    message = capture_error_message(Labelled, path, label_column="label")
    encoded = Labelled(
        evaluate_advised_code(message, None), **parse_advised_parameter(message, "label_column")
    )
    assert encoded.d == 14


def test_ids_are_checked_for_uniqueness_beyond_the_sample():
    ids = np.append(np.arange(299) * 7 % 299, 5)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), columns=["a", "b"])
    with pytest.raises(InputError, match='"id", may be'):
        read_vectors(table.assign(id=ids))


def test_a_shuffled_index_without_a_header_is_rejected(write_file):
    integers = (10 * X).round().astype(int).sample(frac=1, random_state=0)
    path = write_file(integers.to_csv(header=False))
    labels = Y[integers.index]
    parameters = parse_advised_parameter(
        capture_error_message(Labelled, path, labels=labels), "columns"
    )
    assert_same_data(
        Labelled(path, labels=labels, **parameters), Labelled(integers.to_numpy(), labels=labels)
    )


def test_a_time_column_in_a_path_advises_columns(write_file):
    path = write_file(X.iloc[:, :2].set_axis(np.arange(60) / 2).to_csv(index_label="time"))
    with pytest.raises(InputError, match='"time", may be') as caught:
        Drifting(path=path)
    assert Drifting(path=path, **parse_advised_parameter(str(caught.value), "columns")).d == 2


def test_the_default_pandas_header_is_not_read_as_a_rating(write_file):
    path = write_file(RATINGS.set_axis(range(3), axis=1).to_csv())
    assert_same_data(Ratings(path, columns=[2, 3, 4], **PARAMETERS), Ratings(RATINGS, **PARAMETERS))


@pytest.mark.parametrize("code", [255, 250])
def test_a_value_far_above_the_scale_is_rejected_until_missing_is_given(code):
    table = RATINGS.assign(rating=np.arange(len(RATINGS)) % 101)
    filled = table.assign(rating=table.rating.where(table.index % 9 > 0, code))
    parameters = parse_advised_parameter(
        capture_error_message(Ratings, filled, **PARAMETERS), "missing"
    )
    assert_same_data(
        Ratings(filled, **PARAMETERS, **parameters),
        Ratings(table[table.index % 9 > 0], **PARAMETERS),
    )


def test_a_label_with_a_comma_is_a_separate_class():
    assert encode_labels(["1,0", "1", "2", "2.0"])[0] == ["1", "1,0", "2"]


@pytest.mark.parametrize(
    ("field_type", "value"), [("integer", "3.5"), ("integer", "3,5"), ("real", "3,5")]
)
def test_a_matrix_market_value_is_not_truncated(write_file, field_type, value):
    text = f"%%MatrixMarket matrix coordinate {field_type} general\n2 2 2\n1 1 4\n2 2 {value}\n"
    assert f'"2 2 {value}"' in capture_error_message(Ratings, write_file(text))


def test_the_advice_to_melt_names_missing():
    table = DENSE_RATINGS.fillna(0)
    message = capture_error_message(Ratings, table, **PARAMETERS)
    melted = Ratings(
        evaluate_advised_code(message, table),
        **PARAMETERS,
        **parse_advised_parameter(message, "missing"),
    )
    assert_same_data(melted, Ratings(RATINGS, **PARAMETERS))


def test_an_unknown_rating_header_advises_columns(write_file):
    path = write_file(
        RATINGS.set_axis(["user_id", "item_id", "response"], axis=1).to_csv(index=False)
    )
    parameters = parse_advised_parameter(
        capture_error_message(Ratings, path, **PARAMETERS), "columns"
    )
    assert_same_data(Ratings(path, **PARAMETERS, **parameters), Ratings(RATINGS, **PARAMETERS))


@pytest.mark.parametrize(
    "ids", [range(60), [f"w{index}" for index in range(60)]], ids=["numbers", "text"]
)
def test_vector_cells_are_rejected_with_an_expression_that_splits_them(write_file, ids):
    values = X.iloc[:, :3] * [1e-5, 1, 1]
    cells = pd.DataFrame({"id": ids, "vector": [" ".join(map(str, row)) for row in values.values]})
    message = capture_error_message(
        Labelled, write_file(cells.to_csv(sep=";", index=False)), labels=Y
    )
    assert_same_data(
        Labelled(evaluate_advised_code(message, None), labels=Y), Labelled(values, labels=Y)
    )


def test_a_very_wide_table_is_read(write_file):
    values = np.random.default_rng(0).normal(size=(12, 5400))
    stream = io.StringIO()
    np.savetxt(stream, values)
    path = write_file(stream.getvalue())
    np.testing.assert_array_equal(read_vectors(path).values, values)
    assert Labelled(path, labels=Y[:12], d=4, K=4).problem.d == 4


def test_the_sweep_command_reports_omitted_id_columns(run_cli, tmp_path):
    X.iloc[:4, :2].to_csv(tmp_path / "t.csv", index_label="task_id")
    spec = 'seeds = 1\nenv = { name = "dataset", tasks = "t.csv" }\npolicy = [{ name = "re" }]'
    (tmp_path / "s.toml").write_text(spec)
    assert 'as they name its rows: ["task_id"]' in run_cli("sweep", "s.toml", "--out", "a").stderr


AMBIGUOUS_HEADERS = [
    "a",
    "glycemic_index",
    "state_ID",
    "user",
    "time",
    "name",
    "index",
    "x y",
    "no",
    "Total",
]


@pytest.mark.slow
@settings(max_examples=200)
@given(st.integers(0, 10**6), st.sampled_from([",", ";", "\t", None]), st.booleans())
def test_any_table_is_read_as_written_or_rejected(write_file, seed, separator, index):
    rng = np.random.default_rng(seed)
    row_count = rng.choice([12, 40, 260])
    names = rng.choice(AMBIGUOUS_HEADERS, rng.integers(1, 5), replace=False)
    samples_by_distribution = (
        rng.normal(size=(4, row_count)).round(3),
        rng.integers(0, 2, (4, row_count)),
        rng.poisson(3, (4, row_count)),
    )
    features = pd.DataFrame(
        {
            name: samples_by_distribution[rng.integers(3)][position]
            for position, name in enumerate(names)
        }
    )
    extras = {
        "task_id": rng.permutation(row_count) * 3,
        "title": [f"film {index}" for index in range(row_count)],
        "colour": rng.choice(["red", "blue"], row_count),
    }
    extras = {name: cells for name, cells in extras.items() if rng.random() < 0.4}
    table = features.assign(**extras).sample(frac=1, random_state=0)
    table = table.sample(frac=1, axis=1, random_state=seed)
    data_columns = [name for name in table if name in features]
    source = write_file(table.to_csv(sep=separator, index=index)) if separator else table
    try:
        vectors = read_vectors(source)
        assert vectors.columns == data_columns and "colour" not in extras
    except InputError:
        try:
            vectors = read_vectors(source, Selection(tuple(data_columns)))
        except InputError as error:
            assert "decimals or thousands" in str(error) or "lines = " in str(error)
            return
    np.testing.assert_array_equal(vectors.values, table[data_columns])


@pytest.mark.filterwarnings("ignore:.*has no header")
def test_pairs_in_any_format_advise_offer_and_give_the_same_table(write_file, tmp_path):
    expected = Ratings(PAIRS, **IMPLICIT_PARAMETERS)
    logged = pd.concat([PAIRS, PAIRS[:9]]).assign(timestamp=881250949)
    texts = [PAIRS.to_csv(index=False, sep=separator) for separator in ",;\t "]
    texts += [PAIRS.to_csv(), PAIRS.to_csv(**VALUES_ONLY)]
    for table in PAIRS, logged, *map(write_file, texts):
        assert 'offer = "one_positive"' in capture_error_message(Ratings, table, **PARAMETERS)
        assert_same_data(Ratings(table, **IMPLICIT_PARAMETERS), expected)
    mmwrite(tmp_path / "m.mtx", SPARSE_RATINGS, field="pattern")
    assert_same_data(Ratings(SPARSE_RATINGS, **IMPLICIT_PARAMETERS), expected)
    assert_same_data(Ratings(tmp_path / "m.mtx", **IMPLICIT_PARAMETERS), expected)
    parameters = parse_advised_parameter(
        capture_error_message(Ratings, RATINGS, **IMPLICIT_PARAMETERS), "columns"
    )
    assert_same_data(Ratings(RATINGS, **IMPLICIT_PARAMETERS, **parameters), expected)
    text_ids_path = write_file(("x" + PAIRS.astype(str)).to_csv(**VALUES_ONLY))
    assert "first_line = 1 keeps it" in capture_error_message(
        Ratings, text_ids_path, **IMPLICIT_PARAMETERS
    )
    assert_same_data(Ratings(text_ids_path, first_line=1, **IMPLICIT_PARAMETERS), expected)


def test_a_round_offers_one_positive_item_among_uniform_negatives():
    env = Ratings(PAIRS, **IMPLICIT_PARAMETERS)
    task = np.int32(env._starts[0]), np.int32(env._counts[0])
    draw_offers = jax.vmap(lambda seed: env._draw_round_rows(task, make_replicate_key(0, seed)))
    items, rewards = map(np.asarray, draw_offers(np.arange(4000)))
    user_items = PAIRS.item[PAIRS.user == int(env.played_users[0])].to_numpy() - 1
    np.testing.assert_array_equal(np.isin(items, user_items), rewards == 1)
    assert (rewards.sum(axis=1) == 1).all() and (np.diff(np.sort(items)) > 0).all()
    for item in range(15):
        probability = 1 / len(user_items) if item in user_items else 2 / (15 - len(user_items))
        assert_mean((items == item).any(axis=1), probability)
    assert_mean(rewards[:, 0], 1 / 3)


@pytest.mark.slow
def test_preferences_in_implicit_feedback_can_be_learned():
    rng = np.random.default_rng(0)
    is_same_cluster = np.arange(80)[:, None] % 4 == np.arange(60) % 4
    positive_pairs = np.argwhere(is_same_cluster & (rng.random((80, 60)) < 0.8))
    env = Ratings(
        pd.DataFrame(positive_pairs, columns=["user", "item"]),
        offer="one_positive",
        d=4,
        K=5,
        tau=4,
    )
    assert_mean(simulate(Random(), Parallel(env), seeds=64).regret, 400 * 4 / 5)
    assert simulate(LinTS(), env, seeds=64, dtype="float64").regret.mean() < 400 * 2 / 5
