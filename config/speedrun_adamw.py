# The control for config/speedrun.py: nanoGPT's own model and optimizer, with only the shape and the rates tuned.
# It shows how much of the gain is tuning (docs/benchmark.md). About ten seconds on two cores.

source = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
tokenizer = "char"
val_fraction = 0.1

arch = "gpt2"
bias = False
n_layer = 1
n_head = 6
n_embd = 96
block_size = 64

batch_size = 12
max_iters = 1050

optimizer = "adamw"
learning_rate = 6e-3
beta1 = 0.8
beta2 = 0.99
decay_fraction = 0.5

eval_interval = 0
eval_iters = 0  # the whole validation split
