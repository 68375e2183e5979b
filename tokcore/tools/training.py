"""`tokcore train-tokenizer`: makes a tokenizer's folder from the table of words that `vocab.py` counts.

BPE works on bytes, and Unigram falls back on them. Neither normalizes, so any text decodes as it was.
"""

import hashlib
import io
import re
from collections.abc import Iterable
from functools import cache, partial

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.errors import InputError, UsageError
from tokcore.core.ragged import Ragged
from tokcore.encoders import hf_json
from tokcore.encoders.hf_json import BYTE_CHARS, Json
from tokcore.encoders.kernels import plan_for
from tokcore.encoders.kernels.bpe import ByteLevelBpe
from tokcore.encoders.kernels.rows import to_arrow
from tokcore.encoders.kernels.tally import distinct, tally
from tokcore.tools.merges import learn_merges
from tokcore.tools.options import TrainRequest
from tokcore.tools.vocab import SHARES, Summary, WordCounts, gathered, table_of

_DEFINITION, _CONFIG = "tokenizer.json", "tokenizer_config.json"
_MARK = {"trained_by": "tokcore"}
_ALPHABET = sorted(BYTE_CHARS.values())  # In the order of their ids.
_LONGEST_WORD = 4096  # In bytes.
_LOTS = np.frombuffer(hashlib.shake_128().digest(512), "<u2")  # A fixed random number for each byte.
# sentencepiece gives these characters a meaning of its own, so it gets characters for private use in their place.
_STAND_INS = {code: 0x10FF00 + number for number, code in enumerate([*range(ord(" ") + 1), *map(ord, "▁▅")])}
_HIDDEN = _STAND_INS | dict.fromkeys(_STAND_INS.values(), ord("\ufffd"))
_SHOWN = {stand_in: code for code, stand_in in _STAND_INS.items()}
_UNIGRAM_THREADS = 4  # The same on every machine, since the order in which scores are added depends on it.


def _pre_tokenizer(pattern: str) -> Json:
    return hf_json.splitter_for(hf_json.SPLIT_PATTERNS[pattern])


@cache
def _cutter(pattern: str) -> ByteLevelBpe:
    # With ignore_merges, the kernel cuts nowhere but where the pattern does.
    model = _bpe([], []) | {"ignore_merges": True}
    return ByteLevelBpe(plan_for({"model": model, "pre_tokenizer": _pre_tokenizer(pattern)}))


