import bz2
import gzip
import lzma
import tracemalloc

import pytest
import zstandard

from tests.support import sentences, write
from tests.tokcore.sources.helpers import read, refusal


def long_zstd(data):
    """As `zstd --long=31` writes from a pipe: with no size, the frame asks for the whole window."""
    how = zstandard.ZstdCompressionParameters(window_log=31, hash_log=10, chain_log=10, write_checksum=True)
    stream = zstandard.ZstdCompressor(compression_params=how).compressobj()
    return stream.compress(data) + stream.flush()


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zst": zstandard.ZstdCompressor(write_checksum=True).compress,
    "long.zst": long_zstd,
}
TEXTS = sentences(3000)
DATA = "\n".join(TEXTS).encode()
each_packer = pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)


@each_packer
@pytest.mark.parametrize("block_bytes", [1000, 1 << 20])
def test_joined_members_under_a_plain_name(tmp_path, pack, block_bytes):
    path = write(tmp_path / "a.txt", pack(DATA[:70_001]) + pack(b"") + pack(DATA[70_001:]))
    assert read(path, [100, 5000], block_bytes).texts == TEXTS


def test_a_long_window_in_a_later_frame(tmp_path):
    content = b"\x50\x2a\x4d\x18\x01\0\0\0x" + PACKERS["zst"](DATA[:90_000]) + long_zstd(DATA[90_000:])
    assert zstandard.get_frame_parameters(long_zstd(DATA)).window_size == 1 << 31
    assert read(write(tmp_path / "a.zst", content), block_bytes=1000).texts == TEXTS


@pytest.mark.parametrize("content", [DATA, gzip.compress(DATA) + bytes(512)], ids=["plain", "padded"])
def test_a_gz_name(tmp_path, content):
    assert read(write(tmp_path / "a.txt.gz", content)).texts == TEXTS


@each_packer
def test_every_truncation_fails(tmp_path, pack):
    first, second = pack(DATA[:60]), pack(DATA[60:120])
    for end in [*range(10, len(first)), *range(len(first) + 1, len(first + second))]:
        assert "truncated or damaged" in refusal(write(tmp_path / "a", (first + second)[:end])), end


@each_packer
@pytest.mark.parametrize("where", ["middle", "checksum", "second header"])
def test_damage_fails(tmp_path, pack, where):
    content = bytearray(pack(DATA) * 2)
    content[{"middle": len(content) // 4, "checksum": -3, "second header": len(content) // 2}[where]] ^= 0x55
    assert "truncated or damaged" in refusal(write(tmp_path / "a.txt", bytes(content)))


@pytest.mark.parametrize(
    ("name", "head", "filler", "tail", "options"),
    [
        ("a.txt", b"a\n", b"x", b"\nb\n", {}),
        ("a.txt", b"a\n\n", b"x" * 99 + b"\n", b"\nb\n", {"records": "paragraph"}),
        ("a.jsonl", b'{"text":"a"}\n', b"[", b'\n{"text":"b"}', {}),
        ("a.json", b'[{"text":"a"},\n"', b"x", b'",{"text":"b"}]', {}),
        ("a.csv", b'text\na\n"', b"x" * 99 + b"\n", b'"\nb', {}),
    ],
)
def test_an_endless_record_is_not_held(tmp_path, name, head, filler, tail, options):
    megabyte = gzip.compress(filler * (1_000_000 // len(filler)))
    path = write(tmp_path / f"{name}.gz", gzip.compress(head) + megabyte * 24 + gzip.compress(tail))
    read(write(tmp_path / name, head + tail), **options)  # Lazy imports are not to be counted.
    tracemalloc.start()
    try:
        found = read(path, block_bytes=1 << 16, max_record_bytes=100_000, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (found.texts, [reason for _, reason in found.faults]) == (["a", "b"], ["too_large"])
    assert peak < 8_000_000
