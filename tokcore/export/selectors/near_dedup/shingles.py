"""What is compared of a document: the 5-grams of its words, in one part or in several."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa

from tokcore.core.columns import IDS, LENGTH, TARGET, TRAINED, TYPE_IDS
from tokcore.core.ragged import Ragged, join_rows, marks_before, offsets_of
from tokcore.export.documents import ids_of
from tokcore.export.sources import Shape
from tokcore.export.words.lexicon import Lexicon, distinct, hashes_of_rows, runs_in

_WORDS = 5
_QUESTION_TOKENS, _TURN_TOKENS = 32, 16
_FEWEST_MARKERS = 3  # A plain document has at most a BOS and an EOS.
HASH_BITS, _PART_BITS = 44, 2


class Shingler(msgspec.Struct, frozen=True):
    """Records that share a long system prompt or context differ in a small part, so each part must be similar."""

    lexicon: Lexicon
    shape: Shape
    has_masks: bool  # Of their own. Those that --labels adds tell nothing.
    has_bare_turns: bool  # Whether some conversations have no mask to show their answers.

    @property
    def columns(self) -> list[str]:
        parting = (TYPE_IDS, TARGET, *[TRAINED] * self.has_masks)
        return [IDS, *(name for name in self.shape.columns if name in parting)]

    def parts_of(self, documents: pa.RecordBatch) -> list[Ragged]:
        """For each part, the hashes of each document's 5-grams. No row is empty."""
        parts = list(self._ids_by_part(documents))
        shingles = [runs_in(self.lexicon.words_of(ids, with_signs=True).hashes, _WORDS) for ids in parts]
        # Too few words cannot show that two documents are alike. Such a one is like only those with the same ids.
        is_short = np.any(
            [(ids.lengths > 0) & (s.lengths == 0) for ids, s in zip(parts, shingles, strict=True)], axis=0
        )
        if all(each.lengths.all() for each in shingles):
            return shingles
        whole = np.where(is_short, hashes_of_rows(*parts), 0)
        kept = [each.head(each.lengths * ~is_short) for each in shingles]
        return [join_rows([each, Ragged(whole[each.lengths == 0], offsets_of(each.lengths == 0))]) for each in kept]

    def _ids_by_part(self, documents: pa.RecordBatch) -> Iterator[Ragged]:
        lengths = documents[LENGTH].to_numpy().astype(np.int64)
        ids, names = ids_of(documents, self.shape).head(lengths), documents.schema.names
        if TYPE_IDS in names:
            is_second = Ragged.from_arrow(documents[TYPE_IDS]).head(lengths).values > 0
            is_second = is_second if is_second.any() else _after_first(ids, self.shape.eos_id)  # RoBERTa has no types.
            yield from (_only(ids, ~is_second), _only(ids, is_second))
        else:
            yield ids
        if TRAINED in names and self.has_masks:
            is_answer = Ragged.from_arrow(documents[TRAINED]).head(lengths).values > 0
            yield from (_only(ids, is_answer), _only(ids, _leading_to(ids, is_answer, _QUESTION_TOKENS)))
        if self.has_bare_turns:
            is_end = self.lexicon.is_marker[ids.values] & np.repeat(have_turns(ids, self.lexicon), ids.lengths)
            yield _only(ids, _leading_to(ids, is_end, _TURN_TOKENS))
        if TARGET in names:
            target = Ragged.from_arrow(documents[TARGET])
            yield _only(target, target.values >= 0)


def _only(ids: Ragged, wanted: np.ndarray) -> Ragged:
    return Ragged(ids.values[wanted], marks_before(wanted, ids.offsets))


def _after_first(ids: Ragged, token: int | None) -> np.ndarray:
    seen = offsets_of(ids.values == token)
    return seen[:-1] > np.repeat(seen[ids.offsets[:-1]], ids.lengths)


def have_turns(ids: Ragged, lexicon: Lexicon) -> np.ndarray:
    return ids.sums(lexicon.is_marker[ids.values]) >= _FEWEST_MARKERS


def _leading_to(ids: Ragged, is_marked: np.ndarray, count: int) -> np.ndarray:
    """The last `count` tokens before each marked stretch."""
    marked, places = offsets_of(is_marked), np.arange(len(is_marked))
    reach = np.minimum(places + count + 1, np.repeat(ids.offsets[1:], ids.lengths))
    return ~is_marked & (marked[reach] > marked[places])


def sets_of(parts: Sequence[Ragged]) -> Ragged:
    """Each document's distinct shingles in order, with the number of its part above each hash."""
    row_shift, tagged = HASH_BITS + _PART_BITS, []
    for number, part in enumerate(parts):
        tags = np.arange(len(part), dtype=np.uint64) << row_shift | number << HASH_BITS
        tagged.append(np.repeat(tags, part.lengths) | part.values >> (64 - HASH_BITS))
    found = distinct(np.concatenate(tagged))  # With the rows' numbers on top, one sort does for all of them.
    offsets = np.searchsorted(found, np.arange(len(parts[0]) + 1, dtype=np.uint64) << row_shift)
    return Ragged(found & ((1 << row_shift) - 1), offsets)
