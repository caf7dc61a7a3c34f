"""The train step on one device and on eight, and the loops that the stages run it in."""

import contextlib
import functools
import json
import math
import re
import sys
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support

import common
import midtrain
import pretrain
import tok
from common import Example, Layout, Schedule

CHECKPOINT = support.random_checkpoint(depth=3, context=100)  # eight does not divide three
CONFIG = CHECKPOINT.config
SHAPE = (16, 100)

compile_once = functools.cache(common.compile_train_step)
_loss_and_gradients = jax.jit(common.loss_and_gradients, static_argnums=(0, 1, 2))


def uneven_rows(seed=0):
    """Rows with 1 and 100 targets, and with none: the first two leave a whole device idle."""
    tokens = np.random.default_rng(seed).integers(0, 265, (16, 101))
    targets = [0, 0, 1, 100, 100, 1, 0, 100, 1, 1, 100, 100, 37, 0, 5, 64]
    return [[Example(row, np.arange(101) > 100 - count)] for row, count in zip(tokens, targets, strict=True)]


def by_name(tree):
    return {name: np.array(array) for name, array in common._named(tree).items()}


def assert_close(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name in expected:
        assert np.linalg.norm(found[name] - expected[name]) <= tolerance * np.linalg.norm(expected[name]), name


def gradients_of(rows, count, at_once):
    devices = support.cpu_devices(count)
    params = common.make_state(CONFIG, devices, CHECKPOINT).params
    loss, gradients = _loss_and_gradients(CONFIG, devices, at_once, params, common.make_batch(devices, rows, SHAPE))
    return float(loss), by_name(gradients)


def compiled_step(count, dtype="float32"):
    """One device takes the batch whole; eight take two microbatches each."""
    return compile_once(
        CONFIG, support.cpu_devices(count, dtype), common.Rates(), Layout(*SHAPE, 16 if count == 1 else 1)
    )


def train(count, steps, checkpoint=CHECKPOINT, dtype="float32"):
    """The state and the losses after `steps`, each of which is some rows and a schedule."""
    devices, losses = support.cpu_devices(count, dtype), []
    state = common.make_state(CONFIG, devices, checkpoint)
    for rows, schedule in steps:
        state, loss = compiled_step(count, dtype)(state, common.make_batch(devices, rows, SHAPE), schedule)
        losses.append(float(loss))
    return state, losses


# ---- Gradients


@pytest.fixture(scope="module")
def plain_gradients():
    """The mean over all targets, differentiated in one piece: no mesh, microbatches or chunks."""
    model = support.make_model(CHECKPOINT)
    tokens = np.array([row[0].tokens for row in uneven_rows()])
    rows, positions = np.nonzero([row[0].trained for row in uneven_rows()])

    def loss(params):
        hidden, _ = common.forward(CONFIG, model.devices, params, tokens[:, :-1])
        log_probabilities = jax.nn.log_softmax(common.logits(CONFIG, params["lm_head"], hidden))
        return -log_probabilities[rows, positions - 1, tokens[rows, positions]].mean()

    value, gradients = jax.jit(jax.value_and_grad(loss))(jax.device_get(model.params))
    return float(value), by_name(gradients)


@pytest.mark.parametrize(("count", "microbatches"), [(1, 1), (1, 2), (4, 2), (8, 1), (8, 2)])
def test_devices_and_accumulation_change_neither_loss_nor_gradients(plain_gradients, count, microbatches):
    loss, gradients = gradients_of(uneven_rows(), count, at_once=16 // count // microbatches)
    assert loss == pytest.approx(plain_gradients[0], abs=1e-5)
    assert_close(gradients, plain_gradients[1], 1e-4)


def test_microbatches_without_targets_add_nothing():
    row = uneven_rows()[3]
    loss, gradients = gradients_of([row], 8, at_once=1)  # the other fifteen are padding
    full_loss, full_gradients = gradients_of([row] * 16, 8, at_once=1)
    assert loss == pytest.approx(full_loss, abs=1e-5)
    assert_close(gradients, full_gradients, 1e-5)


def test_a_step_without_targets_is_finite_and_moves_no_weight():
    empty = [[Example(row[0].tokens, trained=False)] for row in uneven_rows()]
    loss, gradients = gradients_of(empty, 8, at_once=1)
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients.values())

    schedule = Schedule(1.0, weight_decay=0.2)
    before, _ = train(8, [(uneven_rows(), schedule)])
    after, _ = train(8, [(uneven_rows(), schedule), (empty, schedule)])
    assert_close(by_name(after.params), by_name(before.params), 0)
    assert all(np.isfinite(moment).all() for moment in by_name(after.moments).values())


# ---- The compiled step


def changes(state):
    return {name: weight - CHECKPOINT.weights[name] for name, weight in by_name(state.params).items()}


def test_muon_makes_the_same_update_when_its_matrices_are_dealt_out():
    one, eight = (train(count, [(uneven_rows(), Schedule(0.1))])[0] for count in (1, 8))
    assert_close(by_name(eight.moments), by_name(one.moments), 1e-4)
    matrices = [{name: change for name, change in changes(state).items() if "layers" in name} for state in (eight, one)]
    assert_close(*matrices, 1e-4)


def test_one_and_eight_devices_take_the_same_steps():
    steps = [(uneven_rows(seed), Schedule(0.1, 0.9, 0.2)) for seed in range(4)]
    (one, one_losses), (eight, eight_losses) = train(1, steps), train(8, steps)
    np.testing.assert_allclose(eight_losses, one_losses, atol=1e-5)
    assert all(change.any() for change in changes(one).values())
    # The tolerance of nanochat's recorded steps. Adam makes a full step of a gradient that is little but rounding.
    assert_close(changes(eight), changes(one), 1e-2)


def test_a_multiplier_of_zero_changes_nothing_in_the_same_program():
    first, second = (uneven_rows(), Schedule(1.0, 0.9, 0.2)), (uneven_rows(1), Schedule(0.0, 0.95, 0.1))
    once, twice = (by_name(train(1, steps)[0].params) for steps in ([first], [first, second]))
    assert all((once[name] != weight).any() for name, weight in CHECKPOINT.weights.items())
    assert_close(twice, once, 0)


def test_the_state_is_float32_sharded_and_donated():
    devices = support.cpu_devices(8, "bfloat16")
    old = common.make_state(CONFIG, devices, None)
    new, _ = compiled_step(8, "bfloat16")(old, common.make_batch(devices, uneven_rows(), SHAPE), Schedule(1.0))
    assert all(array.is_deleted() for array in jax.tree.leaves(old))
    for part in new:
        arrays = [array for array in jax.tree.leaves(part) if array.ndim]  # all but Adam's counts
        assert {array.dtype for array in arrays} == {jnp.dtype("float32")}
        on_one_device = sum(array.addressable_shards[0].data.size for array in arrays)
        assert on_one_device < 1.1 * sum(array.size for array in arrays) / 8


def test_no_device_talks_to_another_inside_the_accumulation_loop():
    program = compiled_step(8).as_text()
    computations = dict(re.findall(r"^(?:ENTRY )?(%[\w.-]+) [^\n]*\{\n(.*?)^\}", program, re.MULTILINE | re.DOTALL))
    collective = re.compile(r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(-start)?\(")

    def with_callees(name):
        callees = set(re.findall(r"%[\w.-]+", computations[name])) & computations.keys()
        return computations[name] + "".join(map(with_callees, callees))

    loops = "".join(map(with_callees, re.findall(r" while\(.*body=(%[\w.-]+)", program)))
    assert " dot(" in loops and "tanh(" in loops  # the model and its loss do run in there
    assert collective.search(program)
    assert not collective.search(loops)


def test_bfloat16_training_tracks_float32():
    text = np.frombuffer(" ".join(support.generated_text(300)).encode(), np.uint8)
    batches = text[: 25 * 16 * 101].reshape(25, 16, 101)
    steps = [([[Example(row)] for row in rows], Schedule((at + 1) / 40)) for at, rows in enumerate(batches)]
    (_, wide), (_, narrow) = train(1, steps, None), train(8, steps, None, "bfloat16")
    assert wide[0] == pytest.approx(math.log(265), abs=0.01)
    assert wide[-1] < 0.7 * wide[0]
    assert narrow != wide
    np.testing.assert_allclose(narrow, wide, rtol=0.01)


def test_a_batch_that_does_not_divide_is_refused():
    for rows, at_once in ((12, None), (16, 3)):
        with pytest.raises(common.UserError, match=f"--total-batch-size gives {rows} rows.* 8 device"):
            common.make_layout(support.cpu_devices(8), rows, 100, at_once, "--total-batch-size")


def test_a_packed_conversation_trains_only_what_the_assistant_writes():
    parts = [("text", "So "), ("python", "6*7"), ("python_output", "42"), ("text", "it is.")]
    reply = {"role": "assistant", "content": [{"type": kind, "text": text} for kind, text in parts]}
    conversation, tokenizer = common.Conversation([{"role": "user", "content": "6x7?"}, reply]), CHECKPOINT.tokenizer
    rows = midtrain._pack(common.render_all([conversation] * 3, tokenizer, 100, "training"), 100, seed=0)
    inputs, targets, weights = map(np.asarray, common.make_batch(support.cpu_devices(), rows, (1, 100)))
    trained = "So <|python_start|>6*7<|python_end|>it is.<|assistant_end|>"
    assert tokenizer.decode(targets[targets >= 0].tolist()) == trained * 3
    assert ((targets[:, :-1] == inputs[:, 1:]) | (targets[:, :-1] == -1)).all()
    assert (weights == (targets >= 0)).all()


# ---- The stages' loops, on eight devices, with eight microbatches of one row of 32 tokens on each

SMALL = "--depth 1 --aspect-ratio 32 --head-dim 16 --max-seq-len 32 --total-batch-size 2048"
COMPILE_SECONDS = 1e6


@pytest.fixture(scope="module")
def rising(tmp_path_factory):
    """A tokens folder of rising five-digit numbers, with a token for each character."""
    folder = tmp_path_factory.mktemp("rising")
    numbers = iter(range(10_000, 100_000))
    texts = ["".join(f"<{next(numbers)}>" for _ in range(1 + index % 7)) for index in range(2000)]
    text = support.write_jsonl(folder / "text.jsonl", [{"text": text} for text in texts])
    tok.main(["--data", str(text), "--vocab-size", "265", "--out", str(folder / "tokens")])
    return folder / "tokens"


def watch(stage, flags, tamper=lambda step, state, loss: (state, loss)):
    """Run a stage, and return what it gave its train step. Its clock says that compiling took days."""
    seen = types.SimpleNamespace(layouts=[], batches=[], copies=[], schedules=[], moments=[])

    def compile_train_step(config, devices, rates, layout, metrics):
        seen.layouts.append(layout)

        def step(state, batch, schedule):
            seen.batches.append(batch)
            seen.copies.append([np.array(array) for array in batch])
            seen.schedules.append(schedule)
            seen.moments.append(by_name(state.moments))
            state, measured = compile_once(config, devices, rates, layout, metrics=metrics)(state, batch, schedule)
            state, loss = tamper(len(seen.batches), state, measured["loss"])
            return state, measured | {"loss": loss}

        return step

    clock = types.SimpleNamespace(**vars(time))
    clock.monotonic = lambda: time.monotonic() + COMPILE_SECONDS * len(seen.layouts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(common, "compile_train_step", compile_train_step)
        patch.setattr(common, "time", clock)
        patch.setattr(common, "start_jax", lambda *_: None)  # it would change JAX's settings for the other tests
        stage.main([*map(str, flags), "--device-batch-size", "1", "--eval-tokens", "256"])
    return seen


def pretrain_flags(tokens, out, steps):
    return ["--data", tokens, "--out", out, *SMALL.split(), "--num-iterations", steps]


@pytest.fixture(scope="module")
def base(rising):
    watch(pretrain, pretrain_flags(rising, rising.parent / "base", 3))
    return rising.parent / "base"


@pytest.mark.parametrize("packing", ["keep", "crop"])
def test_every_row_is_new_and_held_batches_never_change(rising, tmp_path, packing):
    seen = watch(pretrain, [*pretrain_flags(rising, tmp_path, 3), "--packing", packing])
    for batch, copy in zip(seen.batches, seen.copies, strict=True):
        np.testing.assert_array_equal(np.array(batch), copy)
    inputs, targets, _ = (np.concatenate(arrays) for arrays in zip(*seen.copies, strict=True))
    assert (inputs[:, 0] == CHECKPOINT.tokenizer.special.bos).all()
    assert len(np.unique(targets, axis=0)) == 3 * 64
    assert (targets >= 0).sum() > 3 * 2048 - 32  # only the corpus's last row may be short
    rows = [CHECKPOINT.tokenizer.decode(row[row >= 0].tolist()) for row in targets]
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
    assert seen.layouts == [Layout(rows=8 * 8, length=32, at_once=1)]
    assert [schedule.multiplier for schedule in seen.schedules] == pytest.approx(multipliers)
    assert [line["step"] for line in support.read_metrics(tmp_path)] == list(range(1, steps + 1))
    moments = common.load_checkpoint(tmp_path, moments=True).moments
    assert {int(count) for count in moments.values() if count.ndim == 0} == {steps}


def test_an_unknown_device_reports_speed_without_compile_time_and_no_mfu(base):
    for line in support.read_metrics(base):
        assert line["tokens_per_s"] > 100 * 2048 / COMPILE_SECONDS
        assert "mfu" not in line
    assert json.loads((base / "summary.json").read_text())["seconds"] < COMPILE_SECONDS


@pytest.mark.parametrize("broken", ["loss", "weights"])
def test_a_run_that_turns_non_finite_stops_and_keeps_the_last_good_checkpoint(rising, tmp_path, broken):
    def tamper(step, state, loss):
        if step == 3 and broken == "weights":
            return state._replace(params=state.params | {"lm_head": state.params["lm_head"] * np.nan}), loss
        return state, (np.inf if step == 3 else loss)

    with pytest.raises(common.UserError, match="Lower the learning rates"):
        watch(pretrain, [*pretrain_flags(rising, tmp_path, 8), "--save-every", 1], tamper)
    kept = common.load_checkpoint(tmp_path)
    assert kept.run["step"] == 2
    assert all(np.isfinite(weight).all() for weight in kept.weights.values())


def long_conversations(path, *questions):
    """Conversations of 100 tokens, whose questions have these lengths."""
    records = [{"prompt": f"{at:0{size}d}", "completion": "a" * (95 - size)} for at, size in enumerate(questions)]
    return support.write_jsonl(path, records)


def test_conversations_longer_than_the_context_are_cut_or_dropped_and_counted(base, tmp_path, capsys):
    data = long_conversations(tmp_path / "train.jsonl", *[5] * 149, 28, 29, *[60] * 49)  # 28 leaves one target
    val = long_conversations(tmp_path / "val.jsonl", 6)
    seen = watch(midtrain, ["--from", base, "--out", tmp_path / "mid", "--data", data, "--val-data", val])
    assert re.search(r"150 cut.* 50 dropped", capsys.readouterr().err)
    inputs, targets, _ = (np.concatenate(arrays) for arrays in zip(*seen.copies, strict=True))
    assert len(seen.batches) == math.ceil(150 / 64)
    assert len(np.unique(inputs, axis=0)) == 150
    assert (targets >= 0).any(axis=1).all()


def test_midtraining_takes_the_moments_but_starts_its_own_schedule(base, tmp_path):
    data = long_conversations(tmp_path / "train.jsonl", *[5] * 50)
    seen = watch(midtrain, ["--from", base, "--out", tmp_path / "mid", "--data", data, "--num-iterations", 4])
    peak = 0.8 * (64 * 32 / 2**19) ** 0.5  # shrunk for a batch below the reference
    expected = [(peak * share, 0.85 + 0.1 * step / 300, 0) for step, share in enumerate([1, 1, 1, 0.5])]
    np.testing.assert_allclose(seen.schedules, expected)
    assert_close(seen.moments[0], common.load_checkpoint(base, moments=True).moments, 0)
    assert all(moment.any() for name, moment in seen.moments[0].items() if "backout" not in name)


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
        _, found = gradients(common.init_params(config, 7, devices), batch)
    norm = np.linalg.norm(np.concatenate([np.ravel(gradient) for gradient in jax.device_get(jax.tree.leaves(found))]))
    assert lines[0]["grad_norm"] == pytest.approx(norm, rel=1e-4)


def test_a_tracker_that_fails_never_stops_training(rising, tmp_path, monkeypatch, capsys):
    steps = []

    @contextlib.contextmanager
    def failing(args, run):
        yield lambda step, numbers: steps.append(step) or 1 / (2 - step)

    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setattr(common.load_tool("trackers", "a test"), "_tensorboard", failing)
    watch(pretrain, [*pretrain_flags(rising, tmp_path, 3), "--wandb", "trial", "--tensorboard"])
    notices = capsys.readouterr().err
    assert "pip install wandb" in notices and "--tensorboard failed (division by zero)" in notices
    assert steps == [1, 2] and len(support.read_metrics(tmp_path)) == 3
