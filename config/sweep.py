# One small GPT for each corpus and tokenizer: python -m tools.sweep. The full grid wants a GPU.
# The sweep always starts from this file, so a config of your own need only say what differs.
# To try it small: python -m tools.sweep --quick --only_corpus=python --only_scheme=char,bpe512

corpora = [
    "shakespeare=https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
    "proust=https://www.gutenberg.org/cache/epub/2650/pg2650.txt",
    "python=python-stdlib",
]
schemes = ["char", "byte", "word", "bpe512", "bpe2048", "unigram2048", "wordpiece2048"]
max_chars = 1_500_000
val_fraction = 0.1

n_layer = 4
n_head = 4
n_embd = 128
block_size = 128
dropout = 0.1

batch_size = 64
max_iters = 3000

optimizer = "adamw"
learning_rate = 3e-4
beta1 = 0.9
beta2 = 0.99
weight_decay = 0.1
schedule = "cosine"
warmup_iters = 100
min_lr = 3e-5

eval_interval = 250
eval_iters = 0  # the whole validation split
keep_last = 1

max_new_tokens = 200
temperature = 0.8
top_k = 40
