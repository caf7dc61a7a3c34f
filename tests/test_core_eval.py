"""core_eval.py: the CORE protocol, the scorer, the chat tasks and stored results."""

import csv
import functools
import json
import math
import re

import jax
import numpy as np
import pytest
import support

import common
import core_eval
from core_eval import Option, Score, Scorer

BYTES = support.byte_tokenizer()
CASES = support.ROOT / "tests/cases/scores"


def evaluate(*args):
    core_eval.main(args)


def saved(folder, **options):
    common.save_checkpoint(folder, support.random_checkpoint(**{"depth": 1} | options))
    return folder


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("random") / "model")


@pytest.fixture
def real_data(shared, monkeypatch):
    monkeypatch.setenv("JAXCHAT_DATA", str(shared / "data"))


def write_task(bundle, name, rows):
    (bundle / "eval_data/any").mkdir(parents=True, exist_ok=True)
    support.write_jsonl(bundle / f"eval_data/any/{name}.jsonl", rows)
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


def test_core_matches_nanochat(shared, golden_checkpoint, tmp_path, monkeypatch):
    golden, found = json.loads((shared / "golden/core.json").read_text()), {}
    verdicts, fill_cache, shapes = core_eval.core_verdicts, common.fill_cache, set()
    monkeypatch.setattr(common, "load_model", lambda checkpoint, *_: support.make_model(checkpoint))
    monkeypatch.setattr(core_eval, "core_verdicts", lambda *args: found.setdefault(args[1], verdicts(*args)))
    monkeypatch.setattr(common, "fill_cache", lambda *args: shapes.add(args[2:]) or fill_cache(*args))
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


def test_the_table_of_tasks_matches_the_bundle(shared):
    with (shared / "data/eval_bundle/eval_meta_data.csv").open() as file:
        baselines = {row["Eval Task"]: float(row["Random baseline"]) / 100 for row in csv.DictReader(file)}
    for name in core_eval.CORE_TASKS:
        assert core_eval.BASELINES[name] == pytest.approx(baselines[name])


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
    assert (bytes(tokens.tolist()), start) == (b"6789 yes", 4)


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
    assert "core_partial: " in table and ("1 of 30 rows (partial)" in table) == (rows == 30)
    assert result["details"]["squad"]["standard"] == (rows == 30)


def test_only_a_whole_measurement_has_the_bare_name():
    def means(results):
        return {key: core_eval.core_score(accuracies) for key, accuracies in core_eval.means(results)}

    perfect = {"value": 1.0, "rows": 9, "total": 9, "standard": True}
    whole = dict.fromkeys(core_eval.BASELINES, perfect | {"value": 0.25}) | dict.fromkeys(core_eval.CORE_TASKS, perfect)
    assert means(whole) == {"core": 1.0, "chat_core": 0.1}
    for change in ({"rows": 8}, {"standard": False}, {"code": "before an edit"}):
        less = whole | {name: whole[name] | change for name in ("copa", "gsm8k")}
        assert list(means(less)) == ["core_partial", "chat_core_partial"]


def test_a_scorer_that_gives_nan_is_an_error_and_a_bundle_may_be_a_string(tmp_path):
    bundle = str(write_task(tmp_path, "coqa", facts(5)))
    assert len(core_eval.core_verdicts(indifferent(), "coqa", bundle, 3)) == 3
    broken = indifferent()._replace(score=lambda rows: [[Score(math.nan, False)] for _ in rows])
    with pytest.raises(common.UserError, match="NaN on coqa"):
        core_eval.core_verdicts(broken, "coqa", bundle, 3)


def test_download_only_needs_no_model_and_touches_no_device(tmp_path, monkeypatch):
    fetched, tasks = [], common.load_tool("tasks")
    monkeypatch.setattr(tasks, "core_bundle", lambda: fetched.append("core") or write_task(tmp_path, "coqa", facts(1)))
    record = {"messages": turns("Hi", "Hello")}
    monkeypatch.setattr(tasks, "load", lambda name, split, *_: fetched.append(f"{name}:{split}") or [record])
    monkeypatch.setattr(jax, "devices", lambda: pytest.fail("a device was touched"))
    evaluate("--download-only", "--tasks", "coqa", "bpb", "heldout", "chat", "identity:train")
    tests = [f"{name}:test" for name in ("arc-easy", "arc-challenge", "mmlu", "gsm8k", "humaneval")]
    assert fetched == ["core", *tests, "identity:train"]


# ---- Chat tasks


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def said(text):
    return [*text.encode(), BYTES.special.assistant_end]


@pytest.fixture
def result_of(checkpoint, tmp_path):
    """`result_of(task, *flags)` is the task's entry in the JSON file, measured afresh."""

    def result_of(task, *flags):
        (out := tmp_path / "result.json").unlink(missing_ok=True)
        evaluate("--from", checkpoint, "--tasks", task, "--json", out, *flags)
        return json.loads(out.read_text())["details"][str(task)]

    return result_of


