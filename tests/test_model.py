"""Every preset in model.py gets these tests, with no line added here."""

import psutil
import pytest
import torch
import torch.nn.functional as F
from helpers import random_model

from harness.distributed import World
from harness.kernels import FusedLoss
from harness.settings import Config
from model import PRESETS, Cache, ModelConfig, Transformer, loss_terms, windowed_attention
from train import compile_and_replicate

VARIANTS = [pytest.param(arch, {}, id=arch) for arch in PRESETS] + [
    pytest.param("gpt", {"token_shift": 2, "bigram_rows": 31, "softcap": 5.0}, id="shifts-bigrams-softcap"),
    pytest.param("qwen3", {"n_kv_head": 2, "head_dim": 12}, id="grouped"),
    pytest.param("llama", {"n_kv_head": 1, "window": 5}, id="window"),
]
every_variant = pytest.mark.parametrize(("arch", "changes"), VARIANTS)


def random_ids(length=40, seed=0):
    return torch.randint(50, (2, length), generator=torch.Generator().manual_seed(seed))


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters()}


@every_variant
def test_future_tokens_change_earlier_logits_by_exactly_nothing(arch, changes):
    model, ids = random_model(arch, **changes), random_ids()
    for cut in (1, 13, 39):
        other = torch.cat([ids[:, :cut], (ids[:, cut:] + 1) % 50], dim=1)
        assert torch.equal(model(ids)[:, :cut], model(other)[:, :cut])
        assert not torch.equal(model(ids)[:, cut], model(other)[:, cut])


@every_variant
@pytest.mark.parametrize("pieces", [[1] * 40, [7, 1, 1, 18, 2, 11]], ids=["singly", "unevenly"])
@torch.no_grad()
def test_cached_decoding_equals_the_parallel_pass(arch, changes, pieces):
    model, ids, cache = random_model(arch, **changes), random_ids(), Cache(40)
    decoded = torch.cat([model(piece, cache=cache) for piece in ids.split(pieces, dim=1)], dim=1)
    torch.testing.assert_close(decoded, model(ids), atol=1e-4, rtol=1e-4)


@every_variant
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_as_one_graph_equals_eager(arch, changes, backend):
    torch.compiler.reset()
    model, ids, targets = random_model(arch, **changes), random_ids(), random_ids(seed=1)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    torch.testing.assert_close(
        gradients(model, compiled(ids, targets)), gradients(model, model(ids, targets)), atol=2e-3, rtol=1e-3
    )


@every_variant
def test_every_weight_gets_a_finite_gradient_under_bf16(arch, changes):
    model = random_model(arch, **changes)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(random_ids(), random_ids(seed=1))
    assert loss.item() == pytest.approx(model(random_ids(), random_ids(seed=1)).item(), rel=0.02)
    for name, gradient in gradients(model, loss).items():
        assert gradient.dtype == torch.float32 and gradient.isfinite().all() and gradient.any(), name


@every_variant
def test_activation_checkpointing_gives_the_same_gradients(arch, changes):
    results = []
    for recompute in (False, True):
        model = random_model(arch, dropout=0.2, **changes)
        compile_and_replicate(model, Config(activation_checkpointing=recompute), World(torch.device("cpu")))
        torch.manual_seed(0)
        results.append(gradients(model, model(random_ids(), random_ids(seed=1))))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@every_variant
def test_the_loss_is_the_cross_entropy_of_the_logits(arch, changes):
    model, ids, targets = random_model(arch, **changes), random_ids(), random_ids(seed=1)
    plain = F.cross_entropy(model(ids).flatten(0, 1), targets.flatten(), reduction="sum")
    torch.testing.assert_close(gradients(model, model(ids, targets)), gradients(model, plain), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("softcap", [0.0, 3.0])
@pytest.mark.parametrize("rows", [1, 7, 100])
@pytest.mark.parametrize("ignored", [0.0, 0.5, 1.0])
def test_fused_loss_and_its_gradients_equal_plain_cross_entropy(softcap, rows, ignored):
    torch.manual_seed(rows)
    x, weight = torch.randn(23, 8, requires_grad=True), torch.randn(31, 8, requires_grad=True)
    targets = torch.randint(31, (23,)).masked_fill(torch.rand(23) < ignored, -1)
    logits = softcap * torch.tanh(x @ weight.T / softcap) if softcap else x @ weight.T
    plain = F.cross_entropy(logits, targets, ignore_index=-1, reduction="sum")
    fused, _ = FusedLoss(loss_terms, rows)(x, weight, targets, softcap)
    torch.testing.assert_close(fused, plain)
    torch.testing.assert_close(*(torch.autograd.grad(0.3 * loss, (x, weight)) for loss in (fused, plain)))


def test_a_blank_model_takes_no_memory_and_keeps_what_its_modules_set():
    before = psutil.Process().memory_info().rss
    model = Transformer(ModelConfig(32_000, 64, n_layer=4, n_head=32, n_embd=4096), init=False)
    assert psutil.Process().memory_info().rss - before < 0.05 * 4 * model.count_parameters()
    model.blocks[0].mixer.out.weight.data.zero_()
    matrices = {name for name, p in model.named_parameters() if p.ndim == 2}
    assert matrices - set(model.blanks()) == {"blocks.0.mixer.out.weight"}


def test_fused_loss_never_holds_all_the_logits():
    model = random_model(vocab_size=8192, block_size=1024, n_layer=1, n_head=1, softcap=10.0)
    with torch.profiler.profile(profile_memory=True) as profile:
        model(random_ids(1024), random_ids(1024, seed=1)).backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= 2 * 1024 * 8192 * 4 / 8


@pytest.mark.parametrize(("length", "window"), [(1, 4), (3, 4), (4, 4), (17, 4), (16, 8), (9, 1)])
def test_the_blocked_window_equals_a_dense_mask(length, window):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 3, length, 8)
    lag = torch.arange(length)[:, None] - torch.arange(length)
    dense = F.scaled_dot_product_attention(q, k, v, (lag >= 0) & (lag < window))
    blocked = windowed_attention(q, F.pad(k, (0, 0, window, 0)), F.pad(v, (0, 0, window, 0)), 0, 0.0)
    torch.testing.assert_close(blocked, dense)
