"""Reads one set of config.json's RoPE parameters."""

from dataclasses import dataclass

from harness.files import Json

LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
SCALINGS = {"llama3": LLAMA3_ROPE, "linear": ("factor",)}  # the parameters of each


@dataclass
class Unsupported(Exception):
    """A key of config.json has a value that we cannot run."""

    key: str
    value: object
    supported: str  # in words


def is_positive(value: object) -> bool:
    return isinstance(value, int | float) and value > 0


def read_rope(parameters: Json, scalings: list[str]) -> Json:
    """Returns our rope_theta and rope_scaling. `scalings` are those that the family may have."""
    rope_type = parameters.get("rope_type", parameters.get("type", "default"))
    if rope_type not in ("default", *scalings):
        raise Unsupported("rope_type", rope_type, " or ".join(["default", *scalings]))
    if not is_positive(parameters["rope_theta"]):
        raise Unsupported("rope_theta", parameters["rope_theta"], "a positive number there")

    scaling = None
    if rope_type != "default":
        scaling = {name: parameters.get(name) for name in SCALINGS[rope_type]}
        if not all(is_positive(value) for value in scaling.values()):
            raise Unsupported("rope_scaling", parameters, f"{rope_type} with {', '.join(scaling)}")
    return {"rope_theta": parameters["rope_theta"], "rope_scaling": scaling}
