"""Against numbers recorded from nanochat. seeded.json and sizing.json lie here; the rest needs the reference data."""

import json
import math

import import_nanochat
import jax
import numpy as np
import pytest
import support

import common
import pretrain
from common import Example, Schedule

SEEDED = json.loads((support.ROOT / "tests" / "seeded.json").read_text())
SIZING = json.loads((support.ROOT / "tests" / "sizing.json").read_text())


@jax.jit(static_argnums=(0, 1))
def logits_of(config, devices, params, inputs):
    return common.logits(config, params["lm_head"], common.forward(config, devices, params, inputs)[0])


def gradients_of(checkpoint, devices, batch):
    params = common.make_state(checkpoint.config, devices, checkpoint).params
    run = jax.jit(common.loss_and_gradients, static_argnums=(0, 1, 2))
    measured, gradients = run(checkpoint.config, devices, 1, params, batch)
    return float(measured["loss"]), common.named(jax.device_get(gradients))


def with_our_names(config, arrays):
    ours = {import_nanochat.their_name(name): name for name in common.named(common.param_specs(config))}
    return {ours[name.removesuffix(".weight")]: np.float32(array) for name, array in arrays.items()}


def as_batch(devices, tokens):
    return common.make_batch(devices, [[Example(row)] for row in tokens], tokens[:, 1:].shape)


def train(checkpoint, recorded, rows, schedules):
    """Each step's loss and the last weights, from a fresh optimizer at the recorded rates."""
    config, devices, losses = checkpoint.config, support.cpu_devices(), []
    rates = common.Rates(**{name: float(recorded[name]) for name in common.Rates._fields})
    step = common.compile_train_step(config, devices, rates, common.Layout(rows.shape[1], config.context, 1))
    state = common.make_state(config, devices, checkpoint)
    for tokens, schedule in zip(rows, schedules, strict=True):
        state, loss = step(state, as_batch(devices, tokens), schedule)
        losses.append(float(loss))
    return losses, jax.device_get(state.params)


# ---- A seeded case: odd depth and one key/value head


@pytest.fixture(scope="module")
def seeded():
    """The checkpoint, and five steps of two rows."""
    rng, shape = np.random.RandomState(0), SEEDED["model_config"]
    arrays = {
        name: 0.1 * rng.standard_normal(size) + (name == "resid_lambdas") for name, size in SEEDED["shapes"].items()
    }
    names = ("n_layer", "n_embd", "n_head", "n_kv_head", "sequence_len", "vocab_size", "window_pattern")
    config = common.Config(*(shape[name] for name in names))
    weights = with_our_names(config, arrays)
    common.check_weights(config, weights)
    return common.Checkpoint(config, None, None, weights, {}, {}), rng.randint(0, 128, (5, 2, 161))


def test_seeded_logits_and_gradients(seeded):
    (checkpoint, rows), devices = seeded, support.cpu_devices()
    params = jax.device_get(common.make_state(checkpoint.config, devices, checkpoint).params)
    scores = logits_of(checkpoint.config, devices, params, rows[0, :1, :-1])
    np.testing.assert_allclose(scores[0, -1], SEEDED["last_logits_row0"], rtol=0, atol=1e-4)
    loss, gradients = gradients_of(checkpoint, devices, as_batch(devices, rows[0]))
    assert loss == pytest.approx(SEEDED["loss"][0], abs=1e-4)
    norms = {name: float(norm) for name, norm in with_our_names(checkpoint.config, SEEDED["grad_norm"]).items()}
    assert {name: np.linalg.norm(gradient) for name, gradient in gradients.items()} == pytest.approx(norms, rel=1e-4)


def test_seeded_steps(seeded):
    checkpoint, rows = seeded
    schedule = Schedule(SEEDED["lr_multiplier"], SEEDED["muon_momentum"], SEEDED["muon_weight_decay"])
    losses, params = train(checkpoint, SEEDED, rows, [schedule] * 5)
    assert losses == pytest.approx(SEEDED["loss"], abs=1e-4)
    scores = logits_of(checkpoint.config, support.cpu_devices(), params, rows[0, :1, :-1])
    np.testing.assert_allclose(scores[0, -1], SEEDED["last_logits_row0_after"], rtol=0, atol=1e-4)


# ---- Sizing and schedules


def plan_for(*flags):
    args = pretrain.parse_args(list(map(str, flags)))
    _, _, config, _, plan = pretrain.set_up(args, 32768)
    return args, config, plan


@pytest.mark.parametrize("row", SIZING, ids=lambda row: f"d{row['depth']}-{row['target_param_data_ratio']}")
def test_depth_sets_the_rest(row):
    _, config, plan = plan_for("--depth", row["depth"], "--target-param-data-ratio", row["target_param_data_ratio"])
    assert row == {
        "depth": config.depth,
        "target_param_data_ratio": row["target_param_data_ratio"],
        "width": config.width,
        "heads": config.heads,
        "params": common.count_params(config),
        "scaling_params": common.count_params(config, "matrix", "lm_head"),
        "flops_per_token": common.flops_per_token(config),
        "total_batch_size": plan.total_batch_size,
        "num_iterations": plan.steps,
        "lr_scale": plan.lr_scale,
        "weight_decay": plan.weight_decay,
    }


