"""Every setting, with its type, its default and a line of help. `None` means that it follows from others."""

import ast
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

ROOT = Path(__file__).resolve().parents[2]
Source = str | list[str] | dict[str, float]
Schedule = Literal["trapezoid", "cosine", "constant"]
TOKENIZERS = "char, byte, word, bpeN, unigramN, wordpieceN, a tiktoken name, a hub id or a tokenizer.json"
STDLIB = "python-stdlib"  # the source that needs no download: the running Python's standard library


def section(title: str, names_run: bool = False) -> Callable[..., Any]:
    """A maker of settings. A flag from a section that `names_run` gives a trial a folder of its own."""

    def setting(default: Any, text: str, **rules: Any) -> Any:
        """Rules: the bounds `least`, `above`, `most` and `below`; `free_text` for lists that commas do not split."""
        metadata = {"section": title, "names_run": names_run, "help": text, **rules}
        if isinstance(default, list):
            return field(default_factory=default.copy, metadata=metadata)
        return field(default=default, metadata=metadata)

    return setting


run = section("Run")
data = section("Data", names_run=True)
model = section("Model", names_run=True)
length = section("Length", names_run=True)
batch = section("Batch")
rates = section("Optimizer", names_run=True)
watch = section("Evaluating and logging")
machine = section("Machine")
planning = section("Planning")
sampling = section("Sampling")
tools = section("Tools")


def model_fields() -> Iterator[tuple[str, Any, str]]:
    """The name, type and help of ModelConfig's fields, from its text: importing it would make `prepare` load torch."""
    text = (ROOT / "model.py").read_text("utf-8-sig")
    [config] = [node for node in ast.parse(text).body if isinstance(node, ast.ClassDef) and node.name == "ModelConfig"]
    for node in config.body:
        if isinstance(node, ast.AnnAssign):
            comment = text.split("\n")[node.lineno - 1].partition("# ")[2]
            default = f"unset, the preset's or {ast.unparse(node.value)}" if node.value else ""
            try:
                kind = eval(ast.unparse(node.annotation), dict(vars(typing)))
            except NameError:  # a type of the user's own: any literal will do
                kind = Any
            yield ast.unparse(node.target), kind, "; ".join(filter(None, [comment, default]))


MODEL_KEYS = {name: (kind, text) for name, kind, text in model_fields()}


def with_model_fields(config: type) -> Any:
    """Make each field of model.py's ModelConfig a setting too, after `arch`, unless one of its name is declared."""
    declared, at = list(config.__annotations__.items()), list(config.__annotations__).index("arch") + 1
    new = {name: kind | None for name, (kind, _) in MODEL_KEYS.items() if name not in config.__annotations__}
    for name in new:
        setattr(config, name, model(None, MODEL_KEYS[name][1], least=0 if MODEL_KEYS[name][0] is int else None))
    config.__annotations__ = dict(declared[:at]) | new | dict(declared[at:])
    return config


