"""A document as sets of shingles, the hashes of its runs of five words: their MinHash keys, and their similarity."""

import math
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa

from tokcore.core.columns import IDS, LENGTH, PART, TRAINED, TYPE_IDS
from tokcore.core.jit import kernel
from tokcore.core.ragged import Ragged, join_rows, offsets_of
from tokcore.core.schema import unpadded_tokens
from tokcore.export.documents import ids_of
from tokcore.export.keys import random_keys, salt_of
from tokcore.export.options import ExportOptions
from tokcore.export.shape import Shape
from tokcore.export.sources import SourceDataset
from tokcore.export.words import Lexicon, distinct, engine_of, hashes_of_rows, runs_in

_WORDS = 5  # In a shingle.
_QUESTION_TOKENS, _TURN_TOKENS = 32, 16  # The tokens before an answer, and before a turn's end, that form a part.
_TURN_BYTES = 4 * _TURN_TOKENS  # The same in a dataset without tokens.
_FEWEST_MARKERS = 3  # The special tokens that show a conversation. A plain document has at most a BOS and an EOS.
_HASH_BITS, _PART_BITS = 44, 2
_PART_SHIFT = np.uint64(_HASH_BITS)

BANDS, _MOST_HASHES_A_BAND = 16, 16
_BAND_ODDS = 1 / 6  # The least chance that a band agrees at the threshold. One of the 16 then does 19 times in 20.


class Shingler(msgspec.Struct, frozen=True):
    """Cuts documents into parts, and each part into shingles.

    Records that share a long system prompt or context differ only in a small part, so each part must be similar.
    Its bytes count in an export's fingerprint.
    """

    lexicon: Lexicon
    shape: Shape
    has_masks: bool  # Whether the sources have loss masks of their own. Those that --labels adds show no answers.
    has_bare_turns: bool  # Whether some conversations have no mask to show their answers.

    @property
    def columns(self) -> list[str]:
        parting = [name for name in self.shape.schema.token_columns if name != TRAINED or self.has_masks]
        parting += self._parts_of_text
        return [IDS, *(name for name in self.shape.columns if name in parting)]

    @property
    def _parts_of_text(self) -> tuple[str, ...]:
        return () if self.shape.schema.sequences else self.shape.schema.parts

    def parts_of(self, documents: pa.RecordBatch) -> list[Ragged]:
        """For each part, the hashes of each document's 5-grams. No row is empty."""
        parts = list(self._ids_by_part(documents))
        shingles = [runs_in(self.lexicon.words_of(ids, with_signs=True).hashes, _WORDS) for ids in parts]
        if all(each.lengths.all() for each in shingles):
            return shingles
        # A part of under five words has no shingle. Its document then matches only those with the very same ids.
        is_short = np.any(
            [(ids.lengths > 0) & (s.lengths == 0) for ids, s in zip(parts, shingles, strict=True)], axis=0
        )
        whole = np.where(is_short, hashes_of_rows(*parts), 0)
        kept = [each.head(each.lengths * ~is_short) for each in shingles]
        return [join_rows([each, Ragged(whole[each.lengths == 0], offsets_of(each.lengths == 0))]) for each in kept]

    def _ids_by_part(self, documents: pa.RecordBatch) -> Iterator[Ragged]:
        lengths = documents[LENGTH].to_numpy().astype(np.int64)
        ids, names = ids_of(documents, self.shape).head(lengths), documents.schema.names
        if TYPE_IDS in names:
            is_second = Ragged.from_arrow(documents[TYPE_IDS]).head(lengths).values > 0
            is_second = is_second if is_second.any() else _after_first(ids, self.shape.eos_id)  # RoBERTa has no types.
            yield from (ids.where(~is_second), ids.where(is_second))
        elif self._parts_of_text:
            yield from (Ragged.from_bytes(self.shape.schema.content_of(documents, [n])) for n in self._parts_of_text)
        else:
            yield ids
        if TRAINED in names and self.has_masks:
            is_answer = Ragged.from_arrow(documents[TRAINED]).head(lengths).values > 0
            # Each side is a part, so that a pair does not repeat the one with the opposite verdict.
            sides = Ragged.from_arrow(documents[PART]).values if PART in names else is_answer
            yield from (ids.where(sides == number) for number in range(1, max(len(self.shape.schema.parts), 2)))
            yield ids.where(_leading_to(ids, is_answer, _QUESTION_TOKENS))
        if self.has_bare_turns:
            is_end = self.lexicon.is_marker[ids.values] & np.repeat(_have_turns(ids, self.lexicon), ids.lengths)
            yield ids.where(_leading_to(ids, is_end, _TURN_TOKENS if self.shape.schema.sequences else _TURN_BYTES))
        for sequence in self.shape.schema.further:
            yield unpadded_tokens(documents, sequence)


def _after_first(ids: Ragged, token: int | None) -> np.ndarray:
    """Marks what follows the first `token` of each row."""
    seen = offsets_of(ids.values == token)
    return seen[:-1] > np.repeat(seen[ids.offsets[:-1]], ids.lengths)


