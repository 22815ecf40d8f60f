"""The settings that follow from others."""

from dataclasses import replace

from harness.errors import UserError
from harness.settings import Config


def context_length(cfg: Config) -> int:
    if cfg.block_size or not cfg.pretrained:
        return cfg.block_size or 128
    from harness.models import find_model

    return min(1024, find_model(cfg.init_from).settings["block_size"])
