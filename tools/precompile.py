"""Compile a server's programs before its replies need them, on threads of their own. serve.py loads this file."""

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


_Shape = int | _Decoding  # a number is the length of a prefill


class Compiler:
    """It knows the two programs that take seconds. Those that only resize a cache compile when first called."""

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
        shapes: list[_Shape] = []
        if row:
            loads[loads.argmin()] += 1
            rows.append(row)
            shapes.append(common.bucket(len(row.prompt)))
        shapes += _ahead(decoder, rows, common._slots_for(int(loads.max())))
        if common._has_penalties(rows) and not all(common._has_penalties([one]) for one in rows):
            # The program changes at once when the last row with penalties ends.
            shapes += [shape._replace(has_penalties=False) for shape in shapes if not isinstance(shape, int)]
        for shape in shapes:
            if shape not in self._jobs:
                self._jobs[shape] = self._threads.submit(self._compile, shape)
        return all(self._jobs[shape].done() for shape in shapes)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _compile(self, shape: _Shape) -> None:
        """From shapes alone, so it takes no memory on the devices. JAX keeps the program for the real call."""
        config, _, devices, params = self._model

        def rows(slots: int, *sizes: int, dtype: Any = jnp.int32) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((devices.count * slots, *sizes), dtype, sharding=devices.sharding(common._AXIS))

        prefill: Any = common.prefill
        if isinstance(shape, int):
            prefill.lower(config, devices, params, rows(1, shape)).compile()
            return
        slots, steps, vocab_size = shape.slots, Decoder(self._model)._burst, config.vocab_size
        short = prefill.eval_shape(config, devices, params, rows(1, 32))
        widen: Any = common._widen
        wide = widen.eval_shape(config, devices, {}, short, copies=slots, capacity=shape.capacity)
        cache = jax.tree.map(lambda like: rows(slots, *like.shape[1:], dtype=like.dtype), wide)
        floats = rows(slots, steps, dtype=jnp.float32), rows(slots, 3, dtype=jnp.float32)
        burst = common._Burst(rows(slots), rows(slots), rows(slots), rows(slots, steps), *floats)
        arrays: list[Any] = [cache, burst]
        if shape.has_penalties:
            uses = rows(slots, vocab_size, dtype=bool), rows(slots, vocab_size, dtype=jnp.float32)
            arrays.append(common._History(*uses, floats[1]))
        decode: Any = common._decode
        decode.lower(config, devices, params, *arrays).compile()


def _ahead(decoder: Decoder, rows: list[Continuation], slots: int) -> list[_Decoding]:
    """How these rows are decoded now and, where the cache grows with its replies, after it next does."""
    capacity = decoder._capacity(rows, slots)
    may_grow = any(len(row.prompt) + row.sampling.max_tokens > capacity for row in rows)
    return [_Decoding(slots, size, common._has_penalties(rows)) for size in [capacity, 2 * capacity][: 1 + may_grow]]
