"""Named data: downloads from a stand-in hub, public data sets, generated tasks, and their own rules."""

import hashlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import hub
import numpy as np
import pytest
import support
import tasks

import common

BODY = hub.parquet([{"text": np.random.default_rng(0).bytes(20_000).hex()}])
solves = tasks.BENCHMARKS["humaneval"]


def load(name, split=None, limit=None, seed=0):
    return tasks.load(name, split, limit, seed, [b" nation", b" a", b"ing"])


def asked(record):
    return record["messages"][0]["content"]


def parts(record):
    """Of the last reply, as common.py makes them."""
    return common._with_calls(record["messages"][-1]["content"])


def said(record):
    return "".join(part["text"] for part in parts(record) if part["type"] == "text")


def calls(record):
    texts = [part["text"] for part in parts(record) if part["type"] != "text"]
    return list(zip(texts[::2], texts[1::2], strict=True))


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXCHAT_DATA", str(tmp_path / "data"))
    return tmp_path / "data"


@pytest.fixture
def server(data, monkeypatch):
    with hub.serve() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("JAXCHAT_BUNDLE_URL", f"{server.url}/eval_bundle.zip")
        # What huggingface_hub reads from the environment at import, which may have happened already.
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        server.waits = []
        monkeypatch.setattr(time, "sleep", server.waits.append)
        server.files |= {hub.shard_address(0): BODY, hub.shard_address(1): BODY, "/eval_bundle.zip": hub.bundle()}
        yield server


@pytest.fixture
def real_data(shared, server, monkeypatch):
    monkeypatch.setenv("JAXCHAT_DATA", str(shared / "data"))


def store(data, folder, *tables):
    """Fill a split's folder as nanochat does."""
    (folder := data / "task_data" / folder).mkdir(parents=True, exist_ok=True)
    names = [f"{index:05d}.parquet" for index in range(len(tables))]
    for name, rows in zip(names, tables, strict=True):
        (folder / name).write_bytes(hub.parquet(rows))
    (folder / "manifest.json").write_text(json.dumps(names))
    return folder


def contents(folder):
    return sorted(path.name for path in folder.rglob("*") if path.name != ".lock")


# ---- Downloads


def first_shard():
    (path,) = tasks.text_files("climbmix", None, 1)
    return path.read_bytes()


def test_a_cut_body_is_fetched_again(server, data):
    server.faults = ["cut"]
    assert first_shard() == BODY and len(server.seen) == 2
    assert contents(data / "base_data_climbmix") == ["shard_00000.parquet"]


@pytest.mark.parametrize("header", [{"Retry-After": "77"}, {"RateLimit": '"resolvers";r=0;t=77'}])
def test_a_request_to_wait_is_honoured(server, header):
    server.faults = [(429, header, b"")]
    assert first_shard() == BODY and max(server.waits) >= 77


@pytest.mark.parametrize(
    "body",
    [b"<html>Log in</html>".ljust(len(BODY)), BODY[:999], BODY[:4] + bytes(200) + BODY[204:]],
    ids=["a page", "a short file", "a sound footer after damage"],
)
def test_a_wrong_body_never_passes_for_data(server, data, body):
    server.faults = [(200, {}, body)]
    with pytest.raises(ValueError, match="cannot download .*climbmix"):
        first_shard()
    assert not contents(data / "base_data_climbmix")
    assert first_shard() == BODY


def test_a_download_that_keeps_failing_keeps_the_whole_files_and_a_rerun_fetches_the_rest(server, data):
    first_shard()
    server.faults = ["cut"] * 6
    with pytest.raises(ValueError, match="run the command again"):
        tasks.text_files("climbmix", None, 2)
    assert contents(data / "base_data_climbmix") == ["shard_00000.parquet"]
    server.seen.clear()
    assert [path.read_bytes() for path in tasks.text_files("climbmix", None, 2)] == [BODY, BODY]
    assert [path for path, _ in server.seen] == [hub.shard_address(1)]


def test_hosts_that_share_the_folder_download_each_file_once(server, data):
    """New processes, which also show that HF_ENDPOINT is followed and that no telemetry is sent."""
    command = [sys.executable, "-c", "import tasks; tasks.text_files('climbmix', None, 2); tasks.core_bundle()"]
    env = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    hosts = [subprocess.Popen(command, cwd=support.ROOT / "tools", env=env) for _ in range(2)]
    assert [host.wait() for host in hosts] == [0, 0]
    assert sorted(path for path, _ in server.seen) == [hub.shard_address(0), hub.shard_address(1), "/eval_bundle.zip"]


