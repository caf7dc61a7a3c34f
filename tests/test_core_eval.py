"""core_eval.py: the CORE protocol, the scorer, the chat tasks, stored results and the report card."""

import csv
import functools
import http.server
import io
import json
import math
import os
import re
import shutil
import sys
import threading
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
import support

import common
import core_eval
from core_eval import Option, Score, Scorer

BYTES = support.byte_tokenizer()


def evaluate(*args):
    core_eval.main([*map(str, args)])


def saved(folder, **options):
    common.save_checkpoint(folder, support.random_checkpoint(**{"depth": 1} | options))
    return folder


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("random") / "model")


@pytest.fixture
def real_data(shared, monkeypatch):
    monkeypatch.setenv("JAXCHAT_DATA", str(shared / "data"))


def task_path(name):
    task = core_eval._CORE[name]
    return Path("eval_data", task.folder, f"{task.file or name}.jsonl")


def write_task(bundle, name, rows):
    (bundle / task_path(name)).parent.mkdir(parents=True, exist_ok=True)
    support.write_jsonl(bundle / task_path(name), rows)
    return bundle


def facts(count):
    return [{"context": f" q{index} ", "continuation": f"a{index}"} for index in range(count)]


def indifferent(limit=None):
    """A scorer of bytes to which every option is as good as any other."""
    return Scorer(
        lambda text: [256, *text.encode()], lambda rows: [[Score(1.0, True) for _ in row] for row in rows], limit
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def plain_logits(config, devices, params, tokens):
    return common.logits(config, params["lm_head"], common.forward(config, devices, params, tokens)[0])


def reply_with(monkeypatch, write):
    """Stand in for the model in generative tasks. `write(prompt, sample)` gives a reply's tokens."""

    def generate(model, prompts, sampling, samples):
        return [[common.Reply(write(prompt, sample), []) for sample in range(samples)] for prompt in prompts]

    monkeypatch.setattr(common, "generate", generate)


# ---- CORE


def test_core_matches_nanochat(shared, golden_checkpoint, tmp_path, monkeypatch, capsys):
    golden, found = json.loads((shared / "golden/core.json").read_text()), {}
    verdicts, prefill, shapes = core_eval.core_verdicts, common.prefill, set()
    monkeypatch.setattr(common, "load_model", lambda checkpoint, dtype: support.make_model(checkpoint))
    monkeypatch.setattr(core_eval, "core_verdicts", lambda *args: found.setdefault(args[1], verdicts(*args)))
    monkeypatch.setattr(common, "prefill", lambda *args: shapes.add(args[-1].shape) or prefill(*args))
    evaluate("--from", golden_checkpoint, "--bundle", shared / "golden/small_bundle", "--json", tmp_path / "out.json")

    assert list(found) == list(golden["examples"])
    for name, rows in golden["examples"].items():
        assert [verdict.correct for verdict in found[name]] == [row["correct"] for row in rows], name
        for verdict, row in zip(found[name], rows, strict=True):
            assert [[start, len(tokens)] for tokens, start in verdict.options] == row["spans"], name
            np.testing.assert_allclose([score.loss for score in verdict.scores], row["mean_loss"], rtol=0, atol=1e-3)
    result = json.loads((tmp_path / "out.json").read_text())
    assert result["tasks"] == pytest.approx(golden["accuracy"], abs=1e-6)
    assert result["core"] == pytest.approx(golden["core"], abs=1e-6)
    assert len(shapes) == len({length for _, length in shapes}) <= 11  # the buckets up to 4,096
    assert "not the published one" in capsys.readouterr().out


def test_the_table_of_tasks_matches_the_bundle(shared):
    bundle, tasks = shared / "data/eval_bundle", core_eval._CORE
    with (bundle / "eval_meta_data.csv").open() as file:
        baselines = {row["Eval Task"]: float(row["Random baseline"]) / 100 for row in csv.DictReader(file)}
    for name, task in tasks.items():
        assert task.baseline == pytest.approx(baselines[name])
        assert task.rows == (bundle / task_path(name)).read_bytes().count(b"\n")
    for field, suffix, total in zip(("gpt2", "gpt2_xl"), ("", "-xl"), core_eval._GPT2_CORE, strict=True):
        *rows, last = csv.reader((bundle / f"openai-community-gpt2{suffix}.csv").read_text().splitlines()[1:])
        published = {name.strip(): float(accuracy) for name, accuracy, _ in rows}
        assert {name: getattr(task, field) for name, task in tasks.items()} == pytest.approx(published, abs=6e-5)
        assert core_eval.core_score(published) == pytest.approx(float(last[2]), abs=1e-6)
        assert total == round(float(last[2]), 4)


@pytest.mark.parametrize(("count", "at_once"), [(1, 2), (8, 1)])
def test_scores_equal_a_plain_pass_over_each_uncropped_prompt(count, at_once):
    checkpoint, rng = support.random_checkpoint(scale=0.3), np.random.default_rng(0)
    reference = support.make_model(checkpoint)

    def log_probabilities(tokens):
        padded = np.pad(tokens, (0, 768 - len(tokens)))[None]
        scores = plain_logits(reference.config, reference.devices, jax.device_get(reference.params), padded)
        return np.asarray(jax.nn.log_softmax(scores))[0]

    def after(prefix, *tails):
        return [Option(np.append(prefix, rng.integers(256, size=tail)), len(prefix)) for tail in tails]

    long, greedy = rng.integers(256, size=700), rng.integers(256, size=600)  # the context is 64
    for _ in range(3):
        greedy = np.append(greedy, log_probabilities(greedy)[len(greedy) - 1].argmax())
    rows = [
        after(long, 40, 1, 16, 17, 68),  # tails end before, on and past a chunk's end, and at the bucket's
        after(long[:1], 600, 3),  # only BOS is shared
        after(long[:650], 5) + after(np.append(long[:620], [1, 2, 3]), 5),  # contexts differ, as in a schema
        [Option(greedy, 600), Option(np.append(greedy[:-1], (greedy[-1] + 1) % 256), 600)],
        [],
    ]
    scores = core_eval._score(support.make_model(checkpoint, count), at_once, rows)
    for options, found in zip(rows, scores, strict=True):
        for (tokens, start), score in zip(options, found, strict=True):
            table, targets = log_probabilities(tokens)[start - 1 : len(tokens) - 1], tokens[start:]
            assert score.loss == pytest.approx(-table[np.arange(len(targets)), targets].mean(), abs=1e-4)
            assert score.greedy == (table.argmax(axis=1) == targets).all()
    assert [score.greedy for score in scores[3]] == [True, False]


def test_an_option_with_nothing_to_score_wins_only_if_first(tmp_path):
    def picks(choices):
        bundles = (write_task(tmp_path, "copa", [{"query": "q", "choices": choices, "gold": at}]) for at in range(2))
        return [core_eval.core_verdicts(indifferent(), "copa", bundle)[0].correct for bundle in bundles].index(True)

    assert [picks(choices) for choices in (["a", "ab"], ["ab", "a"], ["a", "a"], ["a", "b"])] == [0, 0, 0, 0]
    assert core_eval._likeliest([Score(2, False), Score(math.nan, False), Score(1, False), Score(1, False)]) == 2


def test_a_hard_limit_keeps_the_last_tokens(tmp_path):
    write_task(tmp_path, "coqa", [{"context": "0123456789", "continuation": "yes"}])
    (verdict,) = core_eval.core_verdicts(indifferent(limit=8), "coqa", tmp_path)
    ((tokens, start),) = verdict.options
    assert (bytes(tokens.tolist()), start, verdict.length) == (b"6789 yes", 4, 15)


def test_a_capped_task_still_draws_its_examples_from_all_rows(tmp_path):
    write_task(tmp_path, "squad", facts(30))
    (capped,) = core_eval.core_verdicts(indifferent(), "squad", tmp_path, max_rows=1)
    whole = core_eval.core_verdicts(indifferent(), "squad", tmp_path)
    assert capped.options[0].tokens.tolist() == whole[0].options[0].tokens.tolist()
    for verdict in whole:
        assert len(set(BYTES.decode(verdict.options[0].tokens[1:].tolist()).split("\n\n"))) == 11


@pytest.mark.parametrize("rows", [1, 30])
def test_one_row_at_ten_shots_is_labelled_partial(rows, checkpoint, tmp_path, capsys):
    write_task(tmp_path, "squad", facts(rows))
    out = tmp_path / "new" / "out.json"
    evaluate("--from", checkpoint, "--bundle", tmp_path, "--tasks", "squad", "--max-per-task", 1, "--json", out)
    result, table = json.loads(out.read_text()), capsys.readouterr().out
    assert "core" not in result and result["core_partial"] == result["tasks"]["squad"]
    assert f"CORE (partial: 1 of 22 tasks, {'other settings' if rows == 1 else '1 of 30 rows'})" in table
    assert "0.0583" in table  # GPT-2's
    assert ("1 prompts past the context" in table) == (rows == 30)


def test_only_a_whole_measurement_has_the_bare_name():
    whole = {name: core_eval._Result(1.0, task.rows, task.rows) for name, task in core_eval._CORE.items()}
    whole |= {name: core_eval._Result(0.25, 9, 9) for name in core_eval._CHAT}
    assert [mean[:3] for mean in core_eval._means(whole)] == [("core", "CORE", 1.0), ("chat_core", "ChatCORE", 0.1)]
    for change in ({"rows": 8}, {"standard": False}):
        less = whole | {name: whole[name]._replace(**change) for name in ("copa", "gsm8k")}
        assert [mean.key for mean in core_eval._means(less)] == ["core_partial", "chat_core_partial"]


def test_the_bundle_downloads_once_and_stays_in_its_folder(tmp_path, monkeypatch):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in {f"eval_bundle/{path}" for path in [*map(task_path, core_eval.CORE_TASKS), "../../stray"]}:
            archive.writestr(name, name)
    bodies = [b"<html>Sign in</html>", content.getvalue()]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(bodies.pop(0))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("JAXCHAT_BUNDLE_URL", f"http://127.0.0.1:{server.server_port}/bundle.zip")
        monkeypatch.setenv("JAXCHAT_DATA", str(tmp_path / "data"))
        monkeypatch.setattr(jax, "devices", lambda: pytest.fail("a device was touched"))
        try:
            for _ in range(2):
                evaluate("--download-only", "--tasks", "core", "bpb", "arithmetic")
        finally:
            server.shutdown()
    assert not bodies and not list(tmp_path.rglob("stray"))
    for path in map(task_path, core_eval.CORE_TASKS):
        assert (tmp_path / "data/eval_bundle" / path).read_text() == f"eval_bundle/{path}"


# ---- Chat tasks


def test_multiple_choice_takes_the_likeliest_letter(checkpoint, tmp_path, monkeypatch):
    model = support.make_model(common.load_checkpoint(checkpoint))
    problems = [common._multiple_choice(f"{n}?", "xyz", "123" if n % 2 else "ABC", "") for n in range(8)]
    prompts = np.array([BYTES.prompt(problem.messages[:-1]) for problem in problems])
    scores = np.asarray(plain_logits(model.config, model.devices, jax.device_get(model.params), prompts))[:, -1]
    for index, problem in enumerate(problems):
        ranked = sorted(problem.letters, key=lambda letter: -scores[index, ord(letter)])
        problems[index] = problem._replace(answer=ranked[index >= 6])
    monkeypatch.setattr(common, "load_conversations", lambda *_: problems)
    evaluate("--from", checkpoint, "--tasks", "identity", "--json", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())["tasks"] == {"identity": 6 / 8}


def test_a_file_of_questions_gets_pass_at_k_and_counts_what_does_not_fit(checkpoint, tmp_path, monkeypatch):
    file = support.write_jsonl(tmp_path / "q.jsonl", [{"question": "x" * n, "answer": 7} for n in (1, 100)])
    special = BYTES.special
    right = [*b"It is 7", special.python_start, *b"8", special.python_end, special.assistant_end]
    reply_with(monkeypatch, lambda prompt, sample: right if len(prompt) > 100 and sample == 2 else [*b"6"])
    evaluate("--from", checkpoint, "--tasks", file, "--num-samples", 4, "--json", tmp_path / "out.json")
    entry = json.loads((tmp_path / "out.json").read_text())["details"][str(file)]
    assert entry["pass_at"] == {"pass@1": 1 / 8, "pass@2": 1 / 4, "pass@4": 1 / 2}
    assert (entry["value"], entry["too_long"], entry["cut"], entry["settings"]["temperature"]) == (1 / 8, 1, 7, 1)


def test_chat_core_is_whole_only_with_humaneval(real_data, checkpoint, tmp_path, monkeypatch, capsys):
    load, out = common.load_conversations, tmp_path / "out.json"
    names = {"arc-easy": 0, "arc-challenge": 0, "mmlu": 0, "gsm8k": 1, "humaneval": 1}
    tests = {name: load(common.Source(name, "test", 2), BYTES) for name in names}
    replies = {tuple(BYTES.prompt(row.messages[:-1])): BYTES.render(row.messages) for row in sum(tests.values(), [])}
    monkeypatch.setattr(common, "load_conversations", lambda source, *_: tests[source.name] * (source.split == "test"))
    reply_with(monkeypatch, lambda prompt, _: replies[tuple(prompt)].tokens[len(prompt) :].tolist())
    monkeypatch.setattr(core_eval, "_score", lambda _, __, rows: indifferent().score(rows))

    evaluate("--from", checkpoint, "--tasks", "chat", "--json", out)
    assert "ChatCORE (partial: 4 of 5 tasks)" in capsys.readouterr().out
    assert "chat_core" not in json.loads(out.read_text())
    evaluate("--from", checkpoint, "--tasks", "chat", "--json", out, "--allow-code")
    result = json.loads(out.read_text())
    assert result["tasks"]["gsm8k"] == result["tasks"]["humaneval"] == 1
    guessed = [(np.mean([row.answer == "A" for row in tests[name]]) - 0.25) / 0.75 for name in list(names)[:3]]
    assert result["chat_core"] == pytest.approx((sum(guessed) + 2) / 5) and "chat_core_partial" not in result


def test_gsm8k_reference_answers_are_right(real_data):
    problems = common.load_conversations(common.Source("gsm8k", "test"), BYTES)
    calls = []
    for problem in problems:
        reply = BYTES.render(problem.messages).tokens[len(BYTES.prompt(problem.messages[:-1])) :].tolist()
        assert common.is_correct(BYTES.spoken(reply), problem.answer)
        assert not common.is_correct(BYTES.spoken(reply) + "1", problem.answer)
        calls += re.findall(r"<<([^<>]*)=([^<>=]*)>>", problem.answer)
    results = [(common.calculate(expression), expected) for expression, expected in calls]
    same_text = sum(ours == theirs for ours, theirs in results)
    values = [(ours, common.calculate(theirs)) for ours, theirs in results]
    same_value = sum(bool(a and b) and math.isclose(float(a), float(b), rel_tol=1e-9) for a, b in values)
    print(f"{len(calls)} calculator calls: {same_text} give the same text, and {same_value} the same value")
    assert len(problems) == 1319 and same_value == len(calls)


def test_humaneval_reference_solutions_pass(real_data):
    problems = common.load_conversations(common.Source("humaneval", "test"), BYTES)
    passed = common.parallel_map(lambda row: core_eval._solves(row.messages[-1]["content"], row), problems)
    assert list(passed) == [True] * 164


ADDITION = common.Conversation(
    [{"role": "user", "content": "from math import fsum\n\ndef add(a, b):\n"}], "assert add(1, 2) == 3"
)
SOLUTION = "def add(a, b):\n    return fsum([a, b])"


@pytest.mark.parametrize(
    ("reply", "passes"),
    [
        (SOLUTION, True),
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
    assert core_eval._solves(reply, ADDITION) == passes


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
    assert core_eval._runs_to_end(program, seconds=2) == (ending == "pass")
    os.set_blocking(reader, True)
    with open(reader, "rb") as pipe:
        assert pipe.read() == b"started"


@pytest.mark.parametrize("name", common._GENERATORS)
def test_no_generated_problem_is_both_trained_and_tested(name):
    def questions(source, seed):
        return {row.messages[0]["content"] for row in common.load_conversations(source, BYTES, seed)}

    tested = questions(common.parse_source(core_eval._test_source(f"{name}:200")), 0)
    assert len(tested) > 20 and not tested & questions(common.Source(name, "train", 2000), 1)


# ---- Bits per byte


def test_bits_per_byte_counts_utf8_bytes():
    text = "한국어 🙂 naïve 👩‍👩‍👧"
    tokenizer = common.Tokenizer([*BYTES.pieces, "🙂".encode()[:2], "한".encode()[:2], "한".encode()])
    tokens = np.array([tokenizer.special.bos, *tokenizer.encode(text), tokenizer.special.bos])
    model = support.make_model(support.random_checkpoint(tokenizer, scale=0, depth=1))  # all tokens are as likely
    found = common.bits_per_byte(model, [[common.Example(tokens)]], common.Layout(1, 64, 1))
    assert len(tokens) - 2 < len(text.encode())
    assert found == pytest.approx((len(tokens) - 2) * math.log2(tokenizer.vocab_size) / len(text.encode()), rel=1e-5)


def test_the_script_repeats_the_bits_per_byte_of_training(tiny_base, tiny_tokens, tmp_path):
    flags = ["--data", tiny_tokens, "--eval-tokens", 512, "--max-per-task", 2, "--max-new-tokens", 4]
    out = tmp_path / "out.json"
    done = support.run("core_eval", "--from", tiny_base, "--tasks", "bpb", "arithmetic", *flags, "--json", out)
    result = json.loads(out.read_text())
    assert result["val_bpb"] == pytest.approx(support.read_metrics(tiny_base)[-1]["val_bpb"], abs=1e-5)
    assert list(result["tasks"]) == ["arithmetic"] and "2 of 500 rows (partial)" in done.stdout


# ---- Resuming, and mistakes


def test_a_stored_result_is_kept_only_for_the_same_model_data_and_settings(checkpoint, tmp_path, monkeypatch, capsys):
    bundle, out, ran = write_task(tmp_path, "coqa", facts(3)), tmp_path / "out.json", []
    write_task(bundle, "squad", facts(5))

    def score(model, at_once, rows):
        if len(rows) == 5 and not (tmp_path / "interrupted").exists():
            (tmp_path / "interrupted").touch()
            raise KeyboardInterrupt
        ran.append(len(rows))
        return indifferent().score(rows)

    def runs(*flags):
        ran.clear()
        evaluate("--from", checkpoint, "--bundle", bundle, "--tasks", "coqa", "squad", "--json", out, *flags)
        return ran

    monkeypatch.setattr(core_eval, "_score", score)
    with pytest.raises(KeyboardInterrupt):
        runs()
    assert runs() == [5]
    assert runs("--device-batch-size", 2, "--seed", 1) == [] and "code has changed" not in capsys.readouterr().err
    monkeypatch.setattr(common, "code_fingerprint", lambda: "edited")
    assert runs() == [] and "code has changed" in capsys.readouterr().err
    assert runs("--max-per-task", 4) == [4]
    write_task(bundle, "coqa", facts(4)[1:])
    assert runs() == [3, 5]
    assert runs("--dtype", "bfloat16", "--tasks", "coqa") == [3]
    assert list(json.loads(out.read_text())["tasks"]) == ["coqa", "squad"]
    assert runs("--from", saved(tmp_path / "other", seed=1), "--tasks", "squad") == [5]
    assert list(json.loads(out.read_text())["tasks"]) == ["squad"]


def test_mistakes_are_named_before_the_model_loads(checkpoint, tiny_tokens, tmp_path, monkeypatch):
    monkeypatch.setattr(common, "load_model", lambda *_: pytest.fail("the work began"))
    write_task(tmp_path, "copa", [{"query": "q", "choices": ["a"], "gold": 1}])
    write_task(tmp_path, "coqa", [*facts(1), {"context": "q"}])
    write_task(tmp_path, "squad", [])
    (tmp_path / "notes.json").write_text('{"mine": 1}')
    for flags, message in [
        (["--tasks", "arithmetic", "copaa"], "one of these names: core, chat, bpb, hellaswag_zeroshot"),
        (["--tasks", "bpb"], "needs --data"),
        (["--tasks", "bpb", "--data", tiny_tokens], "another tokenizer"),
        (["--tasks", "humaneval:5"], "--allow-code"),
        (["--tasks", "arithmetic:x2"], "--num-samples"),
        (["--tasks", "core"], "hellaswag.jsonl is missing"),
        (["--tasks", "copa"], "line 1: gold is 1"),
        (["--tasks", "coqa"], "line 2: this is not a row"),
        (["--tasks", "squad"], "is empty"),
        (["--json", tmp_path / "notes.json"], "was not written by core_eval.py"),
        (["--download-only"], "give one of"),
    ]:
        with pytest.raises(common.UserError, match=message):
            evaluate("--from", checkpoint, "--bundle", tmp_path, *flags)
    with pytest.raises(common.UserError, match="holds no run"):
        evaluate("--report", tmp_path)


# ---- The report card


@pytest.fixture
def run_dir(tiny_base, tiny_tokens, tmp_path):
    """A finished pretraining, and RL that was killed while it wrote a line."""
    shutil.copytree(tiny_tokens, tmp_path / "tokens")
    shutil.copytree(tiny_base, tmp_path / "base", ignore=shutil.ignore_patterns("eval.json"))
    (tmp_path / "rl").mkdir()
    line = {"loss": 0.0, "tokens_per_s": 10.0, "reward": 0.5}
    lines = [line | {"step": 1, "initial_pass@1": 0.125}, line | {"step": 2, "pass@1": 0.75}]
    lines[1]["samples"] = ["```\n# Title <script>\x1b[2J\n````"]
    with support.write_jsonl(tmp_path / "rl/metrics.jsonl", lines).open("a") as file:
        file.write('{"step": 3, "lo')
    return tmp_path


def report(run_dir):
    evaluate("--report", run_dir)
    return re.sub(" +", " ", (run_dir / "report.md").read_text())


def test_the_report_of_an_unfinished_run(run_dir, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.setattr(jax, "devices", lambda: pytest.fail("a device was touched"))
    text = report(run_dir)
    assert "Tokenizer: 320 tokens" in text and "depth 1, width 32" in text and "1 x cpu" in text
    assert "| base | 6 | 3,072 |" in text and "| rl | 2 (unfinished) |" in text
    assert f"{support.read_metrics(run_dir / 'base')[-1]['val_bpb']:.4f}" in text
    assert "| pass@1 | 0.1250 | 0.7500 |" in text
    assert "CORE was not run" in text and f"--from {run_dir}/base --tasks core" in text
    assert "pip install matplotlib" in text
    assert "\n```````text\n```\n# Title <script>\\x1b[2J\n````\n```````\n" in text


def test_the_report_shows_only_the_scores_of_the_present_checkpoint(run_dir, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.setattr(core_eval, "_score", lambda _, __, rows: indifferent().score(rows))
    base = run_dir / "base"
    bundle = write_task(run_dir, "coqa", facts(2))
    evaluate("--from", base, "--tasks", "coqa", "--bundle", bundle, "--json", base / "eval.json")
    assert "| coqa | 1.0000 (0.342 to 1.000) | 0.1337 | 0.2800 |" in report(run_dir)
    assert "CORE was not run" not in report(run_dir)
    saved(base / "step_000099")
    assert "coqa" not in report(run_dir)
    for folder in base.glob("step_*"):  # as --overwrite leaves it until the first save
        common._remove_checkpoint(folder)
    (base / "summary.json").unlink()
    assert "coqa" not in report(run_dir)


def test_the_report_has_plots(run_dir):
    pytest.importorskip("matplotlib")
    assert "](report.png)" in report(run_dir)
    assert (run_dir / "report.png").read_bytes().startswith(b"\x89PNG")


def test_a_scorer_that_gives_nan_is_an_error_and_a_bundle_may_be_a_string(shared):
    def scorer(loss):
        score = core_eval.Score(loss, False)
        return core_eval.Scorer(lambda text: [0, *text.encode()], lambda rows: [[score] * len(row) for row in rows])

    bundle = str(shared / "golden" / "small_bundle")
    assert len(core_eval.core_verdicts(scorer(1.0), "copa", bundle, 3)) == 3
    with pytest.raises(common.UserError, match="NaN on copa"):
        core_eval.core_verdicts(scorer(float("nan")), "copa", bundle, 3)
