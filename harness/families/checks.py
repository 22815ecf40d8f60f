"""Finds the values of `mixer_options` that these families' mixers cannot run, in flags or in a config.json."""

from dataclasses import dataclass, fields

from harness.families.qwen3_5 import Options
from model import ModelConfig

QWEN3_5_KEYS = [field.name for field in fields(Options)]
# The options that each mixer reads.
READ_BY = {"attention": [], "gemma": ["query_pre_attn_scalar"], "delta": QWEN3_5_KEYS, "gated_attention": QWEN3_5_KEYS}


@dataclass
class WrongOption:
    key: str
    value: object
    wanted: str  # in words


def wrong_option(config: ModelConfig) -> WrongOption | None:
    """Returns the first option that is unknown or has a wrong value, if there is one."""
    mixers = {layer.mixer for layer in config.layers()}
    if not mixers <= READ_BY.keys():  # a mixer of the user's own may read anything
        return None
    known = sorted({key for mixer in mixers for key in READ_BY[mixer]})
    for key, value in (config.mixer_options or {}).items():
        if key not in known:
            return WrongOption(key, value, f"only these options: {', '.join(known) or 'none'}")
        is_a_size = key.startswith("linear_")
        if not isinstance(value, int if is_a_size else int | float) or value <= 0:
            return WrongOption(key, value, "a positive whole number" if is_a_size else "a positive number")

    options = Options.of(config)
    if "delta" in mixers and options.linear_num_value_heads % options.linear_num_key_heads:
        return WrongOption("linear_num_value_heads", options.linear_num_value_heads, "a multiple of the key heads")
    share = options.partial_rotary_factor
    if "gated_attention" in mixers and (not (1 / share).is_integer() or config.head_dim * share % 2):
        wanted = f"1, 1/2, 1/4 or the like, where that is an even number of a head's {config.head_dim} channels"
        return WrongOption("partial_rotary_factor", share, wanted)
    return None
