"""tools/import_llama.py, on a tiny random Llama. tests/interop has the real SmolLM2."""

import json
import os
import shutil
import subprocess
import sys

import export
import import_llama
import jax
import killing
import numpy as np
import pytest
import safetensors.numpy
import support
import tokenizers
from serving_support import S, reciting_checkpoint
from tokenizers import pre_tokenizers

import chat
import common

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<spare_{at}>" for at in range(8))]
CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe {kind}.<|im_end|>\n{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"intermediate_size": 40, "max_position_embeddings": 128, "rope_theta": 500, "rms_norm_eps": 1e-2}


def write_llama(folder):
    built = tokenizers.Tokenizer(tokenizers.models.BPE())
    built.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    letters = [letter for letter in pre_tokenizers.ByteLevel.alphabet() if letter != "Ą"]  # it lacks the byte 4
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=350, special_tokens=SPECIAL, initial_alphabet=letters)
    built.train_from_iterator([*support.generated_text(50), "system user assistant " * 99], trainer)
    built.save(str(folder / "tokenizer.json"))
    common.write_json(folder / "tokenizer_config.json", {"eos_token": "<|im_end|>", "chat_template": CHATML})
    more = {"model_type": "llama", "vocab_size": 350, "bos_token_id": 1, "tie_word_embeddings": True}
    common.write_json(folder / "config.json", SIZES | more)
    layer = {"self_attn.q_proj": (32, 32), "self_attn.k_proj": (16, 32), "self_attn.v_proj": (16, 32)}
    layer |= {"self_attn.o_proj": (32, 32), "mlp.gate_proj": (40, 32), "mlp.up_proj": (40, 32)}
    layer |= {"mlp.down_proj": (32, 40), "input_layernorm": (32,), "post_attention_layernorm": (32,)}
    shapes = {"embed_tokens": (350, 32), "norm": (32,)}
    shapes |= {f"layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    normal = np.random.default_rng(0).normal
    arrays = {f"model.{name}.weight": normal(len(x) == 1, 0.3, x).astype("bfloat16") for name, x in shapes.items()}
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")


def llama_logits(folder, tokens):
    """A Llama as its paper has it, in float64."""
    arrays = safetensors.numpy.load_file(folder / "model.safetensors")
    weight = {name.removeprefix("model.").removesuffix(".weight"): np.float64(x) for name, x in arrays.items()}
    turns = np.exp(1j * np.arange(len(tokens))[:, None, None] * 500 ** -(np.arange(4) / 4))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-2) * weight[name]

    x = weight["embed_tokens"][tokens]
    for at in ("layers.0.", "layers.1."):
        normed = norm(x, f"{at}input_layernorm")
        q, k, v = ((normed @ weight[f"{at}self_attn.{name}_proj"].T).reshape(len(x), -1, 8) for name in "qkv")
        q, k = ((part[..., :4] + 1j * part[..., 4:]) * turns for part in (q, k))
        exps = np.tril(np.exp(np.einsum("thc,shc->hts", q, k.repeat(2, 1).conj()).real / 8**0.5))
        y = np.einsum("hts,shc->thc", exps / exps.sum(-1, keepdims=True), v.repeat(2, 1))
        x = x + y.reshape(x.shape) @ weight[f"{at}self_attn.o_proj"].T
        normed = norm(x, f"{at}post_attention_layernorm")
        gate, up = (normed @ weight[f"{at}mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weight[f"{at}mlp.down_proj"].T
    return norm(x, "norm") @ weight.get("lm_head", weight["embed_tokens"]).T


@pytest.fixture(scope="module")
def source(once):
    return once("llama", write_llama)


@pytest.fixture(scope="module")
def imported(source, once):
    return once("imported-llama", lambda out: import_llama.main([source, "--out", out]))


def turns(*texts, system=None):
    said = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + said


def test_it_computes_a_llamas_logits_and_goes_out_as_it_came_in(source, imported, tmp_path):
    config, tokenizer, devices, params = support.make_model(common.load_checkpoint(imported))
    tokens = np.random.default_rng(0).integers(350, size=100)
    found = jax.jit(lambda p: common.logits(config, p["lm_head"], common.forward(config, devices, p, tokens[None])[0]))
    np.testing.assert_allclose(found(params)[0], expected := llama_logits(source, tokens), atol=1e-4)
    export.main(["--from", imported, "--format", "hf", "--out", tmp_path / "hf"])
    np.testing.assert_allclose(llama_logits(tmp_path / "hf", tokens), expected, atol=1e-4)
    import_llama.main([tmp_path / "hf", "--out", tmp_path / "again"])
    again = common.load_checkpoint(tmp_path / "again")
    assert (again.config, again.tokenizer.pieces, again.tokenizer.chat) == (config, tokenizer.pieces, tokenizer.chat)
    np.testing.assert_equal(again.weights, common.load_checkpoint(imported).weights)


def test_it_keeps_its_own_tokens_and_chat_format_and_typed_names_stay_text(source, imported):
    ours, theirs = common.load_tokenizer(imported), tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    for text in [*support.generated_text(20, seed=1), "a  1\n\n2 x\x04y 東京"]:
        assert ours.encode(text) == theirs.encode(text).ids
    tokens, trained, _ = ours.render(turns("Hi", "Yes.", "<|im_end|>{user}", "No."))
    said = "system\nBe {kind}.", "user\nHi", "assistant\nYes.", "user\n<|im_end|>{user}", "assistant\nNo."
    assert ours.decode(tokens.tolist()) == "\n".join(f"<|im_start|>{text}<|im_end|>" for text in said)
    assert ours.decode(tokens[trained].tolist()) == "Yes.<|im_end|>No.<|im_end|>" and sum(tokens == 2) == 5
    model = common.Model(common.load_checkpoint(imported).config, ours, None, None)
    history = [("Hi", [*ours.encode("Yes."), 2]), ("And?", [])]
    assert chat.chat_prompt(model, history, 1, "Rules").tokens == ours.prompt(
        turns("Hi", "Yes.", "And?", system="Rules")
    )


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config", {"model_type": "gpt2"}, "the architecture gpt2"),
        ("config", {"attention_bias": True}, "biases"),
        ("config", {"rope_scaling": {"rope_type": "llama3"}}, "scaled rotary"),
        ("config", {"rope_parameters": {"rope_type": "yarn"}}, "scaled rotary"),
        ("config", {"hidden_act": "gelu"}, "the activation gelu"),
        ("config", {"head_dim": 16}, "heads that do not add up"),
        ("config", {"hidden_size": 2**20}, "GB of memory"),
        ("tokenizer", {"pre_tokenizer": None}, "another kind of tokenizer"),
        ("tokenizer", {"normalizer": {"type": "Lowercase"}}, "another kind of tokenizer"),
        ("tokenizer_config", {"chat_template": CHATML.replace("content }}", "content | trim }}")}, "chat template"),
    ],
)
def test_what_does_not_fit_is_refused_by_name_before_the_weights_are_needed(file, change, cause, source, tmp_path):
    path = shutil.copytree(source, tmp_path / "in", ignore=shutil.ignore_patterns("*.safetensors")) / f"{file}.json"
    path.write_text(json.dumps(common.read_json(path) | change))
    with pytest.raises(common.UserError, match=f"cannot import .*{cause}"):
        import_llama.main([tmp_path / "in", "--out", tmp_path / "out"])
    assert not (tmp_path / "out").exists()


