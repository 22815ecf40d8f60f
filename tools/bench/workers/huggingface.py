"""The peers from Hugging Face: transformers for steps (with Liger's kernels too) and generation, and peft for LoRA."""

import importlib
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tools.bench.workers.measurements import TimedRun, TimedSamples, TimedSteps, memory_gb
from tools.bench.workers.samples import GenerationWork, time_samples
from tools.bench.workers.steps import PlainStep, autocast, time_steps
from tools.bench.workers.turns import Turns


@dataclass
class StepsWork:
    config: dict[str, object]  # as in a model's config.json
    softcap: float
    recompute: bool
    step: PlainStep
    steps: int
    compile: bool = False
    liger: bool = False


def train_steps(work: StepsWork, turns: Turns) -> TimedSteps:
    """Times transformers with SDPA and fused AdamW, on random weights and tokens."""
    from transformers import AutoConfig, AutoModelForCausalLM

    device = work.step.device
    torch.set_float32_matmul_precision("highest" if device.type == "cpu" else "high")
    if work.liger:  # it replaces transformers' classes, so it comes before the model
        liger = importlib.import_module("liger_kernel.transformers")
        getattr(liger, f"apply_liger_kernel_to_{work.config['model_type']}")()
    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**work.config), attn_implementation="sdpa")
    model.train()
    if work.recompute:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def head_loss(hidden: Tensor, ids: Tensor) -> Tensor:
        logits = model.lm_head(hidden)
        if work.softcap:
            logits = work.softcap * torch.tanh(logits.float() / work.softcap)
        return model.loss_function(logits, ids, model.config.vocab_size)

    if work.compile:  # by layers: traced whole, it builds a dense mask, and loses the flash kernel
        for layer in model.model.layers:
            layer.compile()
        head_loss = torch.compile(head_loss)

    def mean_loss(ids: Tensor) -> Tensor:
        if work.liger:  # its fused loss is in the model's own forward
            return model(ids, labels=ids, use_cache=False).loss
        hidden = model.model(ids, use_cache=False).last_hidden_state
        return head_loss(hidden, ids)

    return time_steps(turns, model, lambda: work.step.take(model, mean_loss, optimizer), work.steps)


@dataclass
class ModelWork:
    config: dict[str, object]
    folder: Path


def write_model(work: ModelWork, turns: Turns) -> Path:
    """Saves a model of random weights."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**work.config)).save_pretrained(work.folder)
    return work.folder


@dataclass
class ChatBatch:
    """Rows of packed chats. Each tensor is (B, T)."""

    inputs: Tensor
    targets: Tensor  # -1 where there is no loss
    positions: Tensor  # within each chat, by which transformers keeps them apart

    def count_targets(self) -> int:
        return int((self.targets >= 0).sum())


@dataclass
class LoraWork:
    model_name: str
    rank: int
    alpha: float
    betas: tuple[float, float]
    grad_clip: float
    rates: list[float]  # one for each step
    train: list[ChatBatch]  # likewise
    val: list[ChatBatch]
    device: torch.device
    dtype: torch.dtype  # of the frozen weights and the products


def train_lora(work: LoraWork, turns: Turns) -> TimedRun:
    """Times peft's LoRA on all linear layers, with AdamW. Each step has a turn of its own."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    device = work.device
    base = AutoModelForCausalLM.from_pretrained(work.model_name, dtype=work.dtype).to(device)
    torch.manual_seed(0)  # the adapters start at random
    model = get_peft_model(base, LoraConfig(r=work.rank, lora_alpha=int(work.alpha), target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), betas=work.betas, weight_decay=0, fused=True)

    def loss_sum(batch: ChatBatch) -> Tensor:
        with autocast(device, work.dtype):
            logits = model(batch.inputs.to(device), position_ids=batch.positions.to(device), use_cache=False).logits
        targets = batch.targets.to(device)
        return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), ignore_index=-1, reduction="sum")

    began = turns.clock()
    for batch, rate in zip(work.train, work.rates, strict=True):
        optimizer.param_groups[0]["lr"] = rate
        loss = loss_sum(batch) / batch.count_targets()
        loss.backward()
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), work.grad_clip)
        grad_norm.item()  # waits for a GPU, as train.py's step does here
        optimizer.step()
        optimizer.zero_grad()
        turns.end_turn()
    train_s = turns.clock() - began
    memory = memory_gb(device)

    with torch.no_grad():
        total_loss = sum(loss_sum(batch).item() for batch in work.val)
    val_loss = total_loss / sum(batch.count_targets() for batch in work.val)
    tokens = sum(batch.inputs.numel() for batch in work.train)
    return TimedRun(train_s, val_loss, tokens, memory)


def generate(work: GenerationWork, turns: Turns) -> TimedSamples:
    """Times transformers' greedy decoding."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(work.model_name, dtype=work.dtype, attn_implementation="sdpa")
    model.to(work.device)
    model.generation_config.eos_token_id = None  # every sample runs to its full length
    padding = range(work.tokenizer_size, model.config.vocab_size)
    if padding and work.is_exact:  # nanomill never draws these
        model.generation_config.suppress_tokens = list(padding)
    prompts = torch.tensor([work.prompt] * work.batch_size, device=work.device)
    mask = torch.ones_like(prompts)

    def draw() -> list[list[int]]:
        whole = model.generate(prompts, attention_mask=mask, max_new_tokens=work.new_tokens, do_sample=False)
        return whole[:, len(work.prompt) :].tolist()

    return time_samples(turns, model, draw, work.repeats)
