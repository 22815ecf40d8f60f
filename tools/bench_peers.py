"""The benchmark's peers, as their own users run them. Nothing of nanomill's is imported, so none of it helps them."""

import os
import re
import runpy
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tools.bench_steps import time_steps
from tools.bench_turns import Result, Turns, serve

# The CPU recipe in nanoGPT's README, but for its length.
NANOGPT_RECIPE = "config/train_shakespeare_char.py --device=cpu --compile=False --eval_iters=20 --log_interval=1"
NANOGPT_RECIPE += " --block_size=64 --batch_size=12 --n_layer=4 --n_head=4 --n_embd=128 --dropout=0.0"


def steps(
    turns: Turns, config: dict[str, Any], softcap: float, recompute: bool, compiled: bool, device: str, **work: Any
) -> Result:
    """transformers with SDPA and fused AdamW."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.set_float32_matmul_precision("highest" if device == "cpu" else "high")
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), attn_implementation="sdpa").train()
    if recompute:
        model.gradient_checkpointing_enable()

    def head_loss(hidden: Tensor, ids: Tensor) -> Tensor:
        logits = model.lm_head(hidden)
        logits = softcap * torch.tanh(logits.float() / softcap) if softcap else logits
        return model.loss_function(logits, ids, model.config.vocab_size)

    if compiled:  # by layers: traced whole, it builds a dense mask, and loses the flash kernel
        for layer in model.model.layers:
            layer.compile()
    finish = torch.compile(head_loss) if compiled else head_loss

    def mean_loss(ids: Tensor) -> Tensor:
        return finish(model.model(ids, use_cache=False).last_hidden_state, ids)

    return time_steps(turns, model, mean_loss, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), **work)


def generation(
    turns: Turns, name: str, prompt: list[int], tokens: int, count: int, device: str, repeats: int
) -> Result:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa").to(device)
    model.generation_config.eos_token_id = None
    ids, drawn = torch.tensor([prompt] * count, device=device), list[list[int]]()

    def draw() -> None:
        whole = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False)
        drawn[:] = whole[:, len(prompt) :].tolist()

    return {"seconds": turns.time(draw, repeats), "tokens": drawn}


def nanogpt(turns: Turns, checkout: str, dataset: str, length: int) -> Result:
    """The checkout's own train.py, unchanged. It prints after each step and each evaluation, and is timed by that."""
    train_s, last, evaluated = 0.0, 0.0, False

    def listen(line: object = "") -> None:
        nonlocal train_s, last, evaluated
        if step := re.match(r"iter (\d+)", str(line)):
            train_s += 0 if evaluated else turns.clock() - last  # a step that saved is left out, in its favour
            turns.keep_pace(int(step[1]) / length)
        last, evaluated = turns.clock(), str(line).startswith("saving")

    os.chdir(checkout)
    sys.path.insert(0, checkout)
    sys.dont_write_bytecode = True
    sys.argv = ["train.py", *NANOGPT_RECIPE.split(), f"--max_iters={length}", f"--lr_decay_iters={length}"]
    sys.argv += [f"--dataset={dataset}", f"--out_dir={dataset}"]
    model = runpy.run_path("train.py", {"print": listen}, "__main__")["model"].eval()
    if not train_s:
        raise RuntimeError(f"{checkout}/train.py did not report its steps as nanoGPT does")
    ids = torch.from_numpy(np.fromfile(Path(dataset, "val.bin"), np.uint16).astype(np.int64))
    with torch.no_grad():
        windows = zip(ids[:-1].split(64), ids[1:].split(64), strict=True)
        nats = sum(model(inputs[None], targets[None])[1].item() * len(targets) for inputs, targets in windows)
    return {"train_s": train_s, "val_loss": nats / (len(ids) - 1), "steps": length}


if __name__ == "__main__":
    serve([steps, generation, nanogpt])
