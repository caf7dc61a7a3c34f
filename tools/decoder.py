"""Decode replies that come and go, together in one cache. serve.py loads this file.

Each shape of the cache must be compiled. So the shapes are kept few, and the cache takes a new one only when another
thread has rehearsed that on a scratch cache: no running reply waits for the compiler.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from math import ceil, log2
from typing import Any, NamedTuple

import numpy as np
from jax import tree

import common
from chat import Penalties, Prompt, Row, steering
from common import Cache, Model

Rows = list[Row]
_BURST = 4  # tokens in a step


class _Shape(NamedTuple):
    slots: int  # rows on each device
    capacity: int  # positions
    grows: bool = False  # whether it has room only for the next burst, and doubles as the replies grow
    is_steered: bool = False  # whether a step applies `chat.steering`, which leaves a row that asks for none alone

    def ahead(self) -> list:
        """This shape, and the next one if it grows."""
        return [self, self._replace(capacity=2 * self.capacity)] if self.grows else [self]


def _slots_for(rows: float) -> int:
    """The next of 1, 2, 8, 32, 128..."""
    return 1 if rows <= 1 else 2 * 4 ** ceil(log2(rows / 2) / 2)


def _longest(rows: Rows, reserve: int) -> int:
    return max(len(row.prompt) + max(row.sampling.max_tokens, reserve) for row in rows)


def _copy_rows(config: Any, devices: Any, _: Any, cache: Cache, other: Cache, slots: Any) -> Cache:
    """Write the rows of `other` into their `slots` of a cache, as far as they fit. A slot past the end takes none."""

    def write(array: Any, rows: Any) -> Any:
        overlap = [*map(slice, np.minimum(array.shape, rows.shape)[1:])]
        return array.at[slots, *overlap].set(rows[:, *overlap], mode="drop")

    return tree.map(write, cache, other)


_copy = common.row_program(_copy_rows, donate=[3])


class _Batch:
    """A cache of one shape, with a row or None in each slot. It begins empty, or with one row on a given device."""

    def __init__(self, model: Model, shape: _Shape, row: Row | None = None, device: int = 0):
        devices = model.devices
        self.model = model
        self.shape = shape
        self.slots = np.full((devices.count, shape.slots), None)
        self.slots[device, 0] = row
        cache = common.fill_cache(model, [row.prompt if row else [0]] * devices.count, devices.count)
        self.cache = common.widen(model.config, devices, {}, cache, copies=shape.slots, capacity=shape.capacity)

    def busy(self) -> Any:
        return np.vectorize(lambda row: bool(row) and not row.done)(self.slots)

    def take(self, other: "_Batch") -> "_Batch":
        """Copy another batch's running rows into free slots. Each stays on its device."""
        config, _, devices, _ = self.model
        targets = np.full(other.slots.shape, self.shape.slots)
        for device, slot in np.argwhere(other.busy()):
            free = targets[device, slot] = self.busy()[device].argmin()
            self.slots[device, free] = other.slots[device, slot]
        self.cache = _copy(config, devices, {}, self.cache, other.cache, *common.split_rows(devices, targets.ravel()))
        return self

    def step(self) -> None:
        rows = list(self.slots.flat)
        adjust = steering(self.model.devices, rows) if self.shape.is_steered else None
        self.cache = common.advance(self.model, self.cache, rows, _BURST, adjust)


class Decoder:
    """Rows that are decoded together. They may come and go between steps.

    Every reply gets room for at least `reserve` tokens, so that different values of max_tokens share one shape.
    """

    def __init__(self, model: Model, reserve: int = 0):
        self._model = model
        self._reserve = reserve
        self._batch = _Batch(model, _Shape(1, 32))
        self._compiler = ThreadPoolExecutor(1, "compiler")
        self._job_for = functools.cache(lambda move: self._compiler.submit(self._rehearse, *move))

    @property
    def running(self) -> Rows:
        return list(self._batch.slots[self._batch.busy()])

    def has_room(self, rows: Rows) -> bool:
        """Whether the cache of these rows fits in memory. That of one always does."""
        config, _, devices, _ = self._model
        longest = _longest(rows, 0 if devices.on_cpu else self._reserve)
        fitting = common.prompts_that_fit(config, devices, common.cache_room(config, devices), longest)
        return devices.count * _slots_for(len(rows) / devices.count) <= fitting

    def join(self, row: Row) -> bool:
        """Put a row on the device that has fewest. False if the others would have to pause for it: then ask again."""
        loads = self._batch.busy().sum(1)
        device = loads.argmin()
        loads[device] += 1
        shape = self._shape_for([*self.running, row], loads.max())
        arrival = _Shape(1, self._model.devices.bucket(len(row.prompt)))
        if not self.running:
            self._batch = _Batch(self._model, shape, row)
        elif self._is_ready(shape, (arrival, shape, arrival.capacity)):
            self._reshape(shape)
            self._batch.take(_Batch(self._model, arrival, row, device))
        else:
            return False
        return True

    def step(self) -> None:
        """Add from one token to a burst of them to each running row."""
        # Give up the slots and positions that are not needed, since a step reads them all.
        shape = self._shape_for(self.running, self._batch.busy().sum(1).max())
        if not self._is_ready(shape):  # until then, only grow
            now = self._batch.shape
            shape = now._replace(capacity=max(now.capacity, self._shape_for(self.running, now.slots).capacity))
        self._reshape(shape)
        self._batch.step()

    def warm_up(self, row: Row, most: int) -> None:
        """Compile what up to `most` rows like this one need, if their prompts are short."""
        alone = self._shape_for([row], 1)
        devices = self._model.devices.count
        moves = {(alone, length) for length in (128, 256)}
        for load in range(2, most // devices + 1):
            if self.has_room([row] * load * devices):
                moves |= {(shape, 32) for shape in self._shape_for([row], load).ahead()}
        common.log("compiling the usual shapes, so that no reply has to wait for them")
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(lambda move: self._rehearse(alone, *move), moves))

    def _shape_for(self, rows: Rows, load: int) -> _Shape:
        """For `rows`, of which one device has `load`."""
        capacity = self._model.devices.bucket(_longest(rows, self._reserve))
        if grows := self._model.devices.on_cpu and load > 1:  # a CPU spends much of a batch's step on reading the cache
            soon = max(len(row.prompt) + max(32, len(row.reply.tokens) + _BURST) for row in rows)
            capacity = max(128, 2 ** ceil(log2(soon)))
        return _Shape(_slots_for(load), capacity, grows, any(row.is_steered for row in rows))

    def _reshape(self, shape: _Shape) -> None:
        if shape != self._batch.shape:
            self._batch = _Batch(self._model, shape).take(self._batch)

    def _is_ready(self, shape: _Shape, *moves: tuple) -> bool:
        """Whether the batch can take a shape, outgrow it, and make other `moves`, with no pause. If not, it soon can.

        A rehearsal that failed counts too, so that its error comes again where a client can be told.
        """
        wanted = {*moves, *pairwise([self._batch.shape, *shape.ahead()])} - {(shape, shape)}
        jobs = list(map(self._job_for, wanted))  # each starts when it is first asked for
        return all(job.done() for job in jobs)

    def _rehearse(self, old: _Shape, new: _Shape, length: int = 1) -> None:
        """Move a prompt of `length` between two shapes, and take a step. JAX keeps the programs for the real rows."""
        model = self._model
        prompt = Prompt([0] * min(length, model.config.context))
        row = Row(model, prompt, common.Sampling(1), Penalties())
        _Batch(model, new).take(_Batch(model, old, row)).step()
