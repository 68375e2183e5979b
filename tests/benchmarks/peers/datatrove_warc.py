"""datatrove from WARC to JSON Lines on two workers, with FineWeb's extractor and quality filters. Usage: FOLDER OUT"""

import os
import sys
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.readers import WarcReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove_verdicts import FILTERS, FINEWEB

if __name__ == "__main__":
    folder, out = sys.argv[1:]
    # The benchmark repeats its pages, and `deduplicate` would empty the copies before the filters saw them.
    extractor = Trafilatura(favour_precision=True, deduplicate=False)
    steps = [WarcReader(folder), extractor, *map(FILTERS.get, FINEWEB), JsonlWriter(f"{out}/kept", compression=None)]
    LocalPipelineExecutor(steps, len(os.listdir(folder)), 2, f"{out}/logs", start_method="fork").run()
    print(sum(path.read_bytes().count(b"\n") for path in Path(out).glob("kept/*")))
