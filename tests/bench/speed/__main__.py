"""Time jaxchat on this machine's CPU, beside a checkout of nanochat or of another jaxchat if one is given.

    python tests/bench/speed --data DATA [--nanochat CHECKOUT --python PYTHON_WITH_TORCH] [--beside CHECKOUT]

DATA holds corpus/*.parquet, eval_bundle/ and task_data/, as the reference data does. Each side of a comparison has a
process of its own, warms up, picks its best setting, and then takes turns with the other. Run nothing else meanwhile.
Peak memory is the process's, so it covers compiling and every setting tried.
`sft` and `rl` run those scripts whole, once for each jaxchat, from an empty compilation cache.
"""

import argparse
import contextlib
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(folder) for folder in HERE.parents[1:3]]

import numpy as np
import support

import common

SIZES = {
    "small": common.Config(4, 128, 2, 2, 256, 4096, "SSSL"),
    "medium": common.Config(6, 384, 6, 6, 512, 8192, "L"),
}
WORKS = ("train", "decode", "rollouts", "core", "sft", "rl", "bpe", "feed", "growth")


def compare(args, job, rounds, *, alone=False):
    """For each side: its setting, compile time, peak memory and rates."""
    sides = {"jaxchat": (sys.executable, "ours.py", HERE)}
    if args.nanochat and not alone:
        sides["nanochat"] = args.python, "theirs.py", args.nanochat
    if args.beside and not alone:
        sides["beside"] = sides["jaxchat"]
    if args.bfloat16 and "config" in job:
        sides["bfloat16"] = sides["jaxchat"]
    results, workers = {}, {}
    with contextlib.ExitStack() as stack:
        for name, (python, script, folder) in sides.items():
            own = {"out": str(args.work / name), "dtype": "bfloat16" if name == "bfloat16" else "float32"}
            own["checkout"] = str(args.beside if name == "beside" else support.ROOT)
            command = [python, HERE / script, json.dumps(job | own)]
            errors = stack.enter_context(tempfile.TemporaryFile("w+"))
            process = subprocess.Popen(
                command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True, bufsize=1
            )
            workers[name] = stack.enter_context(process), errors
            results[name] = read_answer(*workers[name]) | {"rates": []}
        for _ in range(rounds):
            for name, (process, errors) in workers.items():
                time.sleep(0.3)  # the other side's threads spin for a while before they sleep
                print(file=process.stdin)
                answer = read_answer(process, errors)
                results[name]["rates"].append(answer["rate"])
                results[name]["peak"] = answer["peak"]
    return results


def read_answer(process, errors):
    if line := process.stdout.readline():
        return json.loads(line)
    errors.seek(0)
    sys.exit(f"{process.args[1]} failed:\n{errors.read()[-3000:]}")


def report(title, unit, results, share_per_unit=None):
    medians = {name: statistics.median(side["rates"]) for name, side in results.items()}
    ratios = [f"{medians['jaxchat'] / medians[name]:.2f}x {name}" for name in ("nanochat", "beside") if name in medians]
    print(f"{title}: {', '.join(ratios)}")
    for name, side in results.items():
        facts = [f"{medians[name]:,.1f} {unit} ({min(side['rates']):,.1f} to {max(side['rates']):,.1f})"]
        facts += [f"peak {side['peak'] / 2**20:,.0f} MiB", f"compiling {side['compile']:.1f} s", side["setting"]]
        facts += [f"{medians[name] * share_per_unit:.0%} of the matrix rate"] if share_per_unit else []
        print(f"  {name:8} {', '.join(filter(None, facts))}", flush=True)


def make_tokens(args, vocab_size):
    out = args.work / f"tokens-{vocab_size}"
    support.run("tok", "--data", args.data / "corpus", "--vocab-size", vocab_size, "--no-keep-marks", "--out", out)
    tokenizer = common.load_tokenizer(out / "tokenizer.tiktoken")
    (out / "encoding.pkl").write_bytes(pickle.dumps(tokenizer.encoding))
    return out, tokenizer


