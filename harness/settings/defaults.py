"""Works out the settings that were not given, from those that were and from the corpus and the base model.

Each function fills in only what is missing. A resumed run brings all of its stored settings, so a default that is
changed here cannot touch it.
"""

import math
import sys
from copy import deepcopy
from dataclasses import dataclass, field

from harness.errors import choose
from harness.files import Json
from harness.settings import Config, RunSettings
from harness.settings.keys import NOT_FLAGS, TRAINING, keys_of
from harness.settings.scale import SMALLEST, Scale, Sizing
from harness.settings.schema import pick
from harness.tokenizer import Tokenizer
from model import PRESETS, ModelConfig

# A run that is given no length makes DEFAULT_STEPS, or so many passes over a small corpus if that comes sooner.
DEFAULT_STEPS = 500
PRETRAINED_PASSES = 3
SCRATCH_PASSES = 4  # further ones teach little (Muennighoff et al., 2023)
FEWEST_STEPS = 40  # the batch is kept small enough for those passes to take this many
BUSY_GPU_TOKENS = 65_536  # in a step from scratch. With fewer, a small model's GPU waits for Python
SHAPE = ("n_layer", "n_embd", "n_head", "n_kv_head", "head_dim", "n_hidden")  # with none given, the budget chooses
THINKING_TOKENS = 4096  # in a reply that starts with its thinking
MAY_DIFFER_FROM_BASE = ("dropout", "softcap")  # the rest of a pretrained model's shape is fixed


@dataclass
class Facts:
    """What the defaults depend on, besides the settings that were given."""

    base_model: Json | None = None  # the ModelConfig fields of init_from; None from scratch
    vocab_size: int = 0  # rows of the embedding
    epoch_rows: int = 0  # rows in one pass over the corpus; 0 if that is not known
    block_size: int = 0  # the one that suits the corpus; 0 if that is not known
    chat_rows: int = 0  # those that are drawn until every chat has been; in a mixture, that may be more
    chats_in_a_row: float = 0  # on average; 0 in running text
    untrained_rows: list[int] = field(default_factory=list)  # the chat template's tokens that init_from never met
    sampling: Json = field(default_factory=dict)  # the settings that it was published with
    sizing: Sizing = field(default_factory=Sizing)  # what a new run's budget has decided
    on_gpu: bool = False
    processes: int = 1
    step: int = 0  # how far a resumed run has come
    tokens: int = 0


def resolve(given: Json, facts: Facts) -> Config:
    """Returns all of a run's settings."""
    values = {key: deepcopy(setting.default) for key, setting in TRAINING.items() if setting.default is not None}
    values |= facts.sampling | given
    fill_scale(values, facts.sizing.scale)
    fill(values, block_size=facts.block_size or default_block_size(facts.base_model, facts.sizing.scale))
    fill(values, lora_rank=0, lora_alpha=32.0, lora_rows=list(facts.untrained_rows))
    fill(values, optimizer=default_optimizer(given))
    model = model_config(values, facts)

    fill_batch(values, facts)
    fill_rates(values, model.n_embd)
    values["max_iters"] = last_step(values, facts)
    fill(values, eval_interval=default_eval_interval(values["max_iters"], rows_per_step(values), facts))
    fill_schedule(values, facts)
    fill_rest(values)
    return pick(Config, values | {"model": model, "chats_in_a_row": facts.chats_in_a_row})


def is_given_a_shape(values: Json) -> bool:
    return any(values.get(key) for key in SHAPE)


