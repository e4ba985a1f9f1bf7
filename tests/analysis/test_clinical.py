import io
import operator

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from repjax import InputError
from repjax.analysis import clinical_scores

PILE_BY_RULE = {"s": 1, "n": 2, "c": 3, "-": 4}


def make_log(sorts):
    """Return a log with a trial for each letter of `sorts`, which names the rule that it follows.

    Every card has the first pile's shape, the second's number and the third's colour.
    """
    choices = [PILE_BY_RULE[sort] for sort in sorts]
    return pd.DataFrame({"shape": 1, "number": 2, "colour": 3, "choice": choices})


def compute_scores(log):
    """Return categories, perseverative errors, trials to the first category, errors and trials."""
    return [score.item() for score in clinical_scores(log).values()]


PERFECT_SORTS = 2 * ("c" * 10 + "s" * 10 + "n" * 10)


@pytest.mark.parametrize(
    ("sorts", "expected"),
    [
        (PERFECT_SORTS, [6, 0, 10, 0, 60]),
        (PERFECT_SORTS + "s-c", [6, 0, 10, 0, 60]),
        ("c" * 200, [1, 118, 10, 118, 128]),
        ("sn" * 5, [0, 0, np.nan, 10, 10]),
        ("c" * 9 + "n" + "c" * 10, [1, 0, 20, 1, 20]),
        ("s" + "c" * 10 + "ccn-" + "s" * 10 + "sc", [2, 3, 11, 7, 27]),
    ],
)
def test_scores_match_reference_values(sorts, expected):
    np.testing.assert_array_equal(compute_scores(make_log(sorts)), expected)


def test_sort_matching_previous_and_current_rule_is_not_an_error():
    log = make_log("c" * 12)
    log.loc[10, "shape"] = 3
    assert compute_scores(log) == [1, 1, 10, 1, 12]


def test_recorded_rules_replace_the_schedule_and_each_gives_one_category_at_most():
    rules = ["number"] * 25 + ["colour"] * 6 + ["shape"] * 7
    log = make_log("n" * 26 + "c" * 5 + "s" * 7).assign(rule=rules)
    text = log.assign(correct=np.arange(38) != 25, seconds=1.5).to_csv()
    assert compute_scores(pd.read_csv(io.StringIO(text))) == [1, 1, 10, 1, 38]
    assert compute_scores(log.to_dict("list")) == [1, 1, 10, 1, 38]


def compute_reference_scores(sorts):
    rules = "csncsn"
    category_count = 0
    run_length = 0
    trials_to_first_category = np.nan
    error_count = 0
    perseverative_count = 0
    for trial, sort in enumerate(sorts, start=1):
        if sort == rules[category_count]:
            run_length += 1
        else:
            run_length = 0
            error_count += 1
            perseverative_count += category_count > 0 and sort == rules[category_count - 1]
        if run_length == 10:
            if category_count == 0:
                trials_to_first_category = trial
            run_length = 0
            category_count += 1
        if category_count == 6 or trial == 128:
            break
    return [category_count, perseverative_count, trials_to_first_category, error_count, trial]


RUNS = st.builds(operator.mul, st.sampled_from("csn-"), st.sampled_from([1, 9, 10, 11]))
SORT_SEQUENCES = st.lists(RUNS, min_size=1, max_size=20).map(
    lambda runs: ("".join(runs) * 140)[:140]
)


@given(st.lists(SORT_SEQUENCES, min_size=1, max_size=3))
def test_vectorized_scores_match_reference_loop(participants):
    logs = [make_log(sorts).rename_axis("round").to_xarray() for sorts in participants]
    scores = clinical_scores(xr.concat(logs, pd.Index(range(7, 7 + len(logs)), name="person")))
    for participant, sorts in enumerate(participants, start=7):
        np.testing.assert_array_equal(
            scores.sel(person=participant).to_dataarray(), compute_reference_scores(sorts)
        )


def test_table_of_several_participants_is_grouped_or_rejected():
    participants = {"ann": "c" * 200, "bob": PERFECT_SORTS, "eve": "sn" * 5}
    logs = [
        make_log(sorts).assign(who=participant, Trial=range(1, len(sorts) + 1))
        for participant, sorts in participants.items()
    ]
    table = pd.concat(logs, ignore_index=True)
    for log in (table, table.sort_values("Trial"), table.set_index("who"), table.to_dict("list")):
        scores = clinical_scores(log, by="who")
        for participant, sorts in participants.items():
            np.testing.assert_array_equal(
                scores.sel(who=participant).to_dataarray(), compute_reference_scores(sorts)
            )
    two_visits = pd.concat([table.assign(visit=1), table.assign(visit=2)])
    error_counts = clinical_scores(two_visits, by=["who", "visit"]).errors
    assert error_counts.values.tolist() == [[118, 118], [0, 0], [10, 10]]
    invalid_cases = {
        'from 200 to 1 in "Trial", at row 201': (table, None),
        'Score each with by="subject_id"': (table.rename(columns={"who": "subject_id"}), None),
        "from 199 to 0 in the index": (pd.concat(map(make_log, participants.values())), None),
        'who = "ann": log goes from 200 to 1': (two_visits, "who"),
        'Did you mean "who"': (table, "woh"),
        "a value in every trial": (table.assign(who=table.who.where(table.Trial > 1)), "who"),
    }
    for message, (log, by) in invalid_cases.items():
        with pytest.raises(InputError, match=message):
            clinical_scores(log, by)


def test_sorting_by_a_never_active_rule_is_not_perseverative():
    assert compute_scores(make_log("s" * 128)) == pytest.approx(
        [0, 0, np.nan, 128, 128], nan_ok=True
    )


VALID_LOG = make_log("csn")


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ("trials.csv", "log is a str"),
        (VALID_LOG.rename(columns={"colour": "color"}), 'no column "colour", only .*"color"'),
        (VALID_LOG[:0], "no trials"),
        (VALID_LOG.to_xarray(), 'no dimension "round"'),
        (VALID_LOG.to_dict("list") | {"shape": [1]}, r'"shape" has shape \(1,\)'),
        (VALID_LOG.assign(choice=[1, 0, 2]), r"choice = 0 in trial 2. Use one of \[1, 2, 3, 4\]"),
        (VALID_LOG.assign(choice=[1, 2, np.nan]), "choice = nan in trial 3"),
        (VALID_LOG.assign(choice=pd.array([1, None, 2])), "choice = <NA> in trial 2"),
        (VALID_LOG.assign(number=2.5), "number = 2.5 in trial 1"),
        (VALID_LOG.assign(colour="red"), 'colour = "red" in trial 1'),
        (VALID_LOG.assign(rule=1), 'rule = 1 in trial 1. Use one of .*"shape"'),
        (
            VALID_LOG.assign(correct=[1, 1, 0]),
            'correct = true in trial 2, .* "colour" that sort is wrong',
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_log_error_names_the_location(log, message):
    with pytest.raises(InputError, match=message):
        clinical_scores(log)
