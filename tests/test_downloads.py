import threading

import hub
import numpy as np
import pytest
import support

import common

BODY = hub.parquet([{"text": np.random.default_rng(0).bytes(200_000).hex()}])


@pytest.fixture
def server(monkeypatch, tmp_path):
    with hub.serve() as server:
        server.files["/a"] = BODY
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("JAXCHAT_DATA", str(tmp_path / "data"))
        monkeypatch.setattr(common, "_RETRY_SECONDS", (0, 0))
        yield server


def fetch(server, path):
    common.download({path: f"{server.url}/a"}, common.check_parquet)
    assert path.read_bytes() == BODY
    assert not list(path.parent.glob("*.partial"))


@pytest.mark.parametrize("fault", [(200, {}, b"<html>Log in</html>"), (200, {}, BODY[:999]), (503, {}, b"")])
def test_a_bad_response_is_tried_again(server, tmp_path, fault):
    server.faults = [fault]
    fetch(server, tmp_path / "a.parquet")
    assert len(server.seen) == 2


def test_a_cut_body_fails_by_name_and_a_rerun_resumes_it(server, tmp_path):
    server.faults = ["cut"] * 3
    with pytest.raises(common.UserError, match=r"cannot download a\.parquet"):
        fetch(server, tmp_path / "a.parquet")
    assert not (tmp_path / "a.parquet").exists()
    held = (tmp_path / "a.parquet.partial").stat().st_size
    fetch(server, tmp_path / "a.parquet")
    assert held > len(BODY) // 2 and server.seen[-1][1]["Range"] == f"bytes={held}-"


@pytest.mark.parametrize("header", [{"Retry-After": "77"}, {"RateLimit": '"resolvers";r=0;t=77'}])
def test_a_request_to_wait_is_honoured(server, tmp_path, monkeypatch, header):
    waits = []

    class Impatient(threading.Event):
        def wait(self, timeout=None):
            return waits.append(timeout) if timeout else super().wait(timeout)

    monkeypatch.setattr(threading, "Event", Impatient)
    server.faults = [(429, header, b"")]
    fetch(server, tmp_path / "a.parquet")
    assert waits == [77]


def test_a_missing_file_ends_the_stage_at_once(server, tmp_path):
    done = support.run("tok", "--data", "climbmix:1", "--out", tmp_path / "tokens", status=1)
    assert "shard_00000.parquet: HTTP 404" in done.stderr
    assert len(server.seen) == 1


def test_the_token_goes_to_the_hub_and_nowhere_else(server, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    with hub.serve() as other:
        other.files["/a"] = BODY
        server.faults = [(302, {"Location": f"{other.url}/a"}, b"")]
        fetch(server, tmp_path / "redirected.parquet")
        fetch(other, tmp_path / "direct.parquet")
    assert [headers["Authorization"] for _, headers in server.seen] == ["Bearer made-up"]
    assert [headers.get("Authorization") for _, headers in other.seen] == [None, None]


def test_a_data_set_is_cached_as_nanochat_caches_it(server, tmp_path):
    hub.stock(server)
    for _ in range(2):
        rows = common.load_conversations(common.Source("gsm8k", limit=3), support.byte_tokenizer())
    order = np.random.default_rng(42).permutation(20)[:3]
    assert [row.messages[0]["content"] for row in rows] == [f"{n}+1?" for n in order]
    assert common.read_json(tmp_path / "data/task_data/openai--gsm8k/main/train/manifest.json") == ["00000.parquet"]
    assert len(server.seen) == 2
