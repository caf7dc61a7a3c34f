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
from common import Conversation, Conversations, Sampling, UserError, log

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CONTEXT = 2048  # at most, so that a row's activations fit in a laptop's memory
_LEAST_ROWS = 400  # of the user's that are trained on, in two passes or more
_OPENINGS = "What is the|What is a|What are|What does|Who was|Who wrote|Where is|Which|When did|Why do".split("|")
_OPENINGS += "How many|How do I|Can you|Name a|Tell me about|Write a".split("|")


def own_conversations(model: common.Model, length: int) -> Conversations:
    """It finishes questions that we begin, and answers them. A reply keeps the sentences that fit in `length`."""
    tokenizer, rows = model.tokenizer, []
    begun = [tokenizer.chat["start"] + tokenizer.ask(opening)[:-1] for opening in _OPENINGS]
    endings = common.generate(model, begun, Sampling(16, temperature=1.0, top_k=50), samples=16)
    texts = {
        start + tokenizer.spoken(end.tokens) for start, ends in zip(_OPENINGS, endings, strict=True) for end in ends
    }
    questions = sorted({found[0] for text in texts if (found := re.match(r".*?[?.](?!\S)", text))})
    asked = [[{"role": "user", "content": question}] for question in questions]
    prompts = list(map(tokenizer.prompt, asked))
    room = max(16, length - min(map(len, prompts), default=0))
    for turns, prompt, [reply] in zip(asked, prompts, common.generate(model, prompts, Sampling(room, 0)), strict=True):
        text = tokenizer.spoken(reply.tokens[: max(0, length - len(prompt))])
        if found := re.match(r"(?s).*\D[.?!](?!\S)", text):
            rows.append(Conversation([*turns, {"role": "assistant", "content": found[0]}]))
    return rows


def pretrained(name: str | None, folder: Path, overwrite: list[str]) -> None:
    """Make `folder` the model to start from: an import, or a link to a checkpoint. It stays until another is named."""
    is_there = common.is_checkpoint(folder)
    if name and common.is_checkpoint(path := Path(name).resolve()):
        if folder.resolve() != path:
            if is_there and not (overwrite and folder.is_symlink()):
                raise UserError(f"{folder} is another model; remove it, or choose another folder")
            folder.unlink(missing_ok=True)
            folder.symlink_to(path)
    elif not is_there or name not in (None, common.load_checkpoint(folder, arrays=False).run.get("source")):
        if folder.is_symlink():
            raise UserError(f"{folder} is a link to another model; remove it, or choose another folder")
        common.load_tool("import_llama").main([name or _MODEL, "--out", folder, "--max-seq-len", _CONTEXT, *overwrite])


def ask(chats: str, out: Path) -> None:
    taught = common.load_checkpoint(out / "sft", arrays=False).run["taught"]
    flags = ["--tasks", f"{chats}:heldout", "--max-per-task", 32, "--max-new-tokens", 96, "--show", 3]
    flags += ["--skip-bad"] * taught["skip_bad"] + [f"--fields={field}" for field in taught["fields"]]
    for when, folder in ("before", "base"), ("after", "sft"):
        log(f"\n== Questions of yours that it was not trained on, {when}")
        core_eval.main([*flags, "--from", out / folder])


@common.stage
def main(argv: common.Words) -> None:
    parser = common.Parser(__doc__)
    parser.add_argument("chats", help="a file or folder of conversations")
    parser.flag("--from", str, None, f"a checkpoint, or what ./run.sh import takes (default: {_MODEL})", dest="parent")
    parser.flag("--out", Path, None, "the folder for base/, the model's own conversations, and sft/", required=True)
    parser.switch("--ask", "only ask held-out questions of the model before and after")
    args, rest = parser.parse_known_args(argv)
    if args.ask:
        return ask(args.chats, args.out)
    given = sft.parse_args(rest)
    reading = common.Reading(given.fields, given.skip_bad)
    rows = common.load_conversations(common.Source(args.chats), None, 0, reading)  # a mistake shows before the download
    common.start_jax()
    args.out.mkdir(parents=True, exist_ok=True)
    pretrained(args.parent, args.out / "base", ["--overwrite"] * given.overwrite)
    parent = common.load_checkpoint(args.out / "base", arrays=False)
    if parent.run.get("like", parent.run["stage"]) == "pretrain":
        raise UserError("that is a base model, which cannot chat yet; name a chat model, or give it to midtrain.py")

    lengths = sorted(len(parent.tokenizer.render(row.messages).tokens) - 1 for row in rows)
    length = 64 if lengths[-1] <= 64 else 128  # no longer than the user's rows are padded to, if that can be helped
    replay = args.out / f"own-{parent.fingerprint}-{length}.jsonl"
    if not replay.exists():
        log("the model is writing conversations of its own, so that it keeps what it knows")
        own = own_conversations(common.load_model(parent, given.dtype, given.other_code), length)
        with common.write_atomically(replay) as file:
            file.writelines(f"{json.dumps({'messages': row.messages})}\n".encode() for row in own)
    # It must not be taught its old answer to a question of the user's.
    own, _ = common.keep_apart(common.load_conversations(common.Source(str(replay)), None), rows)
    (kept := args.out / "replay.jsonl").write_text("".join(json.dumps({"messages": x.messages}) + "\n" for x in own))

    passes = max(2, math.ceil(_LEAST_ROWS / len(rows)))
    sources = f"{args.chats}:x{passes}", f"{kept}:x{max(1, round(passes * len(rows) / 2 / len(own)))}"
    flags = ["--from", args.out / "base", "--out", args.out / "sft", "--data", *sources]
    flags += ["--val-data", f"{args.chats}:heldout", "--eval-every", 0, "--eval-tokens", 8192]
    flags += ["--num-epochs", 1, "--examples-per-step", 16, *["--remat"] * (lengths[-1] > 1024), *rest]
    os.execv(sys.executable, [sys.executable, sft.__file__, *map(str, flags)])  # which frees all that this has held


if __name__ == "__main__":
    common.run_script(main)
