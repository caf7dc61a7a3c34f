"""Every Python block of the manual runs, and every patch in it is applied to a copy of the source and checked."""

import importlib.util
import re
import runpy
import shutil
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from serving_support import serving

import common
import core_eval


def blocks(language):
    """By page and by the heading or bold words above, each block of the manual in that language."""
    found = {}
    for page in [support.ROOT / "README.md", *sorted(support.ROOT.glob("docs/*.md"))]:
        title = ""
        for match in re.finditer(
            r"^#+ ([^\n]*)|^\*\*(.*?)[.,:]?\*\*|^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S
        ):
            title = match[1] or match[2] or title
            if match[3] == language:
                found.setdefault(title, []).append(match[4])
    return found


PYTHON, PATCHES = blocks("python"), blocks("diff")
MODEL_EDITS = ("GELU", "A new parameter", "A bigram-hash table", "A z-loss")
MODEL_EDITS += ("A mask between documents", "A layer with state of its own")
IDEAS = ("A mixture of experts", "Schedule-free AdamW", "Averaged weights")  # the tests of common.py run them


def test_no_block_is_left_out():
    assert {title: len(found) for title, found in PYTHON.items()} == {
        "The server": 1,
        "Change the reward": 1,  # test_rl.py runs it
        "Use it as a library": 2,
        "CORE for another model": 1,
    }
    assert {title: len(found) for title, found in PATCHES.items()} == dict.fromkeys(
        [*MODEL_EDITS, "Change the reward", *IDEAS], 1
    )