def fill_scale(values: Json, scale: Scale) -> None:
    """Fills in the model and the tokenizer. At the smallest scale they are the preset's and the default one."""
    if scale == SMALLEST:
        return
    preset = pick(ModelConfig, choose("arch", values["arch"], PRESETS) | {"vocab_size": 0, "block_size": 0})
    if not is_given_a_shape(values):  # a preset that is half as deep as the default stays so
        fill(values, n_embd=scale.n_embd, n_layer=preset.n_layer * scale.n_layer // SMALLEST.n_layer)
    if preset.bigram_rows:  # more tokens make more pairs. An odd number of rows spreads them all
        rows = preset.bigram_rows * scale.vocab_size // SMALLEST.vocab_size
        fill(values, bigram_rows=rows if rows % 2 else rows + 1)
    fill(values, tokenizer=scale.tokenizer)


def default_block_size(base_model: Json | None, scale: Scale = SMALLEST) -> int:
    if base_model is None:
        return scale.block_size
    return min(1024, base_model["block_size"])


def longest_block_size(base_model: Json | None) -> int:
    """Returns the longest block_size that chats may choose. For a new model, that is only a round figure."""
    return 4096 if base_model is None else base_model["block_size"]


def embedding_rows(tokens: int, base_model: Json | None, extend_vocab: int) -> int:
    """Returns the model's vocab_size for a tokenizer of so many tokens."""
    if base_model is not None:
        return max(base_model["vocab_size"], tokens) if extend_vocab else base_model["vocab_size"]
    if tokens < 8192:
        return tokens
    return 64 * math.ceil(tokens / 64)  # GPUs multiply round numbers faster


def given_shape(values: Json) -> Json:
    """Returns those of ModelConfig's fields that are among the values."""
    shape = {key: values[key] for key in keys_of("Shape") if key in values}
    if values.get("hrr_local_window"):
        shape["window"] = values["hrr_local_window"]
    return shape


def model_config(values: Json, facts: Facts) -> ModelConfig:
    """Returns a preset with the given fields on top or, with init_from, that model's own shape."""
    shape = given_shape(values)
    longest = values["block_size"]
    if facts.base_model is None:
        shape = choose("arch", values["arch"], PRESETS) | shape
    else:
        longest = max(longest, facts.base_model["block_size"])
        for key, value in facts.base_model.items():
            is_overridden = key in MAY_DIFFER_FROM_BASE and key in shape
            if key not in NOT_FLAGS and not is_overridden:
                shape[key] = value
    return pick(ModelConfig, shape | {"vocab_size": facts.vocab_size, "block_size": longest})


def fill(values: Json, **defaults: object) -> None:
    for key, default in defaults.items():
        values.setdefault(key, default)


def default_optimizer(given: Json) -> str:
    """Returns Muon from scratch, and AdamW for a pretrained model.

    In fine-tuning Muon learns no better, and forgets more. At a laptop's small batch, its arithmetic also takes far
    longer than the passes do.
    """
    sets_up_muon = any(key.startswith("muon_") for key in given)
    return "adamw" if pick(RunSettings, given).pretrained and not sets_up_muon else "muon"


def fill_rates(values: Json, width: int) -> None:
    """Fills in the optimizer's settings. Every rate that is not given is a multiple of `learning_rate`."""
    with_muon = values["optimizer"] == "muon"
    narrowness = 128 / max(128, width)  # the rates were tuned at width 128, and wider models want them lower

    if pick(RunSettings, values).pretrained:
        fill(values, learning_rate=fine_tuning_rate(with_muon, values["lora_rank"], width), warmup_fraction=0.1)
        if values["lora_rows"]:  # only those rows learn, and they start from nothing
            fill(values, embedding_lr=10 * values["learning_rate"], head_lr=10 * values["learning_rate"])
    elif with_muon:
        rate = 3e-3 * math.sqrt(narrowness) * batch_factor(rows_per_step(values) * values["block_size"])
        fill(values, learning_rate=float(f"{rate:.3g}"), warmup_fraction=0.04, weight_init="tuned")
        fill(values, beta1=0.8, beta2=0.99, muon_momentum=0.9)
        if width <= 512:  # small models learn sooner with Muon in bands. Wider ones were not tried
            fill(values, muon_rows=64)
        # These embeddings start fifty times larger than GPT-2's, and must move that much faster.
        rate = values["learning_rate"]
        fill(values, embedding_lr=50 * rate, head_lr=5 * rate, vector_lr=15 * rate)
    else:
        fill(values, learning_rate=3e-3 * 128 / max(128, width), warmup_fraction=0.05)

    rate = values["learning_rate"]
    fill(values, muon_lr=10 * rate, embedding_lr=rate, head_lr=rate, vector_lr=rate)
    fill(values, beta1=0.9, beta2=0.95, muon_momentum=0.95, muon_rows=0, weight_init="small")
    fill(values, muon_weight_decay=values["weight_decay"])


def batch_factor(tokens_per_step: int) -> float:
    """Returns how much higher Muon's rates are for a larger batch: as its fourth root, and at most twice.

    The square root was measured to be too much. The limit gives about nanochat's own rate at nanochat's scale.
    """
    return min(2, max(1, tokens_per_step / SMALLEST.tokens_per_step) ** 0.25)


def fine_tuning_rate(with_muon: bool, lora_rank: int, width: int) -> float:
    if with_muon:
        return 3e-4 if lora_rank else 1e-4
    if lora_rank:  # measured at width 768. A wider model gets less, as it does from scratch
        return 1e-3 * math.sqrt(768 / max(768, width))
    return 3e-5


def is_given_a_length(values: Json) -> bool:
    return "max_iters" in values or bool(values.get("total_tokens") or values.get("max_minutes"))


def default_passes(values: Json, facts: Facts) -> float:
    return values.get("max_epochs") or (SCRATCH_PASSES if facts.base_model is None else PRETRAINED_PASSES)


def fill_batch(values: Json, facts: Facts) -> None:
    if "batch_size" not in values:
        values["batch_size"] = default_batch_size(values, facts)
        if facts.base_model is None:  # a larger batch does not call for longer evaluations
            fill(values, eval_iters=min(20, math.ceil(20 * 16 / values["batch_size"])))
    fill(values, eval_iters=20)


def default_batch_tokens(values: Json, facts: Facts) -> float:
    """Returns the tokens in a batch that suit the scale and the device."""
    block_size = values["block_size"]
    if facts.base_model is not None:
        return 16_384 if facts.on_gpu else 1024  # a GPU is kept busy, and a laptop takes a few seconds
    tokens = facts.sizing.scale.tokens_per_step / values["gradient_accumulation_steps"]
    chats_chose_the_length = block_size == facts.block_size
    if chats_chose_the_length and not facts.on_gpu:  # long chats must not make a laptop's steps slow
        return max(tokens, SMALLEST.tokens_per_step)
    if facts.sizing.scale == SMALLEST:  # its rates were tuned for 16 rows
        tokens = max(tokens, 16 * block_size)
    if not facts.on_gpu:
        return tokens

    # A GPU gets more, as long as that leaves the run enough steps.
    all_tokens = facts.sizing.tokens or default_passes(values, facts) * facts.epoch_rows * block_size or math.inf
    steps = max(DEFAULT_STEPS, values.get("max_iters", 0))
    step_tokens = min(BUSY_GPU_TOKENS * facts.processes, all_tokens / steps)
    return max(tokens, step_tokens / values["gradient_accumulation_steps"])


def default_batch_size(values: Json, facts: Facts) -> int:
    """Returns the rows of those tokens, or fewer if a small corpus would then be over too soon."""
    accumulation = values["gradient_accumulation_steps"]
    rows = int(default_batch_tokens(values, facts)) // values["block_size"]

    may_shrink = facts.base_model is not None or not is_given_a_length(values)
    if facts.epoch_rows and may_shrink:
        all_rows = int(default_passes(values, facts) * facts.epoch_rows)
        rows = min(rows, all_rows // (FEWEST_STEPS * accumulation))

    rows = 2 ** int(math.log2(max(1, rows)))  # which microbatches and processes divide in many ways
    multiple = values.get("micro_batch_size", 1)
    if accumulation == 1:  # the processes then share out the one batch
        multiple *= facts.processes
    return max(1, rows // multiple) * multiple


def default_eval_interval(steps: int, rows: int, facts: Facts) -> int:
    """Returns a tenth of the run, and at most 100 steps, or 500 where a new model on a GPU makes them quickly.

    It is at least a quarter of a pass. No model overfits sooner, and a large corpus takes long to evaluate.
    """
    longest = 500 if facts.on_gpu and facts.base_model is None else 100
    quarter_pass = facts.epoch_rows // (4 * rows) if facts.epoch_rows else longest
    return min(longest, max(1, steps // 10, quarter_pass))


def rows_per_step(values: Json) -> int:
    return values["batch_size"] * values["gradient_accumulation_steps"]


def steps_ahead(values: Json, facts: Facts) -> int:
    """Returns how many more steps a resumed run has made than today's batch would have needed for the same tokens.

    It is 0 unless the batch has changed. Adding it keeps a budget of tokens, and its schedule, where they were.
    """
    if not values.get("total_tokens") and not values.get("max_epochs"):
        return 0
    tokens_per_step = rows_per_step(values) * values["block_size"]
    return facts.step - facts.tokens // tokens_per_step


def last_step(values: Json, facts: Facts) -> int:
    """Returns where the run ends: at the first of the limits that apply."""
    rows = rows_per_step(values)
    ahead = steps_ahead(values, facts)
    passes = values.get("max_epochs")

    limits = []
    if "max_iters" in values:
        limits.append(values["max_iters"])
    if values.get("total_tokens"):
        limits.append(ahead + math.ceil(values["total_tokens"] / (rows * values["block_size"])))
    if values.get("max_minutes") and values["dry_run"]:
        limits.append(max(1, facts.sizing.tokens // (rows * values["block_size"])))
    elif values.get("max_minutes"):
        limits.append(sys.maxsize)  # until harness/budget.py has timed the model
    if not limits:
        limits.append(default_steps(values, facts))
    if passes and facts.epoch_rows:
        limits.append(ahead + max(1, int(passes * facts.epoch_rows / rows)))
    return min(limits)


def default_steps(values: Json, facts: Facts) -> int:
    """Returns the length of a run that is given none. No chat is left unread."""
    rows = rows_per_step(values)
    steps = max(DEFAULT_STEPS, facts.sizing.tokens // (rows * values["block_size"]))
    if facts.epoch_rows and not values.get("max_epochs"):
        steps = min(steps, int(default_passes(values, facts) * facts.epoch_rows / rows))
    return max(1, steps, math.ceil(facts.chat_rows / rows))


def fill_schedule(values: Json, facts: Facts) -> None:
    """Fills in the steps at which the warm-up ends, and at which decay begins and ends."""
    fill(values, schedule="cosine" if "lr_decay_iters" in values else "trapezoid")
    is_cosine = values["schedule"] == "cosine"
    fill(values, min_lr_fraction=0.1 if is_cosine else 0.0)
    if values.get("min_lr") is not None and values["learning_rate"]:
        values["min_lr_fraction"] = min(1.0, values["min_lr"] / values["learning_rate"])

    steps = values["max_iters"]
    ahead = steps_ahead(values, facts)
    fill(values, warmup_iters=max(0, ahead + round(values["warmup_fraction"] * (steps - ahead))))
    if values["warmup_iters"] >= steps:  # a short trial of a long recipe
        values["warmup_iters"] = steps // 10

    fill(values, lr_decay_iters=steps)
    hold_until = ahead + (values["lr_decay_iters"] - ahead) * (1 - values["decay_fraction"])
    warmup = values["warmup_iters"]
    fill(values, lr_decay_start=warmup if is_cosine else max(warmup, hold_until))


def fill_rest(values: Json) -> None:
    at_each_evaluation = values["always_save_checkpoint"] and not values["save_minutes"]
    fill(values, save_interval=values["eval_interval"] if at_each_evaluation else 0)
    fill(values, eval_rows=values["eval_iters"] * values["batch_size"])
    # The simplest way to run, until harness/fitting.py has looked at the machine.
    fill(values, compile=False, micro_batch_size=values["batch_size"], loss_rows=0, recomputed_blocks=0)
    fill(values, offload_optimizer=False, keep_gathered=False)


def sampling_defaults(tokenizer: Tokenizer, chat: bool = False) -> Json:
    """Returns the sampling settings that a model was published with, which its tokenizer carries from run to run."""
    published = tokenizer.generation
    keys = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    defaults = {key: published[key] for key in keys if published.get(key) is not None}
    if published.get("do_sample") is False:
        defaults["temperature"] = 0.0
    if chat and "</think>" in (tokenizer.chat_template or ""):
        defaults["max_new_tokens"] = THINKING_TOKENS
    return defaults


# When a resumed run is given a new value for a key, the stored settings that followed from it are worked out again.
SCHEDULE_STEPS = ["warmup_iters", "lr_decay_start", "lr_decay_iters"]
FROM_LENGTH = ["max_iters", *SCHEDULE_STEPS, "compile"]
FOLLOWERS = {
    "max_iters": FROM_LENGTH,
    "total_tokens": FROM_LENGTH,
    "max_minutes": FROM_LENGTH,
    "max_epochs": FROM_LENGTH,
    "learning_rate": ["muon_lr", "embedding_lr", "head_lr", "vector_lr"],
    "weight_decay": ["muon_weight_decay"],
    "schedule": ["min_lr_fraction", *SCHEDULE_STEPS],
    "lr_decay_iters": ["schedule", "min_lr_fraction", *SCHEDULE_STEPS],
    "warmup_iters": SCHEDULE_STEPS,
    "warmup_fraction": SCHEDULE_STEPS,
    "decay_fraction": SCHEDULE_STEPS,
    "min_lr": ["min_lr_fraction"],
    "hrr_local_window": ["window"],
    "eval_iters": ["eval_rows"],
    "eval_interval": ["save_interval"],
    "save_minutes": ["save_interval"],
    "always_save_checkpoint": ["save_interval"],
    "fp8": ["compile"],
    "memory_gb": ["micro_batch_size", "loss_rows", "recomputed_blocks", "offload_optimizer", "keep_gathered"],
    "activation_checkpointing": ["recomputed_blocks"],
}
