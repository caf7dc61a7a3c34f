"""Mirror a run's metrics to Weights & Biases and TensorBoard, for --wandb and --tensorboard.

A tracker is a generator, which is sent each line of metrics, and None at the end.
"""

import contextlib
import sys
from collections.abc import Callable, Generator, Iterator
from pathlib import Path


def _numbers(line: dict) -> dict:
    return {name: value for name, value in line.items() if isinstance(value, int | float) and name != "step"}


def _wandb(flags: dict, run: dict) -> Generator:
    import wandb

    with wandb.init(
        project=flags["wandb"],
        id=run["id"],
        name="/".join(Path(flags["out"]).resolve().parts[-2:]),
        config=flags,
        dir=flags["out"],
        resume="allow",
        settings=wandb.Settings(console="off", quiet=True),
    ) as remote:
        first = remote.step  # it may already have the steps between the checkpoint and a kill
        while line := (yield):
            if line["step"] >= first:
                remote.log(_numbers(line), step=line["step"])


def _tensorboard(flags: dict, run: dict) -> Generator:
    from tensorboardX import SummaryWriter

    with SummaryWriter(f"{flags['out']}/tensorboard", purge_step=run["step"], flush_secs=10) as writer:
        while line := (yield):
            for name, value in _numbers(line).items():
                writer.add_scalar(name, value, line["step"])


@contextlib.contextmanager
def mirror(flags: dict, run: dict) -> Iterator[Callable]:
    """A function that sends a line of metrics to the trackers that `flags` name. One that fails is dropped."""
    trackers: dict = {"wandb": _wandb(flags, run), "tensorboard": _tensorboard(flags, run)}

    def send(line: dict | None) -> None:
        for name in filter(flags.get, trackers):
            try:
                trackers[name].send(line)
            except StopIteration:  # it has ended, or failed before
                pass
            except Exception as error:
                cure = f"; pip install {error.name}" if isinstance(error, ModuleNotFoundError) else ""
                notice = f"warning: --{name} failed ({error}{cure}). Training goes on; metrics.jsonl has every step."
                print(notice, file=sys.stderr)

    send(None)  # which starts a generator
    try:
        yield send
    finally:
        send(None)