def count_words(pattern: str, texts: pa.Array) -> pa.Table:
    cutter = _cutter(pattern)
    text, edges, _ = cutter.cut(Ragged.from_bytes(texts))
    chunks, rows = distinct(text, edges[:-1], edges[1:], expected=len(edges) // 8)
    words = cutter.words_in(chunks)
    found, counts = tally(words.to_ragged(), np.repeat(np.bincount(rows), np.diff(words.firsts)))
    return table_of(to_arrow(found), counts)


def fitting(size: float, counts: pa.Table) -> pa.Table:
    """The commonest words, as far as they fit in `size` bytes with a gap after each.

    A hash decides between equally common ones. In the order of code points, whole scripts would be the first to go.
    """
    counts = counts.filter(pc.less_equal(pc.binary_length(counts["word"]), _LONGEST_WORD))
    words = Ragged.from_bytes(counts["word"].combine_chunks())
    drawn = counts.append_column("lot", [np.add.reduceat(_LOTS[words.values], words.offsets[:-1], dtype=np.uint16)])
    best = counts.take(pc.sort_indices(drawn, [("count", "descending"), ("lot", "ascending"), ("word", "ascending")]))
    return best[: int(np.searchsorted(np.cumsum(pc.binary_length(best["word"]).to_numpy() + 1), size, "right"))]


def fitting_share(request: TrainRequest, counts: pa.Table) -> pa.Table:
    """Shares are never quite even, so each may offer twice its part."""
    return fitting(2 * request.table_bytes / SHARES, counts)


def require_fit(request: TrainRequest) -> None:
    """Refuses what would otherwise fail only after the counting."""
    for token in request.all_special_tokens:
        if count_words(request.split_pattern, pa.array([token]))["count"].to_pylist() == [1]:
            raise _ordinary(token)
    _require_room(request, {})


def _ordinary(token: str) -> UsageError:
    return UsageError(f"Ordinary text could give the special token {token!r}. Spell it like <|this|>.")


def _require_room(request: TrainRequest, own: dict[str, bytes]) -> None:
    """`own` are the files about to be written, which a cluster's earlier attempt may have written already."""
    folder = request.path
    if storage.stat(folder):
        raise UsageError(f"--output {folder} is a file. Name a new or empty folder.")
    names = sorted(name for name in storage.list_files(folder) if not name.startswith("."))
    # Even a file that is not replaced, such as a model's config.json, could change how the tokenizer loads.
    foreign = [name for name in names if name not in (_DEFINITION, _CONFIG)]
    if names and (foreign or _CONFIG not in names or not _is_marked(f"{folder}/{_CONFIG}")):
        raise UsageError(f"{folder} holds {(foreign or names)[0]}, which tokcore did not write. Give another --output.")
    if not request.overwrite and any(storage.read_bytes(f"{folder}/{name}") != own.get(name) for name in names):
        raise UsageError(
            f"{folder} holds a tokenizer already, which datasets and models may depend on. "
            "Give another --output, or --overwrite to replace it."
        )


def _is_marked(path: str) -> bool:
    try:
        return _MARK.items() <= msgspec.json.decode(storage.read_bytes(path), type=dict).items()
    except msgspec.DecodeError:
        return False


def write_tokenizer(request: TrainRequest, shares: Iterable[WordCounts]) -> Summary:
    table, summary = gathered(shares, request.max_rejects, partial(fitting, request.table_bytes))
    special = request.all_special_tokens
    pa.default_memory_pool().release_unused()  # The counting is over, and the learning needs the room.
    model = (train_bpe if request.model == "bpe" else _train_unigram)(table, request.vocab_size, special)
    pieces = [piece for piece, _ in hf_json.numbered_pieces({"model": model})]
    if len(pieces) < request.vocab_size:
        cure = "more text" if summary.kept == summary.distinct else "more text and a larger --table-mib"
        raise InputError(
            f"The input has too few different words for {request.vocab_size:,} ids. "
            f"Give --vocab-size {len(pieces)} or less, or {cure}."
        )
    files = {_CONFIG: _config(request), _DEFINITION: _definition(request, model)}
    encoded = {name: msgspec.json.format(msgspec.json.encode(each)) + b"\n" for name, each in files.items()}
    _require_room(request, encoded)
    storage.remove(f"{request.path}/{_DEFINITION}")  # A crash must not leave the old one with the new configuration.
    for name, data in encoded.items():
        storage.write_file(f"{request.path}/{name}", data)
    return msgspec.structs.replace(summary, vocab_size=len(pieces))


def train_bpe(table: pa.Table, size: int, special: list[str]) -> Json:
    words = Ragged.from_bytes(table["word"].combine_chunks())
    id_of = np.array([_ALPHABET.index(BYTE_CHARS[byte]) for byte in range(256)], np.uint8)
    most = size - len(special) - len(_ALPHABET)
    tokens, merges = [*_ALPHABET], []
    pairs = learn_merges(Ragged(id_of[words.values], words.offsets), table["count"].to_numpy(), most)
    for left, right in pairs.tolist():
        merges.append([tokens[left], tokens[right]])
        tokens.append(tokens[left] + tokens[right])
    return _bpe(special, merges)


def _bpe(special: list[str], merges: list[list[str]]) -> Json:
    tokens = _after(special, [*_ALPHABET, *map("".join, merges)])
    return {"type": "BPE", "vocab": {token: number for number, token in enumerate(tokens)}, "merges": merges}


def _after(special: list[str], learnt: list[str]) -> list[str]:
    if both := set(special).intersection(learnt):
        raise _ordinary(min(both))
    return [*special, *learnt]


def _train_unigram(table: pa.Table, size: int, special: list[str]) -> Json:
    import sentencepiece

    rows = (row for batch in table.to_batches(1 << 16) for row in zip(*batch.to_pydict().values(), strict=True))
    written = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(f"{word.translate(_HIDDEN)}\t{count}" for word, count in rows),
            input_format="tsv",
            model_writer=written,
            vocab_size=size - len(special),
            hard_vocab_limit=False,
            unk_piece="<|unknown|>",  # Both libraries need one, though no text gives it.
            bos_id=-1,
            eos_id=-1,
            byte_fallback=True,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            split_by_unicode_script=False,
            split_by_number=False,
            max_sentence_length=4 * _LONGEST_WORD,
            num_threads=_UNIGRAM_THREADS,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        needed = re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error))
        cause = needed and f"Its common characters need --vocab-size {int(needed[1]) + len(special)} or more."
        raise InputError(f"sentencepiece cannot learn from this input. {cause or error}") from error
    model = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
    scores = {model.id_to_piece(number).translate(_SHOWN): model.get_score(number) for number in range(len(model))}
    vocab = [[piece, scores.get(piece, 0.0)] for piece in _after(special, list(scores))]
    return {"type": "Unigram", "unk_id": len(special), "vocab": vocab, "byte_fallback": True}


def _definition(request: TrainRequest, model: Json) -> Json:
    special, bos = request.all_special_tokens, request.bos_token
    framing = bos and hf_json.template("bos A", "bos A bos:1 B:1", lambda _: (bos, special.index(bos)))
    splitter, decoder = _pre_tokenizer(request.split_pattern), hf_json.byte_level(False)
    if request.model == "unigram":
        splitter = hf_json.split(hf_json.SPLIT_PATTERNS[request.split_pattern])
        decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
    added = [hf_json.added_token(token, number) for number, token in enumerate(special)]
    return hf_json.tokenizer(model, added, pre_tokenizer=splitter, post_processor=framing or None, decoder=decoder)


def _config(request: TrainRequest) -> Json:
    roles = {name: token for name in ("eos_token", "bos_token", "pad_token") if (token := getattr(request, name))}
    return {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **roles, **_MARK}
