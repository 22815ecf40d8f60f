# nanoGPT's own defaults: GPT-2 124M with AdamW, for a node of eight GPUs. Its other configs lean on these values,
# so stack them on top: python train.py config/gpt2.py ../nanoGPT/config/train_gpt2.py
# Alone it needs data: --dataset=openwebtext for nanoGPT's bins, or a --source. To try it small, add
# --n_layer=2 --n_embd=128 --n_head=4 --block_size=128 --gradient_accumulation_steps=1 --max_iters=20 --eval_iters=5

tokenizer = "gpt2"

arch = "gpt2"
n_layer = 12
n_head = 12
n_embd = 768
block_size = 1024
bias = False

batch_size = 12
gradient_accumulation_steps = 40
max_iters = 600_000

optimizer = "adamw"
learning_rate = 6e-4
weight_decay = 0.1
beta1 = 0.9
beta2 = 0.95
warmup_iters = 2000
lr_decay_iters = 600_000
min_lr = 6e-5

eval_interval = 2000
eval_iters = 200
log_interval = 1
