"""Prints the optimizer's parameter groups, so that whoever adds a parameter can see its rule and its rate."""

import re

import torch
from torch import nn

from harness.errors import note


def note_groups(optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
    names = {p: re.sub(r"\.\d+\.", ".*.", name) for name, p in model.named_parameters()}  # all blocks' under one
    for number, group in enumerate(optimizer.param_groups, 1):
        rule = type(optimizer).__name__
        if rule == "MuonAdamW":
            rule = "Muon" if "momentum" in group else "AdamW"
        title = group.get("name", f"group {number}")
        count = sum(p.numel() for p in group["params"])
        members = dict.fromkeys(names.get(p, "(not the model's)") for p in group["params"])
        note(f"  {title}: {rule} at {float(group['lr']):.3g}, {count:,} parameters: {', '.join(members)}")
