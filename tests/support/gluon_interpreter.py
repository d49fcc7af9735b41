"""Runs the Hopper kernels under Triton's interpreter, which by itself knows no Gluon. Layouts are ignored.

It makes a card's hazards happen. Shared memory starts as NaN. A program's partitions take turns at uneven, changing
speeds. An asynchronous copy spoils its destination at once, and lands only when its barrier's phase ends. A partition
acts as one thread, so a race among its own warps does not show.
"""

import ast
import random
import threading
from dataclasses import dataclass, field
from functools import partial, wraps
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from layoutc.backends import availability

# Decides who runs when. Tests seed it.
schedule = random.Random(0)

# Repeated, it is NaN in every floating type, and an integer too large to be an index.
_POISON = 0x7FFF
_AS_IN_TRITON = (
    "broadcast exp2 load max maximum min minimum num_programs program_id static_assert static_range store sum where"
)
# A writer that has looked at its counter so often in a row will never have its turn.
_MOST_LOOKS = 20_000
_program = None


class Fault(Exception):
    """On a card this would hang, crash or race."""


def _tensor(data, dtype):
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _plain(value):
    return value.value if isinstance(value, tl.constexpr) else value


def _widened(data, dtype):
    return (data.astype(np.uint32) << 16).view(np.float32) if dtype == tl.bfloat16 else data.astype(np.float32)


@dataclass
class _Shared:
    data: np.ndarray
    dtype: tl.dtype

    shape = property(lambda self: self.data.shape)
    address = property(lambda self: self.data.ctypes.data)

    def index(self, nth):
        if not 0 <= int(nth) < len(self.data):
            raise Fault(f"index {int(nth)} is outside shared memory of shape {self.shape}")
        return _Shared(self.data[int(nth)], self.dtype)

    def slice(self, start, length, dim):
        return _Shared(self.data[(slice(None),) * dim + (slice(int(start), int(start + length)),)], self.dtype)

    def permute(self, order):
        return _Shared(self.data.transpose(order), self.dtype)

    def reshape(self, shape):
        return _Shared(self.data.reshape([int(size) for size in shape]), self.dtype)

    def load(self, layout):
        _program.pause()
        return _tensor(self.data.copy(), self.dtype)

    def store(self, value):
        _program.fenced[self.address] = set()
        self.data[...] = value.handle.data

    def poisoned(self):
        self.data.view(np.uint16)[...] = _POISON
        return self


def _allocate(dtype, shape, layout):
    """The compiler adds a few hundred bytes of its own."""
    from layoutc.schedule.settings import SHARED_MEMORY

    data = np.empty([int(size) for size in shape], interpreter._get_np_dtype(dtype))
    _program.shared_bytes += data.nbytes
    if _program.shared_bytes > SHARED_MEMORY[90]:
        raise Fault(f"the program needs {_program.shared_bytes:,} bytes of shared memory or more")
    return _Shared(data, dtype).poisoned()


@dataclass
class _Barrier:
    number: int
    count: int
    arrivals: int = 0
    bytes_due: int = 0
    phase: int = 0
    last_awaited: int = 0
    copies: list = field(default_factory=list)

    def update(self, arrivals=0, bytes_due=0, copies=()):
        self.arrivals += arrivals
        self.bytes_due += bytes_due
        self.copies += copies
        if self.arrivals > self.count:
            raise Fault(f"too many arrivals at {self}")
        if self.last_awaited < self.phase:
            raise Fault(f"nothing waited for the previous phase of {self}")
        if self.arrivals == self.count and self.bytes_due == 0:
            for destination, data in filter(None, (_program.in_flight.pop(copy, None) for copy in self.copies)):
                destination.data[...] = data
                _program.fenced.get(destination.address, set()).clear()
            self.arrivals, self.phase, self.copies = 0, self.phase + 1, []

    def __str__(self):
        state = f"{self.arrivals} of {self.count} arrivals and {self.bytes_due} bytes due"
        return f"barrier {self.number}, in phase {self.phase} with {state}"


class _Partition:
    def __init__(self, number, warps=4):
        self.number, self.turn, self.awaited, self.copies, self.products = number, threading.Semaphore(0), None, [], []
        self.warps, self.stores, self.looks = warps, [], 0

    def can_run(self):
        return self.awaited is None or self.awaited[0].phase % 2 != self.awaited[1]


