"""Random streams in a world record: numpy's legacy `RandomState` for the game, SplitMix64 for the variants."""

from typing import Any

import numpy as np
from numpy import int32, uint32, uint64

from crafter_engine.jit import jit

WORDS = 624  # MT19937's state size
LAG = 397  # MT19937's middle offset
STREAM = np.dtype([("key", np.uint32, WORDS), ("position", np.int64)], align=True)
Stream = Any  # a STREAM record


@jit
def seed_stream(stream: Stream, value: int) -> None:
    for i in range(WORDS):
        stream.key[i] = value
        value = (1812433253 * (value ^ (value >> 30)) + i + 1) & 0xFFFFFFFF
    stream.position = WORDS


@jit
def twist_word(word: uint32, next_key: uint32, lagged: uint32) -> uint32:
    joined = uint32((word & 0x80000000) | (next_key & 0x7FFFFFFF))
    return uint32(lagged ^ (joined >> 1) ^ (0x9908B0DF if joined & 1 else 0))


@jit
def refill_key(stream: Stream) -> None:
    key = stream.key
    for i in range(WORDS - LAG):  # two loops instead of a modulo, so that both vectorise
        key[i] = twist_word(key[i], key[i + 1], key[i + LAG])
    for i in range(WORDS - LAG, WORDS - 1):
        key[i] = twist_word(key[i], key[i + 1], key[i + LAG - WORDS])
    key[WORDS - 1] = twist_word(key[WORDS - 1], key[0], key[LAG - 1])
    stream.position = 0


@jit
def temper_word(word: uint32) -> uint32:
    word = uint32(word ^ (word >> 11))
    word = uint32(word ^ ((word << 7) & 0x9D2C5680))
    word = uint32(word ^ ((word << 15) & 0xEFC60000))
    return uint32(word ^ (word >> 18))


@jit
def next_word(stream: Stream) -> uint32:
    if stream.position == WORDS:
        refill_key(stream)
    stream.position += 1
    return temper_word(stream.key[stream.position - 1])


@jit
def fill_words(stream: Stream, words: np.ndarray) -> None:
    """Vectorized equivalent of calling `next_word` for each element of `words`."""
    while len(words):
        if stream.position == WORDS:
            refill_key(stream)
        key = stream.key[stream.position :]
        count = min(len(key), len(words))
        for i in range(count):
            words[i] = temper_word(key[i])
        stream.position += count
        words = words[count:]


@jit
def to_uniform(first: uint32, second: uint32) -> float:
    """Convert 53 bits of two words to a float in [0, 1)."""
    return (float(int32(first >> 5)) * 2.0**26 + float(int32(second >> 6))) * 2.0**-53


@jit
def uniform(stream: Stream) -> float:
    return to_uniform(next_word(stream), next_word(stream))


@jit
def randint(stream: Stream, count: int) -> int:
    """Return an integer in [0, count) by masked rejection sampling, as numpy does. `count` = 1 draws nothing."""
    mask = 0
    while mask < count - 1:
        mask = 2 * mask + 1
    while mask:
        value = np.int64(next_word(stream)) & mask
        if value < count:
            return int(value)
    return 0


@jit
def sample_variant(world: Any) -> int:
    """Return a variant index from 0 to 3, drawn from a stream that the game rules never read."""
    world.variant_stream += uint64(0x9E3779B97F4A7C15)
    bits = world.variant_stream
    bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    draw = ((bits ^ (bits >> uint64(31))) >> uint64(11)) * 2.0**-53
    variant = 0
    for bound in world.settings.variant_bounds:
        variant += draw >= bound
    return variant
