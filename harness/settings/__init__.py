"""Every setting of a run, with its type, its line of help and its default.

The classes group them by subject. `Config` inherits them all, so flags, config files and `cfg.learning_rate` are flat.
A field with no default here follows from others, and defaults.py works it out. The model's own are in model.py.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from harness import families  # noqa: F401 (it adds mixers and MLPs that settings may name)
from harness.settings.schema import Paths, Range, Records, Unsplit
from model import ModelConfig

ROOT = Path(__file__).resolve().parents[2]
TOKENIZERS = "char, byte, word, bpeN, unigramN, wordpieceN, a tiktoken name, a hub id or a tokenizer.json"
STDLIB = "python-stdlib"  # the source that needs no download: the running Python's standard library

Folder = Annotated[str, Paths]
Files = Annotated[list[str], Paths]
Source = Annotated[str | list[str] | dict[str, float], Paths, Records]
Schedule = Literal["trapezoid", "cosine", "constant"]
Count = Annotated[int, Range(least=0)]
Size = Annotated[int, Range(least=1)]
Rate = Annotated[float, Range(least=0)]
Positive = Annotated[float, Range(above=0)]
Fraction = Annotated[float, Range(least=0, most=1)]
BelowOne = Annotated[float, Range(least=0, below=1)]


@dataclass(kw_only=True)
class RunSettings:
    out_dir: Annotated[Folder | None, "the run's folder; unset, one under out/ named after the command"] = None
    init_from: Annotated[Folder, "scratch, resume, a hub id, or a model, checkpoint or run folder"] = "scratch"
    seed: Annotated[int, "of the weights, data order, dropout and sampling", Range(least=0, below=2**63)] = 1337
    overwrite: Annotated[bool, "start again in a used out_dir; for prepare, replace a named dataset"] = False
    dry_run: Annotated[bool, "print the plan as JSON and exit, without writing or building anything"] = False
    eval_only: Annotated[bool, "print the model's validation scores and exit"] = False

    @property
    def folder(self) -> Path:
        return Path(self.out_dir or "out/default").expanduser()

    @property
    def pretrained(self) -> bool:
        return self.init_from not in ("scratch", "resume")


@dataclass(kw_only=True)
class DataSettings(RunSettings):
    """All that prepare/ needs."""

    source: Annotated[Source | None, f"file, folder, glob, URL, hf:// path, list or mixture; unset, {STDLIB}"] = None
    text_field: Annotated[str | None, "the field or column that holds a record's text; unset, found by name"] = None
    fields: Annotated[list[str], "which fields are what, as in prompt=a+b,answer=c"] = field(default_factory=list)
    special_tokens: Annotated[bool, "read <|endoftext|> and other special tokens in plain text as such"] = False
    encoding: Annotated[str | None, "the files' encoding; unset, detected"] = None
    tokenizer: Annotated[str | None, f"{TOKENIZERS}; unset, bpe2048 or larger", Paths] = None
    extend_vocab: Annotated[int, "learn this many new tokens, for init_from", Range(least=0, most=2**18)] = 0
    block_size: Annotated[Size, "context length in tokens; unset, the longest chat, or by the budget and the model"]
    data_dir: Annotated[Folder, "where token bins are kept"] = "data"
    dataset: Annotated[Folder | None, "the bins' folder in data_dir; unset, named after the recipe"] = None
    val_fraction: Annotated[BelowOne, "the share of the corpus that is held out (0: none)"] = 0.05
    val_source: Annotated[Files, "sources to validate on, in place of that share", Records] = field(
        default_factory=list
    )
    max_tokens: Annotated[Size | None, "prepare at most this many tokens"] = None
    max_chars: Annotated[Size | None, "read at most this many characters"] = None
    max_epochs: Annotated[Positive | None, "end sooner rather than go over the data more often than this"] = None
    on_bad_record: Annotated[Literal["error", "skip"], "what a broken record does"] = "error"
    train_on: Annotated[Literal["assistant", "all"], "the part of a chat that carries loss"] = "assistant"
    stream: Annotated[bool, "train while preparing, a shard at a time"] = False
    shard_tokens: Annotated[int, "tokens in a streamed shard, the span that is shuffled", Range(least=2)] = 2**22
    outage_timeout: Annotated[Rate, "seconds of retrying a stalled stream"] = 600.0
    eval_texts: Annotated[Files, "texts or chats to score at each evaluation"] = field(default_factory=list)
    eval_text_start: Annotated[str | list[str], "a phrase to start scoring at, or one for each text", Unsplit] = ""
    eval_text_chars: Annotated[Count, "score this many characters of each (0: all)"] = 0

    @property
    def downloads(self) -> Path:
        return Path(self.data_dir).expanduser() / "downloads"


@dataclass(kw_only=True)
class ModelSettings:
    """How the model is chosen, started and adapted. Its shape is model.py's ModelConfig."""

    arch: Annotated[str, "a preset of the model's shape: gpt, fast, gpt2, llama, qwen3, jirack or phimind"] = "gpt"
    weight_init: Annotated[str, "how weights start: small, unit or tuned; unset, tuned from scratch with Muon"]
    hrr_local_window: Annotated[Size | None, "Φ-Mind's name for window"] = None
    lora_rank: Annotated[Count, "freeze init_from and train LoRA adapters of this rank (0: train all weights)"]
    lora_alpha: Annotated[Positive, "their output is scaled by this over the rank; unset, 32"]
    lora_rows: Annotated[list[int], "tokens whose rows learn too; unset, those of the chat template that are untrained"]
    quantize: Annotated[Literal["nf4"] | None, "hold the frozen layers in four bits"] = None


