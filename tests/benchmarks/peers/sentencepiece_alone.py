"""The library on text in memory, with two threads. Prints the seconds of that call. Usage: MODEL FOLDER OUT"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import sentencepiece

if __name__ == "__main__":
    model, folder, out = map(Path, sys.argv[1:])
    texts = [json.loads(line)["text"] for path in sorted(folder.iterdir()) for line in path.read_bytes().splitlines()]
    processor = sentencepiece.SentencePieceProcessor(model_file=str(model))
    start = time.perf_counter()
    rows = processor.encode(texts, return_type="numpy", num_threads=2)
    print(time.perf_counter() - start)
    out.mkdir()
    np.concatenate(rows).tofile(out / "tokens.bin")