@dataclass
@with_model_fields
class Config:
    out_dir: str | None = run(None, "the run's folder; unset, out/ + the last config's name + the flags that matter")
    init_from: str = run("scratch", "scratch, resume, a hub id, or a model, checkpoint or run folder", names_run=True)
    seed: int = run(1337, "of the weights, data order, dropout and sampling", least=0, below=2**63, names_run=True)
    overwrite: bool = run(False, "start again in a used out_dir; for prepare, replace a named dataset")
    save_interval: int | None = run(None, "steps between checkpoints (0: at the end); unset, at evaluations", least=0)
    save_minutes: float | None = run(None, "save when this long has passed, in place of at evaluations", above=0)
    always_save_checkpoint: bool = run(True, "with no save_interval: save at every evaluation, not only the best")
    keep_last: int = run(3, "checkpoints to keep (0: all)", least=0)
    max_skips: int = run(20, "non-finite steps in a row that end the run", least=1)
    as_released: bool = run(False, "read data and choose defaults as release 0.1.0 did; its runs set this themselves")
    export_interval: int = run(0, "steps between Hugging Face exports, with one at the end (0: none)", least=0)

    source: Source | None = data(None, f"file, folder, glob, URL or hf:// path; a list; or weighted; unset, {STDLIB}")
    text_field: str | None = data(None, "the field or column that holds a record's text; unset, found by name")
    fields: list[str] = data([], "which fields are what, as in prompt=context+question,answer=response")
    special_tokens: bool = data(False, "read <|endoftext|> and the tokenizer's special tokens in plain text as such")
    encoding: str | None = data(None, "the files' encoding; unset, detected")
    tokenizer: str | None = data(None, f"{TOKENIZERS}; unset, bpe2048")
    extend_vocab: int = data(0, "learn this many new tokens from the corpus, for init_from", least=0, most=2**18)
    data_dir: str = data("data", "where token bins are kept", names_run=False)
    dataset: str | None = data(None, "the bins' folder in data_dir; unset, named after the recipe")
    val_fraction: float = data(0.05, "the share of the corpus that is held out (0: none)", least=0, below=1)
    val_source: list[str] = data([], "sources to validate on, in place of a share of the corpus")
    max_tokens: int | None = data(None, "prepare at most this many tokens", least=1)
    max_chars: int | None = data(None, "read at most this many characters", least=1)
    on_bad_record: Literal["error", "skip"] = data("error", "what a broken record does", names_run=False)
    train_on: Literal["assistant", "all"] = data("assistant", "the part of a chat that carries loss")
    stream: bool = data(False, "train while preparing, a shard at a time")
    shard_tokens: int = data(2**22, "tokens in a streamed shard, the span within which it is shuffled", least=2)
    outage_timeout: float = data(600.0, "seconds of retrying a stalled stream", least=0, names_run=False)
    show: int = data(0, "for prepare: print the first N documents of each split (-1: all)", least=-1, names_run=False)

    arch: str = model("gpt", "a preset of the settings below: gpt, fast, gpt2, llama, qwen3, jirack or phimind")
    block_size: int | None = model(None, "context length in tokens; unset, 128, or up to 1024 with init_from", least=1)
    softcap: float | None = model(None, "squash logits to within this size (0: off); unset, 0", least=0)
    hrr_local_window: int | None = model(None, "Φ-Mind's name for window", least=1)
    lora_rank: int | None = model(None, "train adapters of this rank on a frozen init_from; unset, all of it", least=0)
    quantize: Literal["nf4"] | None = model(None, "hold the frozen layers in four bits")
    dropout: float = model(0.0, "dropout rate", least=0, below=1)

    max_iters: int | None = length(None, "steps; unset, from total_tokens, or 500 (init_from: up to 3 passes)", least=0)
    total_tokens: int | None = length(None, "a budget of tokens in place of max_iters", least=1)
    max_minutes: float | None = length(None, "a budget of time for the whole command, in place of max_iters", above=0)
    max_epochs: float | None = length(None, "end sooner rather than go over the data more often than this", above=0)

    batch_size: int = batch(16, "sequences in a micro-batch", least=1)
    gradient_accumulation_steps: int | None = batch(None, "micro-batches a step, over all processes; unset, 1", least=1)
    micro_batch_size: int | None = batch(None, "sequences in one pass; unset, as many of batch_size as fit", least=1)

    optimizer: Literal["muon", "adamw"] = rates("muon", "what trains the hidden matrices; AdamW trains the rest")
    learning_rate: float | None = rates(None, "AdamW's peak rate, which those below follow; unset, by model", least=0)
    muon_lr: float | None = rates(None, "Muon's peak rate; unset, 10 learning_rate", least=0)
    embedding_lr: float | None = rates(None, "the rate of untied embeddings; unset, follows learning_rate", least=0)
    head_lr: float | None = rates(None, "the rate of the head; unset, follows learning_rate", least=0)
    vector_lr: float | None = rates(None, "the rate of gains, biases and shifts; unset, follows learning_rate", least=0)
    muon_momentum: float | None = rates(None, "Muon's Nesterov momentum; unset, by model", least=0, below=1)
    muon_steps: int = rates(5, "Newton-Schulz iterations", least=1)
    muon_rows: int | None = rates(None, "rows that Muon treats as one matrix (0: all); unset, by model", least=0)
    muon_weight_decay: float | None = rates(None, "decay of Muon's matrices; unset, weight_decay", least=0)
    weight_decay: float = rates(0.0, "decoupled decay of matrices", least=0)
    beta1: float | None = rates(None, "AdamW's first-moment decay; unset, by model", least=0, below=1)
    beta2: float | None = rates(None, "AdamW's second-moment decay; unset, by model", least=0, below=1)
    grad_clip: float = rates(1.0, "the largest gradient norm (0: no clipping)", least=0)
    schedule: Schedule | None = rates(None, "the rate after warm-up; unset, trapezoid, or cosine with lr_decay_iters")
    decay_lr: bool = rates(True, "false holds the peak rate throughout, with no warm-up")
    warmup_iters: int | None = rates(None, "warm-up steps; unset, from warmup_fraction", least=0)
    warmup_fraction: float | None = rates(None, "the same as a share of the run; unset, by model", least=0, most=1)
    decay_fraction: float = rates(0.6, "the share of a trapezoid spent decaying", least=0, most=1)
    lr_decay_iters: int | None = rates(None, "the step at which decay ends; unset, the last", least=1)
    min_lr: float | None = rates(None, "where learning_rate ends; unset, from min_lr_fraction", least=0)
    min_lr_fraction: float | None = rates(None, "the same as a share; unset, 0.1 for cosine, else 0", least=0, most=1)

    eval_interval: int = watch(100, "steps between evaluations (0: only at the start and the end)", least=0)
    eval_iters: int = watch(20, "batches in an evaluation (0: the whole validation split)", least=0)
    eval_only: bool = watch(False, "print the model's validation scores and exit")
    log_interval: int = watch(10, "steps between logged rows", least=1)
    prompts: list[str] = watch([], "texts to continue during the run", free_text=True)
    sample_interval: int = watch(0, "steps between those samples (0: only at the start and the end)", least=0)
    eval_texts: list[str] = watch([], "files or URLs whose perplexity is scored at each evaluation")
    eval_text_start: str | list[str] = watch("", "score from where these words appear; or one for each", free_text=True)
    eval_text_chars: int = watch(0, "score this many of their characters (0: all)", least=0)
    tensorboard: bool = watch(False, "also log to the run's tensorboard folder")
    wandb_log: bool = watch(False, "also log to Weights & Biases")
    wandb_project: str = watch("nanomill", "the project there")
    wandb_run_name: str | None = watch(None, "the run's name there; unset, that of out_dir")

    device: str | None = machine(None, "cpu, cuda, cuda:N or mps; unset, the best there is")
    dtype: Literal["float32", "bfloat16", "float16"] | None = machine(None, "precision; unset, the device's fastest")
    compile: bool | None = machine(None, "use torch.compile; unset, in long runs, on a CPU only of small models")
    memory_gb: float | None = machine(None, "fit the run in this much on each device; unset, all it has", above=0)
    activation_checkpointing: bool | None = machine(None, "recompute all blocks, or none; unset, as few as fit")
    recomputed_blocks: int | None = machine(None, "recompute just this many in the backward pass", least=0)
    offload_optimizer: bool | None = machine(None, "keep the optimizer's state in host memory; unset, if need be")
    keep_gathered: bool | None = machine(None, "with fsdp: gather the weights once a step; unset, if there is room")
    fsdp: bool = machine(False, "shard weights, gradients and optimizer state over the processes")
    backend: str | None = machine(None, "the torch.distributed backend; unset, nccl on CUDA and gloo elsewhere")
    expandable_segments: bool = machine(False, "let CUDA's allocator grow its blocks, against fragmentation")
    deterministic: bool = machine(False, "repeatable kernels on a GPU (a CPU run always is)")

    dry_run: bool = planning(False, "print the plan as JSON and exit, without reading data or building weights")
    processes: int | None = planning(None, "for dry_run: plan for this many; unset, those that are running", least=1)
    vocab_size: int | None = planning(None, "for dry_run: the tokenizer's size, where its name does not tell", least=1)

    start: str = sampling("", "the prompt, or FILE:path; empty starts a new document")
    num_samples: int = sampling(1, "samples to draw", least=1)
    max_new_tokens: int = sampling(500, "the most tokens in a sample", least=0)
    temperature: float = sampling(0.8, "below 1 is safer, above 1 wilder, and 0 is greedy", least=0)
    top_k: int | None = sampling(200, "draw from this many likeliest tokens (0: all)", least=0)
    top_p: float = sampling(1.0, "draw from the likeliest tokens that together have this probability", above=0, most=1)
    chat: bool = sampling(False, "talk: turns come from standard input, or start is one user turn")
    system: str | None = sampling(None, "the system prompt; it implies chat")

    to: str | None = tools(None, "for export: the folder to write, or NAME.gguf for llama.cpp and Ollama")
    bits: int | None = tools(None, "for export to GGUF: 8 stores the matrices as Q8_0")
    adapter: bool = tools(False, "for export: write a LoRA run's adapter alone, as peft saves one, and do not merge it")
    corpora: list[str] = tools([], "for the sweep: sources, each named after its file or folder")
    schemes: list[str] = tools([], "for the sweep: tokenizers")
    only_corpus: list[str] = tools([], "for the sweep: run only the corpora of these names")
    only_scheme: list[str] = tools([], "for the sweep: run only these tokenizers")
    quick: bool = tools(False, "for the sweep: 200 steps on 400,000 characters")
    force: bool = tools(False, "for the sweep: train finished cells again")

    @property
    def folder(self) -> Path:
        return Path(self.out_dir or "out/default").expanduser()

    @property
    def downloads(self) -> Path:
        return Path(self.data_dir).expanduser() / "downloads"

    @property
    def context(self) -> int:
        """`block_size`, which `defaults.with_defaults` fills in for an imported model."""
        return self.block_size or 128

    @property
    def rows_per_step(self) -> int:
        return self.batch_size * (self.gradient_accumulation_steps or 1)

    @property
    def tokens_per_step(self) -> int:
        return self.rows_per_step * self.context

    @property
    def pretrained(self) -> bool:
        return self.init_from not in ("scratch", "resume")
