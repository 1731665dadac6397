"""The order of the samples in one epoch."""

from __future__ import annotations

import hashlib

_ROUNDS = 6


class ComputedOrder:
    """A permutation of `range(size)` that takes no memory: a Feistel network over the bits of a position.

    The network permutes a power of two. A result past `size` goes through it again until it is in range, which
    keeps it a permutation (Black and Rogaway, "Ciphers with Arbitrary Finite Domains", 2002).
    """

    def __init__(self, size: int, seed: int, epoch: int) -> None:
        self._size = size
        self._half_bits = max(-(-(size - 1).bit_length() // 2), 2)
        self._key = f"{seed} {epoch}"

    def __getitem__(self, position: int) -> int:
        mask = (1 << self._half_bits) - 1
        while True:
            left, right = position >> self._half_bits, position & mask
            for number in range(_ROUNDS):
                digest = hashlib.blake2b(f"{self._key} {number} {right}".encode(), digest_size=8).digest()
                left, right = right, left ^ (int.from_bytes(digest, "little") & mask)
            position = left << self._half_bits | right
            if position < self._size:
                return position