def test_multiple_choice_takes_the_likeliest_letter(checkpoint, tmp_path, result_of):
    model = support.make_model(common.load_checkpoint(checkpoint))
    prompts = np.array([BYTES.prompt(turns(f"{n}?")) for n in range(8)])
    scores = np.asarray(plain_logits(model.config, model.devices, jax.device_get(model.params), prompts))[:, -1]
    rows = []
    for n in range(8):
        letters = list("123" if n % 2 else "ABC")
        answer = sorted(letters, key=lambda letter: -scores[n, ord(letter)])[n >= 6]
        rows.append({"messages": turns(f"{n}?", answer), "answer": answer, "letters": letters})
    assert result_of(support.write_jsonl(tmp_path / "q.jsonl", rows))["value"] == 6 / 8


def test_each_row_of_a_file_is_scored_in_its_own_way(result_of, monkeypatch):
    written = []
    reply_with(monkeypatch, lambda prompt, _: written.append(prompt) or said("No idea."))
    monkeypatch.setattr(core_eval, "_score", lambda _, __, rows: indifferent().score(rows))
    result = result_of(CASES / "one_without_options.jsonl")
    assert len(written) == 1 and (result["value"], result["rows"]) == (10 / 41, 41)  # ten have the first letter


def test_a_capped_file_is_a_fair_and_fixed_sample(result_of, monkeypatch):
    asked = []
    reply_with(monkeypatch, lambda prompt, _: asked.append(BYTES.decode(prompt)) or said("43"))
    for seed in range(2):
        result_of(CASES / "sorted.jsonl", "--max-per-task", 20, "--seed", seed)
    assert asked[:20] == asked[20:] and 5 <= sum("+" in question for question in asked[:20]) <= 15


def test_a_capped_named_task_keeps_its_order(result_of, monkeypatch):
    asked = []
    reply_with(monkeypatch, lambda prompt, _: asked.append(prompt) or said("1"))
    result_of("arithmetic", "--max-per-task", 5)
    first = common.load_conversations(common.Source("arithmetic", "test", 5), BYTES)
    assert asked == [BYTES.prompt(row.messages[:-1]) for row in first]


@pytest.mark.parametrize("row_per_turn", [False, True])
def test_held_out_conversations_are_asked_at_every_turn(row_per_turn, tmp_path, result_of, monkeypatch, capsys):
    dialogues = [turns(f"Book {n}", f"Table {n}", "When?", f"Day {n}", "Thanks", "Goodbye.") for n in range(50)]
    rows = [{"messages": dialogue[:end]} for dialogue in dialogues for end in ((2, 4, 6) if row_per_turn else (6,))]
    file = support.write_jsonl(tmp_path / "chats.jsonl", rows)
    reply_with(monkeypatch, lambda *_: said("Goodbye."))
    result = result_of(f"{file}:heldout", "--show", 6)
    assert (result["rows"], result["value"], result["commonest"]) == (6, pytest.approx(1 / 3), pytest.approx(1 / 3))
    printed = capsys.readouterr()
    assert "0.3333; the commonest answer would score 0.3333" in printed.out
    histories = re.findall(
        r"user: Book (\d+)\nassistant: Table \1\nuser: When\?\nreply: .*\nanswer: Day \1\n", printed.err
    )
    assert len(histories) == 2


def test_a_turn_that_is_not_for_training_is_not_asked(tmp_path, result_of, monkeypatch):
    wrong = [{"type": "text", "text": "Lyon", "train": False}]
    rows = [{"messages": turns(f"Capital {n}?", wrong, "Sure?", "Paris")} for n in range(25)]
    reply_with(monkeypatch, lambda *_: said("Paris"))
    result = result_of(f"{support.write_jsonl(tmp_path / 'chats.jsonl', rows)}:heldout")
    assert (result["rows"], result["value"]) == (1, 1)


def test_the_commonest_answer_counts_every_right_one(tmp_path, result_of, monkeypatch):
    answers = [["red", "blue"], ["green", "blue"], "blue", "red"]
    rows = [{"messages": turns(f"{n}?", "Some colour"), "answer": answer} for n, answer in enumerate(answers)]
    reply_with(monkeypatch, lambda *_: said("red"))
    result = result_of(support.write_jsonl(tmp_path / "q.jsonl", rows))
    assert (result["value"], result["commonest"]) == (2 / 4, 3 / 4)


