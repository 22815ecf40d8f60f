"""Picks a new run's scale: the largest that its budget, its device and its corpus can all afford.

The vocabulary is part of the scale, so this comes before the corpus is prepared, and goes by rough figures: the size of
the files, and the usual speed of the device. Under max_minutes, harness/budget.py then times the model for its steps.
"""

import math
from dataclasses import replace

from harness.budget import stops_before_overfitting
from harness.distributed import World
from harness.errors import note
from harness.files import Json, read_json_or_empty
from harness.fitting import could_fit, most_bytes
from harness.hardware import usual_flops
from harness.settings import Config
from harness.settings.defaults import SCRATCH_PASSES, Facts, is_given_a_shape, resolve
from harness.settings.scale import SCALES, SMALLEST, Scale, Sizing
from harness.sizes import model_size
from prepare.dataset import data_folder
from prepare.guess import guess_tokens, with_guessed_vocabulary


def choose_sizing(given: Json, facts: Facts, world: World) -> Sizing:
    """Returns the scale and the number of tokens for a budget of total_tokens or max_minutes.

    On a GPU, a run with neither gets the tokens of the largest scale whose model is no larger than its own.
    """

    def settings_at(scale: Scale) -> Config:
        return with_guessed_vocabulary(resolve(given, replace(facts, sizing=Sizing(scale))))

    cfg = settings_at(SMALLEST)
    has_budget = bool(cfg.total_tokens or cfg.max_minutes)
    if not has_budget and (cfg.pretrained or world.device.type != "cuda"):
        return Sizing()
    if cfg.pretrained:
        return Sizing(SMALLEST, round(budget_tokens(cfg, world)))

    scales = SCALES
    if is_given_a_shape(given) or not has_budget:  # the shape is fixed, so scales with a larger model are ruled out
        weights = cfg.model.n_layer * cfg.model.n_embd**2
        scales = [scale for scale in SCALES if scale.n_layer * scale.n_embd**2 <= weights]
    if not has_budget and len(scales) < 2:
        return Sizing()
    corpus_tokens = (cfg.max_epochs or SCRATCH_PASSES) * guess_tokens(cfg)
    if cfg.dry_run and not cfg.stream and corpus_tokens == math.inf:
        note("the corpus is not at hand, so the plan takes it to be large enough for any scale")
    room = most_bytes(cfg, replace(world, hosts=None))  # of this process alone, with no collective call

    chosen = SMALLEST
    for scale in scales[1:]:
        scale = with_named_bins(scale, cfg)
        cfg = settings_at(scale)
        if scale.tokens > budget_tokens(cfg, world) or not could_fit(cfg, world, {}, room):
            break
        if scale.tokens > corpus_tokens:
            note("the size of the corpus limits this run's scale: a larger one would learn it by heart")
            break
        chosen = scale

    if not has_budget:
        return Sizing() if chosen == SMALLEST else Sizing(chosen, chosen.tokens)
    tokens = budget_tokens(settings_at(chosen), world)
    if cfg.max_epochs or stops_before_overfitting(cfg, given):
        tokens = min(tokens, corpus_tokens)
    return Sizing(chosen, round(tokens))


def with_named_bins(scale: Scale, cfg: Config) -> Scale:
    """Returns the scale with the tokenizer of the bins that --dataset names, if they have been prepared."""
    if not cfg.dataset:
        return scale
    if cfg.source is None:
        return replace(scale, tokenizer=None)
    meta = read_json_or_empty(data_folder(cfg) / cfg.dataset / "meta.json")
    return replace(scale, tokenizer=meta.get("tokenizer", scale.tokenizer))


def budget_tokens(cfg: Config, world: World) -> float:
    """Returns how many tokens total_tokens and max_minutes let this model read."""
    tokens = cfg.total_tokens or math.inf
    if cfg.max_minutes:
        flops = 60 * cfg.max_minutes * world.size * usual_flops(world.device, world.dtype)
        tokens = min(tokens, flops / model_size(cfg).flops_per_token)
    return tokens
