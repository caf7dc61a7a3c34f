"""Fixtures for all tests. The test process has eight CPU devices; scripts that it starts have one unless told."""

import fcntl
import os
import shutil
import signal

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import pytest
import support

import common

jax.config.update("jax_num_cpu_devices", 8)
# Compiling is most of the tests' time, and these cut it to a third. `XLA_FLAGS= ./run.sh test` compiles as a run does.
_older_emitters = " --xla_cpu_use_fusion_emitters=false" if jax.__version_info__ < (0, 11) else ""
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0" + _older_emitters)
# A shell's background job ignores Ctrl-C, and so would the scripts that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(name, make)` gives a folder that `make` has filled, one time for all of pytest's workers."""
    top = tmp_path_factory.getbasetemp()
    top = top.parent if "PYTEST_XDIST_WORKER" in os.environ else top

    def once(name, make):
        with (top / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (done := top / f"{name}.done").exists():
                shutil.rmtree(top / name, ignore_errors=True)
                (top / name).mkdir()
                make(top / name)
                done.touch()
        return top / name

    return once


@pytest.fixture(scope="session", autouse=True)
def _keep_to_this_machine(once):
    """No test touches the user's cache or venv, and a download that no test set up meets a closed local port."""
    os.environ["XDG_CACHE_HOME"] = os.environ["JAXCHAT_DATA"] = str(once("cache", lambda folder: None))
    os.environ["HF_ENDPOINT"] = "http://127.0.0.1:9"
    os.environ["JAXCHAT_BUNDLE_URL"] = "http://127.0.0.1:9/eval_bundle.zip"
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    os.environ.pop("HF_TOKEN", None)
    os.environ.pop("JAXCHAT_VENV", None)


@pytest.fixture(autouse=True)
def _forget_notices():
    """Some are given once in a process, and two tests may read the same file."""
    common.load_tool("convert")._notice.cache_clear()


@pytest.fixture(scope="session")
def shared():
    """The folder of reference numbers and real data that lies beside the checkout."""
    folder = support.ROOT.parent / "shared"
    if not (folder / "golden").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs the reference data in {folder}")
    return folder


@pytest.fixture(scope="session")
def golden_checkpoint(shared, tmp_path_factory):
    """nanochat's recorded depth-4 model, imported."""
    out, golden = tmp_path_factory.mktemp("golden"), shared / "golden"
    support.run(
        "pretrain", "--import-nanochat", golden / "model_000700.npz",
        "--tokenizer", golden / "tokenizer.tiktoken", "--out", out,
    )  # fmt: skip
    return out


@pytest.fixture(scope="session")
def tiny_tokens(once):
    """A tokens folder made from generated text."""

    def make(folder):
        text = support.write_jsonl(folder / "text.jsonl", support.generated_text(300))
        support.run("tok", "--data", text, "--vocab-size", 320, "--out", folder / "tokens")

    return once("text", make) / "tokens"


@pytest.fixture(scope="session")
def tiny_base(tiny_tokens, once):
    """A base model after six steps."""
    flags = ("--data", tiny_tokens, *support.TINY, "--num-iterations", 6)
    return once("base", lambda folder: support.run("pretrain", *flags, "--out", folder))
