"""The benchmark's inputs, each a folder that is made once from the corpus."""

import csv
import json
import os
import shutil
from functools import partial
from itertools import groupby, islice


class Inputs:
    def __init__(self, corpus, scratch):
        self.docs, self.lines, self._scratch = corpus / "docs", corpus / "lines", scratch / "inputs"

    def _made(self, name, fill):
        folder, draft = self._scratch / name, self._scratch / "draft"
        if not folder.exists():
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            fill(draft)
            draft.rename(folder)
        return folder

    def docs_over(self, times, pattern="*"):
        def fill(folder):
            for turn in range(times):
                for path in self.docs.glob(pattern):
                    os.link(path, folder / f"{turn}-{path.name}")

        return self._made(f"docs-{times}-{pattern.strip('*')}", fill)

    def gigabyte(self):
        """No document is in it twice, as in `docs_over`, where every engine's cache has seen all words after a turn."""

        def fill(folder):
            for path in [*self.docs.iterdir(), *self.docs.with_name("more").iterdir()]:
                os.link(path, folder / path.name)

        return self._made("gigabyte", fill)

    def compressed(self, codec, suffix):
        def fill(folder):
            import pyarrow as pa

            for path in self.docs.iterdir():
                with pa.CompressedOutputStream(str(folder / (path.name + suffix)), codec) as file:
                    file.write(path.read_bytes())

        return self._made(codec, fill)

    def gigabyte_in_gzip(self):
        """A folder with a file for each of its files, and a folder with one stream for all."""
        from zlib_ng import gzip_ng

        def fill(name_for, folder):
            for name, paths in groupby(sorted(self.gigabyte().iterdir()), name_for):
                with gzip_ng.open(folder / f"{name}.gz", "wb", 3) as file:
                    file.writelines(path.read_bytes() for path in paths)

        self.gigabyte()
        names = {"many-gzips": lambda path: path.name, "one-gzip": lambda _: "all.jsonl"}
        return [self._made(name, partial(fill, name_for)) for name, name_for in names.items()]

    def labelled(self):
        """Five lines of the English text to a row, about 215 bytes, with a label that means nothing."""

        def fill(folder):
            for path in self.lines.iterdir():
                with (
                    path.open(encoding="utf-8") as lines,
                    (folder / f"{path.stem}.csv").open("w", encoding="utf-8") as file,
                ):
                    table = csv.writer(file, lineterminator="\n")
                    table.writerow(["text", "label"])
                    while text := " ".join("".join(islice(lines, 5)).split()):
                        table.writerow([text, len(text) % 2])

        return self._made("labelled", fill)

    def conversations(self):
        """100,000 of one to three exchanges in four files, with two lines to a question and ten to an answer."""

        def fill(folder):
            lines = (line.strip() for path in sorted(self.lines.iterdir()) for line in path.open(encoding="utf-8"))
            lines = (line for line in lines if "<" not in line)  # So that none spells a special token.
            for part in range(4):
                with (folder / f"{part}.jsonl").open("w", encoding="utf-8") as file:
                    for number in range(25_000):
                        turns = [("user", 2), ("assistant", 10)] * (1 + number % 3)
                        messages = [{"role": role, "content": " ".join(islice(lines, n))} for role, n in turns]
                        assert messages[-1]["content"], "The corpus is too small."
                        file.write(json.dumps({"messages": messages}) + "\n")

        return self._made("conversations", fill)

    def hundred_and_one(self):
        """The documents in files of 2 MB."""

        def fill(folder):
            lines = (line for path in sorted(self.docs.iterdir()) for line in path.open("rb"))
            for number in range(101):
                (folder / f"{number:03d}.jsonl").write_bytes(b"".join(islice(lines, 500)))

        return self._made("hundred", fill)

    def one_line(self):
        return self._made("one-line", lambda folder: (folder / "a.txt").write_text("Only start-up is left to time.\n"))
