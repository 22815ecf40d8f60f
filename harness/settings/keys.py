"""The flat table of a run's settings, and which of them decide what it learns."""

from dataclasses import asdict, replace

from harness import settings
from harness.files import Json
from harness.settings import Config
from harness.settings.schema import Range, Setting, settings_of
from model import ModelConfig

Table = dict[str, Setting]

NOT_FLAGS = ("vocab_size", "block_size")  # fields of ModelConfig that the tokenizer and the data's settings decide


def declared_in(cls: type) -> Table:
    """Returns the settings that a class declares itself, without those that it inherits."""
    return {key: setting for key, setting in settings_of(cls).items() if key in cls.__annotations__}


def shape_settings() -> Table:
    """Returns ModelConfig's fields. They count as unset until given, since a preset or a base model may decide them."""
    table = {}
    for key, setting in settings_of(ModelConfig).items():
        if key in NOT_FLAGS:
            continue
        text = setting.help
        if setting.default:
            text = f"{text}; unset, the preset's or {setting.default}".removeprefix("; ")
        bounds = Range(least=0) if setting.types == [int] else setting.range
        table[key] = replace(setting, default=None, help=text, range=bounds)
    table["softcap"].range = Range(least=0)
    table["dropout"] = replace(table["dropout"], default=0.0, range=Range(least=0, below=1))
    return table


SECTIONS: dict[str, Table] = {
    "Run": declared_in(settings.RunSettings),
    "Data": declared_in(settings.DataSettings),
    "Model": declared_in(settings.ModelSettings),
    "Shape": shape_settings(),
    "Length and batch": declared_in(settings.LengthSettings),
    "Optimizer": declared_in(settings.OptimizerSettings),
    "Saving": declared_in(settings.SavingSettings),
    "Evaluating and logging": declared_in(settings.ReportSettings),
    "Sampling": declared_in(settings.SamplingSettings),
    "Machine": declared_in(settings.MachineSettings),
    "Fitting": declared_in(settings.FittingSettings),
}


def keys_of(*sections: str) -> list[str]:
    keys: list[str] = []
    for section in sections:
        keys += SECTIONS[section]
    return keys


def all_settings() -> Table:
    table: Table = {}
    for section in SECTIONS.values():
        table |= section
    return table


TRAINING = all_settings()

BATCH = ["batch_size", "gradient_accumulation_steps"]
LENGTH = ["max_iters", "total_tokens", "max_minutes", "max_epochs"]
NO_EFFECT_ON_TOKENS = [
    "data_dir",
    "on_bad_record",
    "outage_timeout",
    "eval_texts",
    "eval_text_start",
    "eval_text_chars",
]
DATA = [key for key in keys_of("Data") if key not in NO_EFFECT_ON_TOKENS + LENGTH]

# A flag with one of these keys gives a trial a folder of its own. The batch is left out, so that a run which is too
# large for the memory can be tried again with a smaller one.
NAMING = ["init_from", "seed", "max_forgetting"] + DATA + LENGTH + keys_of("Model", "Shape", "Optimizer")
LEARNING = NAMING + BATCH  # these decide what a run learns


def flatten(cfg: Config) -> Json:
    """Returns the settings under their flags' names, with the model's among them."""
    values = asdict(cfg)
    shape = values.pop("model")
    del values["chats_in_a_row"]
    return {key: value for key, value in shape.items() if key not in NOT_FLAGS} | values
