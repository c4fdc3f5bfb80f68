"""Runs thread-level kernels on NumPy, a cluster at a time in lockstep, since JAX cannot interpret `inline_mgpu`.

It checks indexing and arithmetic, and that no access leaves its array. Races show only on the GPU.
"""

import jax
import jax.numpy as jnp
import numpy as np


def _bytes(array):
    return np.array(array).reshape(-1).view(np.uint8)


def _halves(word):
    word = np.asarray(word, np.int32)
    return (word << 16).view(np.float32), (word & -0x10000).view(np.float32)


class SimulatedThreads:
    def __init__(self, shape, cluster):
        index = np.arange(shape.splits * shape.warps * 32, dtype=np.int32)
        self.rank, self.thread = np.divmod(index, shape.warps * 32)
        self.cluster, self.zero = np.int32(cluster), index * 0
        self.shared = np.full((shape.splits, shape.shared_bytes), 0xFF, np.uint8)  # NaN until written

    def _places(self, index, size, limit, where=True):
        places = ((self.zero + index).astype(np.int64) * size)[self.zero + where > 0]
        assert ((places >= 0) & (places + size <= limit)).all(), "out of bounds"
        return places[:, None] + np.arange(size)

    def _words(self, raw):
        return list(raw.view(np.uint16 if raw.shape[1] == 2 else np.int32).astype(np.int32).T)

    def _raw(self, words, size, where):
        return (
            np.stack([self.zero + word for word in words], 1)
            .astype(np.int32)
            .view(np.uint8)[self.zero + where > 0, :size]
        )

    def load(self, array, index, size, offset=0):
        return self._words(array[self._places(index + offset, size, array.size)])

    def store(self, array, index, size, words, where=True):
        array[self._places(index, size, array.size, where)] = self._raw(words, size, where)

    def load_shared(self, index, size, offset=0, rank=None):
        ranks = self.rank if rank is None else self.zero + rank
        return self._words(self.shared[ranks[:, None], self._places(index + offset, size, self.shared.shape[1])])

    def store_shared(self, index, size, words, where=True):
        places = self._places(index, size, self.shared.shape[1], where)
        self.shared[self.rank[self.zero + where > 0, None], places] = self._raw(words, size, where)

    def prefetch(self, array, index, size, count, where):
        self._places(index + count - 1, size, array.size, where)

    def fence_for_tensor_cores(self):
        pass

    def sync(self, cluster=False):
        pass

    def loop(self, turns, body, state=()):
        state = jax.tree.map(lambda leaf: self._floats(leaf) if isinstance(leaf, float) else leaf, state)
        for turn in range(np.unique(turns).item()):
            state = body(turn, state)
        return state

    def when(self, condition, body):
        if np.unique(condition).item():
            body()

    def _floats(self, value):
        return np.broadcast_to(value, self.zero.shape).astype(np.float32)

    def select(self, condition, yes, no):
        chosen = np.where(condition, yes, no)
        return chosen.astype(np.float32 if chosen.dtype.kind == "f" else np.int32)

    minimum, maximum, exp2 = staticmethod(np.minimum), staticmethod(np.maximum), staticmethod(np.exp2)
    to_float = _floats

    def as_float(self, word):
        return (self.zero + word).view(np.float32)

    def as_word(self, value):
        return self._floats(value).view(np.int32)

    def from_float16(self, word):
        return word.astype(np.uint16).view(np.float16).astype(np.float32)

    def swap(self, value, lanes):
        return value[np.arange(value.size) ^ lanes]

    def mma(self, a, b, c):
        def pairs(word):  # [warp, line, 8 columns]
            return np.stack(_halves(self.zero + word), -1).reshape(-1, 8, 8)

        left = np.block([[pairs(a[0]), pairs(a[2])], [pairs(a[1]), pairs(a[3])]])
        product = left @ np.concatenate([pairs(word) for word in b], -1).transpose(0, 2, 1)
        return [c[i] + product[:, i // 2 * 8 : i // 2 * 8 + 8, i % 2 :: 2].ravel() for i in range(4)]

    def wgmma(self, a, start, offsets, c):
        assert (np.ptp((self.zero + start).reshape(-1, 128), axis=1) == 0).all(), "four warps share one matrix"
        for fragment, offset in zip(a, offsets, strict=True):
            words = (start + offset) * 4 + self.thread % 32
            halves = [self.load_shared(words, 4, 32 * group)[0] for group in range(2 * len(c))]
            c = [self.mma(fragment, halves[group :: len(c)], sums) for group, sums in enumerate(c)]
        return c

    def reciprocal(self, value):
        return 1 / value

    def rsqrt(self, value):
        return value**-0.5

    def pair(self, low, high):
        return np.stack([self._floats(low), self._floats(high)], 1).astype(jnp.bfloat16).view(np.int32)[:, 0]

    def _pairwise(self, function, *words):
        return self.pair(*map(function, *map(_halves, words)))

    def pair_sub(self, a, b):
        return self._pairwise(np.subtract, a, b)

    def pair_mul(self, a, b):
        return self._pairwise(np.multiply, a, b)

    def pair_fma(self, a, b, c):
        return self._pairwise(lambda x, y, z: x * y + z, a, b, c)

    def low_halves(self, a, b):
        return a & 0xFFFF | b << 16

    def high_halves(self, a, b):
        return a >> 16 & 0xFFFF | b & -0x10000

    def mask_xor(self, a, b, c):
        return a & b ^ c


def launch(name, body, shape, inputs, out_type, updated=None):
    def run(inputs, updated):
        read, changed = jax.tree.map(_bytes, (inputs, updated))
        outputs = jax.tree.map(lambda out: _bytes(np.full(out.shape, np.nan, out.dtype)), out_type)
        with np.errstate(over="ignore"):
            for cluster in range(shape.clusters):
                body(SimulatedThreads(shape, cluster), read, outputs, changed)
        return jax.tree.map(lambda raw, like: raw.view(like.dtype).reshape(like.shape), (outputs, changed), types)

    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (out_type, updated))
    return jax.pure_callback(lambda *args: run(*jax.tree.map(np.asarray, args)), types, inputs, updated)
