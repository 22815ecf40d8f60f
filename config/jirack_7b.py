# JiRack with 6.61B parameters on the Pile (uncopyrighted), streamed, for eight GPUs of 24 GB or more:
#   torchrun --nproc_per_node=8 train.py config/jirack_7b.py
# --dry_run=True --processes=8 shows what it needs. To try it small, add
# --source=FILE --tokenizer=bpe2048 --n_layer=2 --n_embd=64 --n_head=2 --block_size=1024 --max_iters=20

source = "hf://datasets/monology/pile-uncopyrighted/train/*.jsonl.zst"
stream = True
tokenizer = "huggyllama/llama-7b"
vocab_size = 32_000

arch = "jirack"
n_embd = 4096
n_layer = 32
n_head = 32
n_hidden = 11008
window = 512
block_size = 4096

total_tokens = 132_000_000_000  # 20 a parameter
batch_size = 1
gradient_accumulation_steps = 8

optimizer = "adamw"
learning_rate = 3e-4
weight_decay = 0.1
schedule = "constant"
warmup_iters = 200
grad_clip = 1.0

fsdp = True
expandable_segments = True

save_minutes = 20
eval_interval = 1000
