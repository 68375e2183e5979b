import json
import pickle
import shutil
from pathlib import Path

import pytest
import sentencepiece

from tests.support import VECTORS, ids_in, manifest_of, model, vectors, write, write_jsonl
from tokcore import TokcoreError, load_tokenizer
from tokcore.encoders.spm import ReformerTokenizer

BPE = VECTORS / "sentencepiece/bpe320.model"
both = pytest.mark.parametrize("name", ["t5_small", "bpe320"])


def path_of(name):
    return BPE if name == "bpe320" else model("google-t5/t5-small") / "spiece.model"


def same(got, expected, case):
    return sorted(got) == sorted(expected) if case.get("tie") else got == expected


@both
def test_vectors(name):
    tokenizer, encoder = ReformerTokenizer(path_of(name)), load_tokenizer(path_of(name))
    for case in vectors(f"sentencepiece/{name}.jsonl"):
        text, ids = case["text"], case.get("ids_sentencepiece", case["ids"])
        assert same(tokenizer.encode(text), ids, case)
        assert (
            encoder.encode(text) == tokenizer.encode(text) == tokenizer.convert_tokens_to_ids(tokenizer.tokenize(text))
        )
        assert tokenizer.decode(ids) == encoder.decode(ids) == case.get("decoded_sentencepiece", case["decoded"])
        assert "ids_sentencepiece" in case or same(tokenizer.tokenize(text), case["pieces"], case)


def test_parsing_gives_the_ids_of_transformers():
    cases = [case for case in vectors("sentencepiece/t5_small.jsonl") if "<" in case["text"] and not case.get("tie")]
    texts, ids = [case["text"] for case in cases], [case["ids"] for case in cases]
    assert load_tokenizer(path_of("t5_small"), parse_special_tokens=True).encode_batch(texts).to_pylist() == ids
    assert list(map(ReformerTokenizer(path_of("t5_small"), parse_special_tokens=True).encode, texts)) == ids


@both
def test_sampling_varies_the_pieces_and_not_the_text(name):
    tokenizer, text = ReformerTokenizer(path_of(name)), "the world rose again while wages stayed flat"
    samples = {tuple(tokenizer.encode(text, sample=True)) for _ in range(50)}
    assert len(samples) > 1
    assert {tokenizer.decode(ids) for ids in samples} == {text}
    assert tokenizer.convert_tokens_to_string(tokenizer.tokenize(text, sample=True)) == text


def test_a_pickle_and_a_saved_copy_need_no_original(tmp_path):
    original = Path(shutil.copy(BPE, tmp_path))
    pickled = pickle.dumps(ReformerTokenizer(original))
    original.unlink()
    assert pickle.loads(pickled).encode("end . ") == [234, 155, 52]
    assert pickle.loads(pickled).save_vocabulary(tmp_path) == (str(tmp_path / "spiece.model"),)
    assert (tmp_path / "spiece.model").read_bytes() == BPE.read_bytes()


def test_a_token_that_the_model_lacks_is_never_the_unknown_id():
    tokenizer = ReformerTokenizer(BPE, additional_special_tokens=["<new>", "<s>"], parse_special_tokens=True)
    assert (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.vocab_size, len(tokenizer)) == (None, 2, 320, 321)
    assert tokenizer.encode("end<new><s>") == [234, 155, 320, 1]
    assert tokenizer.decode([234, 155, 320]) == "end <new>"
    with pytest.raises(ValueError, match="<pad>"):
        tokenizer.convert_tokens_to_ids("<pad>")
    with pytest.raises(TokcoreError, match="--pad-token"):
        load_tokenizer(BPE, pad=True, max_length=4)
    with pytest.raises(TokcoreError, match="not a token"):
        load_tokenizer(BPE, eos_token="<end>")


@pytest.mark.parametrize("number", [-1, 320])
def test_decode_checks_its_ids(number):
    for tokenizer in (ReformerTokenizer(BPE), load_tokenizer(BPE)):
        with pytest.raises(ValueError, match="outside the vocabulary"):
            tokenizer.decode([5, number])


def test_a_model_that_is_cut_anywhere_is_refused(tmp_path):
    data = BPE.read_bytes()
    for size in [*range(300), len(data) // 2, len(data) - 1]:
        with pytest.raises(TokcoreError, match=r"cut\.model is cut short"):
            ReformerTokenizer(write(tmp_path / "cut.model", data[:size]))


@both
def test_through_the_pipeline(cli, name):
    texts = [case["text"] * 30 for case in vectors(f"sentencepiece/{name}.jsonl") if case["text"].strip()]
    cli("run", "--input", write_jsonl("a.jsonl", texts), "--output", "out", "--tokenizer", path_of(name), "--eos")
    library = sentencepiece.SentencePieceProcessor(model_file=str(path_of(name)))
    assert ids_in("out") == library.encode(texts, add_eos=True)
    assert manifest_of("out")["tokenizer"]["spec"]["engine_version"] == sentencepiece.__version__
    assert load_tokenizer(path_of(name)).decode(ids_in("out")[0]).endswith("</s>")


def test_a_model_file_whose_model_numbers_its_pieces_otherwise_is_refused(tmp_path):
    path = shutil.copy(BPE, tmp_path)
    library = sentencepiece.SentencePieceProcessor(path)
    vocab = [[library.id_to_piece(number), 0.0] for number in range(len(library))]
    write(tmp_path / "tokenizer.json", json.dumps({"model": {"vocab": vocab}}))
    assert load_tokenizer(path).encode("the fox") == library.encode("the fox")
    write(tmp_path / "tokenizer.json", json.dumps({"model": {"vocab": [["<first>", 0.0], *vocab]}}))
    with pytest.raises(TokcoreError, match="Give the folder"):
        load_tokenizer(path)
