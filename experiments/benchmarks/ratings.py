"""The time and memory that it takes to read and factorise a generated file of ratings."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

SHAPES = {10**6: (6040, 3706), 10**7: (69_878, 10_677)}
"""Users and items, as in MovieLens 1M and 10M."""


def generate_ratings(rating_count: int, user_count: int, item_count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    flat_indices = rng.choice(user_count * item_count, rating_count, replace=False)
    user_ids, item_ids = np.divmod(flat_indices, item_count)
    user_factors = rng.normal(size=(user_count, 3))
    item_factors = rng.normal(size=(item_count, 3))
    affinities = np.sum(user_factors[user_ids] * item_factors[item_ids], axis=1)
    stars = 3 + affinities / 2 + rng.normal(size=rating_count) / 2
    ratings = (2 * stars).round().clip(1, 10) / 2
    timestamps = rng.integers(10**9, size=rating_count)
    return pd.DataFrame(
        {"userId": user_ids, "movieId": item_ids, "rating": ratings, "timestamp": timestamps}
    )


def measure_reading(path: str) -> None:
    from repjax.envs import Ratings

    start = time.perf_counter()
    row_count = Ratings(ratings=path).read["ratings"]["rows"]
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{row_count:12,} in {Path(path).name}: {seconds:5.1f} s, peak {peak:.2f} GB", flush=True)


def write_rating_files(directory: str, rating_count: str) -> None:
    table = generate_ratings(int(rating_count), *SHAPES[int(rating_count)])
    table.to_csv(Path(directory, "ratings.csv"), index=False)
    dat_text = table.to_csv(index=False, header=False).replace(",", "::")
    Path(directory, "ratings.dat").write_text(dat_text)


def main() -> None:
    """Run each step in a subprocess, so that its peak memory is measured separately."""
    for rating_count in SHAPES:
        with tempfile.TemporaryDirectory() as directory:
            subprocess.run([sys.executable, __file__, directory, str(rating_count)], check=True)
            for path in sorted(Path(directory).iterdir()):
                subprocess.run([sys.executable, __file__, path], check=True)


if __name__ == "__main__":
    # `main` runs this script again: with a path to read, or with a directory and a count to write.
    command = (main, measure_reading, write_rating_files)[len(sys.argv) - 1]
    command(*sys.argv[1:])
