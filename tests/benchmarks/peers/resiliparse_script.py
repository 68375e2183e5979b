"""A bare script from WARC to JSON Lines, with FastWARC and resiliparse in two processes. Usage: FOLDER OUT"""

import json
import sys
from multiprocessing import Pool
from pathlib import Path

from fastwarc.warc import ArchiveIterator, WarcRecordType
from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.encoding import bytes_to_str, detect_encoding


def convert(path, out):
    written = 0
    with path.open("rb") as warc, (out / f"{path.name}.jsonl").open("w") as file:
        for record in ArchiveIterator(warc, WarcRecordType.response, auto_decode="all"):
            if record.http_headers.status_code == 200 and "html" in (record.http_content_type or ""):
                body = record.reader.read()
                html = bytes_to_str(body, record.http_charset or detect_encoding(body, from_html_meta=True))
                if text := extract_plain_text(html, main_content=True):
                    fields = {"url": record.headers["WARC-Target-URI"], "date": record.headers["WARC-Date"]}
                    print(json.dumps({"text": text, **fields}), file=file)
                    written += 1
    return written


if __name__ == "__main__":
    folder, out = map(Path, sys.argv[1:])
    out.mkdir()
    with Pool(2) as pool:
        print(sum(pool.starmap(convert, [(path, out) for path in sorted(folder.iterdir())], chunksize=1)))