def test_a_step_count_or_a_flop_target_changes_only_the_steps():
    row = next(row for row in SIZING if row["depth"] == 20)
    usual = plan_for()[2]
    assert usual.steps == row["num_iterations"]
    assert plan_for("--num-iterations", 7)[2] == usual._replace(steps=7)
    flops = 99.7 * row["flops_per_token"] * row["total_batch_size"]
    assert plan_for("--target-flops", flops)[2] == usual._replace(steps=100)


@pytest.mark.parametrize(
    ("step", "multiplier", "momentum"),
    [
        (0, 1 / 40, 0.85),
        (39, 1, 0.85 + 0.12 * 39 / 400),
        (200, 1, 0.91),
        (400, 1, 0.97),
        (700, 1, 0.97),
        (1350, 0.525, 0.935),
        (1999, 0.05 + 0.95 / 1300, 0.90 + 0.07 / 1300),
    ],
)
def test_the_schedule_of_2000_steps(step, multiplier, momentum):
    args, _, plan = plan_for("--depth", 12, "--num-iterations", 2000)
    decay = 0.28 * math.cos(math.pi / 2 * step / 2000) ** 2
    assert pretrain.schedule(args, plan, step) == pytest.approx((multiplier, momentum, decay))


# ---- The tokenizer


@pytest.fixture(scope="module")
def golden(shared):
    return shared / "golden"


def test_golden_tokens_and_masks(golden, tmp_path):
    tokenizer, recorded = common.load_tokenizer(golden / "tokenizer.tiktoken"), common.read_json(golden / "tokens.json")
    for case in recorded["texts"]:
        assert tokenizer.encode(case["text"]) == case["ids"]
        assert tokenizer.decode(case["ids"]) == case["text"]
    file = support.write_jsonl(
        tmp_path / "chats.jsonl", [{"messages": x["messages"]} for x in recorded["conversations"]]
    )
    conversations = common.load_conversations(common.Source(str(file)), tokenizer)
    for case, conversation in zip(recorded["conversations"], conversations, strict=True):
        example = tokenizer.render(conversation.messages)
        assert (example.tokens.tolist(), example.trained.tolist()) == (case["ids"], case["mask"])


def test_golden_cropping(golden):
    recorded = common.read_json(golden / "crop.json")
    documents = (Example(np.full(length, index)) for index, length in enumerate(recorded["lengths"]))
    rows = list(common.best_fit(documents, recorded["row_length"], crop=True))[: len(recorded["rows"])]
    assert [[piece.tokens[0] for piece in row] for row in rows] == recorded["rows"]


# ---- A trained model


@pytest.fixture(scope="module")
def trained(golden_checkpoint):
    return common.load_checkpoint(golden_checkpoint)


def read_arrays(path):
    with np.load(path) as archive:
        return dict(archive)


def test_golden_logits_and_losses(golden, trained):
    recorded, model = read_arrays(golden / "forward.npz"), support.make_model(trained)
    scores = logits_of(model.config, model.devices, jax.device_get(model.params), recorded["inputs"])
    np.testing.assert_allclose(scores[0], recorded["logits_row0"], rtol=0, atol=1e-4)
    losses = np.where(recorded["targets"] >= 0, common.cross_entropy(scores, recorded["targets"]), 0)
    np.testing.assert_allclose(losses, recorded["token_loss"], rtol=0, atol=1e-4)


def test_golden_gradients(golden, trained):
    recorded, devices = read_arrays(golden / "forward.npz"), support.cpu_devices(2)
    arrays = recorded["inputs"], recorded["targets"], np.ones((2, 256), np.float32)
    loss, gradients = gradients_of(trained, devices, common.Batch(*common.split_rows(devices, *arrays)))
    assert loss == pytest.approx(recorded["loss"], abs=1e-4)
    expected = with_our_names(trained.config, read_arrays(golden / "grads.npz"))
    assert gradients.keys() == expected.keys()
    for name in expected:
        assert np.linalg.norm(gradients[name] - expected[name]) <= 1e-4 * np.linalg.norm(expected[name]), name


def test_golden_optimizer_steps(golden, trained):
    recorded = read_arrays(golden / "steps.npz")
    columns = (recorded[name].tolist() for name in ("lr_multiplier", "muon_momentum", "muon_weight_decay"))
    losses, params = train(trained, recorded, recorded["rows"], map(Schedule, *columns))
    assert losses == pytest.approx(recorded["loss"], abs=1e-4)
    expected = with_our_names(trained.config, read_arrays(golden / "weights_after_steps.npz"))
    for name, weight in common.named(params).items():
        change = np.linalg.norm(expected[name] - trained.weights[name])
        assert np.linalg.norm(weight - expected[name]) <= 1e-2 * change, name


def test_golden_greedy_text(golden, trained):
    cases, tokenizer = common.read_json(golden / "greedy.json"), trained.tokenizer
    prompts = [[tokenizer.special.bos, *tokenizer.encode(case["prompt"])] for case in cases]
    assert prompts == [case["prompt_ids"] for case in cases]
    sampling = common.Sampling(max(case["max_tokens"] for case in cases), temperature=0)
    for case, (reply,) in zip(cases, common.generate(support.make_model(trained), prompts, sampling), strict=True):
        assert reply.tokens[: case["max_tokens"]] == case["ids"]
        assert tokenizer.decode(case["ids"]) == case["text"]
