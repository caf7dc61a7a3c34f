"""rl.py: rewards, users' own, replay, and the signs of harm."""

import json
import re
from decimal import Decimal
from fractions import Fraction

import jax
import jax.numpy as jnp
import killing
import numpy as np
import pytest
import support

import common
import core_eval
import rl

ANSWERS = support.ROOT / "tests" / "cases" / "answers"
TOKENIZER = support.byte_tokenizer()
END = TOKENIZER.special.assistant_end


@pytest.fixture
def runs(once, tiny_tokens):
    return killing.unbroken_runs(once, tiny_tokens)


def problems_in(path, prompts_only=False):
    reading = common.Reading(prompts_only=prompts_only)
    return common.load_conversations(common.parse_source(str(path)), TOKENIZER, reading=reading)


def judged(function, problem, tokens):
    return rl.judge_by_function(function, TOKENIZER, problem, tokens)


def write_chats(path, questions, answer="yes"):
    return support.write_jsonl(path, [{"question": question, "answer": answer} for question in questions])


# ---- Rewards


@pytest.mark.parametrize("path", sorted(ANSWERS.glob("*.jsonl")), ids=lambda path: path.name)
def test_each_case_gives_its_right_reward(path):
    for problem, row in zip(problems_in(path), map(json.loads, path.read_text().splitlines()), strict=True):
        rewards = {reply: rl.reward(problem, reply) for reply in row["_right"] + row["_wrong"]}
        assert rewards == dict.fromkeys(row["_right"], 1) | dict.fromkeys(row["_wrong"], 0)


def test_rl_makes_a_rewarded_reply_likelier(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(rl, "judge_by_answer", lambda tokenizer, problem, tokens: float(tokens[0] == ord("1")))
    killing.train("rl", *killing.stage_flags("rl", None, runs), "--init-lr-frac", 4, "--out", tmp_path)
    chances = []
    for folder in (runs / "sft", tmp_path):
        model = support.make_model(common.load_checkpoint(folder))
        prompt = model.tokenizer.prompt([{"role": "user", "content": "Coin 7?"}])
        [replies] = common.generate(model, [prompt], common.Sampling(1, top_k=3), samples=256)
        chances.append(np.mean([reply.tokens == [ord("1")] for reply in replies]))
    assert chances[1] > chances[0] + 0.15


def test_an_unfinished_reply_earns_nothing():
    problem = common.Conversation([], "42")
    assert [rl.judge_by_answer(TOKENIZER, problem, [*b"It is 42", *end]) for end in ([END], [])] == [1, 0]


def test_rl_on_gsm8k_pays_only_for_the_mark_that_its_benchmark_needs():
    for task, rewards in [("gsm8k", [1, 0]), ("", [1, 1])]:
        problem = common.Conversation([], "#### 18", task=task)
        assert [rl.reward(problem, reply) for reply in ("#### 18", "18")] == rewards


def test_a_reward_may_be_any_kind_of_number_and_cannot_edit_its_row(tmp_path):
    [problem] = problems_in(support.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "q", "seen": [0.5]}]), True)

    def editing(row, _):
        row["seen"].append(0)
        return sum(row["seen"]) * len(row["seen"])

    assert [judged(editing, problem, [1]), judged(editing, problem, [1])] == [1, 1]
    for value in (jnp.ones((), jnp.bfloat16), np.ones(()), np.True_, Decimal(1), Fraction(1)):
        assert judged(lambda *_, value=value: value, problem, [1]) == 1
    for value in (10**400, 10**5000, "1", None, [1], np.ones(2), Decimal("sNaN")):
        with pytest.raises(common.UserError, match="not a finite number"):
            judged(lambda *_, value=value: value, problem, [1])


def test_a_users_reward_sees_the_row_and_the_reply_and_its_faults_name_the_row(tmp_path):
    rows = [
        {"Prompt": "Six sevens?", "answer": [42], "Level": {"A": 3, "a": 4}},
        {"messages": [{"role": "user", "content": "Hi"}]},
    ]
    first, second = problems_in(support.write_jsonl(tmp_path / "a.jsonl", rows), True)
    assert second.messages[:-1] == rows[1]["messages"]
    parts = [("text", "So "), ("python", "6*7"), ("python_output", "42"), ("text", "42"), ("python", "1/0")]
    turn = {"role": "assistant", "content": [{"type": kind, "text": text} for kind, text in parts]}
    reply, seen = TOKENIZER.render([turn]).tokens.tolist()[2:], []
    assert [judged(lambda *given: seen.append(given) or -2.5, first, x) for x in (reply, reply[:2])] == [-2.5, -2.5]
    assert seen == [(rows[0], ("So 42", [("6*7", "42"), ("1/0", None)], True)), (rows[0], ("So", [], False))]
    for function, message in [(lambda row, _: row["level"], "KeyError: 'level'"), (lambda *_: np.nan, "is nan")]:
        with pytest.raises(common.UserError, match=f"a.jsonl, line 2: .*{message}"):
            judged(function, second, reply)


