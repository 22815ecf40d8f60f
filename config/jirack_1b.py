# JiRack with 1.18B parameters on the Pile (uncopyrighted), streamed, for one 24 GB GPU or several smaller ones:
#   torchrun --nproc_per_node=8 train.py config/jirack_1b.py
# --dry_run=True --processes=8 shows what it needs. To try it small, add
# --source=FILE --tokenizer=bpe2048 --n_layer=2 --n_embd=64 --n_head=2 --block_size=1024 --max_iters=20

source = "hf://datasets/monology/pile-uncopyrighted/train/*.jsonl.zst"
stream = True
tokenizer = "gpt2"
vocab_size = 50_257

arch = "jirack"
n_embd = 2048
n_layer = 16
n_head = 32
n_hidden = 8192
window = 512
block_size = 2048

total_tokens = 23_500_000_000  # 20 a parameter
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
