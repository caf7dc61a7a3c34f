"""A stand-in for the sites that hold the data, on 127.0.0.1, with tiny generated files."""

import contextlib
import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import support

import core_eval


def parquet(rows):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file)
    return file.getvalue()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.seen.append((self.path, dict(self.headers)))
        body = server.files.get(self.path)
        status, headers = (404, {}) if body is None else (200, {})
        if body and "Range" in self.headers:
            status, body = 206, body[int(self.headers["Range"][6:-1]) :]
        length = len(body or b"")
        if server.faults:
            fault = server.faults.pop(0)
            if fault == "cut":
                body = body[: length // 2]
            else:
                status, headers, body = fault
                length = len(body)
        self.send_response(status)
        for name, value in ({"Content-Length": length} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve():
    """A server of `files`. Each entry of `faults`, "cut" or (status, headers, body), spoils one response."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files, server.faults, server.seen = {}, [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def stock(server):
    """Everything that the presets download."""
    for shard in (*range(170), 6542):
        path = f"/datasets/karpathy/climbmix-400b-shuffle/resolve/main/shard_{shard:05d}.parquet"
        server.files[path] = parquet([{"text": text} for text in support.generated_text(3, shard)])
    numbers = range(20)
    chat = [{"messages": [{"role": r, "content": f"{r} {n}"} for r in ("user", "assistant")]} for n in numbers]
    arc = [
        {"question": f"{n}?", "choices": {"text": ["a", "b"], "label": ["1", "2"]}, "answerKey": "2"} for n in numbers
    ]
    code = {"prompt": "def f():\n", "canonical_solution": " return 1", "test": "def check(f): f()", "entry_point": "f"}
    data_sets = {
        "HuggingFaceTB/smol-smoltalk/parquet/default": chat,
        "cais/mmlu/parquet/all": [{"question": f"{n}?", "choices": list("wxyz"), "answer": n % 4} for n in numbers],
        "openai/gsm8k/parquet/main": [
            {"question": f"{n}+1?", "answer": f"<<{n}+1={n + 1}>>\n#### {n + 1}"} for n in numbers
        ],
        "allenai/ai2_arc/parquet/ARC-Easy": arc,
        "allenai/ai2_arc/parquet/ARC-Challenge": arc,
        "openai/openai_humaneval/parquet/openai_humaneval": [code],
    }
    for name, rows in data_sets.items():
        for split in ("auxiliary_train" if "mmlu" in name else "train", "test"):
            server.files[f"/api/datasets/{name}/{split}"] = json.dumps([f"{server.url}/{name}/{split}/0"]).encode()
            server.files[f"/{name}/{split}/0"] = parquet(rows)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as bundle:
        names = {f"{task.folder}/{task.file or name}.jsonl" for name, task in core_eval._CORE.items()}
        for name in names:
            row = json.dumps({"query": "A", "choices": ["b", "c"], "gold": 0}) + "\n"
            bundle.writestr(f"eval_bundle/eval_data/{name}", 2 * row)
    server.files["/eval_bundle.zip"] = file.getvalue()
