# The control for config/fineweb.py: the same data and arithmetic, with a tied head (114M parameters), one low rate for
# all that is not Muon's, weight decay and a cosine schedule. For one GPU of 16 GB or more, or a node.
# To try it small: --source=FILE --n_layer=2 --n_embd=192 --batch_size=1 --gradient_accumulation_steps=1 --max_iters=20

source = "hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT/*.parquet"
stream = True
tokenizer = "gpt2"

n_layer = 12
n_head = 12
n_kv_head = 4
n_embd = 768
tie_embeddings = True
block_size = 1024

total_tokens = 3_000_000_000
batch_size = 16
gradient_accumulation_steps = 32  # half a million tokens a step

muon_lr = 0.02
learning_rate = 3e-4  # the rate of everything with --optimizer=adamw
weight_decay = 0.1
muon_weight_decay = 0.01  # decay is multiplied by the rate, and Muon's is far higher
beta1 = 0.9
beta2 = 0.95
muon_momentum = 0.95
schedule = "cosine"
warmup_fraction = 0.02
min_lr_fraction = 0.1

eval_interval = 250
prompts = ["Photosynthesis is", "The causes of the First World War"]
sample_interval = 1000
max_new_tokens = 100
