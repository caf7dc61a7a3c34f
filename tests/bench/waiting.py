"""Time what a run waits for, in this checkout and in another, such as one of d5d708a.

    python tests/bench/waiting.py DATA OTHER_CHECKOUT [first-run] [encoding] [saving]

DATA holds corpus/*.parquet. It takes about ten minutes on two cores, and needs Linux and the packages of both
checkouts. Run nothing else meanwhile.
`python tests/bench/speed --beside OTHER_CHECKOUT` times training and decoding.
"""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WHOLE_MODEL = r"jit_+(train_step|prefill|decode\w*|\w*log_probs|\w*losses|score_chunk|program)-.*-cache"

# Each of these runs in a checkout, and prints its figures.
ENCODING = """
import os, sys, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
os.cpu_count = lambda: int(sys.argv[1])
import tok
write, seconds = tok._write_shard, []
def timed(*arguments):
    began = time.monotonic()
    shard = write(*arguments)
    print(shard["bytes"] / 1e6 / (time.monotonic() - began), shard["crc32"], flush=True)
    sys.exit()
tok._write_shard = timed
tok.main(sys.argv[2:])
"""
SAVING = """
import os, sys, time
import jax, common, pretrain
step = jax.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate_argnums=0)
common.compile_train_step = lambda *_, **__: lambda state, *_: (jax.block_until_ready(step(state)), {"loss": 1.0})
common.save_checkpoint = lambda *_: None  # another thread does that
save = common.Run._save
def timed(run, *arguments, **options):
    time.sleep(0.5)
    began = time.monotonic()
    save(run, *arguments, **options)
    print(time.monotonic() - began, flush=True)
    if run.step == 3:
        os._exit(0)
common.Run._save = timed
pretrain.main(sys.argv[1:])
"""


def python(root, *arguments, **env):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=root, env=os.environ | env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return done.stdout.split()


def first_run(sides, work, _):
    """From a copy with no packages, no compiled programs and no bytecode, to the end of the conversation."""
    seconds = []
    for name, root in sides.items():
        copy, cache = work / name, work / f"{name}-cache"
        shutil.copytree(root, copy, ignore=shutil.ignore_patterns(".*", "runs", "__pycache__"))
        env = {key: value for key, value in os.environ.items() if not key.startswith(("JAX", "RUN_DIR", "PYTHON"))}
        env |= {"XDG_CACHE_HOME": str(cache), "PYTHONDONTWRITEBYTECODE": "1"}
        began = time.monotonic()
        subprocess.run([copy / "run.sh"], env=env, capture_output=True, check=True)
        seconds.append(time.monotonic() - began)
        programs = sum(bool(re.fullmatch(WHOLE_MODEL, path.name)) for path in cache.glob("jaxchat/compiled/*"))
        scores = python(copy, "-c", "import json; print(*json.load(open('runs/demo/rl/eval.json'))['tasks'].values())")
        scores = " ".join(f"{float(score):.3f}" for score in scores)
        print(f"first run, {name}: {seconds[-1]:.0f} s, {programs} whole-model programs, scores {scores}")
    print(f"first run: {seconds[0] / seconds[1]:.2f} of the other's time")


def encoding(sides, work, data):
    """Reading, holding out, encoding and writing, from the first document to the end of the shard."""
    sources = ["--data", data / "corpus", "--val-data", ROOT / "README.md"]
    python(ROOT, "tok.py", *sources, "--no-keep-marks", "--out", work / "tokenizer")
    rates, sums = {}, set()
    for turn in range(3):
        for name, root in sides.items():
            for cores in 1, 2:
                flags = "--tokenizer", work / "tokenizer", "--out", work / f"{name}-{cores}-{turn}"
                rate, crc = python(root, "-c", ENCODING, cores, *sources, *flags)
                rates.setdefault((name, cores), []).append(float(rate))
                sums.add((name, crc))
    for name in sides:
        one, two = (statistics.median(rates[name, cores]) for cores in (1, 2))
        spread = f"{min(rates[name, 2]):.1f} to {max(rates[name, 2]):.1f}"
        print(f"encoding, {name}: {one:.1f} MB/s on one core, {two:.1f} ({spread}) on two: {two / one:.2f} times")
    if len(sums) > len(sides):
        sys.exit("one core and two wrote different tokens")


def saving(sides, work, data):
    """A state of 1.03 GB, on one device and spread over eight."""
    python(ROOT, "tok.py", "--data", f"{data}/corpus:50", "--vocab-size", 265, "--no-keep-marks", "--out", work / "few")
    flags = "--depth 3 --aspect-ratio 512 --optimizer adamw --max-seq-len 64 --total-batch-size 512 --eval-every 0"
    flags = [*flags.split(), "--num-iterations", 9, "--save-every", 1, "--data", work / "few"]
    for count in "1", "8":
        stalls = []
        for name, root in sides.items():
            found = python(root, "-c", SAVING, *flags, "--out", work / f"{name}-{count}", JAX_NUM_CPU_DEVICES=count)
            stalls.append(statistics.median(map(float, found)))
            print(f"saving from {count} device(s), {name}: {', '.join(f'{float(one):.2f}' for one in found)} s")
        print(f"saving from {count} device(s): {stalls[0] / stalls[1]:.2f} of the other's stall")


def main(data, other, names):
    works = {"first-run": first_run, "encoding": encoding, "saving": saving}
    os.environ["JAX_PLATFORMS"] = "cpu"
    for name in names or works:
        with tempfile.TemporaryDirectory() as work:
            works[name]({"this": ROOT, "other": other}, Path(work), data)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:]) if sys.argv[2:] else __doc__)
