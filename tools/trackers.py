"""Mirror a run's metrics to Weights & Biases and TensorBoard, for --wandb and --tensorboard.

common.py loads this file, so it imports nothing of ours.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_Fields = dict[str, Any]
_Write = Callable[[int, dict[str, float]], None]  # takes a step and its numbers


@contextlib.contextmanager
def _wandb(flags: _Fields, run: _Fields) -> Iterator[_Write]:
    import wandb

    name = "/".join(Path(flags["out"]).resolve().parts[-2:])
    settings = wandb.Settings(console="off", quiet=True)
    with wandb.init(
        project=flags["wandb"],
        id=run["id"],
        name=name,
        config=flags,
        dir=flags["out"],
        resume="allow",
        settings=settings,
    ) as remote:
        first = remote.step  # it may already have the steps between the checkpoint and a kill
        yield lambda step, numbers: remote.log(numbers, step=step) if step >= first else None


@contextlib.contextmanager
def _tensorboard(flags: _Fields, run: _Fields) -> Iterator[_Write]:
    from tensorboardX import SummaryWriter

    def write(step: int, numbers: dict[str, float]) -> None:
        for name, value in numbers.items():
            writer.add_scalar(name, value, step)

    with SummaryWriter(f"{flags['out']}/tensorboard", purge_step=run["step"], flush_secs=10) as writer:
        yield write


@contextlib.contextmanager
def mirror(flags: _Fields, run: _Fields, log: Callable[[str], None]) -> Iterator[Callable[[_Fields], None]]:
    """A function that sends a line of metrics to the trackers that `flags` name. One that fails is dropped."""
    writers: dict[str, _Write] = {}

    @contextlib.contextmanager
    def guard(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            writers.pop(name, None)
            cure = f"; pip install {error.name}" if isinstance(error, ModuleNotFoundError) else ""
            log(f"warning: --{name} failed ({error}{cure}). Training goes on, and metrics.jsonl has every step.")

    def send(line: _Fields) -> None:
        numbers = {key: value for key, value in line.items() if isinstance(value, int | float) and key != "step"}
        for name, write in list(writers.items()):
            with guard(name):
                write(line["step"], numbers)

    stacks = {"wandb": contextlib.ExitStack(), "tensorboard": contextlib.ExitStack()}
    for name, tracker in {"wandb": _wandb, "tensorboard": _tensorboard}.items():
        if flags.get(name):
            with guard(name):
                writers[name] = stacks[name].enter_context(tracker(flags, run))
    try:
        yield send
    finally:
        for name in list(writers):
            with guard(name):
                stacks[name].close()
