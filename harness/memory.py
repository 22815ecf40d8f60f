"""Estimates the memory that a run needs on each device, from the shapes of the model's layers.

Sizes are in bytes. Most terms count the tensors that they name. A factor that is marked "fitted" was instead chosen to
match what torch allocates. The estimate leaves out what fp8 saves, and what a user's own mixer keeps beyond its linear
layers' inputs and outputs.
"""

from dataclasses import dataclass

import torch

from harness.distributed import World
from harness.families.qwen3_5 import CHUNK, Options
from harness.fused_loss import CPU_LOGITS, chunk_rows
from harness.settings import Config
from harness.sizes import ModelSize
from model import ModelConfig

GB = 1e9
FP32 = 4
FOUR_BITS = 9 / 16  # with an fp32 scale for every 64 numbers
CPU_SLACK = 0.5  # fitted: the C allocator keeps freed activations in pieces that it cannot use again
RUNTIME = {"cpu": 0.5 * GB, "cuda": 0.03 * GB, "mps": 0.5 * GB}  # Python and torch; on a GPU only tensors count


def optimizer_bytes(cfg: Config, size: ModelSize) -> int:
    """AdamW keeps two fp32 values for each weight that learns, and Muon one."""
    with_muon = size.trained_matrices if cfg.optimizer == "muon" else 0
    return FP32 * with_muon + 2 * FP32 * (size.trained - with_muon)


