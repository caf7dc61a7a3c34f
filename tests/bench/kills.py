"""Kill every training stage many times, and compare the results with unbroken runs: python tests/bench/kills.py 50"""

import sys
import tempfile
from pathlib import Path

sys.path[:0] = [str(folder) for folder in Path(__file__).resolve().parents[1:3]]

import killing
import support


def main(kills):
    with tempfile.TemporaryDirectory() as folder:
        runs = Path(folder)
        text = support.write_jsonl(runs / "text.jsonl", support.generated_text(300))
        support.run("tok", "--data", text, "--vocab-size", 320, "--out", runs / "tokens")
        for index, stage in enumerate(killing.STAGES):
            share = len(range(index, kills, len(killing.STAGES)))
            flags = killing.stage_flags(stage, runs / "tokens", runs, steps=12 + 10 * share)
            support.run(stage, *flags, "--out", runs / stage)
            cut_short = killing.run_with_kills(stage, flags, runs / f"{stage}-killed", share, seed=index)
            killing.assert_same_run(runs / stage, runs / f"{stage}-killed")
            print(f"{stage}: the same bits after {share} kills, of which {cut_short} left a half-written checkpoint")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50)