class _Program:
    """Only the thread of the `running` partition runs.

    `signals` are what barriers have yet to hear of copies: the threads' in order, and TMA's in any.
    """

    def __init__(self):
        self.running = _Partition(0)
        self.partitions, self.barriers, self.in_flight, self.shared_bytes = [self.running], {}, {}, 0
        self.signals, self.speeds, self.error = {"threads": [], "tma": []}, {}, None
        # By the address of what threads have copied: the partitions that have passed a proxy fence since it came.
        self.fenced = {}

    def specialize(self, functions, worker_warps, worker_registers):
        assert len(worker_warps) == len(worker_registers) == len(functions) - 1
        first, self.partitions = self.running, [_Partition(*each) for each in enumerate([4, *worker_warps])]
        all_partitions = self.partitions[:]
        pairs = zip(self.partitions, functions, strict=True)
        threads = [threading.Thread(target=self._play, args=(each, *call), daemon=True) for each, call in pairs]
        for thread in threads:
            thread.start()
        self._pass_turn()
        for thread in threads:
            thread.join()
        if self.error:
            raise self.error
        if self.in_flight or any(each.stores for each in all_partitions):
            raise Fault("the program ended with copies that nothing waited for")
        self.running, self.partitions = first, [first]

    def _play(self, partition, function, arguments):
        try:
            self._await_turn(partition)
            with np.errstate(all="ignore"):
                function(*arguments)
            self.partitions.remove(partition)
            if self.partitions:
                self._pass_turn()
        except BaseException as error:
            self.error = self.error or error
            for other in self.partitions:
                other.turn.release()

    def _await_turn(self, partition):
        partition.turn.acquire()
        if self.error:
            raise Fault("another partition failed")

    def _pass_turn(self):
        if schedule.random() < 0.02:
            self.speeds.clear()
        while True:
            ready = [*filter(_Partition.can_run, self.partitions), *filter(self.signals.get, self.signals)]
            if not ready:
                waits = (f"partition {each.number} waits on {each.awaited[0]}" for each in self.partitions)
                raise Fault("deadlock: " + "; ".join(waits))
            speeds = [self.speeds.setdefault(each, 1000 ** schedule.random()) for each in ready]
            if (chosen := schedule.choices(ready, speeds)[0]) not in self.signals:
                break
            self.signals[chosen].pop(schedule.randrange(len(self.signals[chosen])) if chosen == "tma" else 0)()
        self.running = chosen
        chosen.turn.release()

    def pause(self, awaited=None):
        partition = self.running
        partition.awaited = awaited
        self._pass_turn()
        self._await_turn(partition)

    def start_copy(self, destination, data):
        assert (data.shape, data.dtype) == (destination.shape, destination.data.dtype)
        self.in_flight[copy := object()] = destination.poisoned(), data
        return copy


def _init_barrier(memory, count):
    _program.barriers[memory.address] = _Barrier(len(_program.barriers), int(count))


def _arrive(memory, bytes_due=0):
    _program.barriers[memory.address].update(1, int(bytes_due))
    _program.pause()


def _wait(memory, parity):
    barrier = _program.barriers[memory.address]
    _program.pause((barrier, int(parity)))
    barrier.last_awaited = barrier.phase


def _copy_by_threads(destination, addresses, mask=None):
    _program.fenced[destination.address] = set()
    _program.running.copies.append(_program.start_copy(destination, tl.load(addresses, mask).handle.data))


def _fence():
    for partitions in _program.fenced.values():
        partitions.add(_program.running)


def _arrive_after_copies(memory, increment_count):
    assert not increment_count
    partition = _program.running
    partition.copies = [copy for copy in partition.copies if copy in _program.in_flight]
    barrier = _program.barriers[memory.address]
    _program.signals["threads"].append(partial(barrier.update, 32 * partition.warps, 0, partition.copies[:]))
    _program.pause()


def _copy_by_tma(descriptor, corner, memory, destination):
    """What lies outside the tensor's shape arrives as zeros."""
    assert list(destination.shape) == list(descriptor.block_shape)
    corner = list(map(int, corner))
    source = descriptor.base.detach().as_strided(descriptor.shape, descriptor.strides).view(torch.int16).numpy()
    part = source[
        tuple(slice(max(at, 0), max(at + size, 0)) for at, size in zip(corner, destination.shape, strict=True))
    ]
    data = np.zeros_like(destination.data)
    data[tuple(slice(max(-at, 0), max(-at, 0) + size) for at, size in zip(corner, part.shape, strict=True))] = (
        part.view(data.dtype)
    )
    copy = _program.start_copy(destination, data)
    _program.signals["tma"].append(partial(_program.barriers[memory.address].update, 0, -data.nbytes, [copy]))


