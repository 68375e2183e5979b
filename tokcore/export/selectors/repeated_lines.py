"""--dedup-lines: takes out of each text the lines of prose that an earlier document has, and drops a text left empty.

Only the SHA-256 digests of lines travel between tasks, each to its digest's bucket. A bucket gets them in the order of
their documents' ranks, so the first copy is the same however the work is shared.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.errors import UsageError, plural
from tokcore.core.ragged import offsets_of
from tokcore.core.stage import Scratch, Stage
from tokcore.export.documents import tokens_in
from tokcore.export.exchange import KEY, RANK, Exchange, joined
from tokcore.export.line_cuts import LINE_CUTS, LineCuts
from tokcore.export.options import ExportOptions
from tokcore.export.plan import ExportPlan
from tokcore.export.selectors.dedup import Firsts, as_words, sha256_of_each
from tokcore.export.selectors.mixing import has_weight
from tokcore.export.selectors.selector import Load, ScratchUse, Selector
from tokcore.export.shape import Shape
from tokcore.export.sources import SourceDataset
from tokcore.export.standing import verdicts_on
from tokcore.export.task import Task

REASON = "repeated_lines"
_SHORTEST_BYTES = 40

# Lines that repeat for good reasons. A doubt is settled by keeping the line.
_CODE = (
    r"^(\t|  | \*)",  # An indent. The item of a list is prose all the same.
    r"^(#|//|/\*|--|%|\$ |>>>|@|<[a-zA-Z/!?])",
    r"^(import|package|using|def|class|return|const|var|sudo|pip|npm|git|SELECT|FROM|WHERE|INSERT|CREATE) ",
    r"^from \S+ import |^(if|elif|for|while|with|except) .*:\s*$",
    r"[;(\[\\]\s*$|[{}]|\w\(|\w\[[^\d]| [-+*/|:!<>=]?= |->|=>|::| --[a-z]",
)
_TABLE = (r"^\||\t|[^\s.!?]  +\S.*[^\s.!?]  +\S", r"[,;][^\s\d].*[,;]\S|[,;]\S.*[,;][^\s\d]")
_NO_PROSE = (r"^[!-~]*\s*$", r"^[^a-zA-Z\x80-\xff]*$")  # One long word, such as a URL; or no letters, as in a rule.
_STAYS = "|".join((*_CODE, *_TABLE, *_NO_PROSE))
_LIST_ITEM = r"^ +(\xe2\x80\xa2|\d+\.) "  # As resiliparse writes one.
_FENCE = r"^\s*(```[^`]*|~~~.*)$"

_DIGEST, _PLACE, _SIZE = "_digest", "_place", "_size"
_LINES = Scratch("lines", pa.RecordBatch)  # An exchange, to the bucket of each digest.
_REPEATS = Scratch("repeated-lines", pa.RecordBatch)  # An exchange, back to the piece of each document.
_FILLED = Scratch("filled-lines", np.ndarray)  # For each document of a piece, how many of its lines are not blank.


def _require_text(sources: Sequence[SourceDataset], options: ExportOptions, shape: Shape) -> None:
    if shape.schema.sequences:
        raise UsageError(
            f"--dedup-lines needs text, but {sources[0].folder.root} holds tokens, and cutting those would not give "
            "the tokens of the cut text. Run with --tokenizer none, export that with --dedup-lines, and give the "
            "result to tokcore run as --input."
        )
    if not shape.schema.text:
        raise UsageError("--dedup-lines is for plain texts, and would break these conversations. Use --dedup.")


def _is_prose(lines: pa.Array, trimmed: pa.Array, documents: np.ndarray) -> np.ndarray:
    """Which lines may be removed. `documents` has the number of each one's document, from 0."""
    is_prose = pc.binary_length(trimmed).to_numpy() >= _SHORTEST_BYTES
    long = lines.filter(is_prose)
    is_item = pc.match_substring_regex(long, _LIST_ITEM)
    if is_item.true_count:
        long = pc.if_else(is_item, trimmed.filter(is_prose), long)
    is_prose[is_prose] = np.invert(pc.match_substring_regex(long, _STAYS))
    fences = offsets_of(np.asarray(pc.match_substring_regex(lines, _FENCE)))
    before = fences[:-1] - fences[np.searchsorted(documents, documents)]
    # One line with a | is a menu or a footer. Two together are a table.
    has_bar = np.asarray(pc.match_substring_regex(lines, r"\|"))
    pairs = has_bar[1:] & has_bar[:-1] & (documents[1:] == documents[:-1])
    return is_prose & (before % 2 == 0) & (np.diff(fences) == 0) & ~np.append(pairs, False) & ~np.append(False, pairs)


