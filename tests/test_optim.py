import copy
import math

import pytest
import torch
from helpers import random_model

import optim
from harness.settings import Config
from harness.settings.defaults import with_rates


def settings(**changes):
    return with_rates(Config(**changes), width=128)


def give_gradients(seed, *models):
    for model in models:
        generator = torch.Generator().manual_seed(seed)
        for p in model.parameters():
            p.grad = torch.randn(p.shape, generator=generator)


def naive_newton_schulz(g, steps):
    """The same iteration, on the singular values themselves."""
    u, s, vt = torch.linalg.svd(g.double(), full_matrices=False)
    s = s / s.norm()
    for _ in range(steps):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s @ vt).float()


@pytest.mark.parametrize("rows", [0, 16, 40])  # whole matrices; even bands; tall bands with a short last one
@pytest.mark.parametrize("batch_values", [1, optim.BATCH_VALUES])
def test_muon_equals_a_naive_version(batch_values, rows, monkeypatch):
    monkeypatch.setattr(optim, "BATCH_VALUES", batch_values)
    model = random_model("qwen3", n_kv_head=2)
    naive = copy.deepcopy(model)
    cfg = settings(muon_lr=0.05, muon_momentum=0.9, muon_rows=rows, weight_decay=0.1)
    optimizer = optim.build_optimizer(model, cfg)
    matrices = {name: p for name, p in naive.blocks.named_parameters() if p.ndim == 2}
    velocity = dict.fromkeys(matrices, 0)
    for step in range(3):
        give_gradients(step, model, naive)
        optimizer.step()
        for name, p in matrices.items():
            velocity[name] = 0.9 * velocity[name] + p.grad
            bands = (p.grad + 0.9 * velocity[name]).split(rows or len(p))
            update = torch.cat([naive_newton_schulz(band, 5) for band in bands])
            update *= math.sqrt(max(1, len(bands[0]) / p.size(1)))
            p.data = p.data * (1 - 0.05 * 0.1) - 0.05 * update
    assert len(matrices) == 8
    for name, p in matrices.items():
        torch.testing.assert_close(model.blocks.get_parameter(name), p, atol=1e-5, rtol=1e-4)


def test_only_new_narrow_runs_from_scratch_get_bands():
    assert settings().muon_rows == 64
    others = settings(as_released=True), settings(init_from="gpt2"), with_rates(Config(), width=768)
    assert [cfg.muon_rows for cfg in others] == [0, 0, 0]


def test_plain_adamw_equals_torchs():
    model = random_model("gpt2")
    peer = copy.deepcopy(model)
    ours = optim.build_optimizer(model, settings(optimizer="adamw", learning_rate=0.01, weight_decay=0.1, beta2=0.99))
    groups = [{"params": [p for p in peer.parameters() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    theirs = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.99))
    for step in range(3):
        give_gradients(step, model, peer)
        ours.step()
        theirs.step()
    torch.testing.assert_close(model.state_dict(), peer.state_dict())


def test_muon_leaves_embeddings_head_and_vectors_to_adamw():
    optimizer = optim.build_optimizer(random_model("qwen3", token_shift=1), settings())
    [muon] = [group["param_names"] for group in optimizer.param_groups if "momentum" in group]
    assert muon == [
        f"blocks.{i}.{name}.weight" for i in (0, 1) for name in ("mixer.qkv", "mixer.out", "mlp.up", "mlp.out")
    ]


def test_a_zero_gradient_moves_nothing():
    assert not optim.orthogonalize(torch.zeros(2, 4, 8), 5).any()


def test_learning_rate_is_the_one_dial():
    low, high, pinned = (
        settings(learning_rate=1e-3),
        settings(learning_rate=2e-3),
        settings(learning_rate=2e-3, muon_lr=0.5),
    )
    for key in ("muon_lr", "embedding_lr", "head_lr", "vector_lr"):
        assert getattr(high, key) == 2 * getattr(low, key)
    assert pinned.muon_lr == 0.5


def test_pretrained_weights_get_gentle_rates():
    cfg = settings(init_from="gpt2")
    assert max(cfg.embedding_lr, cfg.head_lr, cfg.vector_lr, cfg.muon_lr / 10) <= 1e-4
    assert optim.schedule(cfg, 0, 1000) < 0.02


def test_trapezoid_warms_up_holds_then_falls_to_zero():
    shares = [optim.schedule(settings(warmup_fraction=0.1), step, 100) for step in range(101)]
    assert shares[:10] == pytest.approx([n / 11 for n in range(1, 11)])
    assert shares[10:41] == [1] * 31
    assert shares[40:] == pytest.approx([1 - n / 60 for n in range(61)])


def test_lr_decay_iters_means_a_cosine_to_min_lr():
    cfg = settings(learning_rate=1e-3, min_lr=2e-4, warmup_iters=10, lr_decay_iters=110)
    assert [optim.schedule(cfg, step, 200) for step in (10, 60, 110, 199)] == pytest.approx([1, 0.6, 0.2, 0.2])


def test_constant_schedules():
    assert [optim.schedule(settings(schedule="constant", warmup_iters=1), step, 9) for step in (0, 1, 8)] == [0.5, 1, 1]
    assert optim.schedule(settings(decay_lr=False, warmup_iters=5), 0, 9) == 1


def test_a_warm_up_longer_than_the_run_shrinks():
    assert max(optim.schedule(settings(warmup_iters=2000), step, 20) for step in range(5)) == 1


@pytest.mark.parametrize(("limit", "scale"), [(1.0, 1.0), (1.0, 3.0), (1e4, 0.5), (0.0, 2.0)])
def test_clipping_equals_torchs_on_the_scaled_gradients(limit, scale):
    ours, theirs = random_model(), random_model()
    give_gradients(0, ours, theirs)
    for p in theirs.parameters():
        p.grad *= scale
    norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), limit or math.inf)
    torch.testing.assert_close(optim.clip_gradients(optim.build_optimizer(ours, settings()), limit, scale), norm)
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (ours, theirs)))
