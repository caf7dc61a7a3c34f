"""pretrain.py: its length, the rows that it draws, its loop, and branches and mixtures."""

import collections
import functools
import itertools
import re
import time
import types
from types import SimpleNamespace

import jax
import killing
import numpy as np
import preview
import pytest
import support
from test_common_training import by_name, compile_once

import common
import pretrain
import tok
from common import Layout

TOKENIZER = support.byte_tokenizer()
STEADY = (*support.TINY, "--warmup-steps", 0, "--warmdown-ratio", 0)


@pytest.fixture
def seen(monkeypatch):
    """The rows of every batch that pretraining takes, as bytes."""
    batches, steps = pretrain.batches, []

    def watched(*arguments):
        for rows in batches(*arguments):
            steps.append([b"".join(piece.tokens.astype(int).tobytes() for piece in row) for row in rows])
            yield rows

    monkeypatch.setattr(pretrain, "batches", watched)
    return steps


@pytest.fixture(scope="session")
def other_tokens(tiny_tokens, once):
    def make(folder):
        text = support.write_jsonl(folder / "text.jsonl", [text.upper() for text in support.generated_text(100, 1)])
        tok.main(["--data", text, "--tokenizer", tiny_tokens, "--out", folder / "tokens"])

    return once("other", make) / "tokens"


# ---- The length


@pytest.mark.parametrize("has_parent", [False, True])
def test_the_default_length_is_at_most_four_epochs_and_a_given_one_stands(has_parent, tiny_tokens, tiny_base, tmp_path):
    flags = ("--data", tiny_tokens, *(("--from", tiny_base) if has_parent else support.TINY), "--out", tmp_path)
    epoch = common.Corpus(tiny_tokens, "train").size / 512

    def steps(*more):
        return killing.planned("pretrain", *flags, *more)[0]

    assert steps() == int(4 * epoch)
    assert steps("--num-iterations", 9999) == 9999
    assert steps("--target-param-data-ratio", 12) > 4 * epoch and steps("--target-flops", 1e12) > 4 * epoch


def test_a_length_that_is_given_later_is_not_taken_for_the_default(tiny_tokens, tmp_path):
    flags = ("--data", tiny_tokens, *support.TINY, "--out", tmp_path)
    killing.stop_at(1, "pretrain", *flags)
    with pytest.raises(common.UserError, match="holds another run"):
        killing.planned("pretrain", *flags, "--target-param-data-ratio", 12)


# ---- The rows


@pytest.mark.parametrize("packing", ["keep", "crop"])
def test_ten_steps_draw_the_same_batches_as_five_and_five(tiny_tokens, packing):
    corpus, layout = common.Corpus(tiny_tokens, "train"), common.Layout(64, 64, 1)

    def take(first, count):
        steps = itertools.islice(pretrain.batches([pretrain.Source("", corpus, 1)], packing, layout, 0, first), count)
        return [np.concatenate([piece.tokens for piece in row]).tolist() for rows in steps for row in rows]

    whole = take(0, 10)
    assert corpus.size < 10 * 64 * 64  # so it wraps
    assert whole == take(0, 5) + take(5, 5)
    assert {row[0] for row in whole} == {corpus.tokenizer.special.bos}


