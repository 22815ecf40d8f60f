# Φ-Mind small (73M parameters) on Thai and English chat, for one 24 GB GPU. Put JSONL files in data/chat, or pass
# --source=FOLDER. A row is {"question": "...", "answer": "..."}, or any other shape in docs/data.md.
# To try it small: --n_layer=4 --n_embd=128 --n_head=2 --block_size=256 --tokenizer=bpe4096
# --hrr_local_window=64 --gradient_accumulation_steps=1 --optimizer=muon --learning_rate=2e-3 --max_iters=600

source = "data/chat"
tokenizer = "bpe65536"  # or your own tokenizer.json, or "byte"
max_tokens = 50_000_000
val_fraction = 0.05
train_on = "all"
on_bad_record = "skip"

arch = "phimind"
n_embd = 512
n_head = 8
n_layer = 12
block_size = 4096
hrr_local_window = 256
soliton_n_modes = 128
rg_period = 4

batch_size = 4
gradient_accumulation_steps = 8
max_iters = 12_500
max_epochs = 4

optimizer = "adamw"
learning_rate = 3e-4
beta1 = 0.9
beta2 = 0.95
weight_decay = 0.01
schedule = "cosine"
warmup_fraction = 0.02
min_lr_fraction = 0.05

eval_interval = 125
save_interval = 625
