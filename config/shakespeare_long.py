# The shape of nanoGPT's CPU recipe, trained for as long as that takes: a minute and a half on two cores.

source = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
tokenizer = "char"
val_fraction = 0.1

arch = "llama"
n_layer = 4
n_head = 4
n_embd = 128
n_kv_head = 1  # this and the narrow MLP buy more steps than they cost
n_hidden = 256
block_size = 64
rope_theta = 100
token_shift = 2

batch_size = 32
max_iters = 644

muon_lr = 0.025
embedding_lr = 0.3
head_lr = 0.006
vector_lr = 0.015
beta1 = 0.8
beta2 = 0.99
muon_momentum = 0.9
muon_weight_decay = 0.05
grad_clip = 0.0
warmup_fraction = 0.0
decay_fraction = 0.8

eval_interval = 322
eval_iters = 0  # the whole validation split
