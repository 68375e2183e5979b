"""Finds the strings and the depth of nesting in a stream of JSON, without parsing it."""

import numpy as np

MAX_DEPTH = 500
_PIECE_BYTES = 1 << 20


class Structure:
    def __init__(self) -> None:
        self.depth, self.in_string, self._escaped = 0, False, False

    def scan(self, chunk: bytes) -> tuple[np.ndarray, np.ndarray]:
        """For each byte of the next chunk: whether a string is open after it, and the depth after it."""
        plain = (b"_" + chunk[1:] if self._escaped else chunk).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        data = np.frombuffer(plain, np.uint8)
        in_string = np.logical_xor.accumulate(data == ord('"')) ^ self.in_string
        folded = np.where(in_string, 0, data | 0x20)  # Makes [ a {, and ] a }.
        steps = (folded == ord("{")).view(np.int8) - (folded == ord("}")).view(np.int8)
        depths = np.cumsum(steps, dtype=np.int64) + self.depth
        self.depth, self.in_string, self._escaped = int(depths[-1]), bool(in_string[-1]), plain.endswith(b"\\")
        return in_string, depths


def is_too_deep(line: bytes) -> bool:
    if len(line) <= MAX_DEPTH or line.count(b"[") + line.count(b"{") <= MAX_DEPTH:
        return False
    structure = Structure()
    pieces = (line[start : start + _PIECE_BYTES] for start in range(0, len(line), _PIECE_BYTES))
    return any(structure.scan(piece)[1].max() > MAX_DEPTH for piece in pieces)