def test_a_missing_file_ends_the_stage_at_once(server, tmp_path):
    server.files.clear()
    done = support.run("tok", "--data", "climbmix:1", "--out", tmp_path / "tokens", status=1)
    assert re.search(r"404.*shard_\d+\.parquet", done.stderr)
    assert len(server.asked) == 1


def test_the_token_goes_to_the_hub_and_nowhere_else(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    with hub.serve() as other:
        other.files["/a"] = BODY
        server.faults = [(302, {"Location": f"{other.url}/a"}, b"")]
        assert first_shard() == BODY
    tasks.core_bundle()
    tokens = [headers["Authorization"] for _, headers in server.seen + other.seen]
    assert tokens == ["Bearer made-up", None, None]


def test_every_name_downloads_into_nanochats_layout_and_then_needs_no_network_or_writing(server, data):
    def use():
        sizes = {name: len(load(name, "test" if name == "humaneval" else None)) for name in tasks._DATA_SETS}
        return sizes, tasks.text_files("climbmix", "validation", None), tasks.core_bundle()

    def dates():
        return {path: path.stat().st_mtime_ns for path in data.rglob("*")}

    hub.stock(server)
    first = use()
    assert list(first[0].values()) == [20, 20, 20, 20, 20, 1]
    assert first[1:] == ([data / "base_data_climbmix/shard_06542.parquet"], data / "eval_bundle")
    assert contents(data / "task_data/cais--mmlu/all/auxiliary_train") == ["00000.parquet"]
    for lock in list(data.rglob(".lock")):
        lock.unlink()
    before, server.files = dates(), {}
    assert use() == first and dates() == before


def test_training_never_takes_climbmixs_validation_shard(server):
    with pytest.raises(ValueError, match="only 6542 training shards"):
        tasks.text_files("climbmix", None, 6543)


def test_the_demos_text_is_the_speeches():
    assert len(tasks.text_files("demo", None, None)) > 200
    with pytest.raises(ValueError, match="no test split"):
        tasks.text_files("demo", "test", None)


@pytest.mark.parametrize(
    "body",
    [b"<html>Sign in</html>", hub.bundle(["copa"]), hub.bundle().replace(b"query", b"quirk", 1)],
    ids=["a page", "too few tasks", "a damaged member"],
)
def test_only_the_whole_bundle_is_unpacked_and_it_stays_in_its_folder(server, data, body):
    server.faults = [(200, {}, body), "cut"]
    server.files["/eval_bundle.zip"] = hub.bundle([*hub.CORE_FILES, "../../../../stray"])
    with pytest.raises(ValueError, match="eval_bundle.zip"):
        tasks.core_bundle()
    assert not contents(data)
    assert [path.stem for path in sorted(tasks.core_bundle().rglob("*.jsonl"))] == hub.CORE_FILES
    assert not list(data.parent.rglob("stray*"))


def test_a_partly_unpacked_bundle_is_completed_from_the_zip_beside_it(server, data):
    (data / "eval_bundle/eval_data/tasks").mkdir(parents=True)
    (data / "eval_bundle/eval_data/tasks/copa.jsonl").touch()
    (data / "eval_bundle.zip").write_bytes(hub.bundle())
    assert len(list(tasks.core_bundle().rglob("*.jsonl"))) == 21 and not server.seen


# ---- Public data sets


def test_rows_come_in_nanochats_order_and_a_limit_parses_little_more_than_its_own(server, data, monkeypatch):
    rows = [{"question": str(number), "answer": "#### 1"} for number in range(3000)]
    store(data, "openai--gsm8k/main/train", rows[:1500], rows[1500:])
    whole, parsed = load("gsm8k"), []
    assert [int(asked(record)) for record in whole] == np.random.default_rng(42).permutation(3000).tolist()
    monkeypatch.setitem(tasks._DATA_SETS, "gsm8k", ("openai/gsm8k", "main", lambda row: parsed.append(row) or row))
    assert [row["question"] for row in load("gsm8k", limit=50)] == list(map(asked, whole[:50]))
    assert len(parsed) < 200 and not server.asked


def test_a_public_data_set_may_lose_a_few_bad_rows_but_not_many_and_a_benchmark_none(server, data, capsys):
    good, bad = {"question": "Six sevens?", "answer": "#### 42"}, {"question": "Six eights?", "answer": None}
    for split in ("train", "test"):
        store(data, f"openai--gsm8k/main/{split}", [*[good] * 20, bad])
    assert len(load("gsm8k")) == 20 and "left out 1 " in capsys.readouterr().err
    with pytest.raises(ValueError, match="cannot read gsm8k: 1 rows"):
        load("gsm8k", "test")
    store(data, "openai--gsm8k/main/train", [good, good, bad])
    with pytest.raises(ValueError, match="cannot read gsm8k: 1 rows"):
        load("gsm8k")


def test_a_damaged_file_is_named_with_its_cure_and_the_cure_works(server, data):
    hub.stock(server)
    folder = store(data, "openai--gsm8k/main/train", [{"question": "?", "answer": "#### 1"}])
    (folder / "00000.parquet").write_bytes(BODY[:999])
    with pytest.raises(ValueError, match=re.escape(f"Remove {folder}")):
        load("gsm8k")
    shutil.rmtree(folder)
    assert len(load("gsm8k")) == 20


def test_smoltalks_turns_run_from_the_user_to_the_assistant(server, data):
    def chat(**contents):
        return {"messages": [{"role": role.rstrip("_"), "content": text} for role, text in contents.items()]}

    plain = chat(user="Hi", assistant="Hello")
    mended = [chat(system="", user="Hi", assistant="Hello"), chat(user="Hi", assistant="Hello", user_="Bye")]
    bad = [chat(user="Hi", assistant=" "), chat(user="Hi", user_="Hi", assistant="Hello")]
    store(data, "HuggingFaceTB--smol-smoltalk/default/test", [plain] * 40 + mended + bad)
    assert load("smoltalk", "test") == [plain] * 42


def test_multiple_choice_is_asked_as_nanochat_asks_it(server):
    hub.stock(server)
    (record,) = load("arc-easy", "test", 1)
    ending = "?\n- a=1\n- b=2\n\nRespond only with the letter of the correct answer."
    assert re.fullmatch(r"Multiple Choice question: \d+" + re.escape(ending), asked(record))
    assert (said(record), record["letters"]) == ("2", ["1", "2"])


# ---- GSM8K


def test_rl_on_gsm8k_pays_by_value_but_only_after_the_mark():
    right = ["#### 1018", "So 3.\n#### 1,018.", "#### 1018.0", "#### $1018", "#### 1018 eggs"]
    wrong = ["1018", "", "#### 1019", "#### 1018/2", "#### 1018 or 7", "#### 1018,5", "#### 7\n#### 1018"]
    assert [reply for reply in right + wrong if tasks.REWARDS["gsm8k"](reply, {"answer": "x\n#### 1,018"})] == right
    assert "humaneval" not in tasks.REWARDS


def test_chatcore_keeps_nanochats_rule_for_gsm8k():
    replies = ["#### 1018", "#### 1018.", "1018", "#### 7\n#### 1018"]
    assert [reply for reply in replies if tasks.BENCHMARKS["gsm8k"](reply, {"answer": "#### 1,018"})] == replies[:1]


def test_gsm8k_reference_answers_are_right(real_data):
    records = load("gsm8k", "test")
    for record in records:
        for rule in (tasks.REWARDS["gsm8k"], tasks.BENCHMARKS["gsm8k"]):
            assert rule(said(record), record) and not rule(said(record) + "1", record)
        assert common.is_correct(said(record), record["answer"])
        assert not common.is_correct(said(record) + "1", record["answer"])
    made = [call for record in records for call in calls(record)]
    assert (len(records), len(made)) == (1319, 4282)
    for call in made:
        assert math.isclose(*(float(common.calculate(text)) for text in call), rel_tol=1e-9), call


# ---- HumanEval


def test_humaneval_reference_solutions_pass_with_only_the_function_that_was_asked_for(real_data):
    def passes(record):
        start = asked(record).rfind("\ndef ") + 1
        return solves(said(record)[start:], record)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(passes, load("humaneval", "test"))) == [True] * 164