def test_heldout_is_what_the_stage_held_out_as_it_read_it(tiny_base, tmp_path, monkeypatch):
    rows = [{"topic": f"Is it {n}?", "verdict": f"It is {n}."} for n in range(50)]
    chats = support.write_jsonl(tmp_path / "chats.jsonl", rows)
    fields = ["--fields", "prompt=topic", "answer=verdict"]
    support.run("sft", "--from", tiny_base, "--data", chats, *fields, "--num-iterations", 1, "--out", tmp_path / "sft")
    asked = []
    reply_with(monkeypatch, lambda prompt, _: asked.append(prompt) or [0])
    evaluate("--from", tmp_path / "sft", "--tasks", "heldout")
    evaluate("--from", tmp_path / "sft", "--tasks", f"{chats}:heldout", *fields)
    assert len(asked) == 2 and asked[0] == asked[1]


def test_a_file_of_questions_gets_pass_at_k_and_counts_cut_replies(checkpoint, tmp_path, monkeypatch):
    file = support.write_jsonl(tmp_path / "q.jsonl", [{"question": "x" * n, "answer": 7} for n in (1, 100)])
    special = BYTES.special
    right = [*b"It is 7", special.python_start, *b"8", special.python_end, special.assistant_end]
    reply_with(monkeypatch, lambda prompt, sample: right if len(prompt) > 100 and sample == 2 else [*b"6"])
    evaluate("--from", checkpoint, "--tasks", file, "--num-samples", 4, "--json", tmp_path / "out.json")
    entry = json.loads((tmp_path / "out.json").read_text())["details"][str(file)]
    assert entry["pass_at"] == {"pass@1": 1 / 8, "pass@2": 1 / 4, "pass@4": 1 / 2}
    assert (entry["value"], entry["cut"], entry["settings"]["temperature"]) == (1 / 8, 7, 1)


def test_chat_core_is_whole_only_with_humaneval(real_data, checkpoint, tmp_path, monkeypatch, capsys):
    load, out = common.load_conversations, tmp_path / "out.json"
    names = {"arc-easy": 0, "arc-challenge": 0, "mmlu": 0, "gsm8k": 1, "humaneval": 1}
    tests = {name: load(common.Source(name, "test", 2), BYTES) for name in names}
    replies = {tuple(BYTES.prompt(row.messages[:-1])): BYTES.render(row.messages) for row in sum(tests.values(), [])}
    monkeypatch.setattr(common, "load_conversations", lambda source, *_: tests[source.name] * (source.split == "test"))
    reply_with(monkeypatch, lambda prompt, _: replies[tuple(prompt)].tokens[len(prompt) :].tolist())
    monkeypatch.setattr(core_eval, "_score", lambda _, __, rows: indifferent().score(rows))

    with pytest.raises(common.UserError, match="--allow-code"):
        evaluate("--from", checkpoint, "--tasks", "humaneval:5")
    evaluate("--from", checkpoint, "--tasks", "chat", "--json", out)
    assert "chat_core_partial: " in capsys.readouterr().out
    assert "chat_core" not in json.loads(out.read_text())
    evaluate("--from", checkpoint, "--tasks", "chat", "--json", out, "--allow-code")
    result = json.loads(out.read_text())
    assert result["tasks"]["gsm8k"] == result["tasks"]["humaneval"] == 1
    guessed = [(np.mean([row.answer == "A" for row in tests[name]]) - 0.25) / 0.75 for name in list(names)[:3]]
    assert result["chat_core"] == pytest.approx((sum(guessed) + 2) / 5) and "chat_core_partial" not in result


# ---- Bits per byte


def test_bits_per_byte_counts_utf8_bytes():
    text = "한국어 🙂 naïve 👩‍👩‍👧"
    tokenizer = common.Tokenizer([*BYTES.pieces, "🙂".encode()[:2], "한".encode()[:2], "한".encode()])
    tokens = np.array([tokenizer.special.bos, *tokenizer.encode(text), tokenizer.special.bos])
    model = support.make_model(support.random_checkpoint(tokenizer, scale=0, depth=1))  # all tokens are as likely
    found = common.bits_per_byte(model, [[common.Example(tokens)]], common.Layout(1, 64, 1))
    assert len(tokens) - 2 < len(text.encode())
    assert found == pytest.approx((len(tokens) - 2) * math.log2(tokenizer.vocab_size) / len(text.encode()), rel=1e-5)


def test_with_common_alone_it_scores_plain_files_and_repeats_trainings_bpb(tiny_base, tiny_tokens, tmp_path):
    questions = support.write_jsonl(tmp_path / "q.jsonl", [{"messages": turns(f"{n}?", "7")} for n in range(5)])
    flags = ["--data", tiny_tokens, "--eval-tokens", 512, "--max-per-task", 2, "--max-new-tokens", 4]
    flags += ["--bundle", write_task(tmp_path, "coqa", facts(3)), "--json", tmp_path / "out.json"]
    alone = support.copy_alone("core_eval", tmp_path / "alone")
    done = support.run("core_eval", "--from", tiny_base, "--tasks", "bpb", questions, "coqa", *flags, root=alone)
    result = json.loads((tmp_path / "out.json").read_text())
    assert result["val_bpb"] == pytest.approx(support.read_metrics(tiny_base)[-1]["val_bpb"], abs=1e-5)
    assert list(result["tasks"]) == [str(questions), "coqa"] and "2 of 5 rows (partial)" in done.stdout


