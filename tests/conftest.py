"""Fixtures for all tests. The test process has eight CPU devices; scripts that it starts have one unless told."""

import os

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import pytest
import support

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(scope="session", autouse=True)
def _keep_to_this_machine(tmp_path_factory):
    """No test touches the user's cache, and a download that no test set up meets a closed local port."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["JAXCHAT_DATA"] = str(tmp_path_factory.mktemp("data"))
    os.environ["HF_ENDPOINT"] = "http://127.0.0.1:9"
    os.environ["JAXCHAT_BUNDLE_URL"] = "http://127.0.0.1:9/eval_bundle.zip"
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    os.environ.pop("HF_TOKEN", None)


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
def tiny_tokens(tmp_path_factory):
    """A tokens folder made from generated text."""
    folder = tmp_path_factory.mktemp("tiny")
    support.write_jsonl(folder / "text.jsonl", [{"text": text} for text in support.generated_text(300)])
    support.run("tok", "--data", folder / "text.jsonl", "--vocab-size", 320, "--out", folder / "tokens")
    return folder / "tokens"


@pytest.fixture(scope="session")
def tiny_base(tiny_tokens):
    """A base model after six steps."""
    out = tiny_tokens.parent / "base"
    support.run("pretrain", "--data", tiny_tokens, "--out", out, *support.TINY, "--num-iterations", 6)
    return out
