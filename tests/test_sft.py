"""sft.py: how long it trains, and what it learns of a small file."""

import math

import killing
import pytest
import support

import common
import sft

CASES = support.ROOT / "tests" / "cases" / "training"


def test_the_length_and_rate_fit_a_users_file_but_a_named_task_gets_one_gentle_epoch(tiny_base, tmp_path):
    def planned(data, *flags):
        return killing.planned("sft", "--from", tiny_base, "--data", data, "--out", tmp_path / "out", *flags)

    def trained(data):
        return len(common.load_mixture([str(data)], [], None, 0)[0])

    chats = [{"question": f"Is it {n}?", "answer": "Yes."} for n in range(6000)]
    few, many = (
        support.write_jsonl(tmp_path / "few.jsonl", chats[:100]),
        support.write_jsonl(tmp_path / "many.jsonl", chats),
    )
    gentle = common.Rates(embedding_lr=0.2, unembedding_lr=0.004)
    assert planned(few) == (100, common.load_checkpoint(tiny_base).base.rates)
    assert planned(few, "--no-fit-data") == (math.ceil(trained(few) / 32), gentle)
    assert planned(few, "--data", few, "identity:20") == planned(few)
    assert planned(many)[0] == math.ceil(2 * trained(many) / 32)
    assert planned(few, "--num-iterations", 9)[0] == 9
    assert planned(few, "--num-epochs", 2)[0] == math.ceil(2 * trained(few) / 32)
    common.save_checkpoint(tmp_path / "long", support.random_checkpoint(depth=1, context=512))  # so that none is cut
    named = ("arithmetic:320", "--from", tmp_path / "long")
    assert planned("arithmetic:320")[0] <= 10  # the row that holds a long reply's end adds no steps
    assert planned(*named) == (10, gentle) and planned(*named, "--fit-data")[0] == 100

    preset, own = sft.parse_args([]), sft.parse_args(["--data", str(few)])
    assert (preset.epochs, preset.lr_frac) == (1, 0.02) and own.lr_frac > 10 * preset.lr_frac
    assert sft.parse_args(["--data", str(few), "--init-lr-frac", "0"]).lr_frac == 0


@pytest.fixture
def blank(once):
    """A model that knows nothing, with the rates of a pretraining at an eighth of the reference batch."""

    def make(folder):
        tokenizer = support.byte_tokenizer()
        config = common.Config(1, 64, 2, 2, 64, tokenizer.vocab_size, "L")
        base, weights = common.Base(2**16, common.Rates(), "keep"), common.host_arrays(common.init_params(config))
        common.save_checkpoint(folder, common.Checkpoint(config, tokenizer, base, weights, {}, {"stage": "script"}))

    return once("blank", make)


def replies(folder, conversations):
    model = support.make_model(common.load_checkpoint(folder))
    prompts = [model.tokenizer.prompt(row.messages[:-1]) for row in conversations]
    groups = common.generate(model, prompts, common.Sampling(48, temperature=0))
    return [model.tokenizer.decode(reply.tokens) for (reply,) in groups]


def trained_on(path):
    return common.load_mixture([str(path)], [], support.byte_tokenizer(), 0)[0]


def test_the_plain_command_learns_a_small_file(blank, tmp_path):
    killing.train("sft", "--from", blank, "--data", CASES / "faq.jsonl", "--out", tmp_path)
    rows = [row for row in trained_on(CASES / "faq.jsonl") if row.messages[0]["content"].startswith("Tell me about")]
    assert len({row.answer for row in rows}) >= 4
    assert replies(tmp_path, rows) == [f"{row.answer}<|assistant_end|>" for row in rows]


def test_facts_that_are_each_stated_once_are_learned_though_the_held_out_loss_rises(blank, tmp_path):
    names = [first + second for first in "bdgkm" for second in ("an", "el", "ir", "os", "ut")]
    codes = common.shuffled(range(1000, 10_000), seed=0)
    facts = [{"question": name, "answer": f"{codes[at]}"} for at, name in enumerate(names)]
    data = support.write_jsonl(tmp_path / "facts.jsonl", facts)
    killing.train("sft", "--from", blank, "--data", data, "--out", (out := tmp_path / "out"))
    best, last = killing.saved_steps(out)
    scores = {line["step"]: line["val_bpb"] for line in support.read_metrics(out) if "val_bpb" in line}
    assert scores[best] == min(scores.values()) < 0.9 * scores[last]
    assert common.load_checkpoint(out).run["step"] == last == 100
    rows = trained_on(data)

    def known(folder):
        return sum(x == f"{row.answer}<|assistant_end|>" for x, row in zip(replies(folder, rows), rows, strict=True))

    assert known(out / f"step_{best:06d}") < len(rows) / 4 and known(out) > 3 / 4 * len(rows)


def test_validation_ignores_the_batch_size_and_other_validation_data_is_refused(tiny_base, tmp_path):
    sums = [{"question": f"{n}?", "answer": n * n} for n in range(150)]
    data, val, other = (support.write_jsonl(tmp_path / f"{n}.jsonl", sums[n:]) for n in (0, 50, 60))
    flags = ["--from", tiny_base, "--data", data, "--num-iterations", 1, "--init-lr-frac", 0, "--val-data", val]
    scores = []
    for rows in (1, 2):
        killing.train("sft", *flags, "--examples-per-step", rows, "--out", tmp_path / str(rows))
        scores.append(support.read_metrics(tmp_path / str(rows))[-1]["val_bpb"])
    assert scores[0] == pytest.approx(scores[1], rel=1e-6)
    with pytest.raises(common.UserError, match="--val-data was"):
        killing.train("sft", *flags, other, "--examples-per-step", 1, "--out", tmp_path / "1")
