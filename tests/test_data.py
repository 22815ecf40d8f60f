import random
from collections import Counter

import numpy as np
import psutil
import pytest
import torch

from data import Bin, Corpus, Part, permute
from model import IGNORE
from prepare.bins import foreign


def counting_bin(path, start, stop):
    np.arange(start, stop, dtype=np.uint32).tofile(path)
    return Bin(path, "uint32", stop - start)


def corpus_of(*parts, block_size=8, seed=0):
    return Corpus(parts, tokenizer=None, fingerprint="", block_size=block_size, seed=seed)


def test_permute_is_a_shuffle_of_any_range():
    for count in [1, 2, 3, 4, 5, 16, 17, *random.Random(0).sample(range(1000), 5)]:
        assert sorted(permute(i, count, key=count) for i in range(count)) == list(range(count))
    order = [permute(i, 1000, key=1) for i in range(1000)]
    assert abs(np.corrcoef(range(1000), order)[0, 1]) < 0.1
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.1


def test_an_epoch_predicts_every_token_once_and_the_next_is_cut_anew(tmp_path):
    corpus = corpus_of(Part([counting_bin(tmp_path / "a", 0, 801)], []))
    first = corpus.batch(0, 100)
    assert torch.equal(first.targets, first.inputs + 1)
    assert sorted(first.targets.flatten().tolist()) == list(range(1, 801))

    cuts = set()
    for epoch in range(1, 5):
        batch = corpus.batch(100 * epoch, 100)
        assert torch.equal(batch.targets, (batch.inputs + 1) % 801)
        assert len(batch.targets.unique()) == 800
        cuts.add(batch.inputs[0, 0].item() % 8)
    assert len(cuts) > 1


def test_rows_depend_on_the_seed_and_the_counter_alone(tmp_path):
    part = Part([counting_bin(tmp_path / "a", 0, 500), counting_bin(tmp_path / "b", 1000, 1300)], [])
    together = corpus_of(part).batch(90, 20).inputs
    apart = [corpus_of(part).batch(start, 4).inputs for start in range(90, 110, 4)]
    assert torch.equal(together, torch.cat(apart))
    assert not torch.equal(together, corpus_of(part, seed=1).batch(90, 20).inputs)


@pytest.mark.parametrize("tokens", [2, 5, 9, 10, 100])
def test_fixed_rows_score_every_token_once_however_short_the_split(tmp_path, tokens):
    rows = corpus_of(Part([], [counting_bin(tmp_path / "a", 0, tokens)])).fixed_rows("val")
    targets = rows.batch(range(rows.count)).targets
    assert sorted(targets[targets != IGNORE].tolist()) == list(range(1, tokens))


def test_any_stretch_of_a_mixture_has_its_weights(tmp_path):
    parts = []
    for i, weight in enumerate([5, 3, 2]):
        bin = counting_bin(tmp_path / str(i), 1000 * i, 1000 * i + 801)
        parts.append(Part([bin], [], weight))
    corpus = corpus_of(*parts)
    for start in (0, 37, 1000):
        first_tokens = corpus.batch(start, 100).inputs[:, 0].tolist()
        counts = Counter(token // 1000 for token in first_tokens)
        assert [counts[i] for i in range(3)] == pytest.approx([50, 30, 20], abs=1)
    assert corpus.epoch_rows() == 200
    assert len(corpus.batch(0, 200).inputs[:, 0].unique()) == 200


def test_reading_a_large_bin_keeps_nothing_resident(tmp_path):
    with (tmp_path / "train.bin").open("wb") as file:
        file.truncate(2**30)
    corpus = corpus_of(Part(foreign.open_split(tmp_path, "train"), []), block_size=8192)
    before = psutil.Process().memory_info().rss
    for start in range(0, 4000, 8):
        corpus.batch(start, 8)
    assert psutil.Process().memory_info().rss - before < 30e6  # a lasting map would hold 65 MB at the least