PROMPT = "from math import fsum\n\ndef total(*terms):\n    return fsum(terms)\n\ndef add(a, b):\n"
ADDITION = {"messages": [{"role": "user", "content": PROMPT}], "answer": "assert add(1, 2) == 3"}
SOLUTION = "def add(a, b):\n    return fsum([a, b])"


@pytest.mark.parametrize(
    ("reply", "passes"),
    [
        (SOLUTION, True),
        ("def add(a, b):\n    return total(a, b)", True),
        (f"{PROMPT}    return total(a, b)", True),
        (f"Here:\n```python\n{SOLUTION}\n```\nNot this:\n```\nadd = None\n```", True),
        (f"import os\nassert not os.listdir() and 'PATH' not in os.environ\n{SOLUTION}", True),
        ("", False),
        (SOLUTION.replace("b]", "a]"), False),
        (f"{SOLUTION}\nraise SystemExit(0)", False),
        (f"{SOLUTION}\nimport os\nos._exit(0)", False),
        (f"{SOLUTION}\nprint('x' * 2**21)", False),
        pytest.param(
            f"{SOLUTION}\nbytearray(2**31)",
            False,
            marks=pytest.mark.skipif(sys.platform == "darwin", reason="macOS cannot limit memory"),
        ),
    ],
)
def test_code_passes_only_by_getting_through_its_test(reply, passes):
    assert solves(reply, ADDITION) == passes


