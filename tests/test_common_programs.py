"""How many programs a run compiles, and that they are ready before a chip would wait for them."""

import dataclasses
import logging

import chips
import jax
import jax.numpy as jnp
import killing
import numpy as np
import programs
import pytest
import support
from test_common_devices import Tpus

import common
import core_eval

SPEEDRUN = common.Config(24, 1536, 12, 12, 2048, 32768, "SSSL")
SHALLOW = dataclasses.replace(SPEEDRUN, depth=1)  # lowered in its place; the batches are still sized for all 24 layers


class Recorder:
    """Stands in for the inference programs. It lowers each for a TPU as it is first called, and runs none."""

    def __init__(self, devices, monkeypatch):
        self.devices, self.seen, self.texts = devices, set(), set()
        copy = jax.jit(common.working_copy, static_argnums=0)
        self.weights = copy.eval_shape(devices, common.param_shapes(SHALLOW, devices))
        results = {
            (common, "prefill"): lambda tokens: common.Cache(tokens, []),
            (common, "decode"): lambda cache, burst, _: (cache, jnp.full_like(burst.forced, SPEEDRUN.bos)),
            (common, "row_log_probs"): lambda batch: batch.weights,
            (core_eval, "_score_chunk"): lambda cache, plan: (cache, plan[:, 2:], plan[:, 2:]),
        }
        for (module, name), result in results.items():
            monkeypatch.setattr(module, name, self.stand_in(getattr(module, name), result))

    def stand_in(self, program, result):
        def call(config, devices, params, first, *rest, **constants):
            if (key := (program, str(jax.tree.map(np.shape, (first, rest))))) not in self.seen:
                self.seen.add(key)
                whole = first
                if isinstance(first, common.Cache):
                    rows, length = first.tokens.shape
                    keys = programs.rows_of(devices, rows // devices.count, 12, length, 128, dtype=devices.dtype)
                    whole = first._replace(layers=[{"k": keys, "v": keys}])
                self.lower(program.trace(SHALLOW, self.devices, self.weights, whole, *rest, **constants))
            return result(first, *rest)

        return call

    def lower(self, traced):
        self.texts.add(traced.lower(lowering_platforms=("tpu",)).as_text())

    def train(self, rates, rows, length, lengths=()):
        layout = common.make_layout(self.devices, rows, length, None, "the batch", SPEEDRUN)
        with pytest.MonkeyPatch.context() as patch, jax.set_mesh(self.devices.mesh):
            patch.setattr(common, "_compile_step", lambda step, *_: step)
            step = common.compile_train_step(SHALLOW, self.devices, rates, layout, metrics=True, lengths=lengths)
            state, batch = (
                common.state_shapes(SHALLOW, self.devices),
                programs.batch_of(self.devices, rows // 8, length),
            )
            self.lower(jax.jit(step.func).trace(state, batch, common.Schedule(1.0), **step.keywords))
        return layout


def test_the_speedrun_compiles_25_whole_model_programs_at_most(monkeypatch):
    """Prompts have the range of lengths that the real data have at 32,768 tokens, and a little more."""
    devices = Tpus(support.cpu_devices(8).mesh, "bfloat16", "splash", memory=31 * 2**30)
    for check in ("can_decode", "is_banded"):
        monkeypatch.setattr(common, check, lambda config: True)
    recorder, rng = Recorder(devices, monkeypatch), np.random.default_rng(0)
    pieces = [bytes([byte]) for byte in range(256)] + [b"%d" % number for number in range(10, SPEEDRUN.bos - 246)]
    alone = common.Model(SPEEDRUN, common.Tokenizer(pieces), devices, {})
    training = alone._replace(
        devices=dataclasses.replace(devices, memory=devices.memory - chips.state_bytes(SPEEDRUN) // 8)
    )

    def generate(model, count, longest, new_tokens, samples=1):
        prompts = [[0] * length for length in [longest, *rng.integers(20, longest // 2, count - 1)]]
        common.generate(model, prompts, common.Sampling(new_tokens), samples)

    def validate(model, layout, lengths=()):
        common.bits_per_byte(model, [[common.Example(np.zeros(size, int))] for size in (50, 500)], layout, lengths)

    for rates in (common.Rates(*np.multiply(common.Rates(), 2**0.5)), common.Rates()):  # pretraining and midtraining
        validate(training, recorder.train(rates, 512, 2048))
    assert len(recorder.texts) == 2
    validate(training, recorder.train(common.Rates(0.2), 32, 2048))
    lengths = common.choose_lengths(SPEEDRUN, devices, 512, [200] * 90 + [400] * 10, 467 * 64)
    validate(training, recorder.train(common.Rates(0.1), 256 + 64, 512, lengths))
    for longest in (40, 199):  # the samples
        generate(training, 1, longest, 48)
    for longest in (60, 120, 250):  # RL's steps
        generate(training, 16, longest, 256, 16)
    generate(training, 400, 250, 256, 8)

    validate(alone, common.Layout(32, 2048, common.rows_at_once(devices, 2048)))
    core_eval._score(alone, None, [[core_eval.Option(np.zeros(size, int), size - 3)] for size in range(8, 8000, 90)])
    for count, longest in ((200, 250), (1319, 250), (164, 600)):  # GSM8K on a sample and whole, and HumanEval
        generate(alone, count, longest, 512)
    print(len(recorder.texts), "programs")
    assert 15 <= len(recorder.texts) <= 25


def test_midtraining_lowers_the_step_that_pretraining_did(tiny_tokens, tmp_path, monkeypatch):
    texts, compile_ = [], jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda self, *a: texts.append(self.as_text()) or compile_(self, *a)
    )
    monkeypatch.setattr(common, "samples", lambda *_: {})
    for stage in ("pretrain", "midtrain"):
        killing.train(stage, *killing.stage_flags(stage, tiny_tokens, tmp_path, steps=1), "--out", tmp_path / stage)
    assert len(texts) == 2 and texts[0] == texts[1]


class Chips(common.Devices):
    on_cpu = False


def test_validation_and_samples_find_their_programs_compiled(caplog):
    checkpoint = support.random_checkpoint(depth=1, context=48)
    devices, layout = Chips(support.cpu_devices(2).mesh, "float32", "blocked"), common.Layout(8, 48, 2)
    model = common.make_model(checkpoint.config, checkpoint.tokenizer, devices, common.init_params(checkpoint.config))
    common.can_decode(model.config)

    def compiled_by(work):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            work()
        lines = [line for line in caplog.messages if line.startswith("Finished XLA compilation")]
        return {name for name in ("target_log_probs", "prefill", "decode_burst") if name in str(lines)}

    assert (
        len(compiled_by(lambda: chips.compile_ahead(model.config, devices, layout, model.tokenizer.special.pauses)))
        == 3
    )
    rows = [[common.Example(np.arange(40))]]
    assert not compiled_by(lambda: (common.bits_per_byte(model, rows, layout), common.samples(model, rows)))
