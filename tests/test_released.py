"""What was released keeps working: its names, parameters and flags, and the runs that it left half done."""

import json
import shutil

import numpy as np
import pytest
import support
import surface

import common

RELEASED = json.loads((support.ROOT / "tests" / "released.json").read_text())


def accepts(now, released):
    """Whether every call that suited the released parameters suits today's, and means the same."""
    if (now, released) == (["takes +"], ["takes None"]):  # a flag that took one value may take several
        return True
    positional = [parameter for parameter in released if not parameter.startswith("*")]
    for at, parameter in enumerate(positional):
        if at >= len(now) or parameter not in (now[at], now[at].partition("=")[0]):
            return False
    added = [parameter for parameter in now[len(positional) :] if parameter not in released]
    return set(released[len(positional) :]) <= set(now) and all("=" in parameter for parameter in added)


@pytest.mark.parametrize(
    ("now", "verdict"),
    [
        (["a", "b=1", "*c=2"], True),
        (["a=0", "b=1", "d=3", "*c=2"], True),
        (["b=1", "a", "*c=2"], False),
        (["a", "b=2", "*c=2"], False),
        (["a", "b=1"], False),
        (["a", "b=1", "*c=2", "*d"], False),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(now, verdict):
    assert accepts(now, ["a", "b=1", "*c=2"]) == verdict


def test_released_names_parameters_fields_flags_routes_and_commands_remain():
    now = surface.describe(support.ROOT)
    assert not RELEASED.keys() - now.keys()
    assert not {name: now[name] for name, released in RELEASED.items() if not accepts(now[name], released)}


def test_forward_still_takes_embeddings_in_place_of_the_tables():
    model = support.make_model(support.random_checkpoint())
    params, tokens = common.init_params(model.config), np.arange(12).reshape(2, 6)
    rows = {name: table[tokens] for name, table in params.pop("tables").items()}
    expected, _ = common.forward(model.config, model.devices, common.init_params(model.config), tokens)
    found, _ = common.forward(model.config, model.devices, params, 0 * tokens, embeddings=rows)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_spec_may_still_be_a_ramp():
    assert common._initial_values(None, common.Spec((3,), "resid", "ramp", (1, 2))).tolist() == [1, 1.5, 2]


STOPPED = support.ROOT / "tests" / "format_1" / "stopped"
FLAGS = (*support.TINY, "--max-seq-len", 16, "--packing", "crop", "--num-iterations", 40, "--warmup-steps", 2)


def test_a_run_stopped_under_format_1_ends_as_it_would_have_by_its_own_packing(tmp_path):
    """`unbroken.jsonl` is the same run, taken to its end by the release that stopped it."""
    out = shutil.copytree(STOPPED / "run", tmp_path / "run")
    flags = ("--data", STOPPED / "tokens", *FLAGS)
    for change in (("--without", "soft-cap"), ("--optimizer", "adamw")):
        assert "holds another run" in support.run("pretrain", *flags, *change, "--out", out, status=1).stderr
    assert "warning" not in support.run("pretrain", *flags, "--out", out).stderr
    expected = [json.loads(line) for line in (STOPPED / "unbroken.jsonl").read_text().splitlines()]
    found = support.read_metrics(out)
    assert [line["loss"] for line in found] == pytest.approx([line["loss"] for line in expected], abs=1e-4)
    assert found[-1]["val_bpb"] == pytest.approx(expected[-1]["val_bpb"], abs=1e-4)
    assert common.load_checkpoint(out).run["rules"]["refill"] == 1  # so a second stop keeps it too
