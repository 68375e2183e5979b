"""datatrove's MegatronDocumentTokenizer on two workers. Usage: TOKENIZER FOLDER OUT"""

import os
import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import MegatronDocumentTokenizer

if __name__ == "__main__":
    tokenizer, folder, out = sys.argv[1:]
    steps = [JsonlReader(folder), MegatronDocumentTokenizer(out, tokenizer_name_or_path=f"{tokenizer}/tokenizer.json")]
    # A task a file keeps the output in the order of the input.
    LocalPipelineExecutor(steps, tasks=len(os.listdir(folder)), workers=2, logging_dir=f"{out}/logs").run()