# ---- Resuming, and mistakes


def test_a_stored_result_is_kept_only_for_the_same_model_code_data_and_settings(checkpoint, tmp_path, monkeypatch):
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
    assert runs("--device-batch-size", 2, "--seed", 1) == []
    monkeypatch.setattr(common, "code_fingerprint", lambda: "edited")
    assert runs() == [3, 5]
    assert runs("--max-per-task", 4) == [4]
    write_task(bundle, "coqa", facts(4)[1:])
    assert runs() == [3, 5]
    assert runs("--dtype", "bfloat16", "--tasks", "coqa") == [3]
    assert list(json.loads(out.read_text())["tasks"]) == ["coqa", "squad"]
    assert runs("--from", saved(tmp_path / "other", seed=1), "--tasks", "squad") == [5]
    assert list(json.loads(out.read_text())["tasks"]) == ["squad"]


def test_another_checkpoints_scores_stay_in_the_file(checkpoint, tmp_path, monkeypatch):
    bundle, out, ran = write_task(tmp_path, "coqa", facts(3)), tmp_path / "out.json", []
    monkeypatch.setattr(core_eval, "_score", lambda _, __, rows: ran.append(rows) or indifferent().score(rows))

    def stored_after(model):
        evaluate("--from", model, "--bundle", bundle, "--tasks", "coqa", "--json", out)
        return json.loads(out.read_text())

    first, second = stored_after(checkpoint), stored_after(saved(tmp_path / "other", seed=1))
    assert second["others"] == {first["checkpoint"]: first["details"]}
    assert stored_after(checkpoint) == first | {"others": {second["checkpoint"]: second["details"]}}
    assert len(ran) == 2


def test_weights_of_other_code_are_refused_even_with_stored_scores(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(core_eval, "_score", lambda _, __, rows: indifferent().score(rows))
    flags = ["--from", checkpoint, "--bundle", write_task(tmp_path, "coqa", facts(3)), "--tasks", "coqa"]
    evaluate(*flags, "--json", out := tmp_path / "out.json")
    stored, own_logits = out.read_text(), common.own_logits
    monkeypatch.setattr(common, "own_logits", lambda *args: np.add(own_logits(*args), 1))
    monkeypatch.setattr(common, "code_fingerprint", lambda: "edited")
    with pytest.raises(common.UserError, match="--other-code"):
        evaluate(*flags, "--json", out)
    assert out.read_text() == stored
    evaluate(*flags, "--json", tmp_path / "meant.json", "--other-code")
    assert json.loads((tmp_path / "meant.json").read_text())["tasks"] == {"coqa": 1}


def test_a_model_that_the_cache_cannot_follow_gets_no_core(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(common, "can_decode", lambda config: False)
    with pytest.raises(common.UserError, match="other logits from its cache"):
        evaluate("--from", checkpoint, "--bundle", write_task(tmp_path, "coqa", facts(3)), "--tasks", "coqa")


def test_mistakes_are_named_before_the_model_loads(checkpoint, tiny_tokens, tmp_path, monkeypatch):
    monkeypatch.setattr(common, "load_model", lambda *_: pytest.fail("the work began"))
    write_task(tmp_path, "copa", [{"query": "q", "choices": ["a"], "gold": 1}])
    write_task(tmp_path, "coqa", [*facts(1), {"context": "q"}])
    write_task(tmp_path, "squad", [])
    (tmp_path / "notes.json").write_text('{"mine": 1}')
    for flags, message in [
        (["--tasks", "arithmetic", "copaa"], "'copaa' is not a file, a folder, or one of the names"),
        (["--tasks", "copa:5"], "is not a file"),
        (["--tasks", "heldout"], "has no record of its conversations"),
        (["--tasks", "bpb"], "needs --data"),
        (["--tasks", "bpb", "--data", tiny_tokens], "another tokenizer"),
        (["--tasks", "core"], "hellaswag.jsonl is missing"),
        (["--tasks", "copa"], "line 1: this is not a row"),
        (["--tasks", "coqa"], "line 2: this is not a row"),
        (["--tasks", "squad"], "missing or empty"),
        (["--json", tmp_path / "notes.json"], "was not written by core_eval.py"),
        (["--download-only"], "give one of"),
    ]:
        with pytest.raises(common.UserError, match=message):
            evaluate("--from", checkpoint, "--bundle", tmp_path, *flags)
