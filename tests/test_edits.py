"""Changing the model, by flag or in the source, is right or says that it is not."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import optax
import pytest
import support

import common
import pretrain

ACTIVATION = "-    return jnp.square(jax.nn.relu(x))\n"
GELU = ACTIVATION + "+    return jax.nn.gelu(x)\n"
OTHER_CODE = "was trained by other model code"


def config_for(*flags):
    args = pretrain._parse_args(["--dry-run", *flags])
    return pretrain._with_architecture(args, common.Config(3, 32, 2, 1, 32, 265, "SL"))


@jax.jit(static_argnums=0)
def logits_of(config, params):
    hidden, _ = common.forward(config, support.cpu_devices(), params, jnp.arange(20)[None])
    return common.logits(config, params["lm_head"], hidden)


def random_params(config):
    rng = np.random.default_rng(0)
    return common._map_specs(lambda spec: np.float32(0.3 * rng.standard_normal(spec.shape)), config)


# ---- The architecture as data


@pytest.mark.parametrize(
    ("part", "zeroed"),
    [("value-embeddings", "value_"), ("smear", "smear_"), ("backout", "backout_"), ("x0", "x0_"), ("soft-cap", "-")],
)
def test_a_dropped_part_is_the_whole_model_with_that_part_at_zero(part, zeroed):
    whole, config = config_for(), config_for("--without", part)
    params = random_params(whole)
    named = common._named(params)
    kept = jax.tree.map_with_path(
        lambda path, _: named[common._array_name(path)], common.param_specs(config), is_leaf=common._is_spec
    )
    assert common._named(kept).keys() == {name for name in named if zeroed not in name}
    found, with_part = logits_of(config, kept), logits_of(whole, params)
    assert np.abs(found - with_part).max() > 0.01
    params = jax.tree.map_with_path(lambda path, w: w * (zeroed not in common._array_name(path)), params)
    found = 15 * np.tanh(found / 15) if part == "soft-cap" else found
    np.testing.assert_allclose(found, logits_of(whole, params), atol=1e-5)


@pytest.mark.parametrize("flag", ["rotary-base=50", "qk-gain=2", "soft-cap=3", "short-window=4", "value-gate-scale=1"])
def test_each_number_reaches_the_logits(flag):
    params = random_params(config_for())
    assert np.abs(logits_of(config_for(f"--{flag}"), params) - logits_of(config_for(), params)).max() > 0.01


def test_sizes_reach_the_parameters():
    specs = common.param_specs(config_for("--mlp-ratio=2.5", "--smear-channels=8", "--value-gate-channels=32"))
    shapes = specs["layers"][0]["fc"].shape, specs["smear_gate"].shape, specs["layers"][0]["value_gate"].shape
    assert shapes == ((80, 32), (1, 8), (1, 32))


@pytest.mark.parametrize(
    "flags", ["--without rotary", "--mlp-ratio 0", "--smear-channels 33", "--without soft-cap --soft-cap 9"]
)
def test_a_model_that_cannot_be_is_refused(flags):
    with pytest.raises(common.UserError):
        config_for(*flags.split())


def test_parameters_that_two_models_share_start_alike():
    whole, less = (
        common._named(common.init_params(config_for(*flags), seed=3))
        for flags in ([], ["--without", "value-embeddings"])
    )
    assert less.keys() < whole.keys()
    for name in less:
        np.testing.assert_array_equal(less[name], whole[name])


def test_a_plain_model_with_adamw_goes_on_through_the_stages(tiny_tokens, tmp_path):
    flags = ("--data", tiny_tokens, *support.TINY, "--num-iterations", 2, "--optimizer", "adamw", "--without")
    flags += pretrain._PARTS
    assert "warning" not in support.run("pretrain", *flags, "--out", tmp_path / "base").stderr
    base = common.load_checkpoint(tmp_path / "base", moments=True)
    assert "nu.layers.0.fc" in base.moments and base.base.rates.matrix_lr == 0.003
    done = support.run("midtrain", "--from", tmp_path / "base", "--data", "identity:50", "--out", tmp_path / "mid")
    assert "moments" not in done.stderr
    assert common.load_checkpoint(tmp_path / "mid").config == base.config
    more = ("--from", tmp_path / "base", "--data", tiny_tokens, "--out", tmp_path / "more")
    assert "cannot change" in support.run("pretrain", *more, "--qk-gain", 2, status=1).stderr


def test_adamw_obeys_the_scheduled_weight_decay():
    config = config_for("--optimizer", "adamw")
    params = random_params(config)
    optimizer = common._make_optimizer(config, common.Rates(matrix_lr=0.5), common.Schedule(1, 0.9, 0.2), "float32")
    updates, _ = jax.jit(optimizer.update)(jax.tree.map(np.zeros_like, params), optimizer.init(params), params)
    np.testing.assert_allclose(updates["layers"][1]["fc"], -0.1 * params["layers"][1]["fc"], rtol=1e-6)


def test_an_optimizer_that_drops_the_weight_decay_is_noticed(monkeypatch, capsys):
    monkeypatch.setattr(common, "muon", lambda rate, dtype: optax.with_extra_args_support(optax.adam(rate)))
    config = common.Config(1, 32, 2, 1, 8, 265, "L")
    common.compile_train_step(config, support.cpu_devices(), common.Rates(), common.Layout(1, 8, 1))
    assert "--weight-decay does nothing" in capsys.readouterr().err


# ---- Nothing rests on a bound that an edit could lift


def test_cross_entropy_takes_logits_of_any_size():
    scores = np.float32([[1000, 999, -5000], [-1000, -1001, -1000]])
    expected = [math.log(1 + math.exp(-1)) + 1, math.log(2 + math.exp(-1))]
    np.testing.assert_allclose(common.cross_entropy(scores, np.array([1, 0])), expected, rtol=1e-5)


@pytest.mark.parametrize("sample", [common._sample, common._sample_on_cpu])
@pytest.mark.parametrize(("top_k", "top_p", "kept"), [(50, 1, 50), (70, 1, 70), (0, 0.3, 29), (50, 0.5, 25)])
def test_top_k_and_top_p_take_logits_of_any_size(sample, top_k, top_p, kept):
    scores = np.tile(np.float32([*(-300 - 1e-3 * np.arange(99)), -1e30]), (500, 1))
    settings = np.tile(np.float32([1, top_k, top_p]), (500, 1))
    tokens = jax.jit(sample)(scores, settings, np.linspace(0, 1, 500, endpoint=False, dtype=np.float32))
    assert set(tokens.tolist()) == set(range(kept))


@pytest.mark.parametrize("look_up", [lambda table, ids: table[ids], lambda *both: common._look_up(*both, jnp.bfloat16)])
def test_a_table_gets_its_whole_gradient_for_any_ids_in_bfloat16(look_up, monkeypatch):
    config, devices = config_for(), support.cpu_devices(dtype="bfloat16")

    def loss(config, devices, params, batch):
        return look_up(params["tables"]["wte"], 3 * batch.inputs).astype(jnp.float32).sum(), {}

    monkeypatch.setattr(common, "_loss", loss)
    batch = common.make_batch(devices, [[common.Example(np.full(2001, 7))]], (1, 2000))
    step = jax.jit(lambda *arguments: common.loss_and_gradients(config, devices, 1, *arguments))
    gradient = np.asarray(step(common.init_params(config, 0, devices), batch)[1]["tables"]["wte"])
    assert gradient[21].tolist() == [2000] * 32 and gradient.sum() == 2000 * 32


def test_the_train_step_gives_the_model_plain_arrays(monkeypatch):
    config, devices = config_for(), support.cpu_devices()
    monkeypatch.setattr(
        common, "_loss", lambda _, __, params, batch: (sum((w**2).sum() for w in jax.tree.leaves(params)), {})
    )
    params, batch = common.init_params(config, 0, devices), common.make_batch(devices, [], (1, 8))
    _, found = jax.jit(lambda *arguments: common.loss_and_gradients(config, devices, 1, *arguments))(params, batch)
    jax.tree.map(lambda gradient, weight: np.testing.assert_allclose(gradient, 2 * np.asarray(weight)), found, params)


# ---- Muon, used elsewhere


def muon_updates(optimizer, gradients, params):
    state, found = optimizer.init(gradients), []
    for _ in range(2):
        updates, state = jax.jit(optimizer.update)(gradients, state, params)
        found.append(updates)
    return np.array(found)


def test_muon_takes_a_schedule_no_params_and_stacks_of_matrices():
    stack = np.random.default_rng(0).standard_normal((3, 8, 20), np.float32) * np.float32([1, 10, 100])[:, None, None]
    one_by_one = np.stack([muon_updates(common.muon(0.1), matrix, matrix) for matrix in stack], axis=1)
    np.testing.assert_allclose(muon_updates(common.muon(0.1), stack, None), one_by_one, atol=1e-5)
    scheduled = muon_updates(common.muon(optax.linear_schedule(0.1, 0, 2)), stack, stack)
    np.testing.assert_allclose(scheduled, [one_by_one[0], one_by_one[1] / 2], atol=1e-5)
    with pytest.raises(ValueError, match="give bias to another optimizer"):
        common.muon(0.1).init({"bias": np.zeros(3)})


# ---- A checkpoint knows its model


def say(checkpoint, root):
    return support.run("chat", "--from", checkpoint, "--raw", "-p", "The", "--max-tokens", 1, root=root).stderr


def test_a_checkpoint_of_other_model_code_is_noticed_both_ways(tiny_tokens, tiny_base, tmp_path, capsys):
    gelu = support.copy_edited(tmp_path / "gelu", "common", GELU)
    flags = ("--data", tiny_tokens, *support.TINY, "--num-iterations", 1, "--out", tmp_path / "base")
    support.run("pretrain", *flags, root=gelu)
    common.load_model(str(tmp_path / "base"))
    for notice in (capsys.readouterr().err, say(tiny_base, gelu)):
        assert OTHER_CODE in notice and str(gelu / "common.py") in notice and str(support.ROOT / "common.py") in notice
    assert OTHER_CODE in say(support.ROOT / "tests" / "format_1" / "base", gelu)


def test_a_comment_or_a_new_field_raises_no_alarm(tiny_base, tmp_path):
    patch = "     mlp_ratio: float = 4.0\n+    dropout: float = 0.0  # not used yet\n"
    assert "warning" not in say(tiny_base, support.copy_edited(tmp_path, "common", patch))


def test_the_same_source_runs_no_probe(tiny_base, monkeypatch, capsys):
    monkeypatch.delattr(common, "_probe")
    assert common.load_model(tiny_base).config.depth == 1 and not capsys.readouterr().err


@pytest.mark.parametrize("change", [{"qk_gain": 1.15}, {"soft_cap": 20.0}, {"rotary_base": 1e4}, {"short_window": 64}])
def test_the_probe_sees_a_small_change(change):
    config = support.random_checkpoint().config
    assert not common._agree(common._probe(config)[0], common._probe(dataclasses.replace(config, **change))[0])


def test_the_probe_sees_whose_weights_a_layer_takes(monkeypatch):
    layer = common._layer
    monkeypatch.setattr(common, "_probe", common._probe.__wrapped__)
    monkeypatch.setattr(
        common,
        "_layer",
        lambda c, d, i, p, *rest: layer(c, d, i, p | {"layers": [*p["layers"][2::-1], *p["layers"][3:]]}, *rest),
    )
    assert not common._is_stock_model()


def test_the_probe_sees_how_a_layer_uses_its_window(monkeypatch):
    attend = common.attend
    monkeypatch.setattr(common, "_probe", common._probe.__wrapped__)
    monkeypatch.setattr(common, "attend", lambda devices, q, k, v, window: attend(devices, q, k, v, window // 2))
    assert not common._is_stock_model()


def test_a_checkpoint_that_lacks_a_field_takes_todays_value(tmp_path):
    saved = support.random_checkpoint()
    common.save_checkpoint(tmp_path, saved)
    record = msgpack.unpackb((tmp_path / common._MARKER).read_bytes())
    del record["config"]["qk_gain"], record["checksum"]
    (tmp_path / common._MARKER).write_bytes(msgpack.packb(record))
    assert common.load_checkpoint(tmp_path).config == saved.config


def test_a_layer_that_the_cache_cannot_follow_is_noticed(tiny_tokens, tmp_path):
    shifted = support.copy_edited(tmp_path / "shifted", "common", ACTIVATION + "+    return jnp.cumsum(x, axis=1)\n")
    flags = ("--data", tiny_tokens, *support.TINY, "--num-iterations", 1, "--out", tmp_path / "base")
    for notice in (support.run("pretrain", *flags, root=shifted).stderr, say(tmp_path / "base", shifted)):
        assert "other logits from its cache" in notice


def test_saving_never_replaces_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    checkpoint = support.random_checkpoint()
    with pytest.raises(common.UserError, match="notes.txt"):
        common.save_model(tmp_path, checkpoint.config, checkpoint.tokenizer, common.init_params(checkpoint.config))
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_saving_refuses_a_vocabulary_that_is_not_the_tokenizers(tmp_path):
    config = dataclasses.replace(config_for(), vocab_size=320)
    with pytest.raises(common.UserError, match="tokenizer's, 265"):
        common.save_model(tmp_path, config, support.byte_tokenizer(), random_params(config))


def test_score_gives_each_tokens_loss():
    model = common.make_model(
        config_for(), support.byte_tokenizer(), support.cpu_devices(2), random_params(config_for())
    )
    tokens = np.array([[model.tokenizer.special.bos, *b"Hello"]])
    params = jax.device_get(model.params)
    scores = common.logits(
        model.config, params["lm_head"], common.forward(model.config, model.devices, params, tokens)[0]
    )
    np.testing.assert_allclose(
        common.score(model, "Hello"), -jax.nn.log_softmax(scores)[0, np.arange(5), tokens[0, 1:]], atol=1e-5
    )