@dataclass
class MemoryEstimate:
    """The parts of one run's memory, each a method. They peak at different times, so `total` is not their sum."""

    cfg: Config
    world: World
    size: ModelSize

    def __post_init__(self) -> None:
        cfg = self.cfg
        self.device = self.world.device.type
        self.compute_bytes = self.world.dtype.itemsize  # of a value that is multiplied
        self.cuda_bf16 = self.device == "cuda" and self.world.dtype == torch.bfloat16
        self.residual_bytes = 2 if self.cuda_bf16 else FP32
        self.shards = self.world.size if cfg.fsdp else 1
        self.tokens = cfg.micro_batch_size * cfg.block_size  # in a pass
        self.accumulates = cfg.rows_per_step > cfg.micro_batch_size * self.world.size
        self.recomputed = min(cfg.model.n_layer, cfg.recomputed_blocks)
        self.head_params = cfg.model.n_embd * cfg.model.vocab_size
        self.trained_head_params = self.head_params if cfg.trains_embeddings else 0
        scored_rows = chunk_rows(self.device, cfg.model.vocab_size)
        self.scored_logits = min(self.tokens, scored_rows) * cfg.model.vocab_size
        self.logits = min(self.tokens, cfg.loss_rows or scored_rows) * cfg.model.vocab_size
        blocks = zip(cfg.model.layers(), self.size.inputs_and_outputs, strict=True)
        self.kept_per_token = [self.bytes_kept(layer, numbers) for layer, numbers in blocks]  # by each block

    def total(self) -> float:
        peak = max(self.during_passes(), self.during_update(), self.during_evaluation())
        if self.device == "cpu":
            peak += CPU_SLACK * self.activations()
        return self.weights() + self.optimizer() + self.overhead() + peak

    def parts(self) -> dict[str, float]:
        return {
            "weights": self.weights(),
            "gradients": self.gradients(),
            "optimizer": self.optimizer(),
            "activations": self.activations(),
            "other": self.overhead() + max(self.head_gradient(), self.block_backward()),
        }

    # What is held throughout.

    def weights(self) -> float:
        if not self.cfg.lora_rank:
            return FP32 * self.size.params / self.shards
        frozen: float = self.compute_bytes * self.size.params
        if self.cfg.quantize:
            frozen -= (self.compute_bytes - FOUR_BITS) * self.size.hidden_matrices
        return (frozen + FP32 * self.size.trained) / self.shards

    def optimizer(self) -> float:
        if self.cfg.offload_optimizer:
            return 0
        return optimizer_bytes(self.cfg, self.size) / self.shards

    def overhead(self) -> float:
        """The runtime, and the buffers through which processes exchange tensors."""
        runtime = RUNTIME[self.device]
        if self.world.size == 1:
            return runtime
        if not self.cfg.fsdp:
            return runtime + self.gradients()  # DDP's buckets
        if self.cfg.keep_gathered:
            whole_gradient = FP32 if self.accumulates else 0
            gathered = self.size.params * (self.compute_bytes + whole_gradient)
        else:
            gathered = (2 * self.size.block_params + self.head_params) * self.compute_bytes  # one block is prefetched
        return runtime + gathered + 2 * FP32 * self.size.block_params

    # The three moments at which the rest may peak.

    def during_passes(self) -> float:
        earlier_gradients = self.gradients() if self.accumulates else 0
        in_the_loss = self.head_gradient() + self.compute_bytes * self.logits + self.loss_workspace()
        return earlier_gradients + self.activations() + max(in_the_loss, self.block_backward())

    def during_update(self) -> float:
        """The optimizer works on the head, or on a bucket of matrices, which grows with the number of processes."""
        for_head = 2 * FP32 * self.trained_head_params
        for_bucket = self.block_gradient() * min(8, self.world.size + 1)  # fitted
        return self.gradients() + max(for_head, for_bucket)

    def during_evaluation(self) -> float:
        head_and_logits = self.compute_bytes * (self.trained_head_params + self.scored_logits)
        workspace = 0 if self.device == "cpu" else 2 * FP32 * self.scored_logits  # evaluation is never compiled
        return head_and_logits + workspace + self.tokens * max(self.kept_per_token)

    # Their parts.

    def gradients(self) -> float:
        return FP32 * self.size.trained / self.shards

    def block_gradient(self) -> float:
        """One block's gradients, before they are added to the step's."""
        return 0 if self.cfg.lora_rank else FP32 * self.size.block_params

    def head_gradient(self) -> float:
        """The head's gradient, and its copy in half precision."""
        cast = self.compute_bytes if self.compute_bytes < FP32 else 0
        return (FP32 + cast) * self.trained_head_params

    def loss_workspace(self) -> float:
        """The copies that the loss makes of a chunk's logits."""
        if self.device == "cpu":
            return 3 * FP32 * min(self.logits, CPU_LOGITS)  # their log-softmax, its gradient, and their own gradient
        if self.cfg.compile:  # it is all one kernel, which writes their gradient
            return self.compute_bytes * self.logits
        return 15 * self.logits  # fitted: those three, and the logits' conversion from half precision

    def block_backward(self) -> float:
        """What a block's backward pass works in. If every block is recomputed, it must also run again."""
        largest = max(self.kept_by_blocks())
        workspace = 0.5 * largest  # fitted: the gradients of its activations
        if self.recomputed == self.cfg.model.n_layer:
            workspace += largest
        return workspace + self.flash_padding() + self.block_gradient() + FP32 * self.trained_head_params

    def flash_padding(self) -> float:
        """FlashAttention sums the queries' gradients in fp32, and leaves 128 rows of room after each chat."""
        if not self.cuda_bf16:
            return 0
        chats = self.cfg.micro_batch_size * self.cfg.chats_in_a_row
        return FP32 * 128 * chats * self.cfg.model.n_head * self.cfg.model.head_dim

    def activations(self) -> float:
        residual = self.residual_bytes * self.tokens * self.cfg.model.n_embd  # all that a recomputed block keeps
        whole_blocks = sum(self.kept_by_blocks()[self.recomputed :])
        outside_blocks = 3 * residual  # the embeddings, and the last norm's input and output
        return whole_blocks + self.recomputed * residual + outside_blocks

    def kept_by_blocks(self) -> list[float]:
        """What each block keeps for the backward pass: its activations, and autocast's copies of its weights."""
        is_cast = self.compute_bytes < FP32 and self.shards == 1 and not self.cfg.lora_rank
        casts = self.compute_bytes * self.size.block_params if is_cast else 0
        return [self.tokens * kept + casts for kept in self.kept_per_token]

    def bytes_kept(self, model: ModelConfig, inputs_and_outputs: int) -> float:
        """What a block with this config keeps of one token. Most of it is what enters and leaves its linear layers."""
        attends = model.mixer != "delta"
        queries_and_keys = (model.n_head + model.n_kv_head) * model.head_dim if attends else 0
        # The inputs and outputs of qkv, attention's out, and the MLP's up and out.
        numbers = inputs_and_outputs - 2 * model.n_embd  # but not the two that join the residual
        numbers += self.kept_by_attention(model) if attends else 0
        if model.qk_norm:
            numbers += queries_and_keys  # once more, after their norms
        if not self.cfg.compile:  # the compiler would work these out again
            numbers += queries_and_keys + model.n_hidden  # after RoPE, and after the MLP's activation
        norms = 4 if model.mlp == "gemma" else 2
        norm_inputs = norms * model.n_embd * self.residual_bytes

        in_fp32: float = 0
        if model.norm_gain and self.device != "cuda":
            in_fp32 += norms * model.n_embd  # what the norms give before their gains
        if model.mixer not in ("attention", "gemma", "gated_attention", "delta"):
            in_fp32 += 11 * model.n_embd  # fitted to model.py's HolographicAttention
        if model.mlp == "phi4":
            in_fp32 += 4 * model.n_hidden  # the steps of Phi4MLP's gate
        if self.cfg.compile:
            in_fp32 /= 6  # fitted: few of those survive compiling
        if not attends:
            in_fp32 += self.kept_by_delta_rule(Options.of(model))
        return self.compute_bytes * numbers + norm_inputs + FP32 * in_fp32

    def kept_by_delta_rule(self, options: Options) -> float:
        """How many numbers Qwen3.5's delta rule keeps of one token, all in fp32."""
        heads = options.linear_num_value_heads
        states = options.value_channels * options.linear_key_head_dim / CHUNK  # one for each chunk
        keys = heads * options.linear_key_head_dim
        copies = 2 * options.qkv_channels + 5 * keys + 4 * options.value_channels  # fitted
        return (states + 9 * heads * CHUNK + copies) * (0.8 if self.cfg.compile else 1)  # fitted

    def kept_by_attention(self, model: ModelConfig) -> int:
        """How many numbers attention keeps of one token where it has no flash kernel."""
        length = self.cfg.block_size
        has_flash = self.cuda_bf16 and not model.dropout  # as model.py decides it
        copies = 0  # of the keys and values
        if not has_flash and 0 < model.window < length:
            copies = 4  # both are kept for two overlapping stretches of the window
        elif not has_flash and self.device != "cpu" and model.n_kv_head < model.n_head:
            copies = 2  # each is repeated for every query head
        numbers = copies * model.n_head * model.head_dim
        if self.device == "mps" or (self.device == "cpu" and model.dropout):  # there it keeps all the scores
            keys_met = min(length, 2 * model.window) if model.window else length
            numbers += 3 * model.n_head * keys_met  # their softmax, dropout's mask, and the product of the two
        return numbers
