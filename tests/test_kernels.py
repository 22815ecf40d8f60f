"""The hand-written operations against their plain forms."""

import pytest
import torch
import torch.nn.functional as F

import model
from harness import kernels
from model import ModelConfig, rotation


def value_and_gradients(function, *inputs):
    value = function(*inputs)
    return value, torch.autograd.grad(value, inputs, torch.arange(value.numel()).view_as(value).cos())


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("size", [0.0, 1e-4, 1.0, 1e4])
def test_rms_norm_equals_torchs(size):
    def scaled(norm):
        return value_and_gradients(lambda x, gain: norm(size * x[:, ::2], gain), *leaves((3, 10, 8), (8,)))

    ours = scaled(lambda x, gain: model.rms_norm(x, gain, 1e-6))
    torch.testing.assert_close(ours, scaled(lambda x, gain: F.rms_norm(x, (8,), gain, 1e-6)))


def test_rotating_equals_a_product_of_complex_numbers():
    angle = torch.arange(5.0)[:, None, None] * torch.tensor([1.0, 0.1])

    def plain(x):
        turned = torch.complex(*x.chunk(2, dim=-1)) * torch.exp(1j * angle)
        return torch.cat([turned.real, turned.imag], dim=-1)

    rope = rotation(ModelConfig(1, 5, head_dim=4, rope_theta=100), torch.arange(5))
    ours = value_and_gradients(lambda x: model.rotate(x, rope), *leaves((2, 5, 3, 4)))
    torch.testing.assert_close(ours, value_and_gradients(plain, *leaves((2, 5, 3, 4))))


@pytest.mark.parametrize("outputs", [512, 521])
@pytest.mark.parametrize("shape", [(256,), (1, 1, 256), (2, 3, 256)])
@torch.no_grad()
def test_a_product_in_slabs_equals_the_whole(outputs, shape, monkeypatch):
    monkeypatch.setattr(kernels, "FEW_ROWS", range(1, 9))  # on Intel's processors, a single row would go to F.linear
    x, weight, bias = leaves(shape, (outputs, 256), (outputs,))
    for added, expected in [(None, x.double() @ weight.double().T), (bias, x.double() @ weight.double().T + bias)]:
        with torch.profiler.profile() as profile:
            torch.testing.assert_close(kernels.linear(x, weight, added), expected.float(), atol=1e-4, rtol=1e-4)
        assert "aten::bmm" in {event.name for event in profile.events()}


def test_the_fused_loss_takes_any_terms_of_the_logits():
    def terms(logits, targets, softcap):
        smoothed = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=0.1)
        return {"loss": smoothed, "z_loss": 0.1 * logits.logsumexp(dim=1).square().sum()}

    targets, inputs = torch.arange(23), leaves((23, 8), (31, 8))
    ours = value_and_gradients(lambda x, head: kernels.FusedLoss(terms, rows=7)(x, head, targets, 0.0)[0], *inputs)
    plain = value_and_gradients(lambda x, head: sum(terms(x @ head.T, targets, 0.0).values()), *inputs)
    torch.testing.assert_close(ours, plain)


def test_the_heads_gradient_does_not_overflow_in_fp16():
    x, head = torch.full((256, 4), 400.0), torch.zeros(8, 4, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        loss, _ = kernels.FusedLoss(model.loss_terms)(x, head, torch.zeros(256, dtype=torch.long), 0.0)
    assert torch.autograd.grad(loss, head)[0][0].tolist() == pytest.approx([-256 * 400 * 7 / 8] * 4)


@pytest.mark.parametrize("softcap", [0.0, 2.0])
def test_cross_entropy_in_pieces_equals_torchs(softcap):
    inputs, targets = leaves((7, 4), (300_000, 4)), torch.tensor([5, -1, 299_999, 0, 7, -1, 3])

    def plain(x, head):
        capped = softcap * torch.tanh(x @ head.T / softcap) if softcap else x @ head.T
        return F.cross_entropy(capped, targets, ignore_index=-1, reduction="sum")

    ours = value_and_gradients(lambda *both: kernels.FusedLoss(model.loss_terms)(*both, targets, softcap)[0], *inputs)
    torch.testing.assert_close(ours, value_and_gradients(plain, *inputs), atol=1e-4, rtol=1e-3)


def test_grouped_attention_equals_attention_over_repeated_heads():
    def repeated(q, k, v):
        return F.scaled_dot_product_attention(q, k.repeat_interleave(3, 1), v.repeat_interleave(3, 1), is_causal=True)

    inputs = leaves((2, 6, 9, 8), (2, 2, 9, 8), (2, 2, 9, 8))
    ours = value_and_gradients(lambda q, k, v: kernels.attention(q, k, v, None, 0.0, causal=True), *inputs)
    torch.testing.assert_close(ours, value_and_gradients(repeated, *inputs))