def edited(name, patch, folder):
    """A patched copy of a source file, imported."""
    support.copy_edited(folder, name, patch)
    spec = importlib.util.spec_from_file_location(f"{name}_{folder.name}", folder / f"{name}.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("title", [*MODEL_EDITS, "A Llama's flags"])
def test_an_edit_gets_the_right_gradient_and_cache_and_trains_in_bfloat16(title, tmp_path):
    code = edited("common", PATCHES[title][0], tmp_path) if title in PATCHES else common
    flags = {} if title in PATCHES else {"gated_mlp": True, "qk_norm": False, "embedding_norm": False, "norm_eps": 0.1}
    config, rng = code.Config(3, 32, 2, 1, 24, 265, "SL", short_window=8, **flags), np.random.default_rng(0)
    params = jax.tree.map(
        lambda s: np.float32(0.2 * rng.normal(size=s.shape) + (s.group == "resid")), code.param_specs(config)
    )
    tokens = np.where(rng.random((8, 25)) < 0.1, config.bos, rng.integers(0, 265, (8, 25)))
    devices = code.choose_devices(16, "float32", jax.devices()[:2])

    def plain_logits(params):
        return code.logits(config, params["lm_head"], code.forward(config, code.Plain(), params, tokens[:, :-1])[0])

    def plain_loss(params):
        scores = plain_logits(params)
        loss = -jnp.take_along_axis(jax.nn.log_softmax(scores), tokens[:, 1:, None], axis=-1).mean()
        return loss + (title == "A z-loss") * 1e-4 * jnp.square(jax.nn.logsumexp(scores, axis=-1)).mean(), scores

    (expected_loss, full), expected = jax.jit(jax.value_and_grad(plain_loss, has_aux=True))(params)
    checkpoint = code.Checkpoint(config, None, None, code.named(params), {}, {})
    batch = code.make_batch(devices, [[code.Example(row)] for row in tokens], (8, 24))
    sharded = code.make_state(config, devices, checkpoint).params
    loss, found = jax.jit(code.loss_and_gradients, static_argnums=(0, 1, 2))(config, devices, 2, sharded, batch)
    assert float(loss["loss"]) == pytest.approx(float(expected_loss), abs=1e-5)
    found = code.named(jax.device_get(found))
    for name, gradient in code.named(expected).items():
        assert np.linalg.norm(found[name] - gradient) < 1e-4 * np.linalg.norm(gradient), name

    @jax.jit
    def cached_logits(params):
        def step(cache, at):
            token = jnp.asarray(tokens)[:, at, None]
            hidden, cache = code.forward(config, devices, params, token, (cache, jnp.full(8, at)))
            return cache, code.logits(config, params["lm_head"], hidden[:, 0])

        junk = jax.tree.map(jnp.ones_like, code.forward(config, devices, params, tokens[:, :-1])[1])
        return jax.lax.scan(step, junk, jnp.arange(24))[1].swapaxes(0, 1)

    np.testing.assert_allclose(cached_logits(params), full, atol=1e-4)
    assert code.can_decode(config)

    narrow = code.choose_devices(16, "bfloat16", jax.devices()[:2])
    step = jax.make_jaxpr(code.loss_and_gradients, static_argnums=(0, 1, 2))(config, narrow, 2, sharded, batch)
    assert support.weight_product_types(step.jaxpr) == {"bfloat16"}


def test_a_3d_weight_is_sharded_and_trains(tmp_path):
    code = edited("common", PATCHES["A mixture of experts"][0], tmp_path)
    config, devices = code.Config(1, 32, 2, 1, 16, 265, "L"), code.choose_devices(16, "bfloat16")
    state, losses = code.make_state(config, devices), []
    step = code.compile_train_step(config, devices, code.Rates(), code.Layout(8, 16, 1))
    batch = code.make_batch(devices, [[code.Example(np.arange(17))]] * 8, (8, 16))
    before = np.array(state.params["layers"][0]["fc"])
    for _ in range(3):
        state, loss = step(state, batch, code.Schedule(0.1))
        losses.append(float(loss))
    weight = state.params["layers"][0]["fc"]
    assert weight.addressable_shards[0].data.shape == (4, 128 // 8, 32)
    assert losses[2] < losses[0] and (np.array(weight) != before).any(axis=(1, 2)).all()


def test_the_reward(tmp_path):
    code, problem = edited("rl", PATCHES["Change the reward"][0], tmp_path), common.Conversation([], "42")
    assert code.reward(problem, "42") > code.reward(problem, "It is 42.") > 1 > code.reward(problem, "41") == 0


def test_the_library_scripts_use_public_names_and_run(tiny_tokens, tiny_base, tmp_path):
    shutil.copytree(tiny_tokens, tmp_path / "runs/demo/tokens")
    shutil.copytree(tiny_base, tmp_path / "runs/demo/mid")
    support.copy_alone("sft", tmp_path / "source")
    shutil.copytree(support.ROOT / "tools", tmp_path / "source" / "tools")  # for the task's name
    training, looping = PYTHON["Use it as a library"]
    assert "._" not in training + looping and len(re.findall("(?m)^.", training)) <= 30
    (tmp_path / "source" / "mine.py").write_text(training + looping + looping)  # the second time, both are finished
    done = subprocess.run([sys.executable, "source/mine.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    trained = support.make_model(common.load_checkpoint(tmp_path / "runs/scratch"))
    assert (
        "loss: " in done.stdout and common.score(trained, support.generated_text(1, seed=9)[0]).mean() < np.log(320) / 2
    )
    assert re.findall(r"^([01]) ", done.stdout, re.M)[-4:] == ["0", "1", "0", "1"]
    assert done.stderr.count("nothing to do") == 2
    assert "warning" not in done.stderr


def test_the_client(capsys):
    with serving(support.make_model(support.random_checkpoint()), "--max-tokens", 8, "--seed", 0) as server:
        names = {}
        exec(PYTHON["The server"][0].replace(":8000", f":{server.port}"), names)
    assert names["reply"].usage.completion_tokens > 0
    assert capsys.readouterr().out == names["reply"].choices[0].message.content + "\n"


def test_core_for_another_model(shared, monkeypatch, tmp_path, capsys):
    (tmp_path / "eval_bundle").symlink_to(shared / "golden" / "small_bundle")
    monkeypatch.setenv("JAXCHAT_DATA", str(tmp_path))
    never_right = core_eval.Score(1.0, False)
    scorer = core_eval.Scorer(lambda text: [0, *text.encode()], lambda rows: [[never_right] * len(row) for row in rows])
    names = {"core_eval": core_eval, "scorer": scorer}
    exec(PYTHON["CORE for another model"][0], names)
    assert len(names["accuracies"]) == 22 and names["accuracies"]["squad"] == 0 < names["accuracies"]["copa"]
    assert abs(float(capsys.readouterr().out)) < 0.2


# ---- A loss of your own


def program(name):
    return SimpleNamespace(**runpy.run_path(support.ROOT / "docs" / name))


def plain_log_softmax(config, params, tokens):
    return jax.nn.log_softmax(
        common.logits(config, params["lm_head"], common.forward(config, common.Plain(), params, tokens)[0])
    )


def at_targets(log_softmax, targets):
    return jnp.where(targets >= 0, jnp.take_along_axis(log_softmax, targets[..., None], axis=-1)[..., 0], 0)


def replies(seed, count=16):
    """Of very different lengths, so that skipping padding has something to cut."""
    rng = np.random.default_rng(seed)
    return [common.Example(rng.integers(0, 256, n), np.arange(n) > 3) for n in rng.choice([6, 20, 60], count)]


def assert_as_plain(loss, plain_loss, batch, count, microbatch, lengths):
    checkpoint = support.random_checkpoint()
    config, devices = checkpoint.config, support.cpu_devices(count)
    params = common.make_state(config, devices, checkpoint).params
    compiled = jax.jit(common.loss_and_gradients, static_argnums=(0, 1, 2, 5, 6))
    measured, found = jax.device_get(compiled(config, devices, microbatch, params, batch, lengths, loss))
    expected_loss, expected = jax.jit(jax.value_and_grad(plain_loss))(jax.device_get(params))
    assert measured["loss"] == pytest.approx(float(expected_loss), abs=1e-5)
    del expected["backout_lambda"]  # at depth 2 it only scales what is then normalised, so this is rounding
    for name, gradient in common.named(expected).items():
        assert np.linalg.norm(common.named(found)[name] - gradient) < 1e-4 * np.linalg.norm(gradient), name


SPLITS = pytest.mark.parametrize(("count", "microbatch", "lengths"), [(1, 16, ()), (4, 2, ()), (2, 3, (8, 32))])


@SPLITS
def test_dpo_has_the_plain_loss_and_gradients(count, microbatch, lengths):
    dpo, frozen = program("dpo.py"), support.make_model(support.random_checkpoint(seed=1), count)
    batch = dpo.make_batch(frozen, list(zip(replies(0), replies(1), strict=True)))
    sides, reference = jax.device_get(([batch, batch.extra[0]], frozen.params))

    def gap(params):
        chosen, rejected = (at_targets(plain_log_softmax(frozen.config, params, x.inputs), x.targets) for x in sides)
        return chosen.sum(axis=1) - rejected.sum(axis=1)

    def plain_loss(params):
        return -jax.nn.log_sigmoid(0.1 * (gap(params) - gap(reference))).mean()

    assert_as_plain(dpo.dpo_loss, plain_loss, batch, count, microbatch, lengths)


@SPLITS
def test_the_kl_term_has_the_plain_loss_and_gradients(count, microbatch, lengths):
    example = program("kl.py")
    frozen = support.make_model(support.random_checkpoint(seed=1, depth=1, width=64, heads=4), count)
    batch = example.with_frozen(frozen, common.make_batch(frozen.devices, [[x] for x in replies(0)], (16, 64)))
    inputs, targets, teacher = jax.device_get((batch.inputs, batch.targets, frozen.params))

    def plain_loss(params):
        ours = plain_log_softmax(support.random_checkpoint().config, params, inputs)
        theirs = plain_log_softmax(frozen.config, teacher, inputs)
        kl = (jnp.exp(theirs) * (theirs - ours)).sum(axis=-1)
        return (0.5 * kl - at_targets(ours, targets)).mean(where=targets >= 0)

    assert_as_plain(example.kl_loss(frozen, 0.5), plain_loss, batch, count, microbatch, lengths)


def test_dpo_is_a_short_stage_that_raises_the_held_out_margin(tiny_base, tmp_path):
    shutil.copy(support.ROOT / "docs/dpo.py", support.copy_alone("sft", tmp_path / "source"))
    pairs = [
        {"prompt": f"Is {n} there?", "chosen": f"The river {n}.", "rejected": f"The garden {n}."} for n in range(80)
    ]
    flags = [
        "--from",
        tiny_base,
        "--data",
        support.write_jsonl(tmp_path / "pairs.jsonl", pairs),
        "--out",
        tmp_path / "dpo",
    ]
    support.run("dpo", *flags, "--num-iterations", 40, "--eval-every", 10, root=tmp_path / "source")
    lines = support.read_metrics(tmp_path / "dpo")
    margins = [line["margin"] for line in lines if "margin" in line]
    assert lines[0]["loss"] == pytest.approx(np.log(2), abs=1e-5)  # the model starts as the reference
    assert len(margins) == 4 and 0 < margins[0] < margins[1] < margins[2] < margins[3]


def test_every_link_of_the_manual_leads_to_a_file_and_a_heading():
    for page in [*support.ROOT.glob("*.md"), *support.ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            assert (target := page.parent / (name or page.name)).exists(), (page, name)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], page
