# Continue pretraining Qwen3-1.7B on French with Muon, and export it for Hugging Face. It fits itself to a GPU of
# 24 GB or more, and with --lora_rank=16 to one of 8 GB.
# --source=FOLDER takes your own Parquet transcripts (a `text` column) or text files. To try it on a laptop, add
# --init_from=HuggingFaceTB/SmolLM2-135M-Instruct --source=FOLDER --block_size=512
# --gradient_accumulation_steps=4 --max_iters=10

init_from = "Qwen/Qwen3-1.7B"
source = "hf://datasets/HuggingFaceFW/fineweb-2/data/fra_Latn/train/*.parquet"
stream = True

total_tokens = 3_000_000_000
max_epochs = 1  # a smaller corpus is read once, and the schedule shrinks to fit
block_size = 8192
batch_size = 1
gradient_accumulation_steps = 64  # a GPU of 80 GB has room for 2 and 32, which reads the weights half as often

# These rates suit half a million tokens a step. With a much smaller batch, the model forgets more.
optimizer = "muon"
learning_rate = 2e-4  # AdamW's, for embeddings and gains; Muon's is ten times this, 0.002
weight_decay = 0.01
muon_weight_decay = 0.0
muon_momentum = 0.95
muon_steps = 5
grad_clip = 1.0
schedule = "trapezoid"
warmup_fraction = 0.1  # then 30% at the peak
decay_fraction = 0.6

# Recipes of this kind often cap the logits at 30. Qwen3's format has no cap, so the export would not be the model
# that was trained, and it scores worse. With --softcap=30, perplexity is printed both ways.
softcap = 0.0

sample_interval = 100
max_new_tokens = 50
temperature = 0.7
prompts = [
    "Voici une phrase écrite sans la lettre « e » :",
    "Argot : « J'ai grave la dalle, on se casse bouffer un truc ? »\nEn français soutenu :",
    "Transcription mal entendue : « Le mère de la ville a pris la pas rôle devant le con seille. »\nTexte corrigé :",
    "Question : Léa a trois frères, et chacun d'eux a deux sœurs. Combien de sœurs Léa a-t-elle ?\nRéponse :",
]

eval_interval = 500
export_interval = 500
save_minutes = 20
log_interval = 1
# What is gained, on Proust's Du côté de chez Swann, and what is lost: on Melville's Moby-Dick, and on the answers of
# English chats (Databricks' Dolly, as MosaicML prepared it).
_chats = (
    "mosaicml/llm-foundry/16b8e323c990110545cc70bef63abbfb0f9eeb7e/scripts/data_prep/dolly_hhrlhf_train_small.jsonl"
)
eval_texts = [
    "https://www.gutenberg.org/cache/epub/2650/pg2650.txt",
    "https://www.gutenberg.org/cache/epub/2701/pg2701.txt",
    f"https://raw.githubusercontent.com/{_chats}",
]
eval_text_start = ["Longtemps, je me suis couché de bonne heure.", "Call me Ishmael."]
eval_text_chars = 50_000
max_forgetting = 0.02  # the run chooses the best blend with the original that keeps those three within 2%
