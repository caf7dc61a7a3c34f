"""docs/jaxchat.ipynb through a real kernel, at a tiny size, from a copy such as a Drive holds."""

import os
import re
import shutil

import nbformat
import support
from jupyter_client.manager import start_new_kernel
from test_run_sh import TINY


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
    env["PRETRAIN_FLAGS"] += " --num-iterations 600 --eval-every 50"
    env["MID_FLAGS"] += " --data arithmetic:200"
    manager, client = start_new_kernel(cwd=copy / "docs", env=env)
    try:
        assert execute(manager, client, cells[0].source)[2] == ""
        text, _, error = execute(manager, client, cells[1].source, interrupt_at="step 50/600")
        assert error == "Stopped. Run the cell again to carry on.", text
        saved = max((copy / "docs/runs/notebook/run/base").glob("step_*"))
        results = [execute(manager, client, cell.source) for cell in cells]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert [error for _, _, error in results] == [""] * 6, results
    _, train, report, chat, idea, summary = results
    assert f"resuming from step {int(saved.name[5:])}" in train[0] and int(saved.name[5:]) < 600
    assert report[1] >= {"image/png", "text/markdown"} and "> Who are you?" in chat[0]
    assert re.search(r"their average: \d+ of 100", idea[0])
    assert re.search(r"(?s)^````text\njaxchat .*ok  .*Tokens/s.*\| base .*````$", summary[0])
