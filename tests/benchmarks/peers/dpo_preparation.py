"""An unmodified DPOTrainer prepares pairs, on two processes. Its model is tiny. Usage: TOKENIZER FOLDER OUT"""

import sys
from pathlib import Path

import datasets
import trl
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

if __name__ == "__main__":
    name, folder, out = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(name)
    config = LlamaConfig(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    rows = datasets.Dataset.from_json(sorted(map(str, Path(folder).iterdir())), cache_dir=f"{out}/cache", num_proc=2)
    settings = trl.DPOConfig(f"{out}/runs", bf16=False, max_length=None, dataset_num_proc=2)
    models = LlamaForCausalLM(config), LlamaForCausalLM(config)
    trainer = trl.DPOTrainer(*models, args=settings, train_dataset=rows, processing_class=tokenizer)
    trainer.train_dataset.select_columns(["prompt_ids", "chosen_ids", "rejected_ids"]).to_parquet(f"{out}/rows.parquet")
