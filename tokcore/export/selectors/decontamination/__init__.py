"""--decontaminate: drops the documents that hold an item of a benchmark. docs/exporting.md has the rules.

`items` reads the benchmarks on the launcher, and `index` searches documents for them on each worker. The stages here
find the matches, count the documents that have each doubtful one, and then judge each document.
An append counts among all documents, and judges the published ones again. What was dropped stays dropped.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tokcore.core.errors import plural
from tokcore.core.ragged import edges_of_equals, places_in_rows
from tokcore.core.stage import Scratch, Stage
from tokcore.export.exchange import KEY, Exchange
from tokcore.export.facts import Fact, facts_of
from tokcore.export.plan import ExportPlan
from tokcore.export.selectors.decontamination.index import Items, matches_in
from tokcore.export.selectors.decontamination.items import read_items
from tokcore.export.selectors.selector import Load, ScratchUse, Selector, prepared
from tokcore.export.shape import Shape
from tokcore.export.standing import cannot_append, published, verdicts_on
from tokcore.export.task import Task

REASON = "contaminated"
_USUAL_MOST, _ONE_IN = 10, 100_000  # A run is a stock phrase if it is in over 10 documents and over 1 in 100,000.
_DOCUMENT = "_document"
_EVIDENCE_BYTES = 160

_HITS = Scratch("hits", pa.RecordBatch)  # An exchange of the doubtful matches, each with its document.
_SUSPECTS = Scratch("suspects", np.ndarray)  # Whether each of a piece's documents has any match.
_STOCK_PHRASES = Scratch("stock-phrases", np.ndarray)  # Their hashes.
_LEAKS = Scratch("leaks", pa.RecordBatch)  # A piece's verdicts.


def _columns(shape: Shape) -> list[str]:
    return [shape.main.name, *(name for name in shape.columns if name in shape.schema.token_columns)]


def match_piece(task: Task, survivors: np.ndarray) -> None:
    """Notes which documents have any match, and sends each doubtful match to be counted."""
    items, columns, is_suspect = prepared(task.plan, REASON, Items), _columns(task.shape), np.zeros(task.size, bool)

    def have_matches(documents: pa.RecordBatch) -> np.ndarray:
        has_match = np.zeros(len(documents), bool)
        for matches in matches_in(documents, task.shape, items)[0]:
            has_match[matches.rows] = True
        return has_match

    def sightings() -> Iterator[pa.RecordBatch]:
        for documents in task.read(columns, np.flatnonzero(is_suspect)):
            found, identities = matches_in(documents, task.shape, items)
            is_leak = np.zeros(len(documents), bool)
            for matches in found:
                is_leak[matches.rows] |= matches.is_sure
            for matches in found:  # The pages that hold a whole item do not make its words a stock phrase.
                if len((doubtful := matches.where(~is_leak[matches.rows])).rows):
                    seen = pa.record_batch({KEY: doubtful.hashes, _DOCUMENT: identities[doubtful.rows]})
                    yield _enough_of(seen, _most_documents(task.plan))

    fact = Fact(_SUSPECTS.name, 1, depends_on=items.sha256)
    for facts in facts_of(task, fact, np.flatnonzero(survivors), columns, have_matches):
        is_suspect[facts[:, 0]] = facts[:, 1]
    Exchange(task, _HITS).send_by_key(sightings())
    task.save(_SUSPECTS, is_suspect)


def _most_documents(plan: ExportPlan) -> int:
    return plan.options.decontaminate_common or max(_USUAL_MOST, plan.documents // _ONE_IN)


def _enough_of(sightings: pa.RecordBatch, most: int) -> pa.RecordBatch:
    """The distinct sightings, in order. Of each run it keeps `most` + 1, which is enough to show that it is common."""
    table = pa.Table.from_batches([sightings]).group_by([KEY, _DOCUMENT], use_threads=False).aggregate([])
    keys = table[KEY].to_numpy()
    order = np.argsort(keys)
    order = order[places_in_rows(np.diff(edges_of_equals(keys[order]))) <= most]
    return pa.record_batch({KEY: keys[order], _DOCUMENT: table[_DOCUMENT].to_numpy()[order]})


def count_bucket(task: Task) -> Iterator[bytes]:
    """Finds the runs of a bucket that many documents have."""
    most = _most_documents(task.plan)
    for batches in Exchange(task, _HITS).key_ranges():
        seen: list[pa.RecordBatch] = []
        for rows in batches:
            seen = [_enough_of(pa.concat_batches([*seen, rows]), most)]
        for rows in seen:
            keys, documents = np.unique(rows[KEY].to_numpy(), return_counts=True)
            yield keys[documents > most].tobytes()


def find_stock_phrases(plan: ExportPlan, common: Iterable[bytes]) -> None:
    index = prepared(plan, REASON, Items).index
    _STOCK_PHRASES.save(plan, index.stock_phrases(np.frombuffer(b"".join(common), np.uint64)))


def judge_piece(task: Task) -> list[tuple[int, int, str]]:
    """Searches the documents with a match again, now that stock phrases are known, and keeps the first evidence.

    If any are published, it gives the piece's place, their number, and an example.
    """
    items, stock = prepared(task.plan, REASON, Items), _STOCK_PHRASES.load(task.plan)
    is_suspect = task.load(_SUSPECTS) & published(task) if task.is_earlier else task.load(_SUSPECTS)
    evidence: dict[int, str] = {}
    for documents in task.read(_columns(task.shape), np.flatnonzero(is_suspect)):
        rows = task.rows_of(documents)
        for matches in matches_in(documents, task.shape, items)[0]:
            counted = matches if matches.is_sure else matches.where(~np.isin(matches.hashes, stock))
            for match in np.unique(counted.rows, return_index=True)[1]:
                if (row := int(rows[counted.rows[match]])) not in evidence:
                    evidence[row] = counted.evidence(match, items)
    task.save(_LEAKS, verdicts_on(list(evidence), REASON, list(evidence.values())))
    if not (task.is_earlier and evidence):
        return []
    [(_, [name])] = task.names(np.array([min(evidence)]))
    return [(task.place, len(evidence), f"{name}, where {evidence[min(evidence)]}")]


def refuse_published_leaks(plan: ExportPlan, results: Iterable[tuple[int, int, str]]) -> None:
    if leaks := sorted(results):
        count = plural(sum(count for _, count, _ in leaks), "published document")
        raise cannot_append(plan.root, f"--decontaminate would now drop {count}, such as {leaks[0][2]}")


def _drops(task: Task) -> pa.RecordBatch:
    return task.load(_LEAKS)


def _findings(plan: ExportPlan) -> dict[str, Any]:
    items = prepared(plan, REASON, Items)
    found = {
        "items": len(items.names),
        "ngram": items.size,
        "short": items.short,
        "wordless": len(items.wordless),
        "first_wordless": next(iter(items.wordless), None),
        "most_documents": _most_documents(plan),
        "partly_common": len(items.index.items_with(_STOCK_PHRASES.load(plan))),
    }
    return {"decontamination": found}


def _scratch(plan: ExportPlan, load: Load) -> ScratchUse:
    """Evidence quotes an item, and is written twice. Few runs of words are doubtful matches, of 16 bytes each."""
    return ScratchUse(load.documents * 20, load.tokens, 1, load.new_documents * 2 * _EVIDENCE_BYTES)


_STAGES = [
    Stage("MatchItems", match_piece, reads_tokens=True),
    Stage("CountMatches", count_bucket, find_stock_phrases, frees=(_HITS,)),
    Stage("JudgeMatches", judge_piece, refuse_published_leaks),
]


def _summary(export: Mapping[str, Any], shown: Callable[[str], str]) -> Iterator[tuple[str, str]]:
    if not (found := export.get("decontamination")):
        return
    parts = {
        "short": "with a short question, found beside its answer or as a whole message",
        "wordless": "with no words",
        "partly_common": "with common phrases that did not count",
    }
    head = f"against {plural(found['items'], 'item')}, by runs of {plural(found['ngram'], 'word')}"
    yield "checked", "; ".join([head, *(f"{found[key]:,} {name}" for key, name in parts.items() if found.get(key))])


def _warnings(export: Mapping[str, Any]) -> Iterator[str]:
    if (found := export.get("decontamination", {})).get("wordless"):
        yield (
            f"Warning: --decontaminate found no word to look for in {found['wordless']:,} of "
            f"{plural(found['items'], 'item')}. The first is {found['first_wordless']}."
        )


SELECTOR: Selector = Selector(
    REASON,
    lambda options: bool(options.decontaminate),
    drops=_drops,
    stages=[each._replace(tasks=ExportPlan.all_tasks) for each in _STAGES],
    prepare=read_items,
    findings=_findings,
    summary=_summary,
    warnings=_warnings,
    facts=[_SUSPECTS.name],
    scratch=_scratch,
    appends=True,
)
