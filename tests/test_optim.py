"""The optimizer, its schedule and clipping, each against torch's own."""

import copy
import math

import pytest
import torch
from helpers import config_of, random_model
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR

import optim
from harness import buckets

GROUP_RATES = ("muon_lr", "embedding_lr", "head_lr", "vector_lr")


def give_gradients(seed, *models):
    for model in models:
        generator = torch.Generator().manual_seed(seed)
        for p in model.parameters():
            p.grad = torch.randn(p.shape, generator=generator)


@pytest.mark.parametrize("shape", [(16, 64), (64, 16)], ids=["wide", "tall"])
@pytest.mark.parametrize("size", [1e-6, 1e3])
def test_orthogonalizing_keeps_the_singular_vectors_and_brings_the_values_near_one(shape, size):
    x = size * torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    u, _, vt = torch.linalg.svd(x, full_matrices=False)
    in_their_basis = u.mT @ optim.orthogonalize(x, steps=5) @ vt.mT
    values = in_their_basis.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(in_their_basis, values.diag_embed(), atol=1e-3, rtol=0)
    assert (values - 1).abs().max() < 1 / 3


def test_a_zero_gradient_moves_nothing():
    assert not optim.orthogonalize(torch.zeros(2, 4, 8), 5).any()


@pytest.mark.parametrize("rows", [0, 16, 24, 64], ids=["whole", "even bands", "a short last band", "tall bands"])
@pytest.mark.parametrize("bucket_values", [1, 10**9], ids=["singly", "stacked"])
def test_muon_equals_torchs_on_each_band(bucket_values, rows, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_VALUES", bucket_values)
    model = random_model("qwen3", n_kv_head=2)
    ours = optim.build_optimizer(model, config_of(muon_lr=0.05, muon_momentum=0.9, muon_rows=rows, weight_decay=0.5))

    bands = []  # views of the model's matrices, which follow them
    for p in model.blocks.parameters():
        if p.ndim == 2:
            bands += p.detach().split(rows or len(p))
    starts = [band.clone() for band in bands]
    peers = [nn.Parameter(band.clone()) for band in bands]
    theirs = torch.optim.Muon(peers, lr=0.05, momentum=0.9, weight_decay=0.5)

    for step in range(3):
        give_gradients(step, model)
        grads = []
        for p in model.blocks.parameters():
            if p.ndim == 2:
                grads += p.grad.split(rows or len(p))
        for peer, grad in zip(peers, grads, strict=True):
            peer.grad = grad.clone()
        ours.step()
        theirs.step()

    for band, peer, start in zip(bands, peers, starts, strict=True):
        assert (band - peer).norm() < 0.03 * (peer - start).norm()  # torch orthogonalizes in bf16


@pytest.mark.parametrize("band", [0, 8])
def test_muon_steps_a_stack_as_it_would_each_of_its_matrices(band):
    torch.manual_seed(0)
    stacks = [nn.Parameter(torch.zeros(3, 24, 16)) for _ in range(2)]
    matrices = [nn.Parameter(torch.zeros(24, 16)) for _ in range(6)]
    for stack, start in zip(stacks, (0, 3), strict=True):
        stack.grad = torch.randn_like(stack)
        for matrix, grad in zip(matrices[start:], stack.grad, strict=False):
            matrix.grad = grad
    for params in (stacks, matrices):
        optim.MuonAdamW(
            [{"params": params, "lr": 1, "momentum": 0.9, "steps": 5, "band": band, "weight_decay": 0}]
        ).step()
    assert stacks[0].any()
    torch.testing.assert_close(torch.cat(stacks), torch.stack(matrices))


def test_plain_adamw_equals_torchs():
    model = random_model("gpt2")
    peer = copy.deepcopy(model)
    cfg = config_of(optimizer="adamw", learning_rate=0.01, weight_decay=0.1, beta1=0.85, beta2=0.99)
    ours = optim.build_optimizer(model, cfg)
    matrices = [p for p in peer.parameters() if p.ndim == 2]
    vectors = [p for p in peer.parameters() if p.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    theirs = torch.optim.AdamW(groups, lr=0.01, betas=(0.85, 0.99))
    for step in range(3):
        give_gradients(step, model, peer)
        ours.step()
        theirs.step()
    torch.testing.assert_close(model.state_dict(), peer.state_dict())


@pytest.mark.parametrize("rate", GROUP_RATES)
def test_each_rate_moves_its_own_weights_and_no_others(rate):
    model = random_model("qwen3", token_shift=1)
    before = copy.deepcopy(model.state_dict())
    optimizer = optim.build_optimizer(model, config_of(dict.fromkeys(GROUP_RATES, 0.0), {rate: 0.1}))
    give_gradients(0, model)
    optimizer.step()

    linear = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    expected = {
        "muon_lr": linear,
        "embedding_lr": {"embed"},
        "head_lr": {"head"},
        "vector_lr": before.keys() - linear - {"embed", "head"},
    }
    moved = {name for name, p in model.named_parameters() if not p.equal(before[name])}
    assert moved == expected[rate]


def test_learning_rate_is_the_one_dial():
    low = config_of(learning_rate=1e-3)
    high = config_of(learning_rate=2e-3)
    for key in GROUP_RATES:
        assert getattr(high, key) == 2 * getattr(low, key)
    assert config_of(learning_rate=2e-3, muon_lr=0.5).muon_lr == 0.5


def test_pretrained_weights_get_far_gentler_rates_and_a_longer_warm_up():
    pretrained = config_of(init_from="gpt2")
    scratch = config_of()
    for key in GROUP_RATES:
        assert getattr(pretrained, key) < getattr(scratch, key) / 10
    assert optim.schedule(pretrained, 0) < optim.schedule(scratch, 0)


def test_only_narrow_models_from_scratch_get_bands_unasked():
    assert config_of().muon_rows
    assert not config_of(init_from="gpt2").muon_rows
    assert not config_of(n_embd=4096).muon_rows


def lr_scales(steps, **settings):
    cfg = config_of(max_iters=steps, **settings)
    return [optim.schedule(cfg, step) for step in range(steps)]


def torchs_lr_scales(steps, scheduler_class, **options):
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1.0)
    scheduler = scheduler_class(optimizer, **options)
    scales = []
    for _ in range(steps):
        scales += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    return scales


def test_a_trapezoid_warms_up_holds_then_falls_to_zero():
    rise = torchs_lr_scales(70, LinearLR, start_factor=1 / 11, total_iters=10)  # as nanoGPT's, it starts above 0
    fall = torchs_lr_scales(30, LinearLR, start_factor=1.0, end_factor=0.0, total_iters=30)
    assert lr_scales(100, warmup_fraction=0.1, decay_fraction=0.3) == pytest.approx(rise + fall)


def test_lr_decay_iters_means_a_cosine_to_min_lr():
    scales = lr_scales(200, learning_rate=1e-3, min_lr=2e-4, warmup_iters=10, lr_decay_iters=110)
    assert scales[10:110] == pytest.approx(torchs_lr_scales(100, CosineAnnealingLR, T_max=100, eta_min=0.2))
    assert scales[110:] == pytest.approx([0.2] * 90)


def test_a_constant_schedule_warms_up_unless_decay_lr_is_false():
    assert lr_scales(9, schedule="constant", warmup_iters=1) == [0.5] + [1] * 8
    assert lr_scales(9, decay_lr=False, warmup_iters=5) == [1] * 9


def test_a_warm_up_longer_than_the_run_shrinks():
    assert max(lr_scales(20, warmup_iters=2000)[:5]) == 1


@pytest.mark.parametrize(("limit", "scale"), [(1.0, 1.0), (1.0, 3.0), (1e4, 0.5), (0.0, 2.0)])
def test_clipping_equals_torchs_on_the_scaled_gradients(limit, scale):
    ours = random_model()
    theirs = random_model()
    give_gradients(0, ours, theirs)
    for p in theirs.parameters():
        p.grad *= scale
    norm = nn.utils.clip_grad_norm_(theirs.parameters(), limit or math.inf)
    torch.testing.assert_close(optim.clip_gradients(optim.build_optimizer(ours, config_of()), limit, scale), norm)
    torch.testing.assert_close([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()])
