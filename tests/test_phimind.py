"""What is particular to Φ-Mind and JiRack. tests/test_model.py holds what every preset promises."""

import pytest
import torch
import torch.nn.functional as F
from helpers import config_of, random_model

from model import IGNORE, PRESETS, Cache, ModelConfig, Transformer, fading_sum, unit_init
from optim import build_optimizer, clip_gradients, schedule, set_learning_rates
from sample import longest_context


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


@pytest.mark.parametrize("length", [1, 63, 64, 65, 200])
def test_the_memory_equals_its_plain_recurrence_in_complex_numbers(length):
    mixer = random_model("phimind").blocks[0].mixer
    q, v = randn(2, 2, 4, length, 8)
    phases, values = (torch.complex(*x.double().chunk(2, dim=-1)) for x in (q, v))
    phases = phases / (phases.abs() ** 2 + 0.01).sqrt()
    gamma = torch.exp(-torch.exp(-mixer.log_span))[:, None]
    state = 0
    recalled = []
    for t in range(length):
        state = gamma * state + (phases[:, :, t - 1] if t else 0) * values[:, :, t]
        recalled.append(phases[:, :, t].conj() * state)
    expected = torch.stack(recalled, dim=2)
    torch.testing.assert_close(
        mixer.recall(q, v, None), torch.cat([expected.real, expected.imag], dim=-1).float(), atol=1e-4, rtol=1e-4
    )


def test_the_memory_stays_finite_however_fast_or_slowly_it_fades():
    rate = torch.tensor([0.0, 1e-9, 1e4], requires_grad=True)
    memory = fading_sum(torch.ones(1, 3, 1000, 2), rate, None)
    assert memory[0, :, -1, 0].tolist() == pytest.approx([1000, 1000, 1], rel=1e-4)
    assert torch.autograd.grad(memory.sum(), rate)[0].isfinite().all()


def test_the_soliton_filter_and_coarse_graining_equal_their_definitions():
    model = random_model("phimind", rg_period=2)
    x = randn(1, 30, 32)
    soliton = model.soliton
    coarse = model.blocks[1].coarse
    assert model.blocks[0].coarse is None

    def back(values, lag):
        return F.pad(values, (0, 0, lag, 0))[:, :30]

    kernel = torch.stack(
        [torch.cosh((lag - soliton.log_lag.exp()) / soliton.log_width.exp()) ** -2 for lag in range(6)]
    )
    z = soliton.down(x)
    filtered = sum(kernel[lag] / kernel.sum(dim=0) * back(z, lag) for lag in range(6))
    torch.testing.assert_close(soliton(x, None), soliton.out(filtered))
    means = [sum(back(coarse.norm(x), lag) for lag in range(span)) / span for span in (2, 4, 8, 16)]
    torch.testing.assert_close(
        coarse(x, None), coarse.out(sum(a * c for a, c in zip(coarse.shares, means, strict=True)))
    )


@pytest.mark.parametrize("arch", ["phimind", "jirack"])
@torch.no_grad()
def test_the_decoding_state_has_a_constant_size_far_beyond_the_context(arch):
    model = random_model(arch, n_layer=4)
    ids = torch.arange(300)[None] * 7 % 50
    cache = Cache(longest_context(model.config))
    sizes = set()
    logits = []
    for piece in ids.split([1, 2, 70, 1, 1, 130, 94, 1], dim=1):
        logits.append(model(piece, cache=cache))
        sizes.add(sum(tensor.untyped_storage().nbytes() for tensor in cache.state.values()))
    assert len(sizes) == 1
    torch.testing.assert_close(torch.cat(logits, dim=1), model(ids), atol=2e-4, rtol=1e-3)


def test_muon_takes_only_the_real_weight_matrices():
    optimizer = build_optimizer(random_model("phimind", n_layer=1, rg_period=1), config_of())
    [names] = [group["param_names"] for group in optimizer.param_groups if "momentum" in group]
    matrices = ["soliton.down", "soliton.out", "coarse.out", "mixer.qkv", "mixer.out", "mlp.up", "mlp.out"]
    assert [name.removeprefix("blocks.0.").removesuffix(".weight") for name in names] == matrices


def recall_task(rows, generator):
    """Four keys, each followed by one of 16 values; then 24 blanks; then one key after another, without values."""
    keys = 1 + torch.rand(rows, 16, generator=generator).argsort()[:, :4]
    values = 17 + torch.randint(16, (rows, 4), generator=generator)
    order = torch.rand(rows, 4, generator=generator).argsort()
    ids = torch.cat(
        [torch.stack([keys, values], dim=2).flatten(1), keys.new_zeros(rows, 24), keys.gather(1, order)], dim=1
    )
    return ids, F.pad(values.gather(1, order), (32, 0), value=IGNORE)


@pytest.mark.slow
@pytest.mark.parametrize(("mixer", "least", "most"), [("holographic", 0.85, 1.0), ("attention", 0.0, 0.09)])
def test_pairs_beyond_attentions_reach_are_recalled_by_the_memory_alone(mixer, least, most):
    """The soliton filter and two layers of window 4 see 9 positions back, and the pairs lie 25 or more back."""
    shape = {"n_layer": 2, "n_head": 2, "n_embd": 64, "window": 4, "soliton_n_modes": 8, "n_hidden": 64, "mixer": mixer}
    model = Transformer(ModelConfig(33, 36, **PRESETS["phimind"] | shape), init=False)
    model.load_state_dict(dict(model.fresh_weights(model.blanks(), unit_init, seed=0)), strict=False)
    cfg = config_of(learning_rate=2e-3, n_embd=64, max_iters=300)
    generator = torch.Generator().manual_seed(0)
    optimizer = build_optimizer(model, cfg)
    for step in range(cfg.max_iters):
        set_learning_rates(optimizer, schedule(cfg, step))
        loss = model(*recall_task(32, generator))["loss"]
        (loss / 128).backward()
        clip_gradients(optimizer, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    ids, targets = recall_task(500, generator)
    accuracy = (model(ids).argmax(dim=-1) == targets)[:, -4:].float().mean().item()
    print(f"recall with mixer={mixer}: {accuracy:.1%}")
    assert least <= accuracy <= most
