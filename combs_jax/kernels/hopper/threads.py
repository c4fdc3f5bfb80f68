"""Pallas kernels written from one thread's point of view.

Decoding is bound by memory latency, and is fastest when each thread loads its own bytes straight into the registers
that a tensor core reads. Pallas' array layouts cannot say that, so these kernels build their body with `inline_mgpu`.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, scf

MULTIPROCESSORS = 132
LOG2_E = 1.4426950408889634


def _type(code: str) -> ir.Type:
    """By the letter that PTX constraints use: r, l and h are integers of 32, 64 and 16 bits; f is float32."""
    return ir.F32Type.get() if code == "f" else ir.IntegerType.get_signless({"r": 32, "l": 64, "h": 16}[code])


def _raw(value: Any) -> ir.Value:
    if isinstance(value, Value):
        return value.raw
    return arith.constant(_type("f" if isinstance(value, float) else "r"), value)


def _operator(on_ints: Any, on_floats: Any = None, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        if self.is_float and isinstance(other, int):
            other = float(other)
        operands = (_raw(other), self.raw) if swapped else (self.raw, _raw(other))
        return Value((on_floats if self.is_float else on_ints)(*operands))

    return apply


def _comparison(predicate: arith.CmpIPredicate) -> Callable[["Value", Any], "Value"]:
    return _operator(lambda a, b: arith.cmpi(predicate, a, b))


@dataclasses.dataclass(eq=False)
class Value:
    """A thread's register: an int32, a float32 or a truth value. Division and remainder take no negative numbers."""

    raw: ir.Value

    @property
    def is_float(self) -> bool:
        return isinstance(self.raw.type, ir.F32Type)

    __add__ = __radd__ = _operator(arith.addi, arith.addf)
    __mul__ = __rmul__ = _operator(arith.muli, arith.mulf)
    __sub__, __rsub__ = _operator(arith.subi, arith.subf), _operator(arith.subi, arith.subf, swapped=True)
    __floordiv__, __mod__ = _operator(arith.divui), _operator(arith.remui)
    __and__, __lshift__, __rshift__ = _operator(arith.andi), _operator(arith.shli), _operator(arith.shrsi)
    __lt__, __le__ = _comparison(arith.CmpIPredicate.slt), _comparison(arith.CmpIPredicate.sle)
    __gt__, __ge__ = _comparison(arith.CmpIPredicate.sgt), _comparison(arith.CmpIPredicate.sge)


def _ptx(text: str, results: str, codes: Sequence[str], *operands: Any, pure: bool = True) -> list[Value]:
    types = [_type(code) for code in results]
    joined = (
        llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else ir.Type.parse("!llvm.void")
    )
    constraints = ",".join([*(f"={code}" for code in results), *codes, *([] if pure else ["~{memory}"])])
    result = llvm.inline_asm(joined, [_raw(one) for one in operands], text, constraints, has_side_effects=not pure)
    if len(types) > 1:
        return [Value(llvm.extractvalue(one, result, [index])) for index, one in enumerate(types)]
    return [Value(result)] if types else []


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


