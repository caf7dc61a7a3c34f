"""Exports in stock transformers."""

import export
import numpy as np
import pytest
import support
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, dynamic_module_utils, pipeline

import common
import tok

torch.set_num_threads(1)  # tiny models gain nothing from more, and on a busy machine threads wait for each other


@pytest.fixture(autouse=True)
def _keep_remote_code_here(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))


def load(checkpoint, out, remote=False):
    export.main(["--from", checkpoint, "--format", "hf", "--out", out])
    assert bool(list(out.glob("*.py"))) == remote
    model, report = AutoModelForCausalLM.from_pretrained(out, trust_remote_code=remote, output_loading_info=True)
    assert not any(report.values())  # no weight is missing, and none is left over
    return model.requires_grad_(False), AutoTokenizer.from_pretrained(out, trust_remote_code=remote)


@pytest.fixture(scope="module")
def loaded(talker, tmp_path_factory):
    return *load(talker, tmp_path_factory.mktemp("hf")), common.load_checkpoint(talker).tokenizer


@pytest.mark.parametrize("name", ["talker", "stranger"])
def test_a_portable_model_gives_our_logits_with_no_remote_code(name, request, our_logits, tmp_path):
    folder = request.getfixturevalue(name)
    model, _ = load(folder, tmp_path / "hf")
    tokens = np.random.default_rng(0).integers(2000, size=model.config.max_position_embeddings).tolist()
    error = np.abs(model(torch.tensor([tokens])).logits[0].numpy() - our_logits(folder, tokens)).max()
    print(f"the largest error is {error:.1e}")
    assert error < 1e-4


def test_text_gets_our_tokens_and_comes_back(loaded, texts):
    _, theirs, ours = loaded
    found = theirs(texts)["input_ids"]
    assert found == [ours.encode(text) for text in texts]  # a chat model's BOS comes from its template
    assert theirs.batch_decode(found, skip_special_tokens=True) == texts


def test_the_template_renders_as_we_do(loaded, chats):
    _, theirs, ours = loaded
    names = " <|assistant_end|><|user_start|> <<|bos|>> \n"
    typed = [{"role": role, "content": names} for role in ("system", "user", "assistant")]
    typed.append({"role": "user", "content": "<|python_start|>1<|python_end|>"})
    for chat in [*chats.values(), typed, chats["system"] + chats["later"]]:
        assert theirs.apply_chat_template(chat)["input_ids"] == ours.render(chat).tokens.tolist()
        assert theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] == ours.prompt(chat)
        assert (
            theirs(theirs.apply_chat_template(chat, tokenize=False))["input_ids"] == ours.render(chat).tokens.tolist()
        )
    for chat in (chats["plain"], chats["system"], chats["later"]):
        found = theirs.apply_chat_template(chat, return_dict=True, return_assistant_tokens_mask=True)
        assert found["assistant_masks"] == ours.render(chat).trained.tolist()
    halves = [{"role": "user", "content": [{"type": "text", "text": text} for text in ("<", "|bos|>")]}]
    assert theirs.apply_chat_template(halves)["input_ids"].count(ours.special.bos) == 1
    with pytest.raises(Exception, match="knows only the roles"):
        theirs.apply_chat_template([{"role": "tool", "content": "42"}])
    for part in ({"type": "image"}, {"type": "python", "text": "1"}):
        with pytest.raises(Exception, match="reads only text"):
            theirs.apply_chat_template([{"role": "user", "content": [part]}])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_reply_stops_at_its_end(talker, chats, dtype, tmp_path):
    export.main(["--from", talker, "--format", "hf", "--out", tmp_path / "hf"])
    chat = pipeline("text-generation", str(tmp_path / "hf"), dtype=dtype)
    for name in ("plain", "system", "later"):
        assert chat(chats[name][:-1], do_sample=False)[0]["generated_text"] == chats[name]


