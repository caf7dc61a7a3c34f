"""A stand-in for the sites that hold the data, on 127.0.0.1, with tiny generated files."""

import contextlib
import hashlib
import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import support

CORE_FILES = (
    "agi_eval_lsat_ar arc_challenge arc_easy bigbench_cs_algorithms bigbench_dyck_languages "
    "bigbench_language_identification bigbench_operators bigbench_qa_wikidata bigbench_repeat_copy_logic boolq "
    "commonsense_qa copa coqa hellaswag jeopardy_all lambada_openai openbook_qa piqa squad winograd_wsc winogrande"
).split()


def address(repo, file):
    return f"/datasets/{repo}/resolve/main/{file}"


def shard_address(number):
    return address("karpathy/climbmix-400b-shuffle", f"shard_{number:05d}.parquet")


def parquet(rows):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file)
    return file.getvalue()


def bundle(names=CORE_FILES):
    file, row = io.BytesIO(), json.dumps({"query": "A", "choices": ["b", "c"], "gold": 0}) + "\n"
    with zipfile.ZipFile(file, "w") as archive:
        for name in names:
            archive.writestr(f"eval_bundle/eval_data/tasks/{name}.jsonl", 2 * row)
    return file.getvalue()


class _Handler(BaseHTTPRequestHandler):
    def _begin(self, status, headers, body):
        etag = hashlib.sha256(body).hexdigest()
        self.send_response(status)
        for name, value in ({"Content-Length": len(body), "ETag": etag, "X-Repo-Commit": 40 * "0"} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()

    def _lookup(self):
        if self.path not in self.server.files:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return 200, {}, self.server.files[self.path]

    def do_HEAD(self):
        self.server.asked.append((self.path, self.headers))
        self._begin(*self._lookup())

    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        fault = self.server.faults.pop(0) if self.server.faults else None
        status, headers, body = fault if isinstance(fault, tuple) else self._lookup()
        self._begin(status, headers, body)
        self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve():
    """A server of `files`. It lists HEADs in `asked`, and GETs in `seen`.

    Each entry of `faults`, "cut" or (status, headers, body), spoils one GET. huggingface_hub reads HF_ENDPOINT when it
    is imported, so that variable points only a new process here.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files, server.faults, server.asked, server.seen = {}, [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def stock(server):
    """Everything that the presets download, under the real repositories' names."""
    for shard in (*range(170), 6542):
        server.files[shard_address(shard)] = parquet([{"text": text} for text in support.generated_text(3, shard)])
    numbers = range(20)
    chat = [{"messages": [{"role": r, "content": f"{r} {n}"} for r in ("user", "assistant")]} for n in numbers]
    mmlu = [{"question": f"{n}?", "choices": list("wxyz"), "answer": n % 4} for n in numbers]
    gsm8k = [{"question": f"{n}+1?", "answer": f"<<{n}+1={n + 1}>>\n#### {n + 1}"} for n in numbers]
    arc = [
        {"question": f"{n}?", "choices": {"text": ["a", "b"], "label": ["1", "2"]}, "answerKey": "2"} for n in numbers
    ]
    code = {"prompt": "def f():\n", "canonical_solution": " return 1", "test": "def check(f): f()", "entry_point": "f"}
    for repo, folder, splits, rows in [
        ("HuggingFaceTB/smol-smoltalk", "data", ["test"], chat),
        ("cais/mmlu", "all", ["auxiliary_train", "test"], mmlu),
        ("openai/gsm8k", "main", ["train", "test"], gsm8k),
        ("allenai/ai2_arc", "ARC-Easy", ["train", "test"], arc),
        ("allenai/ai2_arc", "ARC-Challenge", ["train", "test"], arc),
        ("openai/openai_humaneval", "openai_humaneval", ["test"], [code]),
    ]:
        for split in splits:
            server.files[address(repo, f"{folder}/{split}-00000-of-00001.parquet")] = parquet(rows)
    for part in range(4):
        path = address("HuggingFaceTB/smol-smoltalk", f"data/train-{part:05d}-of-00004.parquet")
        server.files[path] = parquet(chat[5 * part : 5 * part + 5])
    server.files["/eval_bundle.zip"] = bundle()
