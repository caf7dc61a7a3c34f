"""Run a little of a stage at its full shapes, and work out how long all of it takes. `./run.sh trial` calls this.

    python tools/trial.py TIMES.jsonl pretrain.py FLAGS     add a line to that file
    python tools/trial.py TIMES.jsonl                       print its lines, and their sum

A stage's whole time is that of its trial, less the compiling that the cache now saves, plus the work that was left out.
"""

import time

_BEGAN = time.monotonic()  # a stage's imports take time too

import copy
import importlib
import json
import math
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import jax
import numpy as np

import common

_STEPS = 12
_left_out: list[float] = []  # seconds. Those that only a trial spends are negative


def timed(function: Callable, *arguments: Any) -> tuple[Any, float]:
    began = time.monotonic()
    return function(*arguments), time.monotonic() - began


class ShortRun(common.Run):
    """It takes a few steps, and evaluates after two of them. The first time compiles, so the second is timed."""

    def steps(self) -> Iterator[int]:
        self.planned, self.length = self.length, min(self.length, _STEPS)
        seconds = []
        for step in super().steps():
            yield step
            seconds.append(self.seconds)
        if self.planned > self.length:
            _left_out.append((self.planned - self.length) * np.median(np.diff(seconds)))

    def due(self, every: int) -> bool:
        self.every = every
        return 0 < every < self.planned and self.step in (2, 3)

    def note(self, **metrics: Any) -> None:
        began = self._clock  # when the last step ended
        super().note(**metrics)
        if self.step == 3 < self.length:
            _left_out.append(((self.planned - 1) // self.every - 2) * (time.monotonic() - began))


def sampled_job(make: Callable, name: str, args: Namespace, checkpoint: common.Checkpoint) -> Any:
    """One of core_eval's tasks, on enough rows to fill two batches."""
    few, wanted = copy.copy(args), args.max_per_task or math.inf
    few.max_per_task = min(wanted, 128 * jax.device_count())
    settings, run = make(name, few, checkpoint)

    def run_sample(model: common.Model) -> dict:
        result = run(model)
        if (samples := min(wanted, result["total"]) / result["rows"]) > 1:
            _left_out.append((samples - 2) * timed(run, model)[1])
        return result

    return settings, run_sample


def shorten(stage: Any, argv: list[str], shard_count: Path) -> None:
    """Make the stage do a little of its work, and note what it leaves out."""
    vars(common)["Run"] = ShortRun
    if stage.__name__ == "core_eval":
        stage._core_job, stage._chat_job = partial(sampled_job, stage._core_job), partial(sampled_job, stage._chat_job)
    if stage.__name__ == "pretrain" and shard_count.exists():
        stage._MAX_EPOCHS *= int(shard_count.read_text())
    if stage.__name__ == "tok":
        sources = map(common.parse_source, stage.parse_args(argv).data)
        if shards := sum((limit or 8) * repeat for name, _, limit, repeat in sources if name == "climbmix"):
            argv += ["--data", "climbmix:1"]
            shard_count.write_text(str(shards))
            write = stage._write_shard

            def write_timed(stem: Path, pieces: Any) -> dict:
                shard, seconds = timed(write, stem, pieces)
                _left_out.append((shards - 1) * seconds * stem.name.startswith("train"))
                return shard

            stage._write_shard = write_timed


def try_stage(times: Path, name: str, argv: list[str]) -> None:
    compiling: set[int] = set()  # hundredths of a second, each counted once however many threads compile

    def on_event(event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration"):
            compiling.update(range(int(100 * start_time), int(100 * end_time)))

    jax.monitoring.register_event_time_span_listener(on_event)
    stage = importlib.import_module(name)
    shorten(stage, argv, times.with_name("shards"))
    stage.main(argv)
    label = f"{name}: {Path(argv[argv.index('--from') + 1]).name}" if name == "core_eval" else name
    seconds = time.monotonic() - _BEGAN - len(compiling) / 100 + sum(_left_out)
    with times.open("a") as file:
        print(json.dumps([label, seconds]), file=file)


def main() -> None:
    times, *command = sys.argv[1:]
    if command:
        return try_stage(Path(times), Path(command[0]).stem, command[1:])
    lines = [line for _, line in common.read_jsonl(Path(times))]
    for label, seconds in [*lines, ("in all", sum(seconds for _, seconds in lines))]:
        print(f"{label:16} {seconds / 3600:7.3f} hours  {timedelta(seconds=round(seconds))}")
    common.log("That leaves out downloads, and the compiling that is now in the cache.")


if __name__ == "__main__":
    common.run_script(main)
