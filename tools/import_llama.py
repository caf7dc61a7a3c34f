"""Make a checkpoint of a Llama-shaped model, from Hugging Face or from a folder. It needs no torch.

python tools/import_llama.py HuggingFaceTB/SmolLM2-135M-Instruct --out runs/smol      # or: ./run.sh import ...

A folder or file of nanochat's goes to import_nanochat.py, with its flags.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

import common
from common import Config, Tokenizer, UserError, log

nanochat = common.load_tool("import_nanochat", "an import")

# ---- How our model corresponds to a Llama. export.py uses this part too.

SETTINGS = {
    "depth": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "context": "max_position_embeddings",
    "vocab_size": "vocab_size",
    "rotary_base": "rope_theta",  # transformers 5 reads this too, and 4 would ignore the newer form without a word
    "norm_eps": "rms_norm_eps",
}
# Each matrix of a layer, and the norm whose gains come just before it.
_LAYER = {name: (f"self_attn.{name}_proj", "input_layernorm") for name in "qkv"} | {
    "attn_proj": ("self_attn.o_proj", None),
    "mlp_gate": ("mlp.gate_proj", "post_attention_layernorm"),
    "fc": ("mlp.up_proj", "post_attention_layernorm"),
    "mlp_proj": ("mlp.down_proj", None),
}
_GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# The same, of text that was first cut before and after each digit.
DIGITS_PATTERN = _GPT2_PATTERN.replace(r" ?\p{N}+", r"\p{N}").replace(r"(?!\S)", r"(?![^\s\p{N}])")


def names(config: Config) -> Iterator[tuple[str, str, str | None]]:
    """Each matrix's name here and there, and that of its norm."""
    yield "tables.wte", "model.embed_tokens.weight", None
    yield "lm_head", "lm_head.weight", "model.norm.weight"
    for index in range(config.depth):
        for ours, theirs in _LAYER.items():
            matrix, gain = (name and f"model.layers.{index}.{name}.weight" for name in theirs)
            yield f"layers.{index}.{ours}", str(matrix), gain


