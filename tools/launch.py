"""The `jaxchat` command of an installed wheel: `jaxchat pretrain ...` runs a stage, and anything else is run.sh's."""

import os
import sys
from pathlib import Path

_STAGES = ("tok", "pretrain", "midtrain", "sft", "rl", "core_eval", "chat")


def main() -> None:
    here, args = Path(__file__).parent, sys.argv[1:]
    if args and args[0] in _STAGES:
        os.environ.pop("PYTHONSAFEPATH", None)  # a script finds `common` in its own folder
        os.execv(sys.executable, [sys.executable, str(here / f"{args[0]}.py"), *args[1:]])
    if args[:1] in (["test"], ["test-tpu"], ["test-gpu"], ["test-interop"], ["setup"]):
        sys.exit(f"error: {args[0]} is for a checkout, where it is ./run.sh {args[0]}")
    if args[:1] in (["-h"], ["--help"], ["help"]):
        print(
            f"jaxchat STAGE ... runs one of: {', '.join(_STAGES)}.\nOtherwise jaxchat stands for ./run.sh:\n",
            flush=True,
        )
    env = os.environ | {"JAXCHAT_PYTHON": sys.executable, "JAXCHAT_RUNS": "runs"}
    os.execvpe("bash", ["bash", str(here / "run.sh"), *args], env)


if __name__ == "__main__":
    main()