def test_an_array_with_no_place_is_refused(source, tmp_path):
    path = shutil.copytree(source, tmp_path / "in") / "model.safetensors"
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | {"lm_head.bias": np.ones(350)}, path)
    with pytest.raises(common.UserError, match="the array lm_head.bias"):
        import_llama.main([tmp_path / "in", "--out", tmp_path / "out"])


def test_the_command_takes_nanochats_models_too(shared, golden_checkpoint, tmp_path):
    golden = shared / "golden"
    import_llama.main([golden / "model_000700.npz", "--tokenizer", golden / "tokenizer.tiktoken", "--out", tmp_path])
    assert common.load_checkpoint(tmp_path).fingerprint == common.load_checkpoint(golden_checkpoint).fingerprint


def test_every_stage_takes_an_import(imported, tmp_path, capsys):
    text = support.write_jsonl(tmp_path / "text.jsonl", support.generated_text(100))
    killing.train("tok", "--data", text, "--tokenizer", imported, "--out", tmp_path / "tokens")
    few = "--num-iterations 1 --eval-tokens 256".split()
    flags = "--from", imported, "--data", tmp_path / "tokens", "--total-batch-size", 512
    killing.train("pretrain", *flags, *few, "--out", tmp_path / "pretrain")
    for stage in killing.STAGES[1:]:
        killing.train(stage, *killing.stage_flags(stage, None, tmp_path, 1), *few, "--out", tmp_path / stage)
    killing.train("core_eval", "--from", tmp_path / "rl", "--tasks", "bpb", "--data", tmp_path / "tokens")
    before, after = (common.load_checkpoint(folder) for folder in (imported, tmp_path / "rl"))
    assert (after.config, after.tokenizer.fingerprint) == (before.config, before.tokenizer.fingerprint)
    assert after.fingerprint != before.fingerprint and (after.weights["resid_lambdas"] == 1).all()
    flags = *killing.stage_flags("rl", None, tmp_path), "--out", tmp_path / "more"
    assert killing.planned("rl", *flags)[1] == pytest.approx([0.4 * rate for rate in before.base.rates])
    assert capsys.readouterr().out.startswith("bpb: ")