def send_lines(task: Task, survivors: np.ndarray) -> None:
    name, filled = task.shape.main.name, np.zeros(task.size, np.int32)

    def digests(documents: pa.RecordBatch) -> pa.RecordBatch:
        rows, split_texts = task.rows_of(documents), pc.split_pattern(documents[name], "\n")
        lines, starts = split_texts.values, split_texts.offsets.to_numpy()
        parents = np.repeat(np.arange(len(rows)), np.diff(starts))
        trimmed = pc.utf8_trim_whitespace(lines.view(pa.large_string())).view(lines.type)
        filled[rows] = np.bincount(parents[pc.binary_length(trimmed).to_numpy() > 0], minlength=len(rows))
        chosen = np.flatnonzero(_is_prose(lines, trimmed, parents))
        found = sha256_of_each(trimmed.take(chosen))
        columns = {
            KEY: as_words(found)[:, 0],
            _DIGEST: found,
            RANK: rows[parents[chosen]] + task.first_rank,
            _PLACE: (chosen - starts[parents[chosen]]).astype(np.int32),
            _SIZE: pc.binary_length(lines).to_numpy()[chosen].astype(np.int32) + 1,
        }
        task.tick(tokens_in(documents))
        return pa.record_batch(columns)

    Exchange(task, _LINES).send_by_key(map(digests, task.read([name], np.flatnonzero(survivors & has_weight(task)))))
    task.save(_FILLED, filled)


def find_repeated_lines(task: Task) -> None:
    """The document that has a line first keeps every copy of it, as a song keeps its refrain."""

    def repeats() -> Iterator[pa.RecordBatch]:
        for batches in Exchange(task, _LINES).key_ranges():
            seen = Firsts(pa.int64())
            for rows in batches:
                _, codes = seen.add(rows[_DIGEST], rows[RANK])
                yield rows.select([RANK, _PLACE, _SIZE]).filter(rows[RANK].to_numpy() != seen.origins.to_numpy()[codes])

    Exchange(task, _REPEATS).send_to_new(repeats())


def gather_cuts(task: Task) -> None:
    rows = places = sizes = np.zeros(0, np.int32)
    if found := joined(Exchange(task, _REPEATS).received()):
        rows = found[RANK].to_numpy() - task.first_rank
        places, sizes = found[_PLACE].to_numpy(), found[_SIZE].to_numpy()
    lines, sizes = (np.bincount(rows, weights, task.size).astype(np.int32) for weights in (None, sizes))
    task.save(LINE_CUTS, LineCuts(lines, sizes, places[np.argsort(rows)]))


def _drops(task: Task) -> pa.RecordBatch:
    lost = task.load(LINE_CUTS).lines
    rows = np.flatnonzero((lost > 0) & (lost >= task.load(_FILLED)))
    return verdicts_on(rows, REASON, "earlier documents have all its lines")


def _scratch(plan: ExportPlan, load: Load) -> ScratchUse:
    """As if every line were as short as it may be, and repeated."""
    lines = load.tokens / (_SHORTEST_BYTES + 1)
    return ScratchUse(12 * load.documents + 4 * lines, (56 + 16) * lines, 2)


def _summary(export: Mapping[str, Any], shown: Callable[[str], str]) -> Iterator[tuple[str, str]]:
    if export["options"].get("dedup_lines"):
        lines, size = (sum(each.get(key, 0) for each in export["sources"]) for key in ("cut_lines", "cut_bytes"))
        yield "removed", f"{plural(lines, 'repeated line')}, {plural(size, 'byte')}, out of documents that stay"


SELECTOR = Selector(
    REASON,
    lambda options: options.dedup_lines,
    drops=_drops,
    stages=[
        Stage("SendLines", send_lines, tasks=ExportPlan.all_tasks, reads_tokens=True),
        Stage("FindRepeatedLines", find_repeated_lines, tasks=ExportPlan.all_tasks, frees=(_LINES,)),
        Stage("GatherCuts", gather_cuts, frees=(_REPEATS,)),
    ],
    prepare=_require_text,
    summary=_summary,
    scratch=_scratch,
    appends=True,
)