def turned(config: Config, name: str, matrix: np.ndarray) -> np.ndarray:
    """Their rotary embedding turns the other way. Negating half of each head's queries and keys goes there, or back."""
    if not name.endswith((".q", ".k")):
        return matrix
    return matrix * np.resize(np.array([1, -1], "float32").repeat(config.head_dim // 2), len(matrix))[:, None]


# ---- The model


def _config(theirs: dict) -> Config:
    rotary = theirs.get("rope_parameters") or theirs.get("rope_scaling") or {}
    kind, heads = rotary.get("rope_type", rotary.get("type", "default")), theirs.get("num_attention_heads", 1)
    width = theirs.get("hidden_size", 0)
    misfits = {
        f"the architecture {theirs.get('model_type')}, and not llama": theirs.get("model_type") != "llama",
        f"the activation {theirs.get('hidden_act')}": theirs.get("hidden_act", "silu") != "silu",
        "biases": theirs.get("attention_bias") or theirs.get("mlp_bias"),
        f"a scaled rotary embedding ({kind})": kind != "default",
        "heads that do not add up to its width": theirs.get("head_dim") not in (None, width / heads),
        "quantized weights": theirs.get("quantization_config"),
    }
    for misfit in filter(misfits.get, misfits):
        raise ValueError(f"it has {misfit}")
    theirs = {"num_key_value_heads": heads, "rope_theta": 10_000, "rms_norm_eps": 1e-6} | theirs | rotary
    off = dict.fromkeys("value_embeddings smear backout x0 qk_norm embedding_norm".split(), False)
    given: dict = {ours: theirs[name] for ours, name in SETTINGS.items()} | off
    ratio = theirs["intermediate_size"] / width
    # It was trained by AdamW, and on a CPU Muon would take longer than a small step's gradients.
    return Config(**given, window_pattern="L", mlp_ratio=ratio, soft_cap=0.0, gated_mlp=True, optimizer="adamw")


def _weights(config: Config, folder: Path, is_tied: bool) -> dict:
    import safetensors.numpy

    index = folder / "model.safetensors.index.json"
    files = set(common.read_json(index)["weight_map"].values()) if index.exists() else ["model.safetensors"]
    arrays = {name: array for file in files for name, array in safetensors.numpy.load_file(folder / file).items()}
    if is_tied:  # from here on the two are trained apart
        arrays["lm_head.weight"] = arrays["model.embed_tokens.weight"]
    weights, used = {"resid_lambdas": np.ones(config.depth, "float32")}, set()
    for ours, theirs, gain in names(config):
        matrix = arrays[theirs].astype("float32") * (arrays[gain].astype("float32") if gain else 1)
        weights[ours] = turned(config, ours, matrix)
        used |= {theirs, gain}
    for name in arrays.keys() - used:
        if "inv_freq" not in name:  # which follows from the config
            raise ValueError(f"it has the array {name}, for which our model has no place")
    for name in "tables.wte", "lm_head":
        weights[name] = np.pad(weights[name], ((0, -len(weights[name]) % 64), (0, 0)))
    common.check_weights(config, weights, folder)
    return weights


# ---- The tokenizer and the chat format. Each is guessed from its files, and then held to what they really do.

_AWKWARD = " I'm 12345.6  7 \n\n\tx  cafe\u0301 ﬁ ½ 東京 🙂 THEY'LL\r\n  end  "


def _tokenizer(folder: Path, settings: dict) -> Tokenizer:
    import tokenizers
    from gguf.vocab import bytes_to_unicode

    stored = common.read_json(folder / "tokenizer.json")
    steps = (stored["pre_tokenizer"] or {}).get("pretokenizers", [stored["pre_tokenizer"] or {}])
    steps = {step.get("type"): step for step in steps}
    if stored["model"].get("type", "BPE") != "BPE" or "ByteLevel" not in steps:
        raise ValueError("it has another kind of tokenizer than byte-level BPE")
    pattern = DIGITS_PATTERN if "Digits" in steps else _GPT2_PATTERN
    pattern = steps["Split"]["pattern"]["Regex"] if "Split" in steps else pattern
    special = {token["content"]: token["id"] for token in stored["added_tokens"]}
    byte_of = {ord(letter): byte for byte, letter in bytes_to_unicode().items()}
    vocabulary = stored["model"]["vocab"].items()
    pieces = {token: text.translate(byte_of).encode("latin-1", "replace") for text, token in vocabulary}
    pieces |= {token: name.encode() for name, token in special.items()}

    # Ours have nine parts to play. Those that it has no token for go to special tokens that its format does not use.
    about = common.read_json(folder / "tokenizer_config.json")
    marks = {key: x["content"] if isinstance(x, dict) else x for key, x in about.items() if key.endswith("s_token")}
    path = folder / "chat_template.jinja"
    template = path.read_text("utf-8") if path.exists() else about.get("chat_template") or ""
    render = _renderer(template, marks)
    cast = {"bos": special.get("<|endoftext|>", settings["bos_token_id"])}
    if template:
        cast["assistant_end"] = special[marks["eos_token"]]
    cast |= {part: special[name] for part in common.Special._fields if (name := f"<|{part}|>") in special}
    sample = render(_chat("a", "b", "c"))
    spare = [token for name, token in special.items() if token not in cast.values() and name not in sample]
    if len(cast) + len(spare) < 9:
        raise ValueError("its tokenizer has fewer than nine special tokens")
    parts = [cast[part] if part in cast else spare.pop() for part in common.Special._fields]
    foreign: dict = {"names": special, "special": parts}
    ours = Tokenizer([pieces[token] for token in range(len(pieces))], pattern, foreign)

    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    words = [piece.decode(errors="ignore") for piece, size in zip(ours.pieces, ours.sizes, strict=True) if size]
    for text in _AWKWARD, "\n".join(words), "".join(common.shuffled(words, 0)):
        if ours.encode(text) != theirs.encode(text, add_special_tokens=False).ids:
            raise ValueError("it has another kind of tokenizer: ours cannot cut text as that does")
    return _with_format(ours, theirs, render) if template else ours


def _chat(*texts: str, system: str = "") -> common.Messages:
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def _renderer(template: str, marks: dict) -> Callable:
    """From messages to the text that asks for a reply, as in transformers."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    compiled = environment.from_string(re.sub(r"\{%-? (end)?generation -?%\}", "{#- -#}", template))
    return lambda messages: compiled.render(messages=messages, add_generation_prompt=True, **marks)


def _with_format(plain: Tokenizer, theirs: Any, render: Callable) -> Tokenizer:
    def parts(text: str) -> list:
        """Its special tokens, and the texts between them with their slots."""
        text = re.sub("\0(\\w+)\0", r"{\1}", text.replace("{", "{{").replace("}", "}}"))
        return [ids.get(part, part) for part in re.split(f"({'|'.join(map(re.escape, ids))})", text) if part]

    ids, user = plain.foreign["names"], "\0user\0"
    asks = [parts(render(_chat(user, system=system))) for system in ("", "\0system\0")]
    later = parts(render(_chat("a", "\1", user)).partition("\1")[2])[1:]  # after the reply's end token
    after = [text for text in later if isinstance(text, str) and "{user}" in text]
    size = len(later) - later.index(after[0]) - 2  # of what begins a reply, after the token that ends the question
    prefaced = [part.replace("{user}", "{system}\n\n{user}") if part in after else part for part in later]
    found = {
        "start": asks[0][:1],
        "first": [ask[1:-size] for ask in asks],
        "later": [later[:-size], prefaced[:-size]],
        "reply": [token for part in later[-size:] for token in ([part] if part in plain.names else plain.encode(part))],
    }
    ours = Tokenizer(plain.pieces, plain.pattern, plain.foreign | {"chat": found})
    for messages in _chat(_AWKWARD), _chat("Hi {x}", "Yes. ", "2", "No", _AWKWARD, system=_AWKWARD):
        if ours.prompt(messages) != theirs.encode(render(messages), add_special_tokens=False).ids:
            raise ValueError("its chat template does more than put marks around each turn")
    return ours


# ---- The command


def _fetch(name: str, *patterns: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # these are read at import
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = str(not sys.stderr.isatty())
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns="*/*"))
    except Exception as error:
        raise ValueError(f"it is no folder here, and Hugging Face does not give it: {error}") from None


def read(name: str, context: int | None = None) -> common.Checkpoint:
    """Whatever the small files can refuse is refused before the weights are downloaded."""
    folder = _fetch(name, "*config.json", "tokenizer.json", "*.jinja", "README.md")
    settings = common.read_json(folder / "config.json")
    config, tokenizer = _config(settings), _tokenizer(folder, settings)
    if tokenizer.vocab_size > config.vocab_size:
        raise ValueError(f"it has {config.vocab_size} tokens, but its tokenizer has {tokenizer.vocab_size}")
    count, is_tied = common.count_params(config), settings.get("tie_word_embeddings", False)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if 12 * count > memory:  # opening it holds three copies in float32
        raise ValueError(f"it needs {12 * count / 1e9:.1f} GB of memory, and this machine has {memory / 1e9:.1f}")
    card = "".join(path.read_text("utf-8") for path in folder.glob("README.md"))
    [licence, *_] = re.findall(r"(?m)^license: *(.+)", card) or ["not stated"]
    count -= is_tied * config.vocab_size * config.width
    log(f"{name}: {count / 1e6:,.0f}M parameters, {2 * count / 1e9:.2f} GB in sixteen bits; its licence is {licence}")
    weights = _weights(config, _fetch(name, "model*.safetensors", "model.safetensors.index.json"), is_tied)
    # Some pad their tables past the tokenizer's end.
    config = replace(config, vocab_size=tokenizer.vocab_size, context=min(context or config.context, config.context))
    for table in "tables.wte", "lm_head":
        weights[table] = weights[table][: common.round_up(config.vocab_size, 64)]
    # The stages scale these, to 1e-4 for SFT on a file of the user's, and 4e-6 for RL. The lambdas stay at 1.
    base = common.Base(common.round_up(8192, config.context), common.Rates(0.0016, 0.0016, 0.0016, 0.0), "keep")
    run = {"source": name, "like": "sft" if "chat" in tokenizer.foreign else "pretrain"}
    return common.Checkpoint(config, tokenizer, base, weights, {}, run)


@common.stage
def main(argv: common.Words) -> None:
    parser = common.Parser(__doc__)
    parser.add_argument("name", metavar="NAME_OR_DIR")
    parser.flag("--out", Path, None, "a new folder", required=True)
    parser.flag("--max-seq-len", common.at_least(1), None, "a shorter context than its own")
    parser.switch("--overwrite", "replace an earlier import")
    if argv and (path := Path(argv[0])).exists() and not (path / "config.json").exists():
        return nanochat.main(["--import-nanochat", *argv])
    args = parser.parse_args(argv)
    common.start_jax()
    nanochat.check_unedited()
    try:
        checkpoint = read(args.name, args.max_seq_len)
    except ModuleNotFoundError as error:
        raise UserError(f"this needs {error.name}; use ./run.sh import, or pip install '.[export]'") from None
    except Exception as error:  # the hub, the formats and a template raise many kinds
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
        raise UserError(f"cannot import {args.name}: {cause}") from None
    nanochat.save_import(args, checkpoint)


if __name__ == "__main__":
    common.run_script(main)
