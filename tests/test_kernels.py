"""The hand-written operations against their plain forms."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import random_model

from harness.decoding import linear_in_slabs, speed_up_decoding
from harness.fused_loss import VOCABULARY_MULTIPLE, FusedLoss
from model import (
    IGNORE,
    Attention,
    Cache,
    Context,
    ModelConfig,
    Norm,
    head_loss,
    loss_terms,
    rope_table,
    rotate,
    windowed_attention,
)


def value_and_gradients(function, *inputs):
    value = function(*inputs)
    return value, torch.autograd.grad(value, inputs, torch.arange(value.numel()).view_as(value).cos())


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


# ---- Norms, rotary positions and attention ----


@pytest.mark.parametrize("size", [0.0, 1e-4, 1.0, 1e4])
def test_rms_norm_equals_its_definition(size):
    norm = Norm(ModelConfig(1, 1, norm_eps=1e-6), 8)

    def ours(x, gain):
        return torch.func.functional_call(norm, {"weight": gain}, size * x)

    def plain(x, gain):
        x = size * x
        return gain * x / (x.square().mean(dim=-1, keepdim=True) + 1e-6).sqrt()

    inputs = leaves((3, 5, 8), (8,))
    torch.testing.assert_close(value_and_gradients(ours, *inputs), value_and_gradients(plain, *inputs))


def test_rotating_equals_a_product_of_complex_numbers():
    angle = torch.arange(5.0)[:, None, None] * torch.tensor([1.0, 0.1])

    def plain(x):
        turned = torch.complex(*x.chunk(2, dim=-1)) * torch.exp(1j * angle)
        return torch.cat([turned.real, turned.imag], dim=-1)

    rope = rope_table(ModelConfig(1, 5, head_dim=4, rope_theta=100), torch.arange(5))
    ours = value_and_gradients(lambda x: rotate(x, rope), *leaves((2, 5, 3, 4)))
    torch.testing.assert_close(ours, value_and_gradients(plain, *leaves((2, 5, 3, 4))))


def test_grouped_attention_equals_attention_over_repeated_heads():
    def repeated(q, k, v):
        k = k.repeat_interleave(3, dim=2)
        v = v.repeat_interleave(3, dim=2)
        return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True)

    attention = Attention(ModelConfig(1, 9, n_head=6, n_kv_head=2, head_dim=8))
    context = Context(ids=torch.zeros(2, 9, dtype=torch.long))
    inputs = leaves((2, 9, 6, 8), (2, 9, 2, 8), (2, 9, 2, 8))
    ours = value_and_gradients(lambda q, k, v: attention.attend(q, k, v, context), *inputs)
    torch.testing.assert_close(ours, value_and_gradients(repeated, *inputs))


@pytest.mark.parametrize(("length", "window"), [(1, 4), (3, 4), (4, 4), (17, 4), (16, 8), (9, 1)])
def test_the_blocked_window_equals_a_dense_mask(length, window):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 3, length, 8)
    lag = torch.arange(length)[:, None] - torch.arange(length)
    dense = F.scaled_dot_product_attention(q, k, v, (lag >= 0) & (lag < window))
    torch.testing.assert_close(windowed_attention(q, k, v, window, documents=None, dropout=0.0), dense)


# ---- The fused loss ----


def terms_and_gradients(loss_function, x, head, targets, softcap=0.0):
    """The terms, and the gradients of a multiple of their total for whichever of x and the head learn."""
    terms = loss_function(x, head, targets, softcap)
    learning = [tensor for tensor in (x, head) if tensor.requires_grad]
    return terms, torch.autograd.grad(0.3 * sum(terms.values()), learning)


def two_terms(logits, targets, softcap):
    smoothed = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=0.1)
    return {"loss": smoothed, "z_loss": 0.1 * logits.logsumexp(dim=1).square().sum()}


@pytest.mark.parametrize("softcap", [0.0, 3.0])
@pytest.mark.parametrize("rows", [1, 7, 100])
@pytest.mark.parametrize("ignored", [0.0, 0.5, 1.0])
def test_the_fused_loss_equals_head_loss_in_values_and_gradients(softcap, rows, ignored):
    x, head = leaves((23, 8), (31, 8))
    targets = torch.randint(31, (23,)).masked_fill(torch.rand(23) < ignored, IGNORE)
    fused = FusedLoss(loss_terms, rows=rows)
    expected = terms_and_gradients(head_loss, x, head, targets, softcap)
    torch.testing.assert_close(terms_and_gradients(fused, x, head, targets, softcap), expected)
    with torch.no_grad():
        torch.testing.assert_close(fused(x, head, targets, softcap), head_loss(x, head, targets, softcap))


@pytest.mark.parametrize("terms", [loss_terms, two_terms])
def test_padding_the_vocabulary_changes_no_term_and_no_gradient(monkeypatch, terms):
    inputs = (*leaves((23, 8), (31, 8)), torch.arange(23))
    fused = FusedLoss(terms, rows=7)
    expected = terms_and_gradients(fused, *inputs)
    monkeypatch.setitem(VOCABULARY_MULTIPLE, "cpu", 64)
    with torch.profiler.profile(record_shapes=True) as profile:
        torch.testing.assert_close(terms_and_gradients(fused, *inputs), expected)
        with torch.no_grad():
            torch.testing.assert_close(fused(*inputs, 0.0), expected[0])
    products = [event.input_shapes for event in profile.events() if "mm" in event.name]
    assert products and "31" not in str(products)


def test_the_fused_loss_equals_head_loss_with_a_frozen_head():
    x, head = leaves((23, 8), (31, 8))
    inputs = (x, head.detach(), torch.arange(23))
    fused = FusedLoss(loss_terms, rows=7)
    torch.testing.assert_close(terms_and_gradients(fused, *inputs), terms_and_gradients(head_loss, *inputs))


@pytest.mark.parametrize("softcap", [0.0, 2.0])
def test_the_fused_loss_equals_head_loss_over_a_huge_vocabulary(softcap):
    x, head = leaves((7, 4), (300_000, 4))
    inputs = (x, head, torch.tensor([5, IGNORE, 299_999, 0, 7, IGNORE, 3]), softcap)
    fused = terms_and_gradients(FusedLoss(loss_terms), *inputs)
    torch.testing.assert_close(fused, terms_and_gradients(head_loss, *inputs), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("arch", ["gpt", "gpt2"], ids=["untied", "tied"])
def test_a_model_learns_the_same_with_the_fused_loss(arch):
    def step(loss_function):
        model = random_model(arch)
        model.head_loss = loss_function
        ids = torch.arange(40).view(2, 20)
        terms = model(ids, ids + 1)
        terms["loss"].backward()
        return terms, [p.grad for p in model.parameters()]

    torch.testing.assert_close(step(FusedLoss(loss_terms, rows=7)), step(head_loss), atol=1e-4, rtol=1e-4)


def test_the_fused_loss_takes_any_terms_of_the_logits():
    def plain(x, head, targets, softcap):
        return two_terms(x @ head.T, targets, softcap)

    inputs = (*leaves((23, 8), (31, 8)), torch.arange(23))
    fused = FusedLoss(two_terms, rows=7)
    torch.testing.assert_close(terms_and_gradients(fused, *inputs), terms_and_gradients(plain, *inputs))


@pytest.mark.parametrize(
    "total",
    [
        pytest.param(lambda terms: terms["loss"] + 0.5 * terms["z_loss"], id="weighted"),
        pytest.param(lambda terms: terms["loss"], id="left out"),
        pytest.param(lambda terms: (terms["loss"] + 0.9 * terms["z_loss"]) / 2**24, id="a mean over a huge step"),
    ],
)
def test_weighting_the_fused_terms_afterwards_is_refused(total):
    terms = FusedLoss(two_terms)(*leaves((23, 8), (31, 8)), torch.arange(23), 0.0)
    with pytest.raises(RuntimeError, match="weights in loss_terms"):
        total(terms).backward()


def test_the_heads_gradient_does_not_overflow_in_fp16():
    x = torch.full((256, 4), 400.0)
    head = torch.zeros(8, 4, requires_grad=True)
    targets = torch.zeros(256, dtype=torch.long)
    with torch.autocast("cpu", torch.float16):
        half = FusedLoss(loss_terms)(x, head, targets, 0.0)["loss"]
    [expected] = torch.autograd.grad(head_loss(x, head, targets, 0.0)["loss"], head)
    assert expected.abs().max() > torch.finfo(torch.float16).max
    torch.testing.assert_close(torch.autograd.grad(half, head)[0], expected)


def test_the_fused_loss_never_holds_all_the_logits():
    model = random_model(vocab_size=8192, block_size=1024, n_layer=1, n_head=1, softcap=10.0)
    model.head_loss = FusedLoss(loss_terms)
    ids = torch.arange(2 * 1024).view(2, 1024)
    with torch.profiler.profile(profile_memory=True) as profile:
        model(ids, ids + 1)["loss"].backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    all_logits = 4 * ids.numel() * 8192
    assert 0 < largest <= all_logits / 8


# ---- Decoding on a CPU ----


def operations_of(profile):
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("outputs", [512, 521])
@pytest.mark.parametrize("shape", [(256,), (1, 1, 256), (2, 3, 256)])
@pytest.mark.parametrize("with_bias", [False, True])
@torch.no_grad()
def test_a_product_in_slabs_equals_the_whole(outputs, shape, with_bias, monkeypatch):
    monkeypatch.setattr("harness.decoding.FEW_ROWS", range(1, 9))  # on any processor
    x, weight, bias = leaves(shape, (outputs, 256), (outputs,))
    if not with_bias:
        bias = None
    with torch.profiler.profile() as profile:
        product = linear_in_slabs(x, weight, bias)
    assert "aten::bmm" in operations_of(profile)
    torch.testing.assert_close(product, F.linear(x, weight, bias), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("arch", ["gpt", "gpt2"])
@pytest.mark.parametrize("samples", [1, 3])
@torch.no_grad()
def test_speeding_up_decoding_changes_no_logits_beyond_rounding(arch, samples):
    plain = random_model(arch, n_embd=256, vocab_size=1001)
    fast = copy.deepcopy(plain)
    speed_up_decoding(fast)
    pieces = torch.randint(1001, (samples, 16)).split([12, 1, 1, 2], dim=1)

    def decode(model):
        cache = Cache(16)
        with torch.profiler.profile() as profile:
            logits = [model(piece, cache=cache) for piece in pieces]
        return logits, operations_of(profile)

    expected, plain_operations = decode(plain)
    logits, fast_operations = decode(fast)
    assert "aten::bmm" in fast_operations - plain_operations
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), atol=0, rtol=0)
