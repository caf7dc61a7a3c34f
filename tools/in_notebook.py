"""Run jaxchat from a notebook. docs/jaxchat.ipynb loads this file.

Every step is a process of its own, and nothing here imports JAX: a TPU serves one process at a time, and the kernel
would keep it.
"""

import importlib.metadata
import math
import os
import tomllib
from json import dumps, loads
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen, check_output
from sys import executable

from packaging.requirements import Requirement

_ROOT = Path(__file__).resolve().parents[1]
_VENV = "/tmp/jaxchat-venv"  # not on a Drive, which is slow and runs no programs
_PRETRAINING_SHARE = 0.5  # of the hours; the rest is for downloads, compiling, the chat stages and scoring


class Stopped(Exception):
    """Ends a cell, and any that wait behind it, with one line in place of a traceback."""

    def _render_traceback_(self) -> list:
        return [str(self)]


def _is_met(wanted: Requirement) -> bool:
    installed = importlib.metadata.distributions(name=wanted.name)
    return any(wanted.specifier.contains(found.version, prereleases=True) for found in installed)


class Workshop:
    """A run that is kept in `storage`, and the Python that works on it."""

    def __init__(self, storage: Path | str):
        self.storage = Path(storage).expanduser().resolve()
        self.storage.mkdir(parents=True, exist_ok=True)
        self.run = self.storage / "run"
        self._python = executable
        self._env = {
            "JAXCHAT_DATA": f"{self.storage}/data",  # so that downloads outlive a disconnect too
            **os.environ,
            "RUN_DIR": str(self.run),
            "PYTHONUNBUFFERED": "1",
            "PYTHONPATH": f"{_ROOT}:{os.getenv('PYTHONPATH', '')}".rstrip(":"),
        }

    def _call(self, *command: object, **env: str) -> str:
        """Show a command's output as it comes, and return it. An interrupt lets the command save first."""
        output = ""
        with Popen(
            [*map(str, command)],
            env=self._env | env,
            stdout=PIPE,
            stderr=STDOUT,
            errors="replace",
            start_new_session=True,  # so that it gets one signal from us, and not a second from the notebook
        ) as process:
            assert process.stdout
            try:
                for line in process.stdout:
                    print(line, end="")
                    output += line
            except KeyboardInterrupt:
                process.terminate()
                print("Saving and stopping...")
                print(process.stdout.read())
                raise Stopped("Stopped. Run the cell again to carry on.") from None
        if process.returncode:
            raise Stopped("That failed; the lines above say why.")
        return output

    def sh(self, *arguments: object, **env: str) -> str:
        """Run run.sh. Through bash, since files on a Drive have no run bit."""
        return self._call("bash", f"{_ROOT}/run.sh", *arguments, **env)

    def python(self, *arguments: object) -> None:
        """Run a script, which can import `common`."""
        self._call(self._python, *arguments)

    def install(self) -> None:
        """Add what is missing beside the runtime's JAX. If that is no version of ours, make an environment apart."""
        project = tomllib.loads((_ROOT / "pyproject.toml").read_text())["project"]
        needed = map(Requirement, project["dependencies"] + project["optional-dependencies"]["demo"])
        missing = {wanted.name: wanted for wanted in needed if not _is_met(wanted)}
        pip = executable, *"-m pip install --quiet".split()
        if "jax" in missing:
            print("This runtime has no JAX that suits jaxchat, which therefore gets its own.")
            self._call(*pip, "--upgrade", f"--target={_VENV}-uv", "uv")  # Colab's Python cannot make a venv by itself
            self.sh("setup", JAXCHAT_VENV=_VENV, JAXCHAT_PYTHON="", PATH=f"{_VENV}-uv/bin:{os.getenv('PATH')}")
            self._python = f"{_VENV}/bin/python"
        elif missing:
            kept = [f"{name}=={importlib.metadata.version(name)}" for name in ("jax", "jaxlib")]
            self._call(*pip, *missing.values(), *kept)
        self._env["JAXCHAT_PYTHON"] = self._python

    def check(self) -> None:
        """Check the devices, and measure their speed."""
        path = self.storage / "check.json"
        self._checked = self.sh("check", "--minutes=0", "--depth=4", "--json", path)
        self._measured = loads(path.read_text())

    def _flags_for(self, hours: float) -> dict:
        """The flags that size the laptop preset, which has short chat stages and scoring, to these devices."""
        for depth in range(12, 2, -2):  # a deeper model's checkpoints and tokens would not fit a free Drive
            shape = f"--depth {depth} --head-dim 128 --max-seq-len 1024 --window-pattern L --total-batch-size 131072"
            command = self._python, f"{_ROOT}/pretrain.py", *f"--dry-run --json --vocab-size 8192 {shape}".split()
            plan = loads(check_output(command, env=self._env | {"JAX_PLATFORMS": "cpu"}))
            step_hours = plan["total_batch_size"] * plan["flops_per_token"] / self._measured["flops_per_s"] / 3600
            steps = min(plan["steps"], int(_PRETRAINING_SHARE * hours / step_hours) or 1)
            if steps == plan["steps"]:
                break
        print(f"Depth {depth}, for {steps:,} steps: about {steps * step_hours:.1f} hours of pretraining.")
        return {
            "TOK_FLAGS": f"--data climbmix:{math.ceil(plan['shards'] * steps / plan['steps'])}",
            "PRETRAIN_FLAGS": f"{shape} --num-iterations {steps} --eval-every 250 --sample-every 1000",
            "MID_FLAGS": "--total-batch-size 32768",
        }

    def train(self, hours: float) -> None:
        """Run every stage, or what is left of them. A run keeps its first plan, whatever accelerator it resumes on."""
        record = self.storage / "plan.json"
        preset = "demo" if self._measured["platform"] == "cpu" else "laptop"
        if not record.exists():
            plan = self._flags_for(hours) if preset == "laptop" else {}
            record.write_text(dumps(plan | {"preset": preset, "hours": hours}))
        plan = loads(record.read_text())
        planned = plan.pop("hours")
        if planned != hours or plan.pop("preset") != preset:
            raise Stopped(f"Keep this run's {planned} hours and its kind of runtime, or give a new run a new STORAGE.")
        self.sh(preset, **{name: f"{flags} {self._env.get(name, '')}" for name, flags in plan.items()})

    def chat(self, *questions: str) -> None:
        self.python(f"{_ROOT}/chat.py", "--from", f"{self.run}/rl", *(f"--prompt={text}" for text in questions))

    def summary(self) -> str:
        """What `check` said, and the report card, which has each stage's speed."""
        return f"````text\n{self._checked}\n{(self.run / 'report.md').read_text()}````"
