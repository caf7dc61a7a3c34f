"""The notebook's plans and installing. tests/interop/test_notebook.py runs the notebook itself."""

import importlib.metadata
import json

import in_notebook
import pytest
import support


def workshop_on(storage, monkeypatch, **measured):
    """A workshop that has checked such devices, and the calls that it makes from then on."""
    workshop, calls = in_notebook.Workshop(storage), []
    monkeypatch.setattr(workshop, "_call", lambda *command, **env: calls.append(([*map(str, command)], env)))
    (storage / "check.json").write_text(json.dumps(measured))
    workshop.check()
    calls.clear()
    return workshop, calls


@pytest.mark.parametrize(("tflops", "depth"), [(0.1, 4), (30, 8), (500, 12)])
def test_an_accelerators_plan_fits_the_hours_and_is_kept(tflops, depth, tmp_path, monkeypatch):
    workshop, calls = workshop_on(tmp_path, monkeypatch, platform="gpu", flops_per_s=tflops * 1e12)
    workshop.train(hours=3)
    ((command, env),) = calls
    plan = json.loads(
        support.run("pretrain", "--dry-run", "--json", "--vocab-size", 8192, *env["PRETRAIN_FLAGS"].split()).stdout
    )
    assert command[-1] == "laptop" and plan["depth"] == depth
    assert plan["steps"] * plan["total_batch_size"] * plan["flops_per_token"] / (tflops * 1e12) <= 1.5 * 3600

    slower, later = workshop_on(tmp_path, monkeypatch, platform="gpu", flops_per_s=1e9)
    slower.train(hours=3)
    assert later == calls
    with pytest.raises(in_notebook.Stopped, match="Keep this run's 3 hours"):
        slower.train(hours=1)
    with pytest.raises(in_notebook.Stopped, match="its kind of runtime"):
        workshop_on(tmp_path, monkeypatch, platform="cpu")[0].train(hours=3)


@pytest.mark.parametrize("package", ["optax", "jax"])
def test_installing_leaves_the_runtimes_jax_as_it_is(package, tmp_path, monkeypatch):
    workshop, calls = workshop_on(tmp_path, monkeypatch)
    is_met = in_notebook._is_met
    monkeypatch.setattr(in_notebook, "_is_met", lambda wanted: wanted.name != package and is_met(wanted))
    workshop.install()
    if package == "jax":
        (pip, _), (_, env) = calls
        assert "JAXCHAT_VENV" in env and any(word.startswith("--target") for word in pip)
    else:
        kept = [f"{name}=={importlib.metadata.version(name)}" for name in ("jax", "jaxlib")]
        assert calls[0][0][-4:] == ["--quiet", "optax>=0.2.6", *kept]


@pytest.mark.parametrize(("wanted", "is_met"), [("jax>=0.10", True), ("jax<0.6", False), ("not-installed", False)])
def test_a_requirement_is_judged_by_the_installed_version(wanted, is_met):
    assert in_notebook._is_met(in_notebook.Requirement(wanted)) == is_met
