"""The case that generates text, beside transformers."""

from collections.abc import Iterator
from statistics import median

from harness.checkpoints.models import find_model
from harness.errors import RunError
from tools.bench.cases.bench import Bench
from tools.bench.cases.offline import model_named
from tools.bench.jobs import our_job, peer_job
from tools.bench.results import Row
from tools.bench.workers import huggingface, ours
from tools.bench.workers.samples import GenerationWork

PROMPT = "The miller looked at the river, and"


def generation(bench: Bench) -> Iterator[Row]:
    """Yields the speed of greedy decoding, for one sample and for a batch of four."""
    yield from compare_generation(bench, batch_size=1, repeats=4)
    yield from compare_generation(bench, batch_size=4, repeats=2)


def compare_generation(bench: Bench, batch_size: int, repeats: int) -> tuple[Row, Row]:
    """Times both sides, and returns transformers' row and then nanomill's."""
    model_name = model_named(bench.options.model, bench)
    tokenizer = find_model(model_name).tokenizer()
    prompt = tokenizer.encode_prompt(PROMPT)
    new_tokens = 8 if bench.options.toy else 200
    work = GenerationWork(
        model_name, tokenizer.vocab_size, prompt, batch_size, new_tokens, repeats, bench.device, bench.dtype
    )

    suffix = f", {batch_size} samples" if batch_size > 1 else ""
    their_name = f"transformers{suffix}"
    our_name = f"nanomill{suffix}"
    finished = bench.run({their_name: peer_job(huggingface.generate, work), our_name: our_job(ours.generate, work)})
    theirs = finished[their_name].result
    mine = finished[our_name].result
    if work.is_exact and mine.samples != theirs.samples:
        raise RunError(f"nanomill sampled {mine.samples}, and transformers {theirs.samples}")

    # Each new position reads every weight, so the limit is the speed of memory.
    least_s = new_tokens * bench.dtype.itemsize * mine.params / bench.hardware.peak_bytes_per_s

    def row(name: str, seconds: list[float]) -> Row:
        speed = batch_size * new_tokens / median(seconds)
        return Row(name, seconds=seconds, tokens_per_s=speed, share_of_peak=least_s / median(seconds))

    our_row = row(our_name, mine.seconds)
    our_row.speed_ratio = median(theirs.seconds) / median(mine.seconds)
    return row(their_name, theirs.seconds), our_row
