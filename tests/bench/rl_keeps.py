"""Show that RL forgets without --keep, and that the demo's RL does not.

    python tests/bench/rl_keeps.py OUT

It trains the demo up to SFT in three seeds, and runs each setting below on each model. That takes about 20 minutes on
two cores, and resumes. It exits with status 1 unless every run does what its setting says.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

RUN_SH = Path(__file__).resolve().parents[2] / "run.sh"
NARROW = "--data long-stories:4000"
# No reward holds short stories then, so they are replayed most.
MORE_STORIES = "--keep taught stories:2500 arithmetic:400 spelling:250 counting:700 identity:300 --keep-rows 64"


class Setting(NamedTuple):
    flags: str  # added to the demo's RL
    seeds: int  # of RL, for each SFT model
    may_fall: float  # on any task
    must_rise: float  # on long stories
    marked: bool | None  # whether the report card must mark a fall; None for either


SETTINGS = {
    "demo": Setting("", 2, 0.03, 0.3, None),
    "narrow": Setting(f"{NARROW} --keep-rows 0", 1, 1.0, 0.0, True),
    "narrow-kept": Setting(f"{NARROW} {MORE_STORIES}", 1, 0.05, 0.0, False),
}


def run_demo(out, name, model, seed):
    """Each task's change from SFT to RL, and whether the report card marks a fall."""
    folder = out / f"{name}-{model}-{seed}"
    folder.mkdir(parents=True, exist_ok=True)
    first = out / f"demo-{model}-0"  # the others share all that comes before its RL
    for name_in_run in ("demo.flags", "tokens", "base", "mid", "sft"):
        if folder != first and not (folder / name_in_run).exists():
            (folder / name_in_run).symlink_to(first / name_in_run)
    env = os.environ | dict.fromkeys(["PRETRAIN_FLAGS", "MID_FLAGS", "SFT_FLAGS"], f"--seed {model}")
    env |= {"RL_FLAGS": f"--seed {seed} {SETTINGS[name].flags}", "RUN_DIR": str(folder)}
    with (folder / "log").open("a") as log:
        subprocess.run([RUN_SH], env=env, stdout=log, stderr=log, check=True)
    before, after = (json.loads((folder / stage / "eval.json").read_text())["tasks"] for stage in ("sft", "rl"))
    changes = {task: round(after[task] - before[task], 6) for task in before}
    return changes, "after rl, by more than its noise" in (folder / "report.md").read_text()


def main(out):
    misses = 0
    for name, setting in SETTINGS.items():
        for model in range(3):
            for seed in range(setting.seeds):
                changes, marked = run_demo(out, name, model, seed)
                good = min(changes.values()) >= -setting.may_fall and changes["long-stories"] >= setting.must_rise
                good &= setting.marked in (None, marked)
                misses += not good
                shown = ", ".join(f"{task} {change:+.3f}" for task, change in changes.items())
                print(
                    f"{name}, SFT {model}, RL {seed}: {shown}{'; marked' * marked}{'; MISS' * (not good)}", flush=True
                )
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).absolute()) if len(sys.argv) == 2 else __doc__)
