# The model of config/shakespeare_char.py, trained for as long as nanoGPT's CPU recipe: two minutes on two cores.

source = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
tokenizer = "char"
val_fraction = 0.1

n_layer = 4
n_head = 4
n_embd = 128
n_hidden = 320
block_size = 64
rope_theta = 100
token_shift = 2

batch_size = 32
max_iters = 620

muon_lr = 0.025
embedding_lr = 0.3
head_lr = 0.006
vector_lr = 0.015
beta1 = 0.8
beta2 = 0.99
muon_momentum = 0.9
muon_weight_decay = 0.05
grad_clip = 0.0
decay_fraction = 0.8

eval_interval = 310
eval_iters = 0  # the whole validation split