def test_a_rewards_row_has_a_spreadsheets_headings_without_their_spaces(tmp_path):
    (path := tmp_path / "a.csv").write_text("Question ,Level \nWhy?,3\n")
    assert problems_in(path, True)[0].row == {"Question": "Why?", "Level": "3"}


def test_rl_replays_what_it_keeps_warns_of_no_signal_and_survives_a_failing_reward(tiny_base, tmp_path, capsys):
    manual = (support.ROOT / "docs" / "code.md").read_text()
    (example,) = [block for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "reply.calls" in block]
    failing = "\ncalls = []\ndef failing(row, reply):\n    calls.append(1 / (len(calls) < 32))\n    return 0\n"
    (rewards := tmp_path / "rewards.py").write_text(example + failing)
    prompts = support.write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"Coin {n}?"} for n in range(9)])
    keep = write_chats(tmp_path / "b.jsonl", [f"{n}?" for n in range(30)])
    flags = ["--from", tiny_base, "--data", prompts, "--keep", keep, "--num-iterations", 6, "--save-every", 1]
    flags += "--examples-per-step 2 --num-samples 4 --eval-samples 4 --max-new-tokens 1 --init-lr-frac 4".split()

    def notices(function, out):
        killing.train("rl", *flags, "--reward", f"{rewards}:{function}", "--out", tmp_path / out)
        return capsys.readouterr().err

    assert "no signal for 5 steps" in notices("uses_calculator", "a")
    lines = support.read_metrics(tmp_path / "a")
    assert lines[0]["all_alike"] == 1 and lines[0]["cut_off"] > 0.5
    assert lines[-1]["keep_bpb"] < 0.99 * lines[0]["initial_keep_bpb"]

    with pytest.raises(
        common.UserError, match=r"a.jsonl, line \d: --reward raised ZeroDivisionError.*rewards.py, line"
    ):
        notices("failing", "b")
    assert common.load_checkpoint(tmp_path / "b").run["step"] == 3

    rewards.write_text("def failing(row, reply):\n    return 0\n")
    assert re.search("(?s)the code changed.*resuming from step 3", notices("failing", "b"))
    assert re.search("(?s)the code changed.*nothing to do", notices("failing", "b"))


# ---- Replay


def test_replay_fits_long_prompts_and_does_not_depend_on_the_microbatch(tiny_base, tmp_path, capsys):
    keep = write_chats(tmp_path / "keep.jsonl", [f"{n:0>36}" for n in range(30)], "yes " * 40)
    prompts = write_chats(tmp_path / "a.jsonl", [f"{n}?" for n in range(9)], "7")
    flags = ["--from", tiny_base, "--data", prompts, "--keep", keep, "--num-iterations", 2, "--max-new-tokens", 1]
    flags += "--examples-per-step 2 --num-samples 4 --eval-samples 2".split()
    losses = []
    for microbatch, shape in ((2, "10 x 48"), (8, "16 x 48")):
        killing.train("rl", *flags, "--device-batch-size", microbatch, "--out", (out := tmp_path / str(microbatch)))
        assert shape in capsys.readouterr().err
        losses.append([line["loss"] for line in support.read_metrics(out)])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and min(losses[0]) > 0


def test_the_replays_share_of_the_gradient_does_not_depend_on_its_length():
    """Each part has one lesson, a letter of its own, so that the gradients of its tokens add up."""
    checkpoint, devices = support.random_checkpoint(depth=1), support.cpu_devices()
    params = common.make_state(checkpoint.config, devices, checkpoint).params
    gradients = jax.jit(common.loss_and_gradients, static_argnums=(0, 1, 2))

    def share(reply_length, replayed_length):
        replies = [common.Reply([letter] * reply_length, [True] * reply_length) for letter in b"ab"]
        replayed = common.Example(np.full(1 + replayed_length, ord("z")), np.arange(1 + replayed_length) > 0)
        rows = rl.training_rows([rl.Group([ord("a")], replies, [1, 0])] * 2, [replayed])
        norms = []
        for part in (rows[:4], rows[4:]):  # every row keeps its targets, which the loss is divided by
            weighed = [[row[0] if any(row is x for x in part) else row[0]._replace(weight=0)] for row in rows]
            _, found = gradients(checkpoint.config, devices, 5, params, common.make_batch(devices, weighed, (5, 64)))
            norms.append(np.linalg.norm(jax.device_get(found["lm_head"])))
        return norms[1] / sum(norms)

    shares = [share(*lengths) for lengths in [(8, 4), (8, 64), (64, 4), (64, 64)]]
    assert 0.2 < min(shares) < max(shares) < min(0.5, min(shares) + 0.05)