@dataclass(kw_only=True)
class LengthSettings:
    max_iters: Annotated[Count, "steps; unset, from total_tokens, or else from the size of the corpus"]
    total_tokens: Annotated[Size | None, "a budget of tokens in place of max_iters"] = None
    max_minutes: Annotated[Positive | None, "a budget of time for the whole command, in place of max_iters"] = None
    batch_size: Annotated[Size, "sequences in a batch; unset, from the budget, the corpus and the device"]
    gradient_accumulation_steps: Annotated[Size, "batches in a step, over all processes"] = 1

    @property
    def rows_per_step(self) -> int:
        return self.batch_size * self.gradient_accumulation_steps


@dataclass(kw_only=True)
class OptimizerSettings:
    optimizer: Annotated[Literal["muon", "adamw"], "what trains the hidden matrices; unset, adamw with init_from"]
    learning_rate: Annotated[Rate, "AdamW's peak rate, which the other rates follow; unset, by model"]
    muon_lr: Annotated[Rate, "Muon's peak rate; unset, 10 learning_rate"]
    embedding_lr: Annotated[Rate, "the rate of untied embeddings; unset, follows learning_rate"]
    head_lr: Annotated[Rate, "the rate of the head; unset, follows learning_rate"]
    vector_lr: Annotated[Rate, "the rate of gains, biases and shifts; unset, follows learning_rate"]
    muon_momentum: Annotated[BelowOne, "Muon's Nesterov momentum; unset, by model"]
    muon_steps: Annotated[Size, "Newton-Schulz iterations"] = 5
    muon_rows: Annotated[Count, "rows that Muon treats as one matrix (0: all); unset, by model"]
    muon_weight_decay: Annotated[Rate, "decay of Muon's matrices; unset, weight_decay"]
    weight_decay: Annotated[Rate, "decoupled decay of matrices"] = 0.0
    beta1: Annotated[BelowOne, "AdamW's first-moment decay; unset, by model"]
    beta2: Annotated[BelowOne, "AdamW's second-moment decay; unset, by model"]
    grad_clip: Annotated[Rate, "the largest gradient norm (0: no clipping)"] = 1.0

    schedule: Annotated[Schedule, "the rate after warm-up; unset, trapezoid, or cosine with lr_decay_iters"]
    decay_lr: Annotated[bool, "false holds the peak rate throughout, with no warm-up"] = True
    warmup_iters: Annotated[Count, "warm-up steps; unset, from warmup_fraction"]
    warmup_fraction: Annotated[Fraction, "the same as a share of the run; unset, by model"]
    decay_fraction: Annotated[Fraction, "the share of a trapezoid spent decaying"] = 0.6
    lr_decay_start: Annotated[Rate, "the step at which decay begins; unset, from decay_fraction"]
    lr_decay_iters: Annotated[Size, "the step at which decay ends; unset, the last"]
    min_lr: Annotated[Rate | None, "where learning_rate ends; unset, from min_lr_fraction"] = None
    min_lr_fraction: Annotated[Fraction, "the same as a share; unset, 0.1 for cosine, else 0"]


@dataclass(kw_only=True)
class SavingSettings:
    save_interval: Annotated[Count, "steps between checkpoints (0: at the end); unset, eval_interval"]
    save_minutes: Annotated[Rate, "save when this long has passed, in place of at evaluations (0: off)"] = 0.0
    always_save_checkpoint: Annotated[bool, "with no save_interval: false saves only the best evaluations"] = True
    keep_last: Annotated[Count, "checkpoints to keep (0: all)"] = 3
    export_interval: Annotated[Count, "steps between Hugging Face exports, with one at the end (0: none)"] = 0
    max_skips: Annotated[Size, "non-finite steps in a row that end the run"] = 20

    @property
    def saves_only_the_best(self) -> bool:
        return not self.always_save_checkpoint and not self.save_interval and not self.save_minutes


