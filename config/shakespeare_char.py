# A character model of Shakespeare at the shape of nanoGPT's CPU recipe, in about ten seconds on two cores.
# It learns on with more steps: try --max_iters=1000. For a book of your own, add --source=FILE.

source = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
tokenizer = "char"
val_fraction = 0.1

n_layer = 4
n_head = 4
n_embd = 128
n_hidden = 320  # 0.77M parameters, to nanoGPT's 0.80M
block_size = 64
rope_theta = 100  # so short a context would leave most of the default's slow waves idle
token_shift = 2  # the largest single gain on characters; it has no Hugging Face form

batch_size = 12
max_iters = 100

# So short a run wants short memories, and a rough orthogonalisation is enough.
beta1 = 0.6
beta2 = 0.95
muon_momentum = 0.85
muon_steps = 3
learning_rate = 4.2e-3
warmup_fraction = 0.0
decay_fraction = 0.8

eval_iters = 0  # the whole validation split
