"""Show that `./run.sh own` learns small and large sets of conversations, beside lengths that are set by hand.

    python tests/bench/own.py ../shared/data OUT [NAME ...]

It pretrains once on 1 MB of tales, and then runs the chat stages on each set. That takes about half an hour on two
cores, and resumes. It exits with status 1 unless `own` meets each bar.
"""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq

ROOT = Path(__file__).resolve().parents[2]
BY_HAND = {  # steps of midtraining and of SFT
    "desk-100": [(3, 100), (3, 200), (200, 3)],
    "desk-3000": [(25, 90), (100, 30), (25, 200)],
    "mtbench101": [(340, 1), (680, 1)],
}
DESK = {
    "reset my password|get a new password|change a forgotten password": "Choose Forgot password on the sign-in page.",
    "get a refund|have my money back|be refunded": "Send us the order number, and we refund you within five days.",
    "track my parcel|see where my parcel is|follow my delivery": "The tracking link is in your confirmation email.",
    "close my account|delete my account|remove my profile": "Open Settings, then Privacy, and choose Close account.",
    "talk to a person|reach an agent|phone your staff": "Call us on weekdays between nine and five.",
    "download an invoice|find my invoice|print a receipt": "Every invoice is under Billing, as a PDF.",
    "update my address|enter a new address|correct my postcode": "You can edit it under Addresses until we ship.",
    "use a voucher|apply a discount code|redeem a coupon": "Type the code into the box above the total.",
    "stop the newsletter|unsubscribe from emails|get fewer emails": "Use the link at the foot of any newsletter.",
    "install the app|put the app on my tablet|get the mobile app": "Search for our name in your device's store.",
}
GREETINGS = ("", "Hi. ", "Hello, ", "Good morning. ", "Sorry to bother you. ", "Quick question: ", "Hey! ")
ASKING = (
    "How do I {}?",
    "How can I {}?",
    "I want to {}.",
    "Can I {}?",
    "I need to {}.",
    "Help me {}.",
    "Where do I {}?",
)
ENDINGS = ("", " Thanks.", " It is urgent.", " Thank you!", " Please advise.")


def help_desk():
    """7,350 distinct questions with ten answers, shuffled."""
    rows = [
        {"question": greeting + asking.format(wish) + ending, "answer": answer}
        for wishes, answer in DESK.items()
        for wish in wishes.split("|")
        for greeting in GREETINGS
        for asking in ASKING
        for ending in ENDINGS
    ]
    random.Random(0).shuffle(rows)
    return rows


def write_inputs(data, out):
    rows = pq.read_table(data / "corpus").to_pylist()
    tales = "\n\n".join(row["text"] for row in rows if "tale" in row["source"].lower())
    (out / "tales.txt").write_text(tales[:1_000_000])
    desk = help_desk()
    for name, rows in {"desk-100": desk[:100], "desk-3000": desk[:3000], "unseen": desk[-200:]}.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shutil.copyfile(data / "chat" / "mtbench101.jsonl", out / "mtbench101.jsonl")


def run_own(out, name, steps):
    """The chat stages' tokens, the last validation, and the scores on held-out and unseen questions."""
    folder, first = out / "-".join(map(str, [name, *(steps or ["own"])])), out / "desk-100-own"
    folder.mkdir(exist_ok=True)
    for shared in ("own.flags", "tokens", "base"):
        if folder != first and not (folder / shared).exists():
            (folder / shared).symlink_to(first / shared)
    env = os.environ | {"RUN_DIR": str(folder)}
    env |= {f"{stage}_FLAGS": f"--num-iterations {count}" for stage, count in zip(("MID", "SFT"), steps, strict=False)}
    with (folder / "log").open("a") as log:
        options = {"env": env, "stdout": log, "stderr": log, "check": True}
        subprocess.run([ROOT / "run.sh", "own", out / "tales.txt", out / f"{name}.jsonl"], **options)
        if name.startswith("desk"):  # 4% of 100 is too few questions to judge by
            flags = ["--from", folder / "sft", "--tasks", out / "unseen.jsonl", "--json", folder / "sft" / "eval.json"]
            subprocess.run([sys.executable, ROOT / "core_eval.py", *flags, "--max-new-tokens", "48"], **options)
    mid, sft = (json.loads((folder / stage / "summary.json").read_text()) for stage in ("mid", "sft"))
    scores = [*json.loads((folder / "sft" / "eval.json").read_text())["tasks"].values()]
    tokens, bpb = mid["tokens"] + sft["tokens"], sft["last"]["val_bpb"]
    if steps:  # a step or two of SFT does harm, and a user could stop before it
        bpb = min(bpb, mid["last"]["val_bpb"])
    print(f"{folder.name}: {mid['steps']} + {sft['steps']} steps, {tokens:,} tokens, {bpb:.4f} bpb, {scores}")
    return tokens, bpb, min(scores)


def main(data, out, names):
    out.mkdir(parents=True, exist_ok=True)
    write_inputs(data, out)
    misses = 0
    for name in dict.fromkeys(["desk-100", *(names or BY_HAND)]):
        (tokens, bpb, score), *by_hand = (run_own(out, name, steps) for steps in ((), *BY_HAND[name]))
        if name.startswith("desk"):  # the best scores most, and of those is the quickest
            best, is_learned = min(by_hand, key=lambda run: (-run[2], run[0])), score >= 0.9
        else:
            best = min(by_hand, key=lambda run: run[1])
            is_learned = bpb <= 1.05 * best[1]
        is_met = is_learned and tokens <= 2 * best[0]
        print(f"{name}: {tokens / best[0]:.2f} times as long as the best by hand; {'met' if is_met else 'MISSED'}")
        misses += not is_met
    return misses


if __name__ == "__main__":
    sys.exit(bool(main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:])))