@pytest.mark.parametrize("ending", ["pass", "while True: pass"])
def test_code_is_stopped_and_its_children_die_with_it(ending, tmp_path):
    # A pipe reads as ended only once every process that holds it has gone.
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    program = f"""import os, time
pipe = os.open({str(tmp_path / "pipe")!r}, os.O_WRONLY)
os.write(pipe, b'started')
if not os.fork():
    time.sleep(20)
    os.write(pipe, b' and survived')
    os._exit(0)
{ending}"""
    assert tasks.runs_to_end(program, seconds=2) == (ending == "pass")
    os.set_blocking(reader, True)
    with open(reader, "rb") as pipe:
        assert pipe.read() == b"started"


# ---- Generated tasks


def wording(record):
    return re.sub(r"\s+", "", asked(record).casefold()).rstrip("?.!")


@pytest.mark.parametrize("name", tasks._GENERATORS)
def test_no_generated_problem_is_in_both_splits_however_it_is_typed(name):
    def problems(split, count):
        records = load(name, split, count, seed=1)
        for record in records[:50]:
            assert common.is_correct(said(record), record.get("answer", said(record)))
            assert "<<" not in said(record)
            assert all(common.calculate(expression) == result for expression, result in calls(record))
        return {*map(wording, records), *(call for record in records for call in calls(record))}

    tested = problems("test", 300)
    assert len(tested) > 20 and not tested & problems("train", 3000)


def test_a_test_asks_each_question_once():
    asked = [wording(record) for record in load("identity", "test")]
    assert len(set(asked)) == len(asked) > 100


def test_what_a_newcomer_types_first_is_trained():
    trained = {wording(record) for name in ("identity", "spelling") for record in load(name)}
    assert {"whoareyou", "spellthewordfreedom", "hi", "hello", "whatisyourname", "whatcanyoudo"} <= trained


def test_a_seed_draws_the_training_problems_and_leaves_the_test_alone():
    assert load("small-talk", None, 9, seed=1) == load("small-talk", None, 9, seed=1) != load("small-talk", None, 9)
    assert load("small-talk", "test", 9, seed=1) == load("small-talk", "test", 9)


@pytest.mark.parametrize(
    ("name", "digest"),
    [("arithmetic", "30230b8a"), ("stories", "14b1a564"), ("long-stories", "6ad8a663"), ("counting", "2eac0862")],
)
def test_a_seed_gives_the_problems_that_it_always_gave(name, digest):
    text = repr([(asked(record), said(record)) for record in load(name, None, 300)])
    assert hashlib.sha256(text.encode()).hexdigest()[:8] == digest


def test_arithmetic_answers_are_what_the_words_ask_for():
    for row in load("arithmetic", limit=2000):
        question = asked(row).lower()
        a, b = map(int, re.findall(r"\d+", question))
        if re.search(r"from|less than", question):
            expected = b - a
        elif re.search(r"/|divide|over|÷|quotient", question):
            expected = a / b
        elif re.search(r"-|minus|take away|less|difference|decrease|reduce|subtract", question):
            expected = a - b
        else:
            expected = a * b if re.search(r"\*|\dx| x |×|times|multipl|product|groups|lots", question) else a + b
        assert int(row["answer"]) == expected, question
