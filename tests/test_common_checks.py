"""An edit to the model in common.py is right, or it is refused."""

import dataclasses
import importlib.util
import shutil
import sys

import jax
import msgpack
import numpy as np
import optax
import pytest
import support

import common

GELU = """\
-    return jnp.square(jax.nn.relu(x))
+    return jax.nn.gelu(x)
"""
# A convolution over four positions, before each MLP. Its weights start at zero, so a fresh model does not show it.
CONVOLUTION = """\
             "mlp_proj": Spec((D, mlp_width), "matrix", "zeros"),
+            "taps": Spec((4, D), "adamw", "zeros"),
@@
-    x = x + mlp(config, ops, params["layers"][index], norm(x, config.norm_eps), extras)
+    h = norm(x)
+    padded = jnp.pad({source}, ((0, 0), {padding}, (0, 0)))
+    h = h + sum(tap * {shifted} for at, tap in enumerate(params["layers"][index]["taps"]))
+    x = x + mlp(config, ops, params["layers"][index], h, extras)
"""
KEPT = 'remember(cache, "h", h[:, None], inputs.positions)[:, 0]'
SLICED = "padded[:, at : at + h.shape[1]]"
SEES_FUTURE = CONVOLUTION.format(source="h", padding=(1, 2), shifted=SLICED)
NO_STATE = CONVOLUTION.format(source="h", padding=(3, 0), shifted=SLICED)
WITH_STATE = CONVOLUTION.format(
    source=KEPT, padding=(3, 0), shifted="padded[jnp.arange(len(h))[:, None], inputs.positions + at]"
)
# Right only while the newest token lies in the cache's last slot, and a cache has room to spare.
FROM_THE_END = CONVOLUTION.format(
    source=KEPT, padding=(3, 0), shifted="padded[:, -h.shape[1] - 3 :][:, at : at + h.shape[1]]"
)

MASK = "-    return (distance >= 0) & (distance <= window)\n"
DOCUMENT_MASK = f"""{MASK}\
+    document = jnp.cumsum(tokens == config.bos, axis=1)
+    own = jnp.take_along_axis(document, queries, axis=1, mode="clip")
+    return (distance >= 0) & (distance <= window) & (own[:, :, None] == document[:, None, keys])
"""
FIRST_FOUR = MASK + "+    return (distance >= 0) & ((distance <= window) | (keys < 4))\n"
ONE_AHEAD = MASK + "+    return (distance >= -1) & (distance <= window)\n"
SCORES = '     scores = einsum("bktc,bksc->bkts", q, k, preferred_element_type=float32)\n'
CAPPED_SCORES = SCORES + "+    scores = 2 * jnp.tanh(scores / 2)\n"
# It takes a query's index for its position, which holds for a whole row and not for a block of one.
BY_INDEX = SCORES + "+    scores -= jnp.log1p(abs(jnp.tile(jnp.arange(T), H // K)[:, None] - jnp.arange(S)))\n"

