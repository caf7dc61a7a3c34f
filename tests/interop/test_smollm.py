"""SmolLM2-135M-Instruct, imported and exported again, beside transformers and llama.cpp. It is downloaded once."""

import os
import subprocess
import sys

import export
import numpy as np
import pytest
import support
import torch
from test_export_gguf import FLOAT32, llama
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import common

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi there."},
    {"role": "user", "content": "What is the capital of France?"},
]
# The other tests keep to this machine. These were the user's settings before that.
HUB = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}


@pytest.fixture(scope="module")
def source():
    files = "allow_patterns=['*.json', 'model.safetensors'], ignore_patterns='*/*'"
    program = f"import huggingface_hub as hub; print(hub.snapshot_download({NAME!r}, {files}))"
    done = subprocess.run([sys.executable, "-c", program], env=HUB, capture_output=True, text=True)
    if done.returncode:
        print(f"SKIPPED: the hub does not offer {NAME}", file=sys.__stderr__)
        pytest.skip(done.stderr[-300:])
    return done.stdout.strip()


@pytest.fixture(scope="module")
def imported(source, tmp_path_factory):
    support.run("tools/import_llama", source, "--out", out := tmp_path_factory.mktemp("smollm"))
    return out


@pytest.fixture(scope="module")
def ours(imported):
    return common.make_model(*(saved := common.load_checkpoint(imported))[:2], support.cpu_devices(), saved.weights)


@pytest.fixture(scope="module")
def reply(ours):
    [[reply]] = common.generate(ours, [ours.tokenizer.prompt(CHAT)], common.Sampling(24, temperature=0))
    assert "Paris" in ours.tokenizer.spoken(reply.tokens)
    return reply.tokens


def load(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # AutoTokenizer would rebuild it as GPT-2's, without tokenizer.json's step that cuts at each digit.
    return model.requires_grad_(False), PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.mark.parametrize("is_export", [False, True])
def test_transformers_gives_our_tokens_logits_and_reply(
    is_export, source, imported, ours, reply, texts, chats, tmp_path
):
    if is_export:
        export.main(["--from", imported, "--format", "hf", "--out", source := tmp_path / "hf"])
    model, tokenizer = load(source)
    assert tokenizer(texts)["input_ids"] == [ours.tokenizer.encode(text) for text in texts]
    for name in ("plain", "system", "later"):
        found = tokenizer.apply_chat_template(chats[name][:-1], add_generation_prompt=True)["input_ids"]
        assert found == ours.tokenizer.prompt(chats[name][:-1])
    tokens = np.array([ours.tokenizer.encode("".join(texts[:9]))[:256]])
    found = logits(ours.config, ours.devices, ours.params, *common.split_rows(ours.devices, tokens))
    error = np.abs(model(torch.tensor(tokens)).logits.numpy() - np.asarray(found))
    print(f"the largest error is {error.max():.1e}")
    assert error.max() < 1e-3
    inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    assert model.generate(**inputs, do_sample=False, max_new_tokens=24)[0, -len(reply) :].tolist() == reply


@common.row_program
def logits(config, devices, params, tokens):
    return common.logits(config, params["lm_head"], common.forward(config, devices, params, tokens)[0])


def test_llama_cpp_gives_our_tokens_and_reply(imported, ours, reply, texts, tmp_path):
    export.main(["--from", imported, "--format", "gguf", "--out", tmp_path / "smol.gguf"])
    with llama(tmp_path / "smol.gguf", "-c", 512, *FLOAT32) as post:
        for text in texts[:40]:
            assert post("/tokenize", content=text)["tokens"] == ours.tokenizer.encode(text), text
        found = post("/v1/chat/completions", messages=CHAT, temperature=0, max_tokens=24)
    assert found["usage"]["prompt_tokens"] == len(ours.tokenizer.prompt(CHAT))
    assert found["choices"][0]["message"]["content"] == ours.tokenizer.spoken(reply)
