"""datatrove's three stages of sentence dedup on two workers, with its defaults. Usage: FOLDER OUT"""

import os
import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import SentDedupConfig, SentenceDedupFilter, SentenceDedupSignature, SentenceFindDedups
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter

if __name__ == "__main__":
    folder, out = sys.argv[1:]
    files, writer = len(os.listdir(folder)), JsonlWriter(f"{out}/kept", compression=None)
    stages = [
        ([JsonlReader(folder), SentenceDedupSignature(f"{out}/signatures", config=SentDedupConfig())], files),
        ([SentenceFindDedups(f"{out}/signatures", f"{out}/repeats")], 1),
        ([JsonlReader(folder), SentenceDedupFilter(f"{out}/repeats"), writer], files),
    ]
    for number, (steps, tasks) in enumerate(stages):
        LocalPipelineExecutor(steps, tasks, min(tasks, 2), f"{out}/logs/{number}", start_method="fork").run()
