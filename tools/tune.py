"""Teach your conversations to a pretrained chat model, and keep what it knew. `./run.sh tune` calls this twice.

python tools/tune.py chats.jsonl --out runs/tune [--from NAME_OR_DIR] [flags of sft.py]     train
python tools/tune.py chats.jsonl --out runs/tune --ask      ask held-out questions, before and after

A few dozen steps on one topic spoil a small model's other answers. So the model first writes questions of its own and
answers them, and about a third of the rows are those.
"""

import json
import math
import os
import re
import shlex
import sys
from argparse import Namespace
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(_ROOT))

import common
import core_eval
import sft
from common import Conversation, Conversations, Sampling, UserError, generate, is_checkpoint, load_checkpoint, log

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CONTEXT = 2048  # at most, so that a row's activations fit in a laptop's memory
_OWN_TOKENS = 128  # in a conversation that the model writes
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
        text = tokenizer.spoken(tokens)
        # Refusals would vie with the user's answers, and a reply without its calculator calls would teach guessing.
        if all(sampled) and (found := re.match(rf"(?is)(?!.*(sorry|apolog|as an? ai)){whole}", text)):
            rows.append(Conversation([*turns, {"role": "assistant", "content": found[0]}]))
    return rows


def find_model(name: str, out: Path) -> Path:
    """A checkpoint's folder. Any other model is imported once, into a folder named for its files or its name."""
    if is_checkpoint(given := Path(name)):
        return given
    if given.exists() and not (given / "config.json").exists():
        raise UserError(f"{name} is neither a checkpoint, such as runs/demo/sft, nor a Llama with a config.json")
    files = sorted(filter(Path.is_file, given.glob("*")))
    folder = out / f"pretrained-{common.fingerprint_files(files) if files else common.digest(name.encode())}"
    if not is_checkpoint(folder):
        common.load_tool("import_llama").main([name, "--out", folder, "--max-seq-len", _CONTEXT, "--overwrite"])
    return folder


def ask(args: Namespace) -> None:
    folder = args.out / "sft"
    flags = ["--tasks", *(args.val_data or [f"{args.chats}:heldout"])]
    flags += "--max-per-task 32 --max-new-tokens 96 --show 3".split()
    flags += ["--skip-bad"] * args.skip_bad + [f"--fields={field}" for field in args.fields]
    for when, model in ("before", load_checkpoint(folder, arrays=False).run["taught"]["parent"]), ("after", folder):
        log(f"\n== Questions of yours that it was not trained on, {when}")
        core_eval.main([*flags, "--from", model])
    print(f"\nTo carry on:  {shlex.join([sys.executable, str(_ROOT / 'chat.py'), '--from', str(folder)])}")


@common.stage
def main(argv: common.Words) -> None:
    parser = common.Parser(__doc__)
    parser.add_argument("chats", help="a file or folder of conversations")
    parser.flag("--from", str, _MODEL, "a checkpoint, or what ./run.sh import takes", dest="parent")
    parser.flag("--out", Path, None, "the folder for the imported model, the data and sft/", required=True)
    parser.flag("--val-data", str, [], "other questions to be tested on, so that all of yours are trained", nargs="+")
    common.add_fields_flag(parser)
    parser.switch("--ask", "only ask held-out questions of the model before and after")
    args, rest = parser.parse_known_args(argv)
    given, out = sft.parse_args(rest), args.out
    if args.ask:
        return None if given.preview or given.download_only else ask(args)
    reading = common.Reading(args.fields, args.skip_bad)
    rows, held = common.load_mixture([args.chats], args.val_data, None, 0, reading)  # before any download
    common.start_jax()
    parent = load_checkpoint(folder := find_model(args.parent, out), arrays=False)
    if parent.like == "pretrain":
        raise UserError(f"{args.parent} is a base model, which cannot chat; name a chat model, or use midtrain.py")

    data = out / f"data-{common.digest(repr((parent.fingerprint, rows, held, given.seed)).encode())}"
    yours, held_out, replay = (data / f"{name}.jsonl" for name in ("yours", "held-out", "replay"))
    if not replay.exists():
        if is_checkpoint(out / "sft") and not (given.overwrite or given.preview):
            raise UserError(f"{out} has other conversations, model or seed; give REDO=sft, or another RUN_DIR")
        log("the model is writing conversations of its own, so that it keeps what it knows")
        own = own_conversations(common.load_model(parent, given.dtype, given.other_code), _OWN_TOKENS, given.seed)
        own, _ = common.keep_apart(own, rows)  # it must not be taught its old answer to a question of the user's
        data.mkdir(parents=True, exist_ok=True)
        for path, conversations in (yours, rows), (held_out, held), (replay, own):
            with common.write_atomically(path) as file:
                file.writelines(f"{json.dumps({'messages': row.messages})}\n".encode() for row in conversations)
    if not args.val_data:
        log(f"it is not taught those in {held_out}; to teach all, give other questions in --val-data")

    longest = max(len(parent.tokenizer.render(row.messages).tokens) for row in rows)
    passes = max(2, math.ceil(_LEAST_ROWS / len(rows)))
    repeats = round(passes * len(rows) / 2 / replay.read_text().count("\n")) or 1
    flags = "--from", folder, "--out", out / "sft", "--data", f"{yours}:x{passes}", f"{replay}:x{repeats}"
    recipe = "--num-epochs 1 --examples-per-step 16 --eval-every 0 --eval-tokens 8192" + " --remat" * (longest > 512)
    if (devices := common.choose_devices(parent.config.head_dim)).on_cpu:  # 512 tokens at a time, to save memory
        recipe += f" --device-batch-size {max(1, 512 // devices.count // common.bucket(max(longest, _OWN_TOKENS)))}"
    command = sft.__file__, *flags, "--val-data", held_out, *recipe.split(), *rest
    os.execv(sys.executable, [sys.executable, *map(str, command)])  # which frees all that this has held


if __name__ == "__main__":
    common.run_script(main)
