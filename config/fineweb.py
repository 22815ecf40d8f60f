# Pretrain a 153M-parameter GPT on 3B tokens of FineWeb-Edu, streamed. For one GPU of 16 GB or more, or a node:
#   torchrun --nproc_per_node=8 train.py config/fineweb.py
# To try it small: --source=FILE --n_layer=2 --n_embd=192 --batch_size=1 --gradient_accumulation_steps=1 --max_iters=20

source = "hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT/*.parquet"
stream = True
tokenizer = "gpt2"

n_layer = 12
n_head = 12
n_kv_head = 4
n_embd = 768
block_size = 1024

total_tokens = 3_000_000_000
batch_size = 64  # a smaller GPU takes these in several passes
gradient_accumulation_steps = 8  # half a million tokens a step

# The rates, the schedule and the starting weights are the defaults for this width and batch. They have been tried only
# at width 256, where they beat config/fineweb_control.py's more conventional ones.

eval_interval = 250
eval_iters = 5
prompts = ["Photosynthesis is", "The causes of the First World War"]
sample_interval = 1000
max_new_tokens = 100
