"""docs/jaxchat.ipynb through a real kernel, at a tiny size, from a copy such as a Drive holds."""

import importlib.metadata
import json
import os
import re
import shutil

import in_notebook
import nbformat
import pytest
import support
from jupyter_client.manager import start_new_kernel
from test_run_sh import TINY

import pretrain


def execute(manager, client, code, interrupt_at=None):
    """A cell's text, the kinds of what it displayed, and its error. It is interrupted once `interrupt_at` has shown."""
    text, shown = "", set()

    def watch(message):
        nonlocal text, interrupt_at
        text += message["content"].get("text", "")
        shown.update(message["content"].get("data", {}) if message["msg_type"] == "display_data" else ())
        if interrupt_at and interrupt_at in text:
            interrupt_at = None
            manager.interrupt_kernel()

    reply = client.execute_interactive(code, output_hook=watch, timeout=900, stop_on_error=False)["content"]
    return text, shown, "\n".join(reply.get("traceback", []))


def test_the_notebook_shows_progress_stops_and_carries_on_to_its_end(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "tests")
    copy = shutil.copytree(support.ROOT, tmp_path / "My Drive", ignore=ignored, copy_function=shutil.copyfile)
    assert not os.access(copy / "run.sh", os.X_OK)
    notebook = nbformat.read(copy / "docs" / "jaxchat.ipynb", as_version=4)
    nbformat.validate(notebook)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    env = os.environ | TINY | {"PIP_NO_INDEX": "1", "MPLBACKEND": "module://matplotlib_inline.backend_inline"}
    env["PRETRAIN_FLAGS"] += " --num-iterations 600"
    env["MID_FLAGS"] += " --data arithmetic:200"
    manager, client = start_new_kernel(cwd=copy / "docs", env=env)
    try:
        assert execute(manager, client, cells[0].source)[2] == ""
        text, _, error = execute(manager, client, cells[1].source, interrupt_at="step 1/600")
        assert error == "Stopped. Run the cell again to carry on.", text
        (saved,) = (copy / "docs/runs/notebook/run/base").glob("step_*")
        results = [execute(manager, client, cell.source) for cell in cells]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert [error for _, _, error in results] == [""] * 6, results
    _, train, report, chat, idea, summary = results
    assert f"resuming from step {int(saved.name[5:])}" in train[0] and int(saved.name[5:]) < 600
    assert report[1] >= {"image/png", "text/markdown"} and "> Who are you?" in chat[0]
    assert re.search(r"their average: \d+ of 100", idea[0])
    assert re.search(r"(?s)^```text\njaxchat .*ok  .*base: [\d,]+ tokens/s.*```$", summary[0])


@pytest.mark.parametrize(("tflops", "depth"), [(0.1, 4), (30, 8), (500, 12)])
def test_an_accelerators_plan_fits_the_hours_and_is_kept(tflops, depth, tmp_path, monkeypatch):
    workshop, calls = in_notebook.Workshop(tmp_path), []
    monkeypatch.setattr(workshop, "sh", lambda *arguments, **env: calls.append(env))
    for speed in (tflops * 1e12, 1e9):
        (tmp_path / "check.json").write_text(json.dumps({"platform": "gpu", "flops_per_s": speed}))
        workshop.train(hours=3)
    args = pretrain._parse_args(["--dry-run", *calls[0]["PRETRAIN_FLAGS"].split()])
    flops = (
        args.num_iterations * args.total_batch_size * pretrain.common.flops_per_token(pretrain._new_shape(args, 8192))
    )
    assert calls[0] == calls[1] and args.depth == depth and flops / (tflops * 1e12) <= 1.5 * 3600
    with pytest.raises(in_notebook.Stopped, match="planned for 3 hours"):
        workshop.train(hours=1)
    (tmp_path / "check.json").write_text(json.dumps({"platform": "cpu"}))
    with pytest.raises(in_notebook.Stopped, match="planned for an accelerator"):
        workshop.train(hours=3)


@pytest.mark.parametrize(("package", "version"), [("optax", "0.1.0"), ("jax", "0.5.3")])
def test_installing_leaves_the_runtimes_jax_as_it_is(package, version, tmp_path, monkeypatch):
    workshop, calls, installed = in_notebook.Workshop(tmp_path), [], in_notebook._version
    monkeypatch.setattr(in_notebook, "_version", lambda name: version if name == package else installed(name))
    monkeypatch.setattr(workshop, "_call", lambda *command, **env: calls.append([*map(str, command), *env]))
    workshop.install()
    if package == "jax":
        assert "JAXCHAT_VENV" in calls[-1] and all("--target" in call for call in calls[:-1])
    else:
        assert calls[0][-3:] == [
            "optax>=0.2.6",
            *(f"{name}=={importlib.metadata.version(name)}" for name in ("jax", "jaxlib")),
        ]