def test_an_epoch_of_one_book_trains_every_token_once_and_cropping_says_what_it_loses(tmp_path):
    (tmp_path / "book.txt").write_text("\n".join(support.generated_text(500)))
    tok.main(["--data", tmp_path / "book.txt", "--vocab-size", 300, "--out", tmp_path / "tokens"])
    [source] = pretrain.open_sources([str(tmp_path / "tokens")])
    rows = next(pretrain.batches([source], "keep", Layout(-(-source.corpus.size // 64), 64, 1), 0, 0))
    trained = np.concatenate([piece.tokens for row in rows for piece in row[1:]])
    assert np.array_equal(np.sort(trained), np.sort(np.concatenate([document.tokens for document in source.corpus])))
    config, plan = support.random_checkpoint().config, pretrain.Plan(source.corpus.size, 3, 1, 0)
    assert "keeps 100%; 3.00 epochs" in preview.describe(config, plan, [source], "keep")
    assert re.search(r"keeps \d%", preview.describe(config, plan, [source], "crop"))


def test_samples_start_from_the_models_own_language():
    model = support.make_model(support.random_checkpoint())

    def first_sample(text):
        return common.samples(model, [[common.Example(model.tokenizer.encode_to_array(text)[1:])]])["samples"][0]

    assert first_sample("बिल्ली घर में है").startswith("िल्ली घर में")  # the row starts within a character
    assert first_sample("A cat is in the house").startswith("The capital of France")


def test_a_dry_run_needs_no_data(capsys):
    pretrain.main(["--dry-run", *support.TINY, "--vocab-size", "320"])
    plan = capsys.readouterr().out
    assert "43,060 parameters" in plan and "the head size from 16 to 256" in plan and "GiB per device" in plan


# ---- The loop, on eight devices, with eight microbatches of one row of 32 tokens on each

SMALL = "--depth 1 --aspect-ratio 32 --head-dim 16 --max-seq-len 32 --total-batch-size 2048"
COMPILE_SECONDS = 1e6


def rising_tokens(once):
    """A tokens folder of rising five-digit numbers, with a token for each character."""

    def make(folder):
        numbers = iter(range(10_000, 100_000))
        texts = ["".join(f"<{next(numbers)}>" for _ in range(1 + index % 7)) for index in range(2000)]
        text = support.write_jsonl(folder / "text.jsonl", [{"text": text} for text in texts])
        tok.main(["--data", text, "--vocab-size", 265, "--out", folder / "tokens"])

    return once("rising", make) / "tokens"


def watch(stage, flags, tamper=lambda step, state, loss: (state, loss)):
    """Run a stage, and return what it gave its train step. Its clock says that compiling took days."""
    seen = types.SimpleNamespace(layouts=[], batches=[], copies=[], schedules=[], moments=[])

    def compile_train_step(config, devices, rates, layout, metrics):
        seen.layouts.append(layout)

        def step(state, batch, schedule):
            seen.batches.append(batch)
            seen.copies.append([np.array(array) for array in batch[:3]])
            seen.schedules.append(schedule)
            seen.moments.append(by_name(state.moments))
            state, measured = compile_once(config, devices, rates, layout, metrics=metrics)(state, batch, schedule)
            state, loss = tamper(len(seen.batches), state, measured["loss"])
            return state, measured | {"loss": loss}

        return step

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(common, "compile_train_step", compile_train_step)
        patch.setattr(common, "monotonic", lambda: time.monotonic() + COMPILE_SECONDS * len(seen.layouts))
        stage.main([*map(str, flags), "--device-batch-size", "1", "--eval-tokens", "256"])
    return seen


def pretrain_flags(tokens, out, steps):
    return ["--data", tokens, "--out", out, *SMALL.split(), "--num-iterations", steps]


def watched_base(once):
    tokens = rising_tokens(once)
    return once("watched", lambda folder: watch(pretrain, pretrain_flags(tokens, folder, 3)))


@pytest.fixture
def rising(once):
    return rising_tokens(once)


@pytest.mark.parametrize("packing", ["keep", "crop"])
def test_every_row_is_new_and_held_batches_never_change(rising, tmp_path, packing):
    seen = watch(pretrain, [*pretrain_flags(rising, tmp_path, 3), "--packing", packing])
    for batch, copy in zip(seen.batches, seen.copies, strict=True):
        np.testing.assert_array_equal(np.array(batch[:3]), copy)
    inputs, targets, _ = (np.concatenate(arrays) for arrays in zip(*seen.copies, strict=True))
    assert (inputs[:, 0] == TOKENIZER.special.bos).all()
    assert len(np.unique(targets, axis=0)) == 3 * 64
    assert (targets >= 0).sum() > 3 * 2048 - 32  # only the corpus's last row may be short
    rows = [TOKENIZER.decode(row[row >= 0].tolist()) for row in targets]
    numbers = re.findall(r"<(\d{5})>", " ".join(rows))
    assert len(set(numbers)) == len(numbers) >= 3 * (len(rows) - 1)


@pytest.mark.parametrize(
    ("steps", "warmup", "multipliers"),
    [
        (8, 2, [0.5, 1, 1, 1, 0.81, 0.62, 0.43, 0.24]),
        (1, 0, [1]),
        (1, 40, [1 / 40]),
        (3, 40, [1 / 40, 2 / 40, 3 / 40]),
    ],
)
def test_a_run_makes_exactly_its_updates_with_one_program(rising, tmp_path, steps, warmup, multipliers):
    seen = watch(pretrain, [*pretrain_flags(rising, tmp_path, steps), "--warmup-steps", warmup])
    assert seen.layouts == [Layout(rows=8 * 8, length=32, microbatch=1)]
    assert [schedule.multiplier for schedule in seen.schedules] == pytest.approx(multipliers)
    assert [line["step"] for line in support.read_metrics(tmp_path)] == list(range(1, steps + 1))
    moments = common.load_checkpoint(tmp_path, moments=True).moments
    assert {int(count) for count in moments.values() if count.ndim == 0} == {steps}


def test_an_unknown_device_reports_speed_without_compile_time_and_no_mfu(once):
    base = watched_base(once)
    for line in support.read_metrics(base):
        assert line["tokens_per_s"] > 100 * 2048 / COMPILE_SECONDS
        assert "mfu" not in line
    assert common.read_json(base / "summary.json")["seconds"] < COMPILE_SECONDS


@pytest.mark.parametrize("broken", ["loss", "weights"])
def test_a_run_that_turns_non_finite_stops_and_keeps_the_last_good_checkpoint(rising, tmp_path, broken):
    def tamper(step, state, loss):
        if step == 3 and broken == "weights":
            return state._replace(params=state.params | {"lm_head": state.params["lm_head"] * np.nan}), loss
        return state, (np.inf if step == 3 else loss)

    with pytest.raises(common.UserError, match="Lower the (learning )?rates"):
        watch(pretrain, [*pretrain_flags(rising, tmp_path, 8), "--save-every", 1], tamper)
    kept = common.load_checkpoint(tmp_path)
    assert kept.run["step"] == 2
    assert all(np.isfinite(weight).all() for weight in kept.weights.values())


def test_metrics_hold_the_rate_the_gradient_and_what_was_spent(rising, tmp_path):
    seen = watch(pretrain, [*pretrain_flags(rising, tmp_path, 3), "--seed", 7])
    lines, summary = support.read_metrics(tmp_path), common.read_json(tmp_path / "summary.json")
    config, (rows, length, _) = common.load_checkpoint(tmp_path).config, seen.layouts[0]
    assert [line["lr_multiplier"] for line in lines] == pytest.approx([step.multiplier for step in seen.schedules])
    assert [line["tokens"] for line in lines] == [step * rows * length for step in (1, 2, 3)]
    assert lines[-1]["flops"] == 3 * rows * length * common.flops_per_token(config)
    assert (summary["seed"], summary["flags"]["num_iterations"], summary["source"]) == (7, 3, common.code_fingerprint())
    devices = support.cpu_devices()
    with jax.set_mesh(devices.mesh):
        batch = common.Batch(*common.split_rows(devices, *seen.copies[0]))
        gradients = jax.jit(functools.partial(common.loss_and_gradients, config, devices, rows))
        _, found = gradients(common.make_state(config, devices, seed=7).params, batch)
    norm = np.linalg.norm(np.concatenate([np.ravel(gradient) for gradient in jax.device_get(jax.tree.leaves(found))]))
    assert lines[0]["grad_norm"] == pytest.approx(norm, rel=1e-4)


# ---- Branches


def test_pretraining_continues_a_model_only_with_its_own_tokenizer(once, tiny_tokens, tmp_path):
    parent = killing.unbroken_runs(once, tiny_tokens) / "pretrain"
    flags = ("--data", tiny_tokens, "--out", tmp_path / "more", "--num-iterations", 1, "--eval-tokens", 512)
    killing.train("pretrain", *flags, "--from", parent)
    assert support.read_metrics(tmp_path / "more")[0]["loss"] < support.read_metrics(parent)[0]["loss"] - 0.01
    common.save_checkpoint(tmp_path / "foreign", support.random_checkpoint())
    with pytest.raises(common.UserError, match="another tokenizer"):
        pretrain.main([*flags, "--from", tmp_path / "foreign"])


@pytest.mark.parametrize("packing", ["keep", "crop"])
def test_branches_carry_on_in_the_data_with_their_parents_flags(packing, tiny_tokens, other_tokens, tmp_path, seen):
    data = ("--data", f"{tiny_tokens}:3", f"{other_tokens}:1")
    own = ("--seed", 3, "--weight-decay", 0.1, "--packing", packing, "--snapshot-every", 2)
    killing.train("pretrain", *data, *STEADY, *own, "--num-iterations", 6, "--out", tmp_path / "steady")
    branch = (*data, "--num-iterations", 2, "--eval-tokens", 512)
    killing.train("pretrain", *branch, "--from", tmp_path / "steady" / "step_000002", "--out", tmp_path / "child")
    flags = common.read_json(tmp_path / "child" / "summary.json")["flags"]
    assert (flags["seed"], flags["weight_decay"], flags["packing"]) == (3, 0.1, packing)
    killing.train("pretrain", *branch, "--from", tmp_path / "child", "--out", tmp_path / "grandchild")
    assert seen[6:] == seen[2:6] and len(set(map(tuple, seen))) == 6
    if packing == "keep":  # cropping chooses among 1,000 documents, which here are several epochs
        assert len(set(itertools.chain(*seen))) == 48


def test_a_branch_says_what_it_inherits_and_how_much_its_parent_had_read(tiny_base, tiny_tokens, tmp_path, capsys):
    killing.planned("pretrain", "--data", tiny_tokens, "--from", tiny_base, "--out", tmp_path)
    said, epochs = capsys.readouterr().err, 6 * 512 / common.Corpus(tiny_tokens, "train").size
    assert "optimizer state" in said and f"after the {epochs:.2f} epochs" in said


# ---- Mixtures


@pytest.mark.parametrize("packing", ["keep", "crop"])
def test_a_mixtures_batch_depends_only_on_the_step(packing, tiny_tokens, other_tokens):
    sources = pretrain.open_sources([f"{tiny_tokens}:0.7", f"{other_tokens}:.3"])

    def texts(first):
        steps = itertools.islice(pretrain.batches(sources, packing, common.Layout(4, 64, 1), 0, first), 25 - first)
        decode = sources[0].corpus.tokenizer.decode
        return [decode(np.concatenate([piece.tokens for piece in row]).tolist()) for rows in steps for row in rows]

    assert texts(7) == texts(0)[28:]
    assert collections.Counter("OF THE" in text for text in texts(0)) == {False: 70, True: 30}


@pytest.mark.parametrize("packing", ["keep", "crop"])
def test_no_source_of_a_mixture_trains_on_what_another_holds_out(packing, tmp_path):
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("abcdefghi"), 40)) for _ in range(200)]  # six fill a row, so none is cropped
    for name, own in {"all": texts, "best": texts[::-2]}.items():
        text = support.write_jsonl(tmp_path / f"{name}.jsonl", own)
        tok.main(["--data", text, "--vocab-size", 265, "--out", tmp_path / name])
    sources = pretrain.open_sources([str(tmp_path / name) for name in ("all", "best")])
    held = {TOKENIZER.decode(x.tokens[1:].tolist()) for source in sources for x in common.Corpus(source.name, "val")}
    rows = next(pretrain.batches(sources, packing, Layout(640, 245, 1), 0, 0))
    batch = common.make_batch(support.cpu_devices(), rows, (640, 245))
    read, trained = ("".join(map(chr, np.ravel(tokens).clip(0))) for tokens in (batch.inputs, batch.targets))
    assert sum(text in read for text in held) >= 2
    assert not any(text[at : at + 16] in trained for text in held for at in range(20))
    assert sum(text in trained for text in texts) > 0.8 * len(texts)


def test_a_llamas_parts_are_flags():
    flags = "--gated-mlp --without qk-norm embedding-norm --norm-eps 1e-5 --portable".split()
    config = pretrain.set_up(pretrain.parse_args(flags), 320)[2]
    assert (config.gated_mlp, config.qk_norm, config.embedding_norm, config.norm_eps) == (True, False, False, 1e-5)
    assert not config.smear and pretrain.set_up(pretrain.parse_args(["--portable"]), 320)[2].qk_norm


def test_a_mixture_reports_each_source(tiny_tokens, other_tokens, tmp_path, capsys):
    flags = (*support.TINY, "--num-iterations", 5, "--out", tmp_path)
    killing.train("pretrain", "--data", f"{tiny_tokens}:3", f"{other_tokens}:1", *flags)
    last, said = support.read_metrics(tmp_path)[-1], capsys.readouterr().err
    one, other = (last[f"val_bpb/{folder}"] for folder in (tiny_tokens, other_tokens))
    assert one != other and last["val_bpb"] == pytest.approx(0.75 * one + 0.25 * other)
    assert "or 1,920 tokens" in said and "or 640 tokens" in said
    with pytest.raises(common.UserError, match="the data was"):
        killing.train("pretrain", "--data", f"{tiny_tokens}:1", f"{other_tokens}:1", *flags)


def test_a_mixture_that_cannot_be_is_refused(tiny_tokens, other_tokens, tmp_path):
    text = support.write_jsonl(tmp_path / "text.jsonl", support.generated_text(50, seed=2))
    tok.main(["--data", text, "--vocab-size", 270, "--out", tmp_path / "foreign"])
    for folders, message in [
        ((f"{tiny_tokens}:1", other_tokens), "or give none"),
        ((f"{tiny_tokens}:1", f"{other_tokens}:0"), "above 0"),
        ((tiny_tokens, tiny_tokens), "the same tokens"),
        ((tiny_tokens, tmp_path / "foreign"), "another tokenizer"),
    ]:
        with pytest.raises(common.UserError, match=message):
            pretrain.open_sources([*map(str, folders)])


def test_four_epochs_are_those_of_the_source_that_is_repeated_most():
    large, small = (SimpleNamespace(size=size) for size in (10**8, 10**5))
    assert pretrain._epoch([pretrain.Source("a", large, 0.5), pretrain.Source("b", small, 0.5)]) == 2 * 10**5
