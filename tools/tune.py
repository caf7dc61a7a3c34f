"""Teach your conversations to a pretrained chat model, and keep what it knew. `./run.sh tune` calls this twice.

python tools/tune.py chats.jsonl --out runs/tune [--from NAME_OR_DIR] [flags of sft.py]     train
python tools/tune.py chats.jsonl --out runs/tune --ask      ask held-out questions, before and after

A few dozen steps on one topic spoil a small model's other answers. So the model first writes questions of its own and
answers them, and a third of the rows are those.
"""

import json
import math
import os
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import common
import core_eval
import sft
from common import Conversation, Conversations, Sampling, generate, is_checkpoint, load_checkpoint, log

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CONTEXT = 2048  # at most, so that a row's activations fit in a laptop's memory
_LEAST_ROWS = 400  # of the user's that are trained on, in two passes or more
_OPENINGS = (
    "What is the|What is a|What are|What does|Who was|Who wrote|Where is|Which|When did|Why do|How many|How do I"
    "|Can you|Name a|Tell me about|Write a"
).split("|")


def own_conversations(model: common.Model, length: int, seed: int) -> Conversations:
    """It finishes questions that we begin, and answers them. A reply keeps the sentences that fit in `length`."""
    tokenizer, rows = model.tokenizer, []
    begun = [tokenizer.chat["start"] + tokenizer.ask(opening)[:-1] for opening in _OPENINGS]
    endings = zip(_OPENINGS, generate(model, begun, Sampling(16, top_k=50, seed=seed), samples=16), strict=True)
    texts = (start + tokenizer.spoken(end.tokens) for start, ends in endings for end in ends)
    questions = sorted({re.split(r"(?<=[?.])\s|\n", text)[0] for text in texts})
    asked = [[{"role": "user", "content": question}] for question in questions]
    prompts = list(map(tokenizer.prompt, asked))
    replies = generate(model, prompts, Sampling(max(16, length - max(map(len, prompts))), temperature=0))
    for turns, [(tokens, sampled)] in zip(asked, replies, strict=True):
        whole = r".*\S" if tokens[-1] in tokenizer.special.ends else r".*\D[.?!](?=\s)"
        # Talk of itself is mostly refusals, which would vie with the user's answers. Calculator calls would be lost.
        if all(sampled) and (found := re.match(rf"(?s)(?!I\b|As an? ){whole}", tokenizer.spoken(tokens))):
            rows.append(Conversation([*turns, {"role": "assistant", "content": found[0]}]))
    return rows


def ask(chats: str, folder: Path) -> None:
    taught = load_checkpoint(folder, arrays=False).run["taught"]
    flags = [f"--tasks={chats}:heldout", *"--max-per-task 32 --max-new-tokens 96 --show 3".split()]
    flags += ["--skip-bad"] * taught["skip_bad"] + [f"--fields={field}" for field in taught["fields"]]
    for when, model in ("before", taught["parent"]), ("after", folder):
        log(f"\n== Questions of yours that it was not trained on, {when}")
        core_eval.main([*flags, "--from", model])


@common.stage
def main(argv: common.Words) -> None:
    parser = common.Parser(__doc__)
    parser.add_argument("chats", help="a file or folder of conversations")
    parser.flag("--from", str, _MODEL, "a checkpoint, or what ./run.sh import takes", dest="parent")
    parser.flag("--out", Path, None, "the folder for pretrained/, its own conversations, and sft/", required=True)
    parser.switch("--ask", "only ask held-out questions of the model before and after")
    args, rest = parser.parse_known_args(argv)
    chats, name, out = args.chats, args.parent, args.out
    if args.ask:
        return ask(chats, out / "sft")
    given = sft.parse_args(rest)
    reading = common.Reading(given.fields, given.skip_bad)
    rows, _ = common.load_mixture([chats], [], None, 0, reading)  # a mistake shows before the download
    common.start_jax()
    if not is_checkpoint(folder := Path(name)):
        folder = out / "pretrained"
        if not is_checkpoint(folder) or load_checkpoint(folder, arrays=False).run["source"] != name:
            flags = name, "--out", folder, "--max-seq-len", _CONTEXT, *["--overwrite"] * given.overwrite
            common.load_tool("import_llama").main(flags)
    parent = load_checkpoint(folder, arrays=False)
    if parent.like == "pretrain":
        raise common.UserError(f"{name} is a base model, which cannot chat; name a chat model, or use midtrain.py")

    longest = max(len(parent.tokenizer.render(row.messages).tokens) for row in rows)
    replay = out / f"replay-{common.digest(repr((parent.fingerprint, rows, given.seed)).encode())}.jsonl"
    if not replay.exists():
        log("the model is writing conversations of its own, so that it keeps what it knows")
        own = own_conversations(common.load_model(parent, given.dtype, given.other_code), 128, given.seed)
        own, _ = common.keep_apart(own, rows)  # it must not be taught its old answer to a question of the user's
        out.mkdir(parents=True, exist_ok=True)
        with common.write_atomically(replay) as file:
            file.writelines(f"{json.dumps({'messages': row.messages})}\n".encode() for row in own)

    passes = max(2, math.ceil(_LEAST_ROWS / len(rows)))
    repeats = round(passes * len(rows) / 2 / replay.read_text().count("\n")) or 1
    flags = "--from", folder, "--out", out / "sft", "--data", f"{chats}:x{passes}", f"{replay}:x{repeats}"
    recipe = "--num-epochs 1 --examples-per-step 16 --eval-every 0 --eval-tokens 8192" + " --remat" * (longest > 512)
    command = sft.__file__, *flags, f"--val-data={chats}:heldout", *recipe.split(), *rest
    os.execv(sys.executable, [sys.executable, *map(str, command)])  # which frees all that this has held


if __name__ == "__main__":
    common.run_script(main)