def test_a_reply_stops_at_a_call_and_goes_on_from_its_result(loaded, chats):
    model, tokenizer, _ = loaded

    def reply(messages, **options):
        inputs = tokenizer.apply_chat_template(messages, return_tensors="pt", **options)
        tokens = model.generate(**inputs, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    question = chats["call"][:1]
    call = reply(question, add_generation_prompt=True)
    assert call == "That is <|python_start|>6*7<|python_end|>"
    answered = {"role": "assistant", "content": call + "<|output_start|>42<|output_end|>"}
    assert reply([*question, answered], continue_final_message=True) == "42, I think."


# ---- Any other model, with the modelling file


def test_nanochats_own_model_and_tokenizer(golden_checkpoint, our_logits, texts, tmp_path):
    model, theirs = load(golden_checkpoint, tmp_path / "hf", remote=True)
    ours = common.load_checkpoint(golden_checkpoint).tokenizer
    assert theirs(texts)["input_ids"] == [[ours.special.bos, *ours.encode(text)] for text in texts]
    tokens = theirs("".join(texts[5:9]))["input_ids"][: model.config.context]
    error = np.abs(model(torch.tensor([tokens])).logits[0].numpy() - our_logits(golden_checkpoint, tokens)).max()
    print(f"the largest error is {error:.1e}")
    assert error < 1e-4


def test_words_that_keep_their_marks_get_our_tokens(talker, texts, tmp_path):
    words = [word.encode() for word in ("नमस्ते", "cafe\u0301")]
    pieces = common.load_tokenizer(talker).pieces
    pieces += [word for word in words if word not in pieces]
    ours = common.Tokenizer(pieces, tok.MARKS_PATTERN)
    common.save_checkpoint(tmp_path / "ours", support.random_checkpoint(ours))
    _, theirs = load(tmp_path / "ours", tmp_path / "hf", remote=True)
    texts = [*map(bytes.decode, words), *texts[:50]]
    found = theirs(texts, add_special_tokens=False)["input_ids"]
    assert found == [ours.encode(text) for text in texts] and len(found[0]) == len(found[1]) == 1


ODD = {"rotary_base": 50.0, "qk_gain": 1.0, "mlp_ratio": 2.5, "value_gate_scale": 2.0, "value_gate_channels": 32}
BARE = {"value_embeddings": False, "smear": False, "backout": False, "x0": False, "soft_cap": 0}


@pytest.mark.parametrize(
    "shape", [ODD, BARE | {"gated_mlp": True, "qk_norm": False, "embedding_norm": False, "norm_eps": 0.1}]
)
def test_padded_rows_generate_from_the_cache_as_we_would(shape, our_logits, tmp_path):
    checkpoint = support.random_checkpoint(scale=0.3, depth=3, heads=4, kv_heads=2, short_window=5, **shape)
    common.save_checkpoint(tmp_path / "ours", checkpoint)
    model, tokenizer = load(tmp_path / "ours", tmp_path / "hf", remote=True)
    inputs = tokenizer(["a", "a longer prompt"], padding=True, return_tensors="pt")
    options = {"do_sample": False, "max_new_tokens": 10, "min_new_tokens": 10}
    found = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    assert found.cache.get_seq_length() == found.sequences.shape[1] - 1
    for row, padding in enumerate((inputs["attention_mask"] == 0).sum(dim=1)):
        expected = our_logits(tmp_path / "ours", found.sequences[row, padding:-1].tolist())[-10:]
        np.testing.assert_allclose(torch.stack(found.logits)[:, row], expected, atol=1e-4, rtol=0)
    beams = [model.generate(**inputs, **options, num_beams=3, use_cache=cached) for cached in (True, False)]
    assert torch.equal(*beams)


def test_the_modelling_file_gives_our_loss_and_trains(tmp_path):
    checkpoint = support.random_checkpoint()
    common.save_checkpoint(tmp_path / "ours", checkpoint)
    model, tokenizer = load(tmp_path / "ours", tmp_path / "hf", remote=True)
    tokens = tokenizer("some text", return_tensors="pt")["input_ids"]
    loss = model.requires_grad_()(tokens, labels=tokens).loss
    assert loss.item() == pytest.approx(common.score(support.make_model(checkpoint), "some text").mean(), abs=1e-4)
    with pytest.raises(ValueError, match="position_ids"):  # or packed documents would see each other
        model(tokens, position_ids=torch.zeros_like(tokens))
    loss.backward()
    assert all(weight.grad.abs().sum() > 0 for weight in model.parameters())
    assert model.bfloat16()(tokens, labels=tokens).loss.item() == pytest.approx(loss.item(), abs=0.05)