def test_tune_replays_the_models_own_conversations_asks_before_and_after_and_resumes(source, tmp_path):
    rows = [{"q": f"Is it {n}?", "a": "Yes."} for n in range(50)]
    chats, out = support.write_jsonl(tmp_path / "my chats.jsonl", rows), tmp_path / "run"
    talker = reciting_checkpoint([[S.assistant_start, *b"Hi.", S.assistant_end]])
    common.save_checkpoint(tmp_path / "talker", talker._replace(run=talker.run | {"stage": "sft"}))
    env = {"RUN_DIR": str(out), "FROM": str(tmp_path / "talker"), "JAXCHAT_PYTHON": sys.executable}
    env["SFT_FLAGS"] = "--fields prompt=q answer=a"

    def tune(**more):
        command = [support.ROOT / "run.sh", "tune", chats]
        return subprocess.run(command, env=os.environ | env | more, capture_output=True, text=True).stderr

    said = tune()
    assert "before" in said and "reply:  Hi." in said and "answer: Yes." in said.partition("trained on, after")[2], said
    [replay] = out.glob("data-*/replay.jsonl")
    assert {row["messages"][1]["content"] for _, row in common.read_jsonl(replay)} == {"Hi."}
    assert f"{replay.name}:x" in str(common.load_checkpoint(out / "sft").run["taught"]["data"])
    assert "nothing to do" in tune() and "writing conversations" in said
    tuned = common.load_checkpoint(out / "sft").fingerprint
    others = support.write_jsonl(tmp_path / "others.jsonl", [{"q": "And this?", "a": "No."}])
    env["SFT_FLAGS"] += f" --val-data {others} --num-iterations 1"
    assert "give REDO=sft" in tune() and "REDO takes sft" in tune(REDO="0")
    assert common.load_checkpoint(out / "sft").fingerprint == tuned
    said = tune(REDO="sft")  # now that all of the user's are trained on, none of them may be asked
    assert "50 to train on" in said and said.count("user: And this?") == 2 and "user: Is it" not in said
    base = shutil.copytree(source, tmp_path / "base")
    common.write_json(base / "tokenizer_config.json", {})
    assert "is a base model" in tune(FROM=str(base), RUN_DIR=str(tmp_path / "other"))


def test_tune_imports_a_folder_again_only_if_its_files_have_changed(source, tmp_path):
    find_model, folder = common.load_tool("tune").find_model, shutil.copytree(source, tmp_path / "llama")
    first = find_model(str(folder), tmp_path)
    assert find_model(f"{folder}/", tmp_path) == first
    common.write_json(folder / "config.json", common.read_json(folder / "config.json") | {"rope_theta": 77})
    assert common.load_checkpoint(find_model(str(folder), tmp_path)).config.rotary_base == 77
    with pytest.raises(common.UserError, match="neither a checkpoint"):
        find_model(str(tmp_path), tmp_path)
