# The quickest way we know to the final loss of nanoGPT's CPU recipe, 1.898: a few seconds on two cores.
# Tuned for that one finishing line (docs/benchmark.md). For a better model, start from config/shakespeare_char.py.

source = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
tokenizer = "char"
val_fraction = 0.1

# So early, nearly all there is to learn lies in the last three characters, which the bigrams and the shifts
# hand to one wide MLP.
arch = "llama"
n_layer = 1
n_head = 1
head_dim = 16
n_embd = 64
n_hidden = 256
block_size = 64
rope_theta = 100
token_shift = 2
bigram_rows = 2039

batch_size = 16
max_iters = 100

muon_lr = 0.09
embedding_lr = 0.22
head_lr = 0.02
vector_lr = 0.06
beta1 = 0.45
beta2 = 0.95
muon_momentum = 0.8
muon_steps = 3
warmup_fraction = 0.0
decay_fraction = 0.75

eval_interval = 0
eval_iters = 0  # the whole validation split
