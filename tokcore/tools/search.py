"""`tokcore find`: the documents of a dataset that hold a phrase.

It spells out all the ids, and searches that text. Packing cuts documents, so their pieces are joined first. They follow
one another, except in best-fit rows. There, any end of a piece is tried with any start of another of its document.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.columns import LENGTH, SEQ_LENGTHS
from tokcore.core.errors import UsageError, as_tokcore_errors, plural, short
from tokcore.core.options import build, pick
from tokcore.core.ragged import Ragged, even_runs, join_rows, offsets_of
from tokcore.core.runtime import usable_cores
from tokcore.core.schema import unpadded_tokens
from tokcore.core.summary import Paragraph, Row, Summarised
from tokcore.dataset.first_files import paths_by_name
from tokcore.dataset.manifest import own_encoder, reader_of
from tokcore.dataset.versions import Version, open_version
from tokcore.encoders.spelling import MARKER, Speller
from tokcore.export.options import ExportOptions
from tokcore.export.words import hashes_of_rows
from tokcore.run.erasure import Stains
from tokcore.run.splits import TRAIN
from tokcore.shards.files import damaged
from tokcore.shards.folder import Shard
from tokcore.shards.reader import ShardReader
from tokcore.tools.inspection import numbered
from tokcore.tools.options import FindRequest
from tokcore.tools.phrases import Phrase

_TASK_TOKENS, _BATCH_TOKENS, _RECORD_TOKENS = 16 << 20, 2 << 20, 16  # The last is what a record weighs beside its own.
_CONTEXT_BYTES = 60  # On each side of the phrase.
_REMOTE_THREADS = 8
_ORIGIN = ["source", "line"]


class Match(msgspec.Struct, frozen=True):
    source: str | None  # The file's path. None in a dataset of a user's own strings.
    line: int | None
    split: str
    record: int  # The one in which the document, or the piece of it that has the phrase, begins.
    context: str | None  # None if the document has since been excluded, or may have been.


class Found(msgspec.Struct, Summarised, frozen=True):
    """It does not repeat the phrase, which may be private."""

    dataset: str
    version: int
    documents: int  # A document that a mix repeats counts once.
    matches: list[Match]

    def paragraphs(self) -> Iterator[Paragraph]:
        holds = f"{plural(self.documents, 'document')} {'holds' if self.documents == 1 else 'hold'} the phrase"
        more = f"these are the first {len(self.matches):,}; --limit 0 lists all"
        notes: list[Row] = [("note", more)] if len(self.matches) < self.documents else []
        yield Paragraph(f"{holds}, in version {self.version} of {short(self.dataset)}", notes)
        for each in self.matches:
            place = f"record {each.record} of {each.split}"
            text = ("no text", "an exclude list has since named it, or may have")
            yield Paragraph(
                f"{short(each.source)}, line {each.line}: {place}" if each.source else place.capitalize(),
                [text if each.context is None else ("text", f'"{each.context}"')],
            )


@as_tokcore_errors()
def find(dataset: str | os.PathLike[str], phrase: str, **options: Any) -> Found:
    """The documents that hold a phrase, whatever its case and spacing. `options` are `split` and `limit`.

    >>> find("out", "blue  SCARF").matches[0].line
    3
    """
    request = build(FindRequest, {"dataset": dataset, "phrase": phrase, **options})
    folder, manifest, number = version = open_version(request.dataset)
    manifest.require_split(request.split or TRAIN, request.dataset)
    searcher, documents, shown = _Searcher(version, request.phrase), 0, list[tuple[str, dict[str, Any]]]()
    for split in [request.split] if request.split else manifest.splits:
        tally = _Tally(request.limit - len(shown) if request.limit else None)
        for hits in searcher.hits_in(split):
            tally.add(hits)
        documents += tally.documents
        shown += [(split, hit) for hit in tally.first]
    paths, is_withheld, matches = paths_by_name(folder, manifest), Stains().withheld(version), []
    for split, hit in shown:
        name, line = hit["source"], hit["line"]
        context = None if is_withheld(name, line) else hit["context"].replace(MARKER, b" ").decode(errors="ignore")
        matches.append(Match(paths.get(name, name), line, split, hit["record"], context))
    return Found(folder.root, number, documents, matches)


class _Scan(NamedTuple):
    """Of a batch of records. Documents have their origin, their `text`, and their first `record` and their `last`."""

    hits: pa.RecordBatch
    edges: pa.RecordBatch  # The documents that the batches on either side may have more of.
    ends: pa.RecordBatch | None = None  # In best-fit rows: those of pieces, where the phrase may begin.
    starts: pa.RecordBatch | None = None


class _Searcher:
    def __init__(self, version: Version, phrase: str) -> None:
        self._folder, self._manifest = folder, manifest = version[:2]
        engine = own_encoder(folder, manifest).engine if manifest.tokenizer else None
        self._speller = Speller.of(engine)
        self._phrase = Phrase(phrase, engine, self._speller)
        made = manifest.export["options"] if manifest.export else {}
        options = pick(ExportOptions, {name: made.get(name) for name in ("pack", "pack_mode", "format", "max_epochs")})
        self._row = options.pack if options.best_fit else None  # The length of a scattered piece, but for the last.
        self._joins, self._repeats = options.joins and not self._row, options.repeats or options.best_fit
        if self._row and self._phrase.tokens > self._row:
            rows = f"the dataset's rows of {self._row:,} tokens"
            raise UsageError(f"The phrase is longer than {rows}. Give a part of it.")

    def hits_in(self, split: str) -> Iterator[pa.RecordBatch]:
        """A batch's last document is held back, until the next batch shows whether it goes on there."""
        held, ends, starts = list[pa.RecordBatch](), [], []
        pool = ThreadPoolExecutor(_REMOTE_THREADS if storage.is_remote(self._folder.root) else usable_cores())
        try:
            for scan in (each for scans in pool.map(self._scans, self._tasks(split)) for each in scans):
                if scan.edges:
                    documents = _joined(pa.concat_batches([*held, scan.edges]))
                    yield self._hits(documents[:-1])
                    held = [documents[-1:]]
                yield scan.hits
                ends += [scan.ends] if scan.ends else []
                starts += [scan.starts] if scan.starts else []
        finally:
            pool.shutdown(cancel_futures=True)
        yield from map(self._hits, held)
        yield from map(self._hits, _seams(ends, starts) if ends and starts else ())

    def _tasks(self, split: str) -> Iterator[tuple[Shard, int, range]]:
        """Each is a shard, the number of its first record, and some of its rows."""
        for shard, first in numbered(self._manifest.splits[split]):
            step = max(1, _TASK_TOKENS * shard.records // (shard.tokens + _RECORD_TOKENS * shard.records))
            yield from ((shard, first, range(shard.records)[at : at + step]) for at in range(0, shard.records, step))

    def _scans(self, task: tuple[Shard, int, range]) -> list[_Scan]:
        shard, first, rows = task
        try:
            # A reader keeps the columns that it decoded last, so the origins get one of their own.
            reader, of_origins = (reader_of(self._folder, self._manifest, shard) for _ in range(2))
            lengths = reader.read(rows.start, rows.stop, [LENGTH])[LENGTH].to_numpy().astype(np.int64)
            runs = even_runs(lengths * self._manifest.width + _RECORD_TOKENS, _BATCH_TOKENS)
            return [self._scan(self._documents(reader, of_origins, first, rows[start:stop])) for start, stop in runs]
        except pa.ArrowInvalid as error:
            raise damaged(self._folder.at(shard.path)) from error

    def _documents(self, reader: ShardReader, of_origins: ShardReader, first: int, rows: range) -> pa.RecordBatch:
        """The documents in some rows of a shard, or in packed rows their pieces, with the columns of a `_Scan`."""
        schema, numbers = reader.schema, np.arange(rows.start, rows.stop)
        names = [*(each.name for each in schema.sequences[:1]), *(name for e in schema.further for name in e.names)]
        records = reader.read(rows.start, rows.stop, [*names, *schema.content_columns, LENGTH, SEQ_LENGTHS])
        if schema.sequences:
            ids = Ragged.from_arrow(records[schema.main.name]).head(records[LENGTH].to_numpy())
            if schema.is_packed:
                lengths = Ragged.from_arrow(records[SEQ_LENGTHS])
                ids, numbers = Ragged(ids.values, offsets_of(lengths.values)), numbers.repeat(lengths.lengths)
            texts = self._speller.text_of(ids)
            for each in schema.further:
                further = self._speller.text_of(unpadded_tokens(records, each))
                texts = join_rows([texts, np.frombuffer(MARKER, np.uint8), further])
        else:
            ids = texts = Ragged.from_bytes(schema.content_of(records))
        origins = of_origins.origins(rows.start, rows.stop)
        nowhere = {"source": pa.nulls(len(ids), pa.string()), "line": pa.nulls(len(ids), pa.int64())}
        columns = nowhere if origins is None else {name: origins[name] for name in _ORIGIN}
        places = {"record": first + numbers, "last": first + numbers, "is_piece": ids.lengths == (self._row or -1)}
        return pa.record_batch(columns | places | {"text": texts.to_bytes()})

    def _scan(self, documents: pa.RecordBatch) -> _Scan:
        if self._joins:
            documents = _joined(documents)
            return _Scan(self._hits(documents[1:-1]), documents.take(sorted({0, len(documents) - 1})))
        scan = _Scan(self._hits(documents), documents.take(np.zeros(0, int)))
        if not self._row:
            return scan
        reach = 4 * self._phrase.size + _CONTEXT_BYTES  # With room for other spacing.
        ends = _with_text(documents, pc.binary_slice(documents["text"], -reach, 2**31 - 1))
        ends = ends.filter(documents["is_piece"])
        starts = _with_text(documents, pc.binary_slice(documents["text"], 0, reach))
        return scan._replace(
            ends=ends.filter(self._phrase.may_begin_at_the_end_of(ends["text"])),
            starts=starts.filter(self._phrase.may_end_at_the_start_of(starts["text"])),
        )

    def _hits(self, documents: pa.RecordBatch) -> pa.RecordBatch:
        """Where a document can come twice, `content` tells it from others on its line. It is null for a piece."""
        found = documents.filter(self._phrase.is_in(documents["text"]))
        texts = Ragged.from_bytes(found["text"])
        at = texts.offsets[:-1] + self._phrase.starts_in(found["text"]).to_numpy()
        starts = np.maximum(at - _CONTEXT_BYTES, texts.offsets[:-1])
        ends = np.minimum(at + self._phrase.size + _CONTEXT_BYTES, texts.offsets[1:])
        cuts = starts > texts.offsets[:-1], ends < texts.offsets[1:]
        before, after = (Ragged.filled(np.uint8(ord(".")), 3 * each) for each in cuts)
        context = join_rows([before, texts.spans(starts, ends), after]).to_bytes()
        hits = found.select([*_ORIGIN, "record"]).append_column("context", context)
        if self._repeats:
            is_piece = found["is_piece"].to_numpy(zero_copy_only=False)
            return hits.append_column("content", pa.array(hashes_of_rows(texts), mask=is_piece))
        return hits


def _with_text(documents: pa.RecordBatch, texts: pa.Array) -> pa.RecordBatch:
    return documents.drop_columns("text").append_column("text", texts)


def _joined(pieces: pa.RecordBatch) -> pa.RecordBatch:
    """One piece goes on in the next if they have one origin, a record ends between them, and no marker does."""
    before, after = pieces[:-1], pieces[1:]
    are_same = (pc.equal(before[name], after[name]).fill_null(True) for name in _ORIGIN)
    is_marked = pc.or_(pc.ends_with(before["text"], MARKER.decode()), pc.starts_with(after["text"], MARKER.decode()))
    tests = [*are_same, pc.invert(is_marked), pc.equal(pc.add(before["last"], 1), after["record"])]
    goes_on = np.all([each.to_numpy(zero_copy_only=False) for each in tests], axis=0)
    edges, texts = np.flatnonzero(np.concatenate([[True], ~goes_on, [True]])), Ragged.from_bytes(pieces["text"])
    columns = {name: pieces[name].take(edges[:-1]) for name in pieces.schema.names if name != "text"}
    whole = {"last": pieces["last"].take(edges[1:] - 1), "text": Ragged(texts.values, texts.offsets[edges]).to_bytes()}
    return pa.record_batch(columns | whole)


def _seams(ends: list[pa.RecordBatch], starts: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Each end of a piece, joined to each start of another piece with its origin."""
    later = pa.Table.from_batches(starts).select([*_ORIGIN, "record", "text"])
    later = later.rename_columns([*_ORIGIN, "next_record", "next_text"])
    pairs = pa.Table.from_batches(ends).join(later, _ORIGIN, join_type="inner", use_threads=False)
    for each in pairs.filter(pc.not_equal(pairs["record"], pairs["next_record"])).sort_by("record").to_batches():
        nothing = pa.scalar(b"", pa.large_binary())
        yield _with_text(each, pc.binary_join_element_wise(each["text"], each["next_text"], nothing))


class _Tally:
    """Counts the documents among the hits, and keeps the first `most` of them."""

    def __init__(self, most: int | None) -> None:
        self.first: list[dict[str, Any]] = []
        self._most, self._single, self._repeatable = most, 0, list[pa.RecordBatch]()
        self._listed: dict[tuple[Any, ...], set[int | None]] = {}  # The contents, by origin.

    def add(self, hits: pa.RecordBatch) -> None:
        if "content" in hits.schema.names:
            self._repeatable.append(hits.select([*_ORIGIN, "content"]))
        else:
            self._single += len(hits)
        for hit in hits.to_pylist() if len(self.first) != self._most else ():
            if len(self.first) != self._most and ("content" not in hit or self._is_new(hit)):
                self.first.append(hit)

    def _is_new(self, hit: dict[str, Any]) -> bool:
        known, content = self._listed.setdefault((hit["source"], hit["line"]), set()), hit["content"]
        is_new = not known or (content is not None and content not in known and known != {None})
        known.add(content)
        return is_new

    @property
    def documents(self) -> int:
        if not self._repeatable:
            return self._single
        by_origin = pa.Table.from_batches(self._repeatable).group_by(_ORIGIN).aggregate([("content", "count_distinct")])
        return int(np.maximum(by_origin["content_count_distinct"].to_numpy(), 1).sum())
