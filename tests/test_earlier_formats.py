"""tools/earlier_formats.py, on checkpoints that earlier releases wrote."""

import functools

import earlier_formats
import jax
import jax.numpy as jnp
import pytest
import support

import common
import core_eval


@pytest.mark.parametrize("name", ["format_1/base", "format_2", "format_2/stages/rl"])
def test_a_checkpoint_is_todays_model_until_that_is_edited(name, monkeypatch):
    checkpoint = common.load_checkpoint(support.ROOT / "tests" / name)
    assert earlier_formats.is_same_model(checkpoint) is True
    monkeypatch.setattr(common, "activation", jax.nn.gelu)
    assert earlier_formats.is_same_model(checkpoint) is False


@pytest.mark.parametrize("change", [{"qk_gain": 1.15}, {"soft_cap": 20.0}, {"rotary_base": 1e4}, {"short_window": 64}])
def test_another_default_counts_as_an_edit(change, monkeypatch):
    monkeypatch.setattr(common, "Config", functools.partial(common.Config, **change))
    assert not earlier_formats.is_unedited()


def test_a_mask_between_documents_counts_as_an_edit(monkeypatch):
    def visible(config, tokens, queries, keys, window):
        document = jnp.cumsum(tokens == config.bos, axis=1)
        return unmasked(config, tokens, queries, keys, window) & (document[:, queries[0], None] == document[:, None])

    unmasked = common.visible
    monkeypatch.setattr(common, "visible", visible)
    assert not earlier_formats.is_unedited()


def test_an_earlier_releases_model_is_asked_what_that_release_held_out(tmp_path):
    rows = [{"question": f"Is it {n}?", "answer": "Yes."} for n in range(100)]
    name, args = f"{support.write_jsonl(tmp_path / 'a.jsonl', rows)}:heldout", core_eval._parse_args(["--from", "x"])
    old = common.load_checkpoint(support.ROOT / "tests" / "format_2/stages/rl")
    asked = [
        {row.messages[0]["content"] for row in core_eval._problems(name, args, model)}
        for model in (old, old._replace(run=old.run | {"taught": {"data": []}}))
    ]
    assert asked[0] == {f"Is it {n}?" for n in (10, 53, 71, 93)} != asked[1]  # as d5d708a gives
