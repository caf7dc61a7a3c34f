"""The wheel, outside the checkout, and the packages that it and run.sh ask for."""

import importlib.metadata
import re
import subprocess
import sys
import tomllib
import urllib.request
import zipfile

import pytest
import support
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from test_run_sh import TINY, environment, run

JAXCHAT = (sys.executable, "-m", "jaxchat")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=support.ROOT)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_has_one_package_with_every_tool_and_a_command(site, tmp_path):
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"jaxchat"}
    assert "jaxchat = jaxchat.__main__:main" in next(site.glob("*/entry_points.txt")).read_text()
    assert all((site / "jaxchat" / "tools" / path.name).exists() for path in support.ROOT.glob("tools/*.*"))
    env = {"cwd": tmp_path, "PYTHONPATH": site, "PYTHONSAFEPATH": 1}
    assert "--depth" in run(*JAXCHAT, "pretrain", "--help", **env).stdout
    assert "--trace" in run(*JAXCHAT, "check", "--help", **env).stdout
    assert "core_eval" in run(*JAXCHAT, "--help", **env).stdout
    assert "is for a checkout" in run(*JAXCHAT, "test", status=1, **env).stderr


def test_the_wheel_trains_on_a_csv_and_serves_the_page(site, tmp_path):
    (tmp_path / "my text").mkdir()
    (tmp_path / "my text" / "book.txt").write_text("\n".join(support.generated_text(300)))
    (tmp_path / "chats.csv").write_text("prompt,completion\n" + "".join(f"Say {n}.,{n}\n" for n in range(50)))
    env = TINY | {"PYTHONPATH": site, "JAXCHAT_PYTHON": "", "RUN_DIR": "", "RL_FLAGS": ""}
    run(*JAXCHAT, "own", "my text", "chats.csv", cwd=tmp_path, **env)
    assert (tmp_path / "runs" / "own" / "report.md").exists()
    run(*JAXCHAT, "convert", "chats.csv", "--out", "chats.jsonl", cwd=tmp_path, **env)
    assert (tmp_path / "chats.jsonl").read_text().count("messages") == 50

    command = [*JAXCHAT, "chat", "--from", "runs/own/sft", "--serve", "--port", "0"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=environment(**env), **output) as server:
        try:
            port = next(found[1] for line in server.stdout if (found := re.search(r"http://[\w.]+:(\d+)", line)))
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/", timeout=60) as page:
                assert page.read().startswith((site / "jaxchat" / "tools" / "chat.html").read_bytes()[:1000])
        finally:
            server.terminate()


def test_run_sh_pins_all_that_the_wheel_needs_since_it_follows_no_dependencies():
    lines = (support.ROOT / "requirements.txt").read_text().splitlines()
    pins = dict(line.split()[0].split("==") for line in lines if not line.startswith("#"))
    pins = {canonicalize_name(name): version for name, version in pins.items()}
    project = tomllib.loads((support.ROOT / "pyproject.toml").read_text())["project"]
    wanted, found = project["dependencies"] + project["optional-dependencies"]["demo"], set()
    for text in wanted:
        requirement = Requirement(text)
        name = canonicalize_name(requirement.name)
        if name in ("pandas", "requests") or (requirement.marker and not requirement.marker.evaluate({"extra": ""})):
            continue
        assert pins[name] in requirement.specifier
        if name not in found:
            found.add(name)
            wanted += importlib.metadata.requires(name) or []
    assert found == pins.keys()
