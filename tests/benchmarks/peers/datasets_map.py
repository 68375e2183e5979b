"""Hugging Face datasets.map on two processes. Usage: TOKENIZER FOLDER OUT"""

import sys
from pathlib import Path

import datasets
from transformers import AutoTokenizer

if __name__ == "__main__":
    model, folder, out = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(model, split_special_tokens=True)
    files = sorted(map(str, Path(folder).iterdir()))
    rows = datasets.Dataset.from_csv(files, cache_dir=f"{out}/cache", keep_default_na=False, num_proc=2)
    how = {"max_length": 128, "truncation": True, "padding": "max_length", "return_token_type_ids": False}
    rows = rows.map(lambda batch: tokenizer(batch["text"], **how), batched=True, num_proc=2, remove_columns=["text"])
    rows.to_parquet(f"{out}/rows.parquet")