class _Store:
    """By TMA. It may read its tile until the wait for reads, and lands only at the full wait."""

    def __init__(self, descriptor, corner, source, adds):
        assert list(source.shape) == list(descriptor.block_shape) and int(corner[1]) == 0
        if not _program.fenced[source.address]:
            raise Fault("TMA reads what threads stored, with no proxy fence between")
        self.destination = descriptor.base.numpy()[int(corner[0]) :][: source.shape[0]]
        self.source, self.data, self.adds = source, source.data.copy(), adds
        _program.running.stores.append(self)


def _wait_for_stores(have_landed):
    _program.pause()
    for store in (stores := _program.running.stores):
        if store.source is not None and store.source.data.tobytes() != store.data.tobytes():
            raise Fault("shared memory changed under a store by TMA")
        store.source = None
        if have_landed:
            store.destination[...] = store.destination + store.data if store.adds else store.data
    if have_landed:
        stores.clear()


def _atomic_add(address, value, sem):
    partition = _program.running
    partition.looks = partition.looks + 1 if sem == "acquire" else 0
    if partition.looks > _MOST_LOOKS:
        raise Fault(f"deadlock: partition {partition.number} waits for a counter")
    if sem == "release" and partition.stores:
        raise Fault("a counter is raised before its add has landed")
    if sem != "relaxed":
        _program.speeds.pop(partition, None)  # Or a quick one that only looks would starve the others.
        _program.pause()
    return tl.atomic_add(address, value, sem=sem)


def _vote(flags):
    _program.running.vote = tl.max(flags)


def _renewed(factor, not_negative):
    assert int(not_negative) >= 0
    return factor


def _as_float32(dtype, pairs):
    assert pairs.dtype == dtype
    return pairs.to(tl.float32)


_PTX = {
    "{ .reg .pred p; setp.ne.u32 p, $2, 0; setp.ne.or.u32 p, $3, 0, p; vote.sync.any.pred p, p, -1;": _vote,
    "selp.b32 $0, 1, 0, p; }": lambda: _program.running.vote,
    "mov.b32 $0, $1;": lambda value: value,
    "{ .reg .b32 zero; shr.u32 zero, $2, 31; xor.b32 $0, $1, zero; }": _renewed,
    "{ .reg .b32 w; mov.b32 w, $2; shl.b32 $0, w, 16; and.b32 $1, w, 0xffff0000; }": partial(_as_float32, tl.bfloat16),
    "{ .reg .b16 l, h; mov.b32 {l, h}, $2; cvt.f32.f16 $0, l; cvt.f32.f16 $1, h; }": partial(_as_float32, tl.float16),
    "neg.f32 $0, $1;": lambda value: -value,
    "fence.proxy.async.global;": lambda: None,
    "cp.async.bulk.wait_group.read 0;": partial(_wait_for_stores, False),
    "cp.async.bulk.wait_group 0;": partial(_wait_for_stores, True),
}


class _Product:
    """An asynchronous wgmma, which may read its factors at any time until its wait."""

    def __init__(self, left, right, added, *, use_acc=True, is_async):
        assert is_async and left.dtype == right.dtype
        copied = [_program.fenced.get(each.address) for each in (left, right) if isinstance(each, _Shared)]
        if any(partitions is not None and _program.running not in partitions for partitions in copied):
            raise Fault("a wgmma reads what threads copied, with no proxy fence between")
        self.factors = [each.data if isinstance(each, _Shared) else each.handle.data for each in (left, right)]
        self.at_issue, self.dtype = [factor.tobytes() for factor in self.factors], left.dtype
        self.added, self.result = added if use_acc else None, None
        _program.running.products.append(self)

    def finish(self):
        if self.at_issue != [factor.tobytes() for factor in self.factors]:
            raise Fault("shared memory changed under a wgmma")
        left, right = (_widened(factor, self.dtype) for factor in self.factors)
        self.result = _tensor(left @ right + (0 if self.added is None else _ready(self.added).handle.data), tl.float32)


def _ready(value):
    if isinstance(value, _Product) and value.result is None:
        raise Fault("the result of a wgmma is used while it is still running")
    return value.result if isinstance(value, _Product) else value


def _wait_for_products(num_outstanding, deps):
    _program.pause()
    while len(products := _program.running.products) > int(num_outstanding):
        products.pop(0).finish()
    return _ready(deps[0]) if len(deps) == 1 else tuple(map(_ready, deps))