@dataclass(kw_only=True)
class ReportSettings:
    eval_interval: Annotated[Count, "steps between evaluations (0: at the start and the end); unset, up to 500"]
    eval_iters: Annotated[Count, "batches in an evaluation (0: the whole validation split); unset, up to 20"]
    eval_rows: Annotated[Count, "the same in rows, which a resumed run keeps; unset, from eval_iters"]
    max_forgetting: Annotated[Rate | None, "the chosen model may raise eval_texts' perplexity by this share"] = None
    log_interval: Annotated[Size, "steps between logged rows"] = 10
    prompts: Annotated[list[str], "texts to continue during the run", Unsplit] = field(default_factory=list)
    sample_interval: Annotated[Count, "steps between those samples (0: only at the start and the end)"] = 0
    tensorboard: Annotated[bool, "also log to the run's tensorboard folder"] = False
    wandb_log: Annotated[bool, "also log to Weights & Biases"] = False
    wandb_project: Annotated[str, "the project there"] = "nanomill"
    wandb_run_name: Annotated[str | None, "the run's name there; unset, that of out_dir"] = None


@dataclass(kw_only=True)
class SamplingSettings:
    """A model that was published with settings of its own starts from those: see `sampling_defaults`."""

    max_new_tokens: Annotated[Count, "the most tokens in a sample"] = 500
    temperature: Annotated[Rate, "below 1 is safer, above 1 wilder, and 0 is greedy"] = 0.8
    top_k: Annotated[Count | None, "draw from this many likeliest tokens (0: all)"] = 200
    top_p: Annotated[float, "draw from the likeliest tokens that add up to this", Range(above=0, most=1)] = 1.0
    min_p: Annotated[Fraction, "leave out tokens that have less than this share of the likeliest's chance"] = 0.0
    repetition_penalty: Annotated[Positive, "above 1, tokens that are in the context already are less likely"] = 1.0
    stop: Annotated[list[str], "texts that end a sample, and are left out of it", Unsplit] = field(default_factory=list)
    thinking: Annotated[bool | None, "false tells a model such as Qwen3 to answer without thinking first"] = None
    chat: Annotated[bool, "a prompt is a user's turn; sample.py reads more from standard input"] = False
    system: Annotated[str | None, "the system prompt; it implies chat"] = None


@dataclass(kw_only=True)
class MachineSettings:
    """These are no part of what a run is, and may differ at each start."""

    device: Annotated[str | None, "cpu, cuda, cuda:N or mps; unset, the best there is"] = None
    dtype: Annotated[Literal["float32", "bfloat16", "float16"] | None, "precision; unset, the device's fastest"] = None
    fp8: Annotated[bool, "train the blocks' products in eight bits, on a GPU that has them"] = False
    fsdp: Annotated[bool, "shard weights, gradients and optimizer state over the processes"] = False
    backend: Annotated[str | None, "the torch.distributed backend; unset, nccl on CUDA and gloo elsewhere"] = None
    expandable_segments: Annotated[bool, "let CUDA's allocator grow its blocks, against fragmentation"] = False
    deterministic: Annotated[bool, "repeatable kernels on a GPU (a CPU run always is)"] = False
    processes: Annotated[Size | None, "for dry_run: plan for this many; unset, those that are running"] = None
    vocab_size: Annotated[Size | None, "for dry_run: the tokenizer's size, where its name does not tell"] = None


@dataclass(kw_only=True)
class FittingSettings:
    """These trade speed for memory, and change nothing that is learned. harness/fitting.py chooses those not given."""

    memory_gb: Annotated[Positive | None, "fit the run in this much on each device; unset, what is free"] = None
    compile: Annotated[bool, "use torch.compile; unset, only in runs that are long enough to gain"]
    micro_batch_size: Annotated[Size, "sequences in one pass; unset, as many of batch_size as fit"]
    loss_rows: Annotated[Count, "tokens whose logits are held at once; unset, on a GPU as many as fit"]
    recomputed_blocks: Annotated[Count, "blocks to recompute in the backward pass; unset, as few as fit"]
    activation_checkpointing: Annotated[bool | None, "recompute all blocks, or none"] = None
    offload_optimizer: Annotated[bool, "keep the optimizer's state in host memory; unset, if need be"]
    keep_gathered: Annotated[bool, "with fsdp: gather the weights once a step; unset, if there is room"]


@dataclass(kw_only=True)
class Config(
    FittingSettings,
    MachineSettings,
    SamplingSettings,
    ReportSettings,
    SavingSettings,
    OptimizerSettings,
    LengthSettings,
    ModelSettings,
    DataSettings,
):
    """All of a run's settings, with every default worked out."""

    model: ModelConfig
    chats_in_a_row: float = 0  # no setting, but a fact of the corpus that memory depends on

    @property
    def tokens_per_step(self) -> int:
        return self.rows_per_step * self.block_size

    @property
    def trains_embeddings(self) -> bool:
        """Whether the embeddings and the head learn, if only in some rows."""
        return not self.lora_rank or self.extend_vocab > 0 or bool(self.lora_rows)


@dataclass(kw_only=True)
class ModelChoice(RunSettings):
    """The saved model that a command such as sample.py is pointed at."""

    model_name: str | None = None  # the word on the command line, or the first argument of `load`
