"""Time and peak memory of reading data, at a usual size and at ten times that. The data are made up, and seeded.

    python tests/bench/reading.py [--only jsonl json csv parquet smoltalk text tokens chinese]

Each measurement has a process of its own. The seconds are its CPU time after the imports.
"""

import argparse
import contextlib
import csv
import io
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path[:0] = [str(folder) for folder in Path(__file__).resolve().parents[1:3]]

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import support

import common
import tok

convert = common.load_tool("convert")
SIZES = {"jsonl": 10_000, "json": 10_000, "csv": 10_000, "parquet": 10_000, "smoltalk": 46_000}  # conversations
SIZES |= {"text": 2 * 10**7, "tokens": 10**8, "chinese": 2 * 10**7}  # bytes


def chats(count):
    texts = support.generated_text(1009)
    roles = ("user", "assistant") * 2
    return [
        {"messages": [{"role": role, "content": f"{n} {texts[(n + at) % 1009]}"} for at, role in enumerate(roles)]}
        for n in range(count)
    ]


def chinese(size):
    """Clauses of words of one to three characters, both drawn by Zipf's law, so that few clauses repeat."""
    rng = np.random.default_rng(0)

    def zipf(choices, count):
        weights = 1 / np.arange(3, choices + 3)
        return rng.choice(choices, count, p=weights / weights.sum())

    letters = iter(zipf(5000, 300_000) + 0x4E00)
    words = ["".join(chr(next(letters)) for _ in range(length)) for length in rng.choice([1, 2, 2, 2, 3], 100_000)]
    drawn = np.array(words, object)[zipf(len(words), size // 6)]
    drawn[rng.random(len(drawn)) < 0.16] += "，"
    return ["".join(part) for part in np.array_split(drawn, size // 3000)]


def write(work, size, folder):
    if work == "chinese":
        pq.write_table(pa.table({"text": chinese(size)}), folder / "a.parquet", row_group_size=1024)
    elif work == "tokens":  # `size` bytes, in files of the usual 100 MB
        tokens = np.tile(np.array([256, *[7] * 999], "<u2"), 50_000)
        manifest = tok._start_folder(folder, support.byte_tokenizer()) | {"recipe": {}, "code": "", "seconds": 0}
        for name in (f"train_{index:05d}" for index in range(size // tokens.nbytes)):
            tokens.tofile(folder / f"{name}.tokens")
            np.full(50_000, 1000, "<u4").tofile(folder / f"{name}.lengths")
            counts = {"tokens": len(tokens), "documents": 50_000, "bytes": 0, "crc32": zlib.crc32(tokens)}
            manifest["train"].append({"name": name} | counts)
        common.write_json(folder / "tokens.json", manifest)
    elif work == "text":  # on one line, which is the hardest to cut into pieces
        text = "<|endoftext|>".join(support.generated_text(1009))
        (folder / "a.txt").write_text(text * (size // len(text)))
    elif work == "csv":
        with (folder / "a.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["messages"], *([row["messages"]] for row in chats(size))])
    elif work == "jsonl":
        support.write_jsonl(folder / "a.jsonl", chats(size))
    elif work == "json":
        (folder / "a.json").write_text(json.dumps(chats(size)))
    else:
        if work == "smoltalk":
            (folder := folder / "task_data/HuggingFaceTB--smol-smoltalk/default/train").mkdir(parents=True)
            common.write_json(folder / "manifest.json", ["a.parquet"])
        pq.write_table(pa.Table.from_pylist(chats(size)), folder / "a.parquet", row_group_size=10_000)


def measure(work, folder):
    os.environ["JAXCHAT_DATA"], began = str(folder), time.process_time()
    with contextlib.redirect_stderr(io.StringIO()):
        if work == "chinese":
            tok.main(["--data", folder / "a.parquet", "--out", folder / "tokens"])
        elif work == "text":
            sum(1 for _ in convert.documents(folder / "a.txt", "text"))
        elif work == "tokens":
            sum(1 for _ in common.Corpus(folder, "train"))
        else:
            source = common.parse_source("smoltalk:10000" if work == "smoltalk" else str(folder))
            common.load_conversations(source, support.byte_tokenizer())
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    return f"{time.process_time() - began:.1f} s, {peak:,.0f} MiB"


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=SIZES, default=SIZES)
    for work in parser.parse_args().only:
        for size in (SIZES[work], 10 * SIZES[work]):
            with tempfile.TemporaryDirectory() as folder:
                alone(write, work, size, Path(folder))
                print(f"{work}, {size:,}: {alone(measure, work, Path(folder))}", flush=True)
