import json

import pyarrow as pa
import pytest

from tests.support import VECTORS
from tokcore import TokcoreError
from tokcore.core.columns import IDS, LENGTH, TokenSequence
from tokcore.core.schema import Schema
from tokcore.shards.folder import Folder, is_own_path, own_path, staged
from tokcore.shards.megatron import MegatronWriter


def write_shard(folder, documents, dtype):
    writer = MegatronWriter(Folder(str(folder)), Schema(sequences=(TokenSequence(IDS),)), dtype)
    for part in (documents[:1], documents[1:]):
        writer.write(pa.record_batch({IDS: pa.array(part, pa.list_(pa.int32())), LENGTH: [len(d) for d in part]}))
    return writer.finish("train", "name")


@pytest.mark.parametrize("dtype", ["int32", "uint16"])
def test_the_bytes_are_megatrons(tmp_path, dtype):
    shard = write_shard(tmp_path, json.loads((VECTORS / "megatron/documents.json").read_text()), dtype)
    assert (tmp_path / staged(shard.path)).read_bytes() == (VECTORS / f"megatron/{dtype}.bin").read_bytes()
    assert (tmp_path / staged(shard.index.path)).read_bytes() == (VECTORS / f"megatron/{dtype}.idx").read_bytes()


def test_an_id_that_does_not_fit_is_an_error(tmp_path):
    with pytest.raises(TokcoreError, match="65536 does not fit"):
        write_shard(tmp_path, [[65535], [65536]], "uint16")


def test_a_copy_under_another_name_or_folder_is_not_signed():
    path = own_path("train/a", "0123456789abcdef") + ".bin"
    assert is_own_path(path)
    assert not any(
        map(is_own_path, [path + ".bak", path.replace("train", "backup"), path.replace("/a", "/b"), f"x/{path}"])
    )