def _have_turns(ids: Ragged, lexicon: Lexicon) -> np.ndarray:
    return ids.sums(lexicon.is_marker[ids.values]) >= _FEWEST_MARKERS


def _leading_to(ids: Ragged, is_marked: np.ndarray, count: int) -> np.ndarray:
    """The last `count` tokens before each marked stretch."""
    marked, places = offsets_of(is_marked), np.arange(len(is_marked))
    reach = np.minimum(places + count + 1, np.repeat(ids.offsets[1:], ids.lengths))
    return ~is_marked & (marked[reach] > marked[places])


def sets_of(parts: Sequence[Ragged]) -> Ragged:
    """Each document's distinct shingles in order, with the number of its part above each hash."""
    row_shift, tagged = _HASH_BITS + _PART_BITS, []
    for number, part in enumerate(parts):
        tags = np.arange(len(part), dtype=np.uint64) << row_shift | number << _HASH_BITS
        tagged.append(np.repeat(tags, part.lengths) | part.values >> (64 - _HASH_BITS))
    found = distinct(np.concatenate(tagged))  # With the rows' numbers on top, one sort does for all of them.
    offsets = np.searchsorted(found, np.arange(len(parts[0]) + 1, dtype=np.uint64) << row_shift)
    return Ragged(found & ((1 << row_shift) - 1), offsets)


@kernel
def _min_hashes(shingles: np.ndarray, offsets: np.ndarray, factors: np.ndarray, least: np.ndarray) -> None:
    """Lowers `least[row, i]` to the row's least shingle in the order that the odd number `factors[i]` gives them."""
    for row in range(len(offsets) - 1):
        own = least[row]
        for at in range(offsets[row], offsets[row + 1]):
            shingle = np.uint32(shingles[at])
            for i in range(len(factors)):  # In 32 bits, so that the processor does eight or more at once.
                own[i] = min(own[i], np.uint32(shingle * factors[i]))


@kernel
def fill_similarities(
    some: np.ndarray, spans: np.ndarray, others: np.ndarray, other_spans: np.ndarray, found: np.ndarray
) -> None:
    """For each pair of spans of sorted sets, the Jaccard similarity of the part in which they are least alike."""
    for pair in range(len(found)):
        a, a_end, b, b_end = spans[pair, 0], spans[pair, 1], other_spans[pair, 0], other_spans[pair, 1]
        least = 1.0
        while a < a_end and b < b_end:
            next_part = ((some[a] >> _PART_SHIFT) + np.uint64(1)) << _PART_SHIFT
            shared, start = 0, a + b
            while a < a_end and b < b_end and some[a] < next_part and others[b] < next_part:
                mine, theirs = some[a], others[b]
                shared += mine == theirs
                a += mine <= theirs
                b += theirs <= mine
            while a < a_end and some[a] < next_part:
                a += 1
            while b < b_end and others[b] < next_part:
                b += 1
            least = min(least, shared / (a + b - start - shared))
        found[pair] = least


def band_keys(parts: Sequence[Ragged], threshold: float) -> np.ndarray:
    """A row for each document, with a key for each band. The parts share a band's hashes."""
    hashes = _MOST_HASHES_A_BAND
    if threshold < 1:
        hashes = min(hashes, int(math.log(_BAND_ODDS) / math.log(threshold)))
    hashes = max(1, -(-hashes // len(parts)))
    factors = (random_keys(np.arange(BANDS * hashes), salt_of("MinHash")) | 1).astype(np.uint32)
    keys = np.tile(np.arange(BANDS, dtype=np.uint64), (len(parts[0]), 1))
    for number, part in enumerate(parts):
        least = np.full((len(part), len(factors)), 2**32 - 1, np.uint32)
        _min_hashes(part.values, part.offsets, factors, least)
        weights = random_keys(np.arange(hashes), salt_of("band", number))
        keys += np.einsum("dbh,h->db", least.reshape(len(part), BANDS, hashes), weights)
    return random_keys(keys, 0)


def shingler_for(sources: Sequence[SourceDataset], options: ExportOptions, shape: Shape) -> Shingler:
    lexicon = Lexicon.of(engine_of(sources, "--near-dedup"))
    has_masks = any(each.has_loss_mask for each in sources)
    return Shingler(lexicon, shape, has_masks, any(_has_bare_turns(each, lexicon) for each in sources))


def _has_bare_turns(source: SourceDataset, lexicon: Lexicon) -> bool:
    """Whether a source has conversations that were rendered beforehand and read as text, or that train every token."""
    if not source.schema.sequences:
        return source.schema.text is None and not source.manifest.settings.word_label_field  # It has messages.
    if source.has_pairs or source.schema.further:
        return False
    if source.has_loss_mask and source.manifest.settings.train_on != "all":
        return False
    return bool(_have_turns(source.first_ids, lexicon).any())