def _vector(size: int, first: int) -> tuple[str, str]:
    """The type suffix of an access of `size` bytes, and its registers, numbered from `first`."""
    registers = _registers(first, size // 4) if size > 4 else f"${first}"
    return {2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}[size], registers


def _instruction(text: str, result: str, codes: str) -> Callable[..., Value]:
    return lambda self, *operands: _ptx(text, result, codes, *operands)[0]


class Threads:
    """What a kernel's body can do. Memory is indexed in units of the access's `size`, and moves as int32 words."""

    def __init__(self, shared: ir.Value, splits: int):
        self.shared = Value(llvm.ptrtoint(_type("r"), mgpu.utils.memref_ptr(shared)))
        self.thread = _ptx("mov.u32 $0, %tid.x;", "r", "")[0]
        self.rank = _ptx("mov.u32 $0, %cluster_ctarank;", "r", "")[0] if splits > 1 else 0
        self.cluster = _ptx(f"mov.u32 $0, %{'clusterid' if splits > 1 else 'ctaid'}.x;", "r", "")[0]
        self.splits = splits

    @staticmethod
    def _address(array: ir.Value, index: Any, size: int) -> Value:
        base = arith.index_castui(_type("l"), memref.extract_aligned_pointer_as_index(array))
        return Value(
            arith.addi(base, arith.muli(arith.extui(_type("l"), _raw(index)), arith.constant(_type("l"), size)))
        )

    def load(self, array: Any, index: Any, size: int, offset: int = 0) -> list[Any]:
        kind, registers = _vector(size, 0)
        words, address = max(size // 4, 1), self._address(array, index, size)
        return _ptx(
            f"ld.global.L2::128B.{kind} {registers}, [${words}+{offset * size}];", "r" * words, "l", address, pure=False
        )

    def prefetch(self, array: Any, index: Any, size: int, count: int, where: Any) -> None:
        """Asks for `count` units, a multiple of 16 bytes, to be brought into the L2 cache."""
        address = self._address(array, index, size)
        self._only(where, f"cp.async.bulk.prefetch.L2.global [$0], {count * size};", "l", address)

    def _only(self, where: Any, text: str, code: str, address: Any, *words: Any) -> None:
        """An access in the threads where a condition holds. $0 is its address, and its words start at $2."""
        guarded = f"{{ .reg .pred p; setp.ne.b32 p, $1, 0; @p {text} }}"
        _ptx(guarded, "", code + "r" * (1 + len(words)), address, self.select(where, 1, 0), *words, pure=False)

    def _store(self, space: str, code: str, address: Any, size: int, words: Sequence[Any], where: Any) -> None:
        kind, registers = _vector(size, 2)
        self._only(where, f"st.{space}.{kind} [$0], {registers};", code, address, *words)

    def store(self, array: Any, index: Any, size: int, words: Sequence[Any], where: Any = True) -> None:
        self._store("global", "l", self._address(array, index, size), size, words, where)

    def store_shared(self, index: Any, size: int, words: Sequence[Any], where: Any = True) -> None:
        self._store("shared", "r", self.shared + index * size, size, words, where)

    def load_shared(self, index: Any, size: int, offset: int = 0, rank: int | None = None) -> list[Any]:
        """From this block's shared memory, or that of the block at `rank` in its cluster."""
        address, space = self.shared + index * size, "shared"
        if rank is not None and self.splits > 1:
            address, space = (
                _ptx("mapa.shared::cluster.u32 $0, $1, $2;", "r", "rr", address, rank)[0],
                "shared::cluster",
            )
        kind, registers = _vector(size, 0)
        return _ptx(
            f"ld.{space}.{kind} {registers}, [${size // 4}+{offset * size}];",
            "r" * (size // 4),
            "r",
            address,
            pure=False,
        )

    def sync(self, cluster: bool = False) -> None:
        wide = cluster and self.splits > 1
        _ptx("barrier.cluster.arrive; barrier.cluster.wait;" if wide else "bar.sync 0;", "", "", pure=False)

    def loop(self, turns: Any, body: Callable[[Any, Any], Any], state: Any = ()) -> Any:
        """`lax.fori_loop` from 0. `turns` must be the same for a whole cluster."""
        leaves, tree = jax.tree.flatten(state)
        loop = scf.ForOp(_raw(0), _raw(turns), _raw(1), [_raw(leaf) for leaf in leaves])
        with ir.InsertionPoint(loop.body):
            result = body(Value(loop.induction_variable), jax.tree.unflatten(tree, map(Value, loop.inner_iter_args)))
            scf.yield_([_raw(leaf) for leaf in jax.tree.leaves(result)])
        return jax.tree.unflatten(tree, map(Value, loop.results))

    def when(self, condition: Any, body: Callable[[], None]) -> None:
        """`condition` must be the same for a whole cluster."""
        with contextlib.nullcontext() if condition is True else mgpu.when(condition.raw):
            body()

    def select(self, condition: Any, yes: Any, no: Any) -> Any:
        return yes if condition is True else Value(arith.select(condition.raw, _raw(yes), _raw(no)))

    def minimum(self, a: Any, b: Any) -> Any:
        return Value(arith.minsi(_raw(a), _raw(b)))

    def maximum(self, a: Any, b: Any) -> Any:
        return _ptx("max.f32 $0, $1, $2;", "f", "ff", a, b)[0] if a.is_float else Value(arith.maxsi(a.raw, _raw(b)))

    def as_float(self, word: Any) -> Any:
        return Value(arith.bitcast(_type("f"), _raw(word)))

    def as_word(self, value: Any) -> Any:
        return Value(arith.bitcast(_type("r"), _raw(value)))

    def to_float(self, integer: Any) -> Any:
        return Value(arith.sitofp(_type("f"), integer.raw))

    def from_float16(self, word: Any) -> Any:
        """The low half of a word, read as float16."""
        return _ptx("cvt.f32.f16 $0, $1;", "f", "h", Value(arith.trunci(_type("h"), word.raw)))[0]

    def swap(self, value: Any, lanes: int) -> Any:
        """The float that the lane at `lane ^ lanes` holds."""
        return _ptx(f"shfl.sync.bfly.b32 $0, $1, {lanes}, 31, -1;", "f", "f", value, pure=False)[0]

    def mma(self, a: Sequence[Any], b: Sequence[Any], c: Sequence[Any]) -> list[Any]:
        """A warp's `c[16, 8] + a[16, 16] @ b[16, 8]` in bfloat16 pairs. With `row, quad = divmod(lane, 4)`:

        a holds pair `quad` of rows `row` and `row + 8`, then pair `quad + 4` of both; b holds pairs `quad` and
        `quad + 4` of column `row`; c holds columns `2 * quad` and `2 * quad + 1` of row `row`, then of `row + 8`.
        """
        text = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, "
        return _ptx(text + "{$10,$11,$12,$13};", "ffff", "rrrrrrffff", *a, *b, *c, pure=False)

    def wgmma(self, a: Sequence[Any], start: Any, offsets: Sequence[int], c: Sequence[Any]) -> list[Any]:
        """`c[64, n]` plus each `a[64, 16] @ b[16, n]`, for four warps. Each warp has 16 rows, held as for `mma`.

        c is a list of `mma`'s results. Each b lies in shared memory at `start + offset`, in units of 16 bytes: the
        first halves of its columns, then the second halves. `fence_for_tensor_cores` must follow its stores.
        """
        count, n = 4 * len(c), 8 * len(c)
        low_word = (self.shared & 0x3FFFF) // 16 + start + (n << 16)  # of a descriptor, with the step between halves
        lines = [f".reg .b32 low; .reg .b64 b<{len(a)}>;"]
        for index, offset in enumerate(offsets):  # the high word is the step between groups of eight columns
            lines.append(f"add.s32 low, ${2 * count}, {offset}; mov.b64 b{index}, {{low, 8}};")
        lines.append("wgmma.fence.sync.aligned;")
        for index in range(len(a)):
            operands = f"{_registers(0, count)}, {_registers(2 * count + 1 + 4 * index, 4)}, b{index}"
            lines.append(f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.bf16.bf16 {operands}, 1, 1, 1, 0;")
        lines.append("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;")
        codes = [*map(str, range(count)), *"r" * (1 + 4 * len(a))]
        sums = _ptx(f"{{ {' '.join(lines)} }}", "f" * count, codes, *jax.tree.leaves((c, low_word, a)), pure=False)
        return [sums[first : first + 4] for first in range(0, count, 4)]

    def fence_for_tensor_cores(self) -> None:
        _ptx("fence.proxy.async.shared::cta;", "", "", pure=False)

    exp2 = _instruction("ex2.approx.ftz.f32 $0, $1;", "f", "f")
    reciprocal = _instruction("rcp.approx.ftz.f32 $0, $1;", "f", "f")
    rsqrt = _instruction("rsqrt.approx.ftz.f32 $0, $1;", "f", "f")
    pair = _instruction("cvt.rn.bf16x2.f32 $0, $2, $1;", "r", "ff")  # two floats as one word of bfloat16, low first
    pair_sub = _instruction("sub.rn.bf16x2 $0, $1, $2;", "r", "rr")
    pair_mul = _instruction("mul.rn.bf16x2 $0, $1, $2;", "r", "rr")
    pair_fma = _instruction("fma.rn.bf16x2 $0, $1, $2, $3;", "r", "rrr")
    low_halves = _instruction("prmt.b32 $0, $1, $2, 0x5410;", "r", "rr")
    high_halves = _instruction("prmt.b32 $0, $1, $2, 0x7632;", "r", "rr")
    mask_xor = _instruction("lop3.b32 $0, $1, $2, $3, 0x6a;", "r", "rrr")  # (a & b) ^ c


class Launch(NamedTuple):
    clusters: int
    splits: int  # blocks in a cluster
    warps: int  # in a block; a multiple of 4
    shared_bytes: int


def launch(name: str, body: Callable[..., None], shape: Launch, inputs: Any, out_type: Any, updated: Any = None) -> Any:
    """Runs `body(threads, inputs, outputs, updated)`, and returns the outputs and the arrays updated in place."""
    operands, in_tree = jax.tree.flatten((inputs, updated))
    outputs, out_tree = jax.tree.flatten(out_type)

    constant = len(jax.tree.leaves(inputs))
    read_only = plgpu.RefType(write=False) if jax.__version_info__ >= (0, 12) else plgpu.RefType()  # type: ignore

    def kernel(*refs: Any) -> None:
        @plgpu.inline_mgpu(arg_types=[read_only if index < constant else plgpu.RefType() for index in range(len(refs))])
        def inlined(_: Any, *arrays: ir.Value) -> None:
            read, changed = jax.tree.unflatten(in_tree, arrays[: len(operands)])
            body(
                Threads(arrays[-1], shape.splits),
                read,
                jax.tree.unflatten(out_tree, arrays[len(operands) : -1]),
                changed,
            )

        inlined(*refs)

    call = plgpu.kernel(
        kernel,
        out_type=outputs,
        scratch_types=[plgpu.SMEM((pl.cdiv(shape.shared_bytes, 4),), jnp.int32)],
        grid=(shape.clusters,),
        grid_names=("cluster",),
        num_threads=shape.warps // 4,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, reduction_scratch_bytes=0
        ),
        **({"cluster": (shape.splits,), "cluster_names": ("rank",)} if shape.splits > 1 else {}),
    )

    if updated is None:
        return jax.tree.unflatten(out_tree, call(*operands)), None

    def run(refs: Any) -> None:
        for ref, result in zip(refs[0], call(*jax.tree.leaves((inputs, refs[1]))), strict=True):
            ref[...] = result

    results, updated = pl.run_state(run)(([jnp.zeros(out.shape, out.dtype) for out in outputs], updated))
    return jax.tree.unflatten(out_tree, results), updated
