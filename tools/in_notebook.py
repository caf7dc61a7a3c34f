"""Run jaxchat from a notebook. docs/jaxchat.ipynb loads this file.

Every step is a process of its own, and nothing here imports JAX: a TPU serves one process at a time, and the kernel
would keep it.
"""

import importlib.metadata
import json
import os
import statistics
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

_ROOT = Path(__file__).resolve().parents[1]
_PRETRAINING_SHARE = 0.5  # of the hours; the rest is for downloads, compiling, the chat stages and scoring
_DEPTHS = (12, 10, 8, 6, 4)  # a deeper model's checkpoints and tokens would not fit a free Drive


class Stopped(Exception):
    """Ends a cell, and any that wait behind it, with one line in place of a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def _version(name: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=name)), None)


def _is_met(requirement: Requirement) -> bool:
    version = _version(requirement.name)
    return version is not None and requirement.specifier.contains(version, prereleases=True)


class Workshop:
    """A run that is kept in `storage`, and the Python that works on it."""

    def __init__(self, storage: Path | str) -> None:
        self.storage = Path(storage).expanduser().resolve()
        self.run = self.storage / "run"
        self._env = os.environ | {"RUN_DIR": str(self.run), "PYTHONUNBUFFERED": "1"}
        self._env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
        self._env.setdefault("JAXCHAT_DATA", str(self.storage / "data"))  # so that downloads outlive a disconnect too
        self._python, self._checked = sys.executable, ""
        self.storage.mkdir(parents=True, exist_ok=True)

    def _call(self, *command: Any, **env: str) -> str:
        """Show a command's output as it comes, and return it. An interrupt lets the command save first."""
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        # In a session of its own, so that it gets one signal from us and not a second from the notebook.
        options |= {"env": self._env | env, "start_new_session": True, "encoding": "utf-8", "errors": "replace"}
        lines = []
        with subprocess.Popen([*map(str, command)], **options) as process:
            assert process.stdout
            try:
                for line in process.stdout:
                    lines.append(line)
                    print(line, end="", flush=True)
            except KeyboardInterrupt:
                process.terminate()
                print("Saving and stopping...", flush=True)
                print(process.stdout.read(), end="")
                raise Stopped("Stopped. Run the cell again to carry on.") from None
        if process.returncode:
            raise Stopped("That failed; the lines above say why.")
        return "".join(lines)

    def sh(self, *arguments: Any, **env: str) -> str:
        """Run run.sh. Through bash, since files on a Drive have no run bit."""
        return self._call("bash", _ROOT / "run.sh", *arguments, **env)

    def python(self, *arguments: Any) -> None:
        """Run a script, which can import `common`."""
        self._call(self._python, *arguments)

    def install(self) -> None:
        """Add what is missing beside the runtime's JAX. If that is no version of ours, make an environment apart."""
        project = tomllib.loads((_ROOT / "pyproject.toml").read_text())["project"]
        needed = [*map(Requirement, project["dependencies"] + project["optional-dependencies"]["demo"])]
        missing = [requirement for requirement in needed if not _is_met(requirement)]
        if any(requirement.name == "jax" for requirement in missing):
            print(f"This runtime's JAX is {_version('jax') or 'missing'}, so jaxchat gets its own, apart from it.")
            venv = Path(tempfile.gettempdir(), "jaxchat-venv")
            if not (venv / ".installed-core").exists():  # Colab's Python cannot make a venv by itself
                self._call(
                    sys.executable, "-m", "pip", "install", "--quiet", "--target", f"{venv}-uv", "--upgrade", "uv"
                )
            self.sh("setup", JAXCHAT_VENV=str(venv), JAXCHAT_PYTHON="", PATH=f"{venv}-uv/bin:{self._env['PATH']}")
            self._python = str(venv / "bin" / "python")
        elif missing:
            kept = [f"{name}=={version}" for name in ("jax", "jaxlib") if (version := _version(name))]
            self._call(sys.executable, "-m", "pip", "install", "--quiet", *missing, *kept)
        self._env["JAXCHAT_PYTHON"] = self._python

    def check(self) -> None:
        """Check the devices, and measure their speed."""
        self._checked = self.sh("check", "--minutes", 0, "--depth", 4, "--json", self.storage / "check.json")

    def _plan(self, hours: float) -> dict[str, str]:
        """The preset, and the flags that size it to these devices."""
        measured = json.loads((self.storage / "check.json").read_text())
        if measured["platform"] == "cpu":
            return {"preset": "demo"}
        for depth in _DEPTHS:
            shape = f"--depth {depth} --head-dim 128 --max-seq-len 1024 --window-pattern L --total-batch-size 131072"
            command = [self._python, str(_ROOT / "pretrain.py"), *f"--dry-run --json --vocab-size 8192 {shape}".split()]
            plan = json.loads(subprocess.check_output(command, env=self._env | {"JAX_PLATFORMS": "cpu"}))
            step_seconds = plan["total_batch_size"] * plan["flops_per_token"] / measured["flops_per_s"]
            affordable = int(_PRETRAINING_SHARE * 3600 * hours / step_seconds)
            if plan["steps"] <= affordable:
                break
        steps = max(1, min(plan["steps"], affordable))
        print(f"Depth {depth}, for {steps:,} steps: about {steps * step_seconds / 3600:.1f} hours of pretraining.")
        return {
            "preset": "laptop",  # for its short chat stages and scoring
            "TOK_FLAGS": f"--data climbmix:{-(-plan['shards'] * steps // plan['steps'])}",
            "PRETRAIN_FLAGS": f"{shape} --num-iterations {steps} --eval-every 250 --sample-every 1000",
            "MID_FLAGS": "--total-batch-size 32768",
        }

    def train(self, hours: float) -> None:
        """Run every stage, or what is left of them. A run keeps its first plan, whatever device it resumes on."""
        record = self.storage / "plan.json"
        if not record.exists():
            record.write_text(json.dumps(self._plan(hours) | {"hours": hours}, indent=1))
        plan = json.loads(record.read_text())
        if (planned := plan.pop("hours")) != hours:
            raise Stopped(f"This run was planned for {planned} hours. Give those, or another STORAGE for a new run.")
        preset, platform = plan.pop("preset"), json.loads((self.storage / "check.json").read_text())["platform"]
        if (preset == "demo") != (platform == "cpu"):
            began = "a CPU" if preset == "demo" else "an accelerator"
            raise Stopped(f"This run was planned for {began}. Choose that runtime, or another STORAGE for a new run.")
        self.sh(preset, **{name: f"{flags} {self._env.get(name, '')}" for name, flags in plan.items()})

    def chat(self, *questions: str) -> None:
        self.python(_ROOT / "chat.py", "--from", self.run / "rl", *(f"--prompt={text}" for text in questions))

    def summary(self) -> str:
        """What `check` said, and each stage's measured speed."""
        lines = [self._checked.strip()]
        for stage in ("base", "mid", "sft", "rl"):
            if (metrics := self.run / stage / "metrics.jsonl").exists():
                steps = [*map(json.loads, metrics.read_text().splitlines())]
                speeds, shares = ([step[key] for step in steps if step.get(key)] for key in ("tokens_per_s", "mfu"))
                mfu = f"MFU {statistics.median(shares):.1%}" if shares else "no MFU, as this device's peak is not known"
                lines += [f"{stage}: {statistics.median(speeds):,.0f} tokens/s (median), {mfu}"] if speeds else []
        return "\n".join(["```text", *lines, "```"])