def _assigned(value):
    """The compiler makes tensors of the numbers that are assigned, even within tuples."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_assigned, value))
    return interpreter.interpreter_semantic.to_tensor(value) if isinstance(_plain(value), int | float) else value


class _Assignments(ast.NodeTransformer):
    def visit_Assign(self, node):
        node.value = ast.Call(ast.Name("_assigned", ast.Load()), [node.value], [])
        return node


def _extents(value):
    if isinstance(value, torch.Tensor) and value.numel():
        last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
        yield value.data_ptr(), value.data_ptr() + last * value.element_size()
    elif isinstance(value, tuple):
        for each in value:
            yield from _extents(each)


def _guarded(access, mask_at, extents):
    def guarded(pointers, *arguments, **options):
        used = pointers.data[arguments[mask_at].data.astype(bool, copy=False)]
        if used.size:
            low, high = int(used.min()), int(used.max())
            if not any(first <= low and high <= last for first, last in extents):
                raise Fault(f"{access.__name__} reaches outside the launch's tensors")
        return access(pointers, *arguments, **options)

    return guarded


def _cast(source, to):
    """The interpreter's own truncates to bfloat16, where a card rounds."""
    if (source.dtype.scalar, to.scalar) == (tl.float32, tl.bfloat16):
        return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
    if (source.dtype.scalar, to.scalar) == (tl.bfloat16, tl.float32):
        return TensorHandle(_widened(source.data, tl.bfloat16), tl.float32)
    return type(interpreter_builder).cast_impl(interpreter_builder, source, to)


class _Function(interpreter.InterpretedFunction):
    def __init__(self, function):
        super().__init__(function)
        self.rewriter.ast_transformer = _Assignments()
        function.__globals__["_assigned"] = _assigned

    def __call__(self, *arguments, **keywords):
        return self.rewrite()(*arguments, **keywords)

    def run(self, *arguments, **keywords):
        extents, builder = list(_extents((*arguments, *keywords.values()))), interpreter_builder
        # A launch passes floats in 32 bits, where the interpreter would widen a subnormal one.
        for name in (name for name, value in keywords.items() if isinstance(value, float)):
            keywords[name] = tl.tensor(builder.get_fp32(keywords[name]), tl.float32)

        def start_program(*index):
            global _program
            _program = _Program()
            type(builder).set_grid_idx(builder, *index)

        with mock.patch.multiple(
            builder,
            create_masked_load=_guarded(builder.create_masked_load, 0, extents),
            create_masked_store=_guarded(builder.create_masked_store, 1, extents),
            cast_impl=_cast,
            set_grid_idx=start_program,
        ):
            return super().run(*arguments, **keywords)


def _full(shape, value, dtype, layout=None):
    return tl.full(shape, value, dtype)


def _replace(module, **stand_ins):
    """Only the names that this release of Triton has."""
    vars(module).update({name: stand_in for name, stand_in in stand_ins.items() if hasattr(module, name)})


def install():
    """Before the kernels are imported. Whatever is not replaced here raises, as it does outside a compiled kernel."""
    availability.why_gluon_cannot_run = lambda device: None
    gluon.jit = lambda function=None, **options: _Function(function) if function else _Function
    gluon.constexpr_function = lambda function: wraps(function)(lambda *given: function(*map(_plain, given)))
    # The interpreter swaps Triton's functions at each launch, so they are looked up late.
    late = {name: partial(lambda name, *a, **k: getattr(tl, name)(*a, **k), name) for name in _AS_IN_TRITON.split()}
    _replace(gl, **late, atomic_add=_atomic_add, to_tensor=_assigned, full=_full, allocate_shared_memory=_allocate)
    _replace(gl, barrier=lambda: _program.pause(), thread_barrier=lambda: _program.pause())
    gl.num_warps = lambda: _program.running.warps
    gl.zeros = lambda shape, dtype, layout=None: _full(shape, 0, dtype)
    gl.arange = lambda start, end, layout=None: tl.arange(start, end)
    gl.convert_layout = lambda value, layout, assert_trivial=False: value
    tl.block_type.layout = None
    gl.inline_asm_elementwise = lambda ptx, constraints, operands, dtype, is_pure, pack: _PTX[ptx](*operands)
    gl.warp_specialize = lambda *arguments: _program.specialize(*arguments)
    _replace(hopper, warpgroup_mma=_Product, warpgroup_mma_wait=_wait_for_products, fence_async_shared=_fence)
    _replace(hopper.mbarrier, init=_init_barrier, arrive=_arrive, expect=_arrive, wait=_wait)
    _replace(hopper.async_copy, mbarrier_arrive=_arrive_after_copies)
    hopper.tma.async_store, hopper.tma.async_atomic_add = partial(_Store, adds=False), partial(_Store, adds=True)
    for module, copy in ((hopper.async_copy, _copy_by_threads), (hopper.tma, _copy_by_tma)):
        _replace(module, async_load=copy, async_copy_global_to_shared=copy)