SIZES = 2, 32, 2, 1, 160, 265, "SL", 16  # windows of 16 and 160, which blocked attention takes in three blocks
TOKENS = np.random.default_rng(0).integers(0, 256, (2, 161), np.int32)
TOKENS[0, [0, 30, 100]] = TOKENS[1, [0, 70, 75]] = 256  # BOS


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """`edited(patch)` imports a patched copy of common.py."""

    def load(patch):
        path = support.copy_edited(tmp_path / "edited", "common", patch) / "common.py"
        spec = importlib.util.spec_from_file_location("edited", path)
        monkeypatch.setitem(sys.modules, "edited", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return load


def random_model(code):
    """A model of the module `code`, with weights that are all far from zero."""
    config, rng = code.Config(*SIZES), np.random.default_rng(0)
    params = jax.tree.map(
        lambda spec: np.float32(0.2 * rng.standard_normal(spec.shape) + (spec.group == "resid")),
        code.param_specs(config),
    )
    params["lm_head"][config.bos :] = 0  # so that no greedy reply ends early
    devices = code.choose_devices(16, "float32", jax.devices()[:1])
    return code.make_model(config, support.byte_tokenizer(), devices, params)


def plain_logits(code, params, tokens):
    config = code.Config(*SIZES)
    return code.logits(config, params["lm_head"], code.forward(config, code.Plain(), params, tokens)[0])


def assert_trains_as_plain(code, model, kernels):
    def plain_loss(params):
        scores = plain_logits(code, params, TOKENS[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(scores, TOKENS[:, 1:]).mean()

    loss, expected = jax.jit(jax.value_and_grad(plain_loss))(jax.device_get(model.params))
    del expected["backout_lambda"]  # at depth 2 it only scales what is then normalised, so this is rounding
    batch = code.make_batch(model.devices, [[code.Example(row)] for row in TOKENS], (2, 160))
    step = jax.jit(code.loss_and_gradients, static_argnums=(0, 1, 2))
    for kernel in kernels:
        devices = dataclasses.replace(model.devices, attention=kernel)
        measured, found = jax.device_get(step(model.config, devices, 2, model.params, batch))
        assert measured["loss"] == pytest.approx(float(loss), abs=1e-5), kernel
        for name, gradient in code.named(expected).items():
            assert np.linalg.norm(code.named(found)[name] - gradient) < 1e-4 * np.linalg.norm(gradient), (kernel, name)


def assert_decodes_as_plain(code, model):
    """Prompts of two lengths, with documents in them and past the short window, in a cache that has to grow."""
    prompts = [TOKENS[0, :33].tolist(), TOKENS[1, 65:77].tolist()]
    full_pass = jax.jit(plain_logits, static_argnums=0)
    for prompt, (reply,) in zip(prompts, code.generate(model, prompts, code.Sampling(48, temperature=0)), strict=True):
        tokens = np.array([(prompt + reply.tokens + [0] * 96)[:96]])
        best = full_pass(code, jax.device_get(model.params), tokens)[0].argmax(axis=-1)
        assert reply.tokens == best[len(prompt) - 1 :][:48].tolist()


def scores_in(path):
    return common.read_json(path)["tasks"] if path.exists() else {}


# ---- The future


def test_a_layer_that_sees_the_future_is_refused_before_any_training(tiny_tokens, tmp_path):
    root, out = support.copy_edited(tmp_path / "edited", "common", SEES_FUTURE), tmp_path / "base"
    flags = ("--data", tiny_tokens, *support.TINY, "--num-iterations", 2, "--out", out)
    assert "error: this model sees the future" in support.run("pretrain", *flags, root=root, status=1).stderr
    assert not common.is_checkpoint(out) and not (out / "metrics.jsonl").exists()


def test_a_mask_that_sees_the_future_opens_no_weights_even_on_request(edited, saved):
    code = edited(ONE_AHEAD)
    with pytest.raises(code.UserError, match="sees the future"):
        code.load_model(saved, other_code=True)


# ---- The cache


def test_a_layer_without_state_trains_but_neither_chats_nor_takes_core(tiny_tokens, tmp_path):
    root, out = support.copy_edited(tmp_path / "edited", "common", NO_STATE), tmp_path / "base"
    support.run("pretrain", "--data", tiny_tokens, *support.TINY, "--num-iterations", 2, "--out", out, root=root)
    last = support.read_metrics(out)[-1]
    assert last["step"] == 2 and last["val_bpb"] > 0 and not last.get("samples")

    (tasks := tmp_path / "bundle" / "eval_data" / "tasks").mkdir(parents=True)
    support.write_jsonl(tasks / "copa.jsonl", [{"query": "It rained, so", "choices": ["wet", "dry"], "gold": 0}])
    core = ("--tasks", "copa", "--bundle", tmp_path / "bundle", "--json", tmp_path / "scores.json")
    for stage, flags in {"chat": ("-p", "The"), "core_eval": core}.items():
        done = support.run(stage, "--from", out, *flags, root=root, status=1)
        assert "other logits from its cache" in done.stderr and "`remember`" in done.stderr
        assert not done.stdout.strip()
    assert not scores_in(tmp_path / "scores.json")


@pytest.mark.parametrize("patch", [NO_STATE, FROM_THE_END], ids=["no state", "read from the cache's end"])
def test_a_layer_that_the_cache_cannot_follow_does_not_sample(edited, patch):
    code = edited(patch)
    model = random_model(code)
    code.check_causal(model.config)
    with pytest.raises(code.UserError, match="other logits from its cache"):
        code.generate(model, [[256, 1, 2]], code.Sampling(4))


def test_the_same_layer_with_state_trains_and_decodes_rightly(edited):
    code = edited(WITH_STATE)
    model = random_model(code)
    assert_trains_as_plain(code, model, ["blocked"])
    assert_decodes_as_plain(code, model)


# ---- Attention


@pytest.mark.parametrize(
    "patch", [DOCUMENT_MASK, CAPPED_SCORES, FIRST_FOUR], ids=["documents", "capped scores", "outside the window"]
)
def test_an_edit_to_attention_holds_under_every_kernel_and_in_decoding(edited, patch):
    code = edited(patch)
    model = random_model(code)
    run = jax.jit(plain_logits, static_argnums=0)
    stock, changed = (run(module, jax.device_get(model.params), TOKENS[:, :-1]) for module in (common, code))
    assert np.abs(stock - changed).max() > 0.1
    assert_trains_as_plain(code, model, ["blocked", "splash", "cudnn"])
    assert_decodes_as_plain(code, model._replace(devices=dataclasses.replace(model.devices, attention="splash")))


def test_attention_that_reads_its_own_indices_trains_as_it_is_written(edited):
    code = edited(BY_INDEX)
    assert_trains_as_plain(code, random_model(code), ["blocked"])


# ---- A checkpoint knows its model


def assert_names_the_checkpoint_and_the_flag(message, folder):
    assert str(folder.resolve()) in message and "other model code" in message and "--other-code" in message


@pytest.fixture(scope="module")
def trained(tiny_tokens, once):
    """A run's flags and its folder. So early in a run, the MLP hardly shows in the weights' own logits."""
    flags = ("--data", tiny_tokens, *support.TINY, "--num-iterations", 6, "--snapshot-every", 4)
    return flags, once("with-snapshot", lambda folder: support.run("pretrain", *flags, "--out", folder))


def test_weights_are_refused_under_another_activation_until_it_is_meant(tiny_tokens, trained, tmp_path):
    _, base = trained
    gelu, scores = support.copy_edited(tmp_path / "gelu", "common", GELU), tmp_path / "scores.json"
    bpb = ("--tasks", "bpb", "--data", tiny_tokens, "--eval-tokens", 512, "--json", scores)
    for stage, flags in {"chat": ("-p", "The", "--max-tokens", 1), "core_eval": bpb}.items():
        refusal = support.run(stage, "--from", base, *flags, root=gelu, status=1).stderr
        assert_names_the_checkpoint_and_the_flag(refusal, base)
        assert not scores_in(scores)
        assert support.run(stage, "--from", base, *flags, "--other-code", root=gelu).stdout


def test_a_run_resumes_under_another_activation_only_if_it_is_meant(trained, tmp_path):
    gelu, out = support.copy_edited(tmp_path / "gelu", "common", GELU), tmp_path / "base"
    flags = (*trained[0], "--out", shutil.copytree(trained[1], out))
    shutil.rmtree(out / "step_000006")  # as if it had been killed after step 4
    (out / "summary.json").unlink()
    before = common.load_checkpoint(out)

    assert_names_the_checkpoint_and_the_flag(support.run("pretrain", *flags, root=gelu, status=1).stderr, out)
    assert common.load_checkpoint(out).fingerprint == before.fingerprint
    assert "resuming from step 4" in support.run("pretrain", *flags, "--other-code", root=gelu).stderr
    with pytest.raises(common.UserError) as refusal:  # the weights are now the edited code's
        common.load_model(out)
    assert_names_the_checkpoint_and_the_flag(str(refusal.value), out / "step_000006")
    assert common.load_model(out, other_code=True).config == before.config


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    common.save_checkpoint(folder, support.random_checkpoint(depth=3, context=256, scale=0.2))
    return folder


SMALL_EDITS = {
    "whose weights a layer takes": """\
-    x = x + mlp(config, ops, params["layers"][index], norm(x, config.norm_eps), extras)
+    x = x + mlp(config, ops, params["layers"][-1 - index], norm(x, config.norm_eps), extras)
""",
    "how a layer uses its window": MASK + "+    return (distance >= 0) & (distance < window)\n",
    "how long a short window is": """\
-        short = self.short_window or round_up(ceil(self.context / 4), 128)
+        short = self.short_window or round_up(ceil(self.context / 4), 64)
""",
    "a mask between documents": DOCUMENT_MASK,
}


@pytest.mark.parametrize("name", SMALL_EDITS)
def test_a_small_edit_is_other_code(edited, saved, name):
    code = edited(SMALL_EDITS[name])
    with pytest.raises(code.UserError, match="other model code"):
        code.load_model(saved)


@pytest.mark.parametrize("change", [{"qk_gain": 1.15}, {"soft_cap": 20.0}, {"rotary_base": 1e4}, {"short_window": 64}])
def test_a_small_change_of_a_number_is_another_model(saved, change):
    checkpoint = common.load_checkpoint(saved)
    with pytest.raises(common.UserError, match="other model code"):
        common.check_model(checkpoint._replace(config=dataclasses.replace(checkpoint.config, **change)))


def test_a_comment_a_new_field_or_other_rounding_raises_no_alarm(edited, saved, capsys):
    patch = """\
     mlp_ratio: float = 4.0
+    dropout: float = 0.0  # not used yet
@@
-    return jnp.square(jax.nn.relu(x))
+    # The same function, in another order.
+    return (3 * x) * jnp.maximum(x, 0) / 3
"""
    code = edited(patch)
    capsys.readouterr()
    (reply,) = code.generate(code.load_model(saved), [[1, 2]], code.Sampling(1))[0]
    assert len(reply.tokens) == 1 and not capsys.readouterr().err


def test_bfloat16_is_not_taken_for_other_code(tiny_tokens, trained, tmp_path):
    flags = ("--data", tiny_tokens, *support.TINY, "--num-iterations", 2, "--dtype", "bfloat16")
    support.run("pretrain", "--from", trained[1], *flags, "--out", tmp_path)
    assert support.read_metrics(tmp_path)[-1]["samples"]
    for dtype in ("float32", "bfloat16"):
        assert common.load_model(tmp_path, dtype).params["lm_head"].dtype == dtype


def test_a_checkpoint_that_lacks_a_field_takes_todays_value(tmp_path):
    saved = support.random_checkpoint()
    common.save_checkpoint(tmp_path, saved)
    record = msgpack.unpackb((tmp_path / common.MARKER).read_bytes())
    del record["config"]["qk_gain"], record["checksum"]
    (tmp_path / common.MARKER).write_bytes(msgpack.packb(record | {"checksum": common.digest(msgpack.packb(record))}))
    assert common.load_model(tmp_path).config == saved.config


def test_saving_never_replaces_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    checkpoint = support.random_checkpoint()
    with pytest.raises(common.UserError, match="notes.txt"):
        common.save_model(tmp_path, checkpoint.config, checkpoint.tokenizer, common.init_params(checkpoint.config))
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_saving_refuses_a_vocabulary_that_is_not_the_tokenizers(tmp_path):
    config = dataclasses.replace(support.random_checkpoint().config, vocab_size=320)
    with pytest.raises(common.UserError, match="tokenizer's, 265"):
        common.save_model(tmp_path, config, support.byte_tokenizer(), common.init_params(config))


def test_a_script_may_put_other_weights_into_a_loaded_checkpoint(tiny_base):
    checkpoint = common.load_checkpoint(tiny_base)
    checkpoint.weights["lm_head"] = 2 * checkpoint.weights["lm_head"]
    np.testing.assert_array_equal(common.load_model(checkpoint).params["lm_head"], checkpoint.weights["lm_head"])