def time_model(args, size, matrix_rate):
    config = SIZES[size]
    tokens, tokenizer = make_tokens(args, config.vocab_size)
    problems = common.load_conversations(common.Source("gsm8k", limit=16), tokenizer)
    prompts = [tokenizer.prompt(problem.messages[:-1]) for problem in problems]
    job = {"config": dict(list(asdict(config).items())[:7]), "tokens": str(tokens), "new_tokens": 128}
    if "train" in args.only:
        microbatches = [tokens // config.context for tokens in args.microbatches]
        train = {"work": "train", "batch": 4096, "microbatches": microbatches, "trials": 2}
        train["steps"] = 6 if size == "small" else 1
        share = common.flops_per_token(config) / matrix_rate
        report(f"Training, {size}", "tokens/s", compare(args, job | train, 7), share)
    for samples in (1, 16) if "decode" in args.only else ():
        decode = {"work": "decode", "prompts": prompts[:1], "samples": samples}
        report(f"Decoding {samples} row(s), {size}", "tokens/s", compare(args, job | decode, 5))
    if "rollouts" in args.only:
        rollouts = {"work": "rollouts", "prompts": prompts, "samples": 16}
        report(f"Rollouts, 16 questions x 16 samples, {size}", "tokens/s", compare(args, job | rollouts, 3))
    if "core" in args.only:
        core = {"work": "core", "bundle": str(args.data / "eval_bundle"), "rows": 24}
        report(f"CORE arc_easy, 10 shots, {size}", "rows/s", compare(args, job | core, 3))


def time_stage(args, title, stage, *flags):
    """The whole script, with its start, compiling and validation, and its median step."""
    found = {}
    for name, root in {"jaxchat": support.ROOT, "beside": args.beside}.items():
        if root:
            out, began = args.work / f"{stage}-{name}", time.monotonic()
            support.run(stage, *flags, "--out", out, root=root, env={"JAX_COMPILATION_CACHE_DIR": f"{out}-cache"})
            lines = support.read_metrics(out)
            tokens = np.diff([0, *(line["tokens"] for line in lines)])
            steps = [count / line["tokens_per_s"] for count, line in zip(tokens, lines, strict=True) if count]
            found[name] = time.monotonic() - began, statistics.median(steps), lines[-1]
    ratios = np.divide(found["beside"][:2], found["jaxchat"][:2]) if args.beside else None
    print(title + (": {:.2f}x in all, and {:.2f}x for a step".format(*ratios) if args.beside else ""))
    for name, (whole, step, last) in found.items():
        facts = f"{last['tokens']:,} tokens computed, last loss {last['loss']:.5f}"
        print(f"  {name:8} {whole:.0f} s in all, {step:.2f} s for the median step, {facts}", flush=True)


def time_sft(args):
    config, model = replace(SIZES["small"], context=2048), args.work / "untrained"
    # The other checkout writes the model, since an older one cannot open today's format.
    shape = ["--depth", config.depth, "--aspect-ratio", config.width // config.depth, "--head-dim", config.head_dim]
    step = "--max-seq-len 2048 --total-batch-size 2048 --num-iterations 1 --eval-tokens 2048".split()
    tokens = make_tokens(args, config.vocab_size)[0]
    support.run("pretrain", "--data", tokens, *shape, *step, "--out", model, root=args.beside or support.ROOT)
    data = ["--data", "arc-easy", "arc-challenge", "gsm8k", args.data / "chat" / "mtbench101.jsonl"]
    flags = ["--from", model, *data, "--num-iterations", 24, "--eval-tokens", 32 * 2048, "--init-lr-frac", 0.02]
    time_stage(args, "SFT, small at context 2,048, 24 steps", "sft", *flags)


def time_rl(args):
    flags = """--data long-stories:4000 stories:4000 arithmetic:1000 --val-data long-stories:test --init-lr-frac 1
    --num-iterations 80 --examples-per-step 16 --num-samples 4 --max-new-tokens 32
    --eval-every 20 --eval-examples 128 --eval-samples 4 --save-minutes 1
    --keep arithmetic:300 stories:1000 spelling:300 counting:300 identity:200"""
    time_stage(args, "RL, 80 steps", "rl", "--from", args.rl_from, *flags.split())


def time_bpe(args):
    files = sorted((args.data / "corpus").glob("*.parquet"))
    texts = [text for file in files for text in common.load_tool("convert").documents(file, "text")]
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    common.write_json(args.work / "texts.json", texts)
    job = {"work": "bpe", "texts": str(args.work / "texts.json"), "bytes": megabytes, "merges": 32768 - 9}
    results = compare(args, job, 5)
    report(f"BPE, {megabytes:.0f} MB to 32,768 tokens", "MB/s", results)
    if len({(args.work / name).read_bytes() for name in results}) > 1:
        sys.exit("the two sides learned different merges")


def time_feeding(args, tokens, title):
    for packing in ("keep", "crop"):
        job = {"work": "feed", "tokens": str(tokens), "packing": packing}
        report(f"{title}, --packing {packing}", "tokens/s", compare(args, job, 5, alone=True))


def time_growth(args):
    """The larger corpus is ten copies, so its distinct words, which tok.py holds in memory, are the same."""
    for copies in (1, 10):
        out = args.work / f"copies-{copies}"
        job = {"work": "tokenize", "sources": [str(args.data / "corpus")] * copies, "tokens": str(out)}
        report(f"tok.py, {copies} x the corpus", "MB/s", compare(args, job, 1, alone=True))
        mapped = sum(file.stat().st_size for file in out.glob("train_*.tokens")) / 2**20
        time_feeding(args, out, f"Feeding {copies} x the corpus (the peak counts {mapped:,.0f} MiB of mapped files)")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("--data", "--nanochat", "--python", "--beside"):
        parser.add_argument(name, type=lambda text: Path(text).absolute(), required=name == "--data")
    parser.add_argument("--rl-from", type=Path, metavar="DIR", help="a demo's sft folder, without which rl is left out")
    parser.add_argument("--only", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    tokens = [512, 1024, 2048, 4096]
    parser.add_argument("--microbatches", nargs="+", type=int, choices=tokens, default=tokens, help="in tokens")
    parser.add_argument("--bfloat16", action="store_true", help="also time our models in bfloat16, as another side")
    args = parser.parse_args()
    if bool(args.nanochat) != bool(args.python):
        parser.error("--nanochat and --python go together")
    if args.nanochat and not (args.nanochat / "nanochat" / "gpt.py").is_file():
        parser.error(f"{args.nanochat} is not a checkout of nanochat")
    if args.python and not args.python.is_file():
        parser.error(f"{args.python} is not a Python program")
    for pattern in ("corpus/*.parquet", "eval_bundle/eval_data", "task_data/openai--gsm8k"):
        if not any(args.data.glob(pattern)):
            parser.error(f"{args.data} lacks {pattern}")
    with tempfile.TemporaryDirectory() as folder:
        args.work = Path(folder)
        os.environ |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "JAXCHAT_DATA": str(args.data)}
        os.environ["NANOCHAT_BASE_DIR"] = folder
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{folder}/inductor")  # so both sides compile from nothing
        matmuls = compare(args, {"work": "matmuls"}, 5)
        matrix_rate = max(statistics.median(side["rates"]) for side in matmuls.values())
        rates = ", ".join(f"{name} {statistics.median(side['rates']) / 1e9:.0f}" for name, side in matmuls.items())
        print(f"Matmuls on {os.cpu_count()} cores, in GFLOP/s: {rates}. The highest is the matrix rate.")
        for size in args.sizes if {"train", "decode", "rollouts", "core"} & {*args.only} else ():
            time_model(args, size, matrix_rate)
        if "sft" in args.only:
            time_sft(args)
        if "rl" in args.only and args.rl_from:
            time_rl(args)
        if "bpe" in args.only:
            time_bpe(args)
        if "feed" in args.only:
            time_feeding(args, make_tokens(args, 32768)[0], "Feeding batches from one core")
        if "growth" in args.only:
            time_growth(args)


if __name__ == "__main__":
    main()
