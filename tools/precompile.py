"""Compile a server's programs before its replies need them, on threads of their own. serve.py loads this file."""

import functools
import itertools
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import common
from common import Continuation, Decoder, Model


class _Decoding(NamedTuple):
    slots: int  # on each device
    capacity: int  # positions in the cache
    has_penalties: bool


class _Resizing(NamedTuple):
    before: tuple[int, int]  # the cache's slots and capacity
    after: tuple[int, int]
    joining: int = 0  # the length of a prefill that is then put in


_Shape = int | _Decoding | _Resizing  # a number is the length of a prefill


class Compiler:
    def __init__(self, model: Model, reserve: int) -> None:
        self._model, self._reserve = model, reserve
        self._threads = ThreadPoolExecutor(1)
        self._jobs: dict[_Shape, Future] = {}

    def warm_up(self, sampling: common.Sampling, penalties: common.Penalties) -> None:
        """Make ready what short prompts need, in any number."""
        config, _, devices, _ = self._model
        decoder, row = Decoder(self._model, reserve=self._reserve), Continuation([0], sampling, penalties=penalties)
        shapes: list[_Shape] = [length for length in (32, 64, 128, 256) if length <= common.bucket(config.context)]
        most = common._slots_for(-(-32 // devices.count))
        shapes += [shape for slots in (1, 2, 8, 32) if slots <= most for shape in _ahead(decoder, [row], slots)]
        common.log(f"compiling {len(shapes)} programs, so that no reply has to wait for them")
        with ThreadPoolExecutor(2) as threads:
            self._jobs = {shape: threads.submit(self._compile, shape) for shape in shapes}
            try:
                for job in common.progress(self._jobs.values(), desc="compiling", leave=False):
                    wait([job])
            finally:
                threads.shutdown(cancel_futures=True)  # or Ctrl-C would wait for them all

    def is_ready(self, decoder: Decoder, row: Continuation | None = None) -> bool:
        """Whether the decoder can fit itself to its rows, and to `row`, with no pause. If not, it soon can.

        A program that failed counts as ready, so that its error comes again where a client can be told.
        """
        loads, rows = decoder._busy().sum(axis=1), decoder.running
        joining = common.bucket(len(row.prompt)) if row else 0
        if row:
            loads[loads.argmin()] += 1
            rows.append(row)
        ahead = _ahead(decoder, rows, common._slots_for(int(loads.max())))
        sizes = [shape[:2] for shape in ahead]
        now = decoder._slots.shape[1], decoder._cache.tokens.shape[1]
        shapes: list[_Shape] = [_Resizing(now, sizes[0], joining)]
        shapes += [_Resizing(before, after) for before, after in itertools.pairwise(sizes)]
        shapes += [joining, *ahead] if row else ahead
        if common._has_penalties(rows) and not all(common._has_penalties([one]) for one in rows):
            # The program changes at once when the last row with penalties ends.
            shapes += [shape._replace(has_penalties=False) for shape in ahead]
        for shape in shapes:
            if shape not in self._jobs:
                self._jobs[shape] = self._threads.submit(self._compile, shape)
        return all(self._jobs[shape].done() for shape in shapes)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _compile(self, shape: _Shape) -> None:
        """From shapes alone, so it takes no memory on the devices. JAX keeps the program for the real call."""
        if isinstance(shape, int):
            self._lower(common.prefill, self._model.params, self._rows(1, shape)).compile()
        elif isinstance(shape, _Resizing):
            self._compile_resizing(*shape)
        else:
            self._compile_decoding(*shape)

    def _compile_decoding(self, slots: int, capacity: int, has_penalties: bool) -> None:
        rows = functools.partial(self._rows, slots)
        steps, vocab_size = Decoder(self._model)._burst, self._model.config.vocab_size
        noise, settings = rows(steps, dtype=jnp.float32), rows(3, dtype=jnp.float32)
        burst = common._Burst(rows(), rows(), rows(), rows(steps), noise, settings)
        arrays: list[Any] = [self._cache(slots, capacity), burst]
        if has_penalties:
            arrays.append(common._History(rows(vocab_size, dtype=bool), rows(vocab_size, dtype=jnp.float32), settings))
        self._lower(common._decode, self._model.params, *arrays).compile()

    def _compile_resizing(self, before: tuple[int, int], after: tuple[int, int], joining: int) -> None:
        """The programs that `Decoder._resize` and `Decoder.join` call."""
        cropped = min(before[1], after[1])
        for old, new in itertools.pairwise([before, (before[0], cropped), (after[0], cropped), after]):
            if old[0] != new[0]:
                self._lower(common._pick_slots, {}, self._cache(*old), self._rows(new[0])).compile()
            elif old != new:
                self._lower(common._widen, {}, self._cache(*old), capacity=new[1]).compile()
        if joining:
            self._lower(common._insert, {}, self._cache(*after), self._cache(1, joining), self._rows(1)).compile()

    def _lower(self, program: Any, *arrays: Any, **options: int) -> Any:
        return program.lower(self._model.config, self._model.devices, *arrays, **options)

    def _rows(self, slots: int, *sizes: int, dtype: Any = jnp.int32) -> jax.ShapeDtypeStruct:
        devices = self._model.devices
        return jax.ShapeDtypeStruct((devices.count * slots, *sizes), dtype, sharding=devices.sharding(common._AXIS))

    def _cache(self, slots: int, capacity: int) -> common.Cache:
        config, _, devices, params = self._model
        prefill: Any = common.prefill
        widen: Any = common._widen
        short = prefill.eval_shape(config, devices, params, self._rows(1, 32))
        wide = widen.eval_shape(config, devices, {}, short, copies=slots, capacity=capacity)
        return jax.tree.map(lambda like: self._rows(slots, *like.shape[1:], dtype=like.dtype), wide)


def _ahead(decoder: Decoder, rows: list[Continuation], slots: int) -> list[_Decoding]:
    """How these rows are decoded now and, where the cache grows with its replies, after it next does."""
    capacity = decoder._capacity(rows, slots)
    may_grow = any(len(row.prompt) + row.sampling.max_tokens > capacity for row in rows)
    return [_Decoding(slots, size, common._has_penalties(rows)) for size in [capacity, 2 * capacity][: 1 + may_grow]]
