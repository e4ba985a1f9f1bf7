"""Every supported format of a ratings file gives the same table, and errors name their line."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sample_tables import VALUES_ONLY

from repjax import InputError
from repjax.data import ratings
from repjax.data.sources import as_field, open_source

RNG = np.random.default_rng(0)
PAIRS = np.argwhere(RNG.random((14, 12)) < 0.7)
RATINGS = pd.DataFrame(
    {
        "user": 3 * PAIRS[:, 0] + 2,
        "item": 7 * PAIRS[:, 1],
        "rating": RNG.integers(1, 11, len(PAIRS)) / 2,
    }
)
TIMESTAMPED = RATINGS.assign(timestamp=881250949 + RNG.integers(10**6, size=len(RATINGS)))
CSV = RATINGS.to_csv(index=False)


def format_with_savetxt(**options):
    stream = io.StringIO()
    np.savetxt(stream, RATINGS, **options)
    return stream.getvalue()


def format_with_header(*names):
    return RATINGS.set_axis(names, axis=1).to_csv(index=False)


FORMATS = {
    "plain": CSV,
    "MovieLens": TIMESTAMPED.set_axis(["userId", "movieId", "rating", "timestamp"], axis=1).to_csv(
        index=False
    ),
    "u.data": TIMESTAMPED.sample(frac=1, random_state=0).to_csv(sep="\t", **VALUES_ONLY),
    "ratings.dat": TIMESTAMPED.to_csv(**VALUES_ONLY).replace(",", "::"),
    "no header": RATINGS.to_csv(**VALUES_ONLY),
    "another order": TIMESTAMPED.iloc[:, ::-1].rename(columns=str.upper).to_csv(index=False),
    "an index": RATINGS.to_csv(),
    "R": RATINGS.set_axis(RATINGS.index + 1).to_csv(sep=" ", index_label=False, quoting=2),
    "decimal commas": RATINGS.to_csv(sep=";", decimal=",", index=False),
    "decimal commas, no header": RATINGS.to_csv(sep=";", decimal=",", **VALUES_ONLY),
    "decimal commas, quoted": RATINGS.to_csv(decimal=",", index=False),
    "Excel": "\ufeffsep=,\r\nMy ratings,,\r\n,,\r\n" + CSV.replace("\n", "\r\n") + ",,\r\n,,\r\n",
    "a title with commas": "Ratings of films, by us, 2024\n\n" + CSV,
    "a title, no header": "Ratings 2024\n# from us\n" + RATINGS.to_csv(**VALUES_ONLY),
    "old Mac": CSV.replace("\n", "\r"),
    "empty rows": CSV.replace("\n", "\n\n"),
    "padding": CSV.replace(",", " , "),
    "trailing separators": CSV.replace("\n", ",\n"),
    "trailing separators below the header": CSV.replace("\n", ",\n").replace(",\n", "\n", 1),
    "aligned": RATINGS.to_string(index=False),
    "float ids": RATINGS.astype(float).to_csv(index=False),
    "savetxt": format_with_savetxt(header="user item rating"),
    "savetxt with commas": format_with_savetxt(header="user,item,rating", delimiter=","),
    "Book-Crossing": format_with_header("User-ID", "ISBN", "Book-Rating").replace(",", ";"),
    "RecBole": format_with_header("user_id:token", "item_id:token", "rating:float").replace(
        ",", "\t"
    ),
    "titles": RATINGS.assign(title='Up, "2"\nand away', genres="a|b|c").to_csv(index=False),
    "dates": RATINGS.assign(date="2024-01-02 10:00:00").to_csv(**VALUES_ONLY),
}


def read_triples(source, columns=None, first_line=None, repeated="error"):
    with open_source(as_field(source)) as opened_source:
        options = ratings.RatingOptions(columns, first_line, repeated)
        table = ratings.read_ratings(opened_source, options)
    users = np.repeat(table.users, np.diff(table.user_offsets))
    items = np.array(table.items)[table.item_indices]
    return list(zip(users, items, table.values, strict=True))


EXPECTED = [
    (str(user), str(item), rating) for user, item, rating in RATINGS.itertuples(index=False)
]


@pytest.mark.parametrize("chunk_size", [10, 10**6])
@pytest.mark.parametrize("format_name", FORMATS)
def test_every_format_gives_the_same_table(write_file, monkeypatch, format_name, chunk_size):
    monkeypatch.setattr("repjax.data.reader._CELLS_PER_CHUNK", 3 * chunk_size)
    assert read_triples(write_file(FORMATS[format_name])) == EXPECTED


@given(st.integers(0, 99), st.sampled_from([int, float, str, "category", "Int64"]))
def test_a_data_frame_gives_the_same_table_in_any_order(seed, dtype):
    frame = TIMESTAMPED.sample(frac=1, random_state=seed).sample(frac=1, axis=1, random_state=seed)
    assert read_triples(frame.astype({"user": dtype, "item": dtype})) == EXPECTED


def test_ids_are_text_in_natural_order(write_file):
    text = "u10,NA,1\nu2,007,2\nu2,7,3\nu2,up,4\n"
    assert read_triples(write_file(text)) == [
        ("u2", "007", 2),
        ("u2", "7", 3),
        ("u2", "up", 4),
        ("u10", "NA", 1),
    ]
    assert [row[1] for row in read_triples(write_file("1,07,2\n1,7,3\n"))] == ["07", "7"]


def test_parameters_resolve_an_ambiguous_table(write_file):
    assert read_triples(write_file(format_with_header("a", "b", "c")), ("A", "b", "c")) == EXPECTED
    assert read_triples(write_file(format_with_header("a", "b", "c")), (1, 2, 3)) == EXPECTED
    assert read_triples(write_file(format_with_header(0, 1, 2)), first_line=2) == EXPECTED
    assert read_triples(write_file(RATINGS.to_csv(header=False)), (2, 3, 4)) == EXPECTED
    repeated_pair = write_file("1,2,5\n1,3,1\n1,2,4\n")
    assert [row[2] for row in read_triples(repeated_pair, repeated="last")] == [4, 1]
    assert [row[2] for row in read_triples(repeated_pair, repeated="mean")] == [4.5, 1]


NEXT_LINE = len(RATINGS) + 2


@pytest.mark.parametrize("chunk_size", [len(RATINGS), 10**6])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            CSV + "\n" + CSV.split()[3],
            f'line {NEXT_LINE + 1} repeats user "2" and item "..?" from line 4',
        ),
        (CSV + "1,1,\n", f"line {NEXT_LINE} has no rating"),
        (CSV + "1,1\n", f"line {NEXT_LINE} has no rating"),
        (CSV + "1,1,NA\n", f'line {NEXT_LINE} has the rating "NA"'),
        (CSV + "NA,1,1\n", f"line {NEXT_LINE} has no user"),
        (CSV + "1,1,inf\n", f'line {NEXT_LINE} has the rating "inf"'),
        (CSV + "Total,,512\n", f"line {NEXT_LINE} has no item"),
        (CSV + "1,1,3,5\n", f"line {NEXT_LINE}, column 4: the row has 4 cells"),
        (CSV + "1,1,3,5,6\n", f"line {NEXT_LINE}, column 4: the row has 5 cells"),
        (CSV + CSV, f'line {NEXT_LINE} has the rating "rating"'),
        (CSV + '1,"1,3\n', "quotes"),
        (CSV + "1,1.23457E+11,3\n", "rounded"),
        ("1,1,\n" + RATINGS.to_csv(**VALUES_ONLY), "line 1 has no rating"),
        ("1,1,3\n" + CSV, "line 1 holds data above the header"),
        (FORMATS["titles"] + "1,1,,,\n", f"line {2 * NEXT_LINE - 2} has no rating"),
        (FORMATS["ratings.dat"] + "1::1::::5\n", f"line {NEXT_LINE - 1} has no rating"),
        (RATINGS.assign(score=1).to_csv(), 'line 1: .* could mean "rating" and "score"'),
        (format_with_header("user", "item", "liking"), '"liking" beside the user and the item'),
        (format_with_header("a", "b", "c"), "line 1: .* does not name the user"),
        (format_with_header(0, 1, 2), "first_line = 2 leaves it out"),
        (RATINGS.to_csv(header=False), "no header to say which"),
        (TIMESTAMPED.iloc[:, [0, 1, 3, 2]].to_csv(**VALUES_ONLY), "no header to say which"),
        (TIMESTAMPED.iloc[:, [0, 1, 3]].to_csv(**VALUES_ONLY), "looks like a time"),
        (RATINGS.to_csv(**VALUES_ONLY).replace(".", ","), "no header to say which"),
        (CSV.replace(".", ","), "line 2, .* has 4 cells, and the others have 3"),
        ("user,item,rating\n", "has no ro"),
        ("PK\0\0", "Decompress it"),
        ("3\n5\n4\n", "has one column"),
    ],
    ids=lambda value: value if len(value) < 50 else "",
)
def test_an_invalid_or_ambiguous_file_is_rejected_with_its_line(
    write_file, monkeypatch, text, message, chunk_size
):
    monkeypatch.setattr("repjax.data.reader._CELLS_PER_CHUNK", 3 * chunk_size)
    with pytest.raises(InputError, match=message):
        read_triples(write_file(text))


def test_too_many_rows_are_rejected(write_file, monkeypatch):
    monkeypatch.setattr(ratings, "MAX_RATINGS", 50)
    with pytest.raises(InputError, match="over 50 rows"):
        read_triples(write_file(CSV))
