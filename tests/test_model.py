"""Every preset in model.py gets these tests, with no line added here."""

import shutil
import subprocess
import sys

import psutil
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, config_of, random_model

from harness.compiling import compile_blocks
from model import PRESETS, Cache, ModelConfig, Transformer

VARIANTS = [pytest.param(arch, {}, id=arch) for arch in PRESETS] + [
    pytest.param("gpt", {"token_shift": 2, "bigram_rows": 31, "softcap": 5.0}, id="shifts-bigrams-softcap"),
    pytest.param("qwen3", {"n_kv_head": 2, "head_dim": 12}, id="grouped"),
    pytest.param("llama", {"n_kv_head": 1, "window": 5}, id="window"),
]
every_variant = pytest.mark.parametrize(("arch", "changes"), VARIANTS)


def random_ids(seed=0):
    return torch.randint(50, (2, 40), generator=torch.Generator().manual_seed(seed))


def loss_of(model):
    return model(random_ids(), random_ids(seed=1))["loss"]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters()}


@every_variant
def test_future_tokens_change_earlier_logits_by_exactly_nothing(arch, changes):
    model = random_model(arch, **changes)
    ids = random_ids()
    for cut in (1, 13, 39):
        other = torch.cat([ids[:, :cut], (ids[:, cut:] + 1) % 50], dim=1)
        assert torch.equal(model(ids)[:, :cut], model(other)[:, :cut])
        assert not torch.equal(model(ids)[:, cut], model(other)[:, cut])


@every_variant
@pytest.mark.parametrize("pieces", [[1] * 40, [7, 1, 1, 18, 2, 11]], ids=["singly", "unevenly"])
@torch.no_grad()
def test_cached_decoding_equals_the_parallel_pass(arch, changes, pieces):
    model = random_model(arch, **changes)
    ids = random_ids()
    cache = Cache(40)
    decoded = [model(piece, cache=cache) for piece in ids.split(pieces, dim=1)]
    torch.testing.assert_close(torch.cat(decoded, dim=1), model(ids), atol=1e-4, rtol=1e-4)


@every_variant
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_as_one_graph_equals_eager(arch, changes, backend):
    torch.compiler.reset()
    model = random_model(arch, **changes)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    eager = gradients(model, loss_of(model))
    torch.testing.assert_close(gradients(model, loss_of(compiled)), eager, atol=2e-3, rtol=1e-3)


@every_variant
def test_every_weight_gets_a_finite_gradient_under_bf16(arch, changes):
    model = random_model(arch, **changes)
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(model)
    assert loss.item() == pytest.approx(loss_of(model).item(), rel=0.02)
    for name, gradient in gradients(model, loss).items():
        assert gradient.dtype == torch.float32 and gradient.isfinite().all() and gradient.any(), name


@every_variant
def test_activation_checkpointing_runs_a_block_twice_for_the_same_gradients(arch, changes):
    def step(recomputed_blocks):
        model = random_model(arch, dropout=0.2, **changes)
        compile_blocks(model, config_of(recomputed_blocks=recomputed_blocks))
        passes = []
        model.blocks[0].mixer.register_forward_pre_hook(lambda module, inputs: passes.append(module))
        torch.manual_seed(0)
        return gradients(model, loss_of(model)), len(passes)

    plain, plain_passes = step(recomputed_blocks=0)
    recomputed, recomputed_passes = step(recomputed_blocks=2)
    assert (plain_passes, recomputed_passes) == (1, 2)
    torch.testing.assert_close(recomputed, plain, atol=0, rtol=0)


@every_variant
def test_the_loss_is_the_cross_entropy_of_the_logits(arch, changes):
    model = random_model(arch, **changes)
    plain = F.cross_entropy(model(random_ids()).flatten(0, 1), random_ids(seed=1).flatten(), reduction="sum")
    torch.testing.assert_close(gradients(model, loss_of(model)), gradients(model, plain), atol=1e-3, rtol=1e-3)


def test_a_blank_model_takes_no_memory_and_keeps_what_its_modules_set():
    before = psutil.Process().memory_info().rss
    model = Transformer(ModelConfig(32_000, 64, n_layer=4, n_head=32, n_embd=4096), init=False)
    assert psutil.Process().memory_info().rss - before < 0.05 * 4 * model.count_parameters()
    model.blocks[0].mixer.out.weight.data.zero_()
    matrices = {name for name, p in model.named_parameters() if p.ndim == 2}
    assert matrices - set(model.blanks()) == {"blocks.0.mixer.out.weight"}


TUTORIAL = """
import importlib.util

import torch

from model import PRESETS, ModelConfig, Transformer

assert importlib.util.find_spec("harness") is None
torch.manual_seed(0)
ids = torch.randint(50, (2, 17))
for arch, preset in PRESETS.items():
    model = Transformer(ModelConfig(vocab_size=50, block_size=16, n_embd=32, **preset))
    optimizer = torch.optim.AdamW(model.parameters())
    before = model(ids[:, :-1], ids[:, 1:])["loss"]
    before.backward()
    optimizer.step()
    after = model(ids[:, :-1], ids[:, 1:])["loss"]
    if after < before:
        print(arch)
"""


def test_model_py_copied_alone_builds_and_trains_a_step(tmp_path):
    shutil.copy(ROOT / "model.py", tmp_path)
    command = [sys.executable, "-E", "-c", TUTORIAL]  # -E ignores PYTHONPATH
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == list(PRESETS)
