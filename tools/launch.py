"""The `jaxchat` command of an installed wheel: `jaxchat pretrain ...` runs a stage, and anything else is run.sh's."""

import os
import sys
from pathlib import Path

_STAGES = "tok pretrain midtrain sft rl core_eval chat".split()


def main() -> None:
    here = Path(__file__).parent
    command, *args = sys.argv[1:] or ["demo"]
    os.environ.pop("PYTHONSAFEPATH", None)  # a script imports from its own folder
    if command in _STAGES:
        os.execv(sys.executable, [sys.executable, f"{here}/{command}.py", *args])
    if command.startswith(("test", "setup")):
        sys.exit(f"error: {command} is for a checkout, where it is ./run.sh {command}")
    os.environ.update(JAXCHAT_PYTHON=sys.executable, JAXCHAT_RUNS="runs")
    os.execlp("bash", "bash", here / "run.sh", command, *args)


if __name__ == "__main__":
    main()