def test_a_fault_in_what_is_kept_shows_before_any_training(tmp_path):
    (keep := tmp_path / "keep.jsonl").write_text('{"question": "1?", "answer": "yes"}\n{"question": \n')
    with pytest.raises(common.UserError, match=r"keep\.jsonl, line 2"):
        rl.main(["--download-only", "--data", "arithmetic", "--keep", str(keep)])
    keep.write_text('{"question": "1?"}\n')
    (rewards := tmp_path / "rewards.py").write_text("def short(row, reply):\n    return -len(reply.text)\n")
    with pytest.raises(common.UserError, match=r"keep\.jsonl, line 1"):
        rl.main(["--download-only", "--data", str(keep), "--keep", str(keep), "--reward", f"{rewards}:short"])


def trained_texts(monkeypatch, *flags):
    """The rows of two steps, which take every question and every conversation that is kept."""
    texts, training_rows = set(), rl.training_rows
    tokenizer = common.load_tokenizer(flags[flags.index("--from") + 1])

    def watched(groups, replayed):
        rows = training_rows(groups, replayed)
        texts.update(tokenizer.decode(example.tokens.tolist()) for [example] in rows)
        return rows

    monkeypatch.setattr(rl, "training_rows", watched)
    sizes = (
        "--num-iterations 2 --examples-per-step 32 --num-samples 2 --keep-rows 64 --max-new-tokens 1 --eval-samples 1"
    )
    killing.train("rl", *sizes.split(), *flags)
    return "\n".join(texts)


def numbers(pattern, text):
    return set(map(int, re.findall(pattern, text)))


def test_neither_part_trains_on_what_the_other_holds_out(tiny_base, tmp_path, monkeypatch):
    data = write_chats(tmp_path / "a.jsonl", [f"Bus {n}?" for n in range(50)], "7")
    keep = write_chats(tmp_path / "b.jsonl", [f"bus {n}" for n in range(75)])
    val = write_chats(tmp_path / "c.jsonl", [f"BUS  {n} !" for n in range(10)], "7")
    flags = ("--from", tiny_base, "--data", data, "--keep", keep, "--val-data", val, "--out", tmp_path / "out")
    text = trained_texts(monkeypatch, *flags)
    held_out = set(range(10)) | numbers(r"bus (\d+)", str(problems_in(f"{keep}:heldout")))
    assert numbers(r"Bus (\d+)", text) == set(range(50)) - held_out != set(range(10, 50))
    assert numbers(r"bus (\d+)", text) == set(range(75)) - held_out


@pytest.mark.parametrize("has_val_data", [False, True])
def test_keep_taught_replays_what_sft_read_as_it_read_it_and_not_what_it_held_out(
    has_val_data, tiny_base, tmp_path, monkeypatch
):
    chats = [{"ask": f"Bus {n}?", "say": "Gate"} for n in range(50)]
    data, val = support.write_jsonl(tmp_path / "a.jsonl", chats), support.write_jsonl(tmp_path / "b.jsonl", chats[:5])
    flags = ("--data", data, "identity:8", *("--val-data", val) * has_val_data, "--fields", "prompt=ask", "answer=say")
    killing.train("sft", "--from", tiny_base, *flags, "--num-iterations", 1, "--out", tmp_path / "sft")
    held_out = core_eval.heldout_of(common.load_checkpoint(tmp_path / "sft"))
    unseen = numbers(r"Bus (\d+)", str(held_out))

    coins = write_chats(tmp_path / "coins.jsonl", [f"Coin {n}?" for n in range(9)])
    flags = ("--data", coins, "--keep", "taught", "identity:8", "arithmetic:8", "--out", tmp_path / "rl")
    text = trained_texts(monkeypatch, "--from", tmp_path / "sft", *flags)
    replayed, kept = numbers(r"Bus (\d+)", text), common.load_checkpoint(tmp_path / "rl")
    assert len(replayed) >= 48 - 5 * has_val_data and unseen and not replayed & unseen
    assert "identity:8" in kept.run["recipe"]["the data"] and "arithmetic" not in kept.run["recipe"]["the data"]
    assert core_eval.heldout_of(kept) == held_out


def test_keep_taught_after_a_model_that_was_taught_nothing_keeps_only_what_is_named(tiny_base, tmp_path, capsys):
    flags = ("--from", tiny_base, "--data", "arithmetic:20", "--out", tmp_path, "--keep", "taught")
    killing.planned("rl", *flags)
    assert "identity" not in capsys.readouterr().err
    killing.planned("rl", *flags, "identity:8")
    assert "conversations: identity 8;" in capsys.readouterr().err


def test_keep_taught_keeps_a_file_that_is_given_beside_it():
    taught = {"data": ["mine.jsonl", "identity:9"], "val_data": [], "fields": [], "skip_bad": False}
    sources, *_ = rl._as_taught(["extra.jsonl", "gsm8k", "identity:3", "mine.jsonl"], taught)
    assert sources == ["extra.jsonl", "identity:3", "mine.jsonl"]
