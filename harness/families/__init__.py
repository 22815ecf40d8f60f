"""The parts that only an imported family needs. Each family's file adds its own to model.py's MIXERS and MLPS.

    gemma3.py   the mixer and the MLP `gemma`
    qwen3_5.py  the mixers `delta` and `gated_attention`
    checks.py   checks `mixer_options`, which holds their sizes under the names that config.json gives them

SmolLM3 needs no part of its own: it is a Llama in which some layers have `positions` of "none".
"""

from harness.families import gemma3, qwen3_5  # noqa: F401
