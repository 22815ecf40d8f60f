import random
from collections import Counter

import numpy as np
import psutil
import pytest

from data import IGNORE, Bin, Corpus, Part, permute


def counting_bin(path, start, stop):
    np.arange(start, stop, dtype=np.uint32).tofile(path)
    return Bin(path, "uint32", stop - start)


def corpus_of(*parts, block_size=8, seed=0):
    return Corpus(parts, None, "", block_size, seed)


def test_permute_is_a_shuffle_of_any_range():
    for count in [1, 2, 3, 4, 5, 16, 17, *random.Random(0).sample(range(1000), 5)]:
        assert sorted(permute(i, count, key=count) for i in range(count)) == list(range(count))
    order = [permute(i, 1000, key=1) for i in range(1000)]
    assert abs(np.corrcoef(range(1000), order)[0, 1]) < 0.1
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.1


def test_an_epoch_predicts_every_token_once_and_the_next_is_cut_anew(tmp_path):
    corpus = corpus_of(Part([counting_bin(tmp_path / "a", 0, 801)], []))
    inputs, targets = corpus.batch(0, 100)
    assert (targets == inputs + 1).all() and sorted(targets.flat) == list(range(1, 801))
    later = [corpus.batch(100 * epoch, 100) for epoch in range(1, 5)]
    for inputs, targets in later:
        assert (targets == (inputs + 1) % 801).all() and len(set(targets.flat)) == 800
    assert len({inputs[0, 0] % 8 for inputs, _ in later}) > 1


def test_rows_depend_on_the_seed_and_the_counter_alone(tmp_path):
    part = Part([counting_bin(tmp_path / "a", 0, 500), counting_bin(tmp_path / "b", 1000, 1300)], [])
    together = corpus_of(part).batch(90, 20)[0]
    assert (together == np.concatenate([corpus_of(part).batch(start, 4)[0] for start in range(90, 110, 4)])).all()
    assert (together != corpus_of(part, seed=1).batch(90, 20)[0]).any()


@pytest.mark.parametrize("tokens", [2, 5, 9, 10, 100])
def test_fixed_rows_score_every_token_once_however_short_the_split(tmp_path, tokens):
    rows = corpus_of(Part([], [counting_bin(tmp_path / "a", 0, tokens)])).fixed_rows("val")
    _, targets = rows.batch(range(rows.count))
    assert sorted(targets[targets != IGNORE]) == list(range(1, tokens))


def test_any_stretch_of_a_mixture_has_its_weights(tmp_path):
    parts = [Part([counting_bin(tmp_path / str(i), 1000 * i, 1000 * i + 801)], [], w) for i, w in enumerate([5, 3, 2])]
    corpus = corpus_of(*parts)
    for start in (0, 37, 1000):
        counts = Counter(corpus.batch(start, 100)[0][:, 0] // 1000)
        assert [counts[i] for i in range(3)] == pytest.approx([50, 30, 20], abs=1)
    assert corpus.epoch_rows() == 200 and len(set(corpus.batch(0, 200)[0][:, 0])) == 200


def test_reading_a_large_bin_keeps_nothing_resident(tmp_path):
    with (tmp_path / "a").open("wb") as file:
        file.truncate(2**30)
    corpus, before = (
        corpus_of(Part([Bin(tmp_path / "a", "uint16", 2**29)], []), block_size=8192),
        psutil.Process().memory_info().rss,
    )
    for start in range(0, 4000, 8):
        corpus.batch(start, 8)
    assert psutil.Process().memory_info().rss - before < 30e6  # a lasting map would hold 65 MB at the least
