"""Write a checkpoint for another program. A model that the format cannot hold exactly is refused.

python tools/export.py --from runs/demo/sft --format nanochat --out out/nanochat    a NANOCHAT_BASE_DIR
python tools/export.py --from runs/demo/sft --format hf --out out/hf                for transformers
python tools/export.py --from runs/demo/sft --format gguf --out out/demo.gguf       for llama.cpp and Ollama

gguf takes only a model that was trained with PORTABLE=1. With hf, any other model needs trust_remote_code.
"""

import argparse
import contextlib
import importlib.util
import itertools
import os
import pickle
import re
import shlex
import shutil
import signal
import sys
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import jax
import numpy as np
import tiktoken

import common
from common import Checkpoint, Config, Tokenizer, UserError, log

_Arrays = dict[str, np.ndarray]
_EPSILON = float(np.finfo(np.float32).eps)  # of the norms
_SAMPLING = {"temperature": 0.6, "top_k": 50, "top_p": 1.0}  # chat.py's
_SPECIAL = [f"<|{name}|>" for name in common.Special._fields]
_CALCULATOR = _SPECIAL[-4:]  # these stay in the text that a user sees

# ---- What this file knows of the model. Anything else might change the logits.

_FIELDS = """depth width heads kv_heads context vocab_size window_pattern short_window rotary_base qk_gain mlp_ratio
soft_cap smear_channels value_gate_channels value_gate_scale value_embeddings smear backout x0 optimizer""".split()
_WEIGHTS = r"tables\.(wte|value_\d+)|layers\.\d+\.([qkv]|fc|(attn|mlp)_proj|value_gate)|lm_head|(resid|x0)_lambdas"
_WEIGHTS += "|smear_gate|(smear|backout)_lambda"


def _refuse(reasons: Sequence[str], target: str, cure: str) -> None:
    if reasons:
        raise UserError(f"{target} cannot hold this model exactly: it has {', '.join(reasons)}.\n{cure}")


def _check_known(checkpoint: Checkpoint) -> None:
    unknown = [f"the setting {name}" for name in asdict(checkpoint.config) if name not in _FIELDS]
    unknown += [f"the weight {name}" for name in checkpoint.weights if not re.fullmatch(_WEIGHTS, name)][:3]
    _refuse(unknown, "an export", "tools/export.py knows only the unedited model; teach it yours first.")
    if not common.is_stock(checkpoint):
        raise UserError(
            "the model's code was edited, here or where this checkpoint was trained, and an export would lose the edit."
            "\nOnly the unedited model can be exported, by an unedited common.py."
        )


def _reach(config: Config) -> list[int]:
    """The layers' windows, as far as they matter within the context."""
    return [min(window, config.context - 1) for window in config.windows]


# ---- nanochat

# What nanochat's code fixes, at commit 92d63d4.
_NANOCHAT: dict[str, Any] = {"rotary_base": 100_000, "qk_gain": 1.2, "soft_cap": 15, "short_window": 0}
_NANOCHAT |= {"mlp_ratio": 4, "smear_channels": 24, "value_gate_channels": 12, "value_gate_scale": 3}
_NANOCHAT |= dict.fromkeys(("value_embeddings", "smear", "backout", "x0"), True)
_NANOCHAT_NAMES = (
    (r"^tables\.wte", "transformer.wte"),
    (r"^tables\.value_", "value_embeds."),
    (r"^layers", "transformer.h"),
    (r"\.([qkv])$", r".attn.c_\1"),
    (r"\.fc$", ".mlp.c_fc"),
    (r"(attn|mlp)_proj", r"\1.c_proj"),
    (r"value_gate", "attn.ve_gate"),
)


def _nanochat_config(config: Config) -> Config:
    """nanochat's model of the same shape. It can stand in for a part that is smaller or missing, by zeros."""
    reasons = [name for name in ("rotary_base", "qk_gain", "soft_cap") if getattr(config, name) != _NANOCHAT[name]]
    sizes = {"mlp_ratio": True, "smear_channels": config.smear, "value_gate_channels": config.value_embeddings}
    reasons += [name for name, is_used in sizes.items() if is_used and getattr(config, name) > _NANOCHAT[name]]
    reasons = [f"{name} {getattr(config, name):g} (not {_NANOCHAT[name]})" for name in reasons]
    reasons += [f"a width of {config.width} (under 24)"] * (config.width < 24)
    patterns = [replace(config, short_window=0, window_pattern=pattern) for pattern in (config.window_pattern, "L")]
    fitting = [other for other in patterns if _reach(other) == _reach(config)]
    reasons += [f"short_window {config.short_window} (not {min(patterns[0].windows)})"] * (not fitting)
    _refuse(reasons, "nanochat", "Its code fixes these. --format hf takes this model.")
    return replace(fitting[0], **_NANOCHAT)


def _nanochat_arrays(checkpoint: Checkpoint, config: Config) -> Iterator[tuple[str, np.ndarray]]:
    specs = jax.tree.leaves_with_path(common.param_specs(config), is_leaf=lambda node: isinstance(node, common.Spec))
    for path, spec in specs:
        name, array = jax.tree_util.keystr(path, simple=True, separator="."), np.zeros(spec.shape, np.float32)
        if (weight := checkpoint.weights.get(name)) is not None:
            array[tuple(map(slice, weight.shape))] = weight
        if spec.group == "value":
            array *= checkpoint.config.value_gate_scale / config.value_gate_scale
        for pattern, replacement in _NANOCHAT_NAMES:
            name = re.sub(pattern, replacement, name)
        yield name + ".weight" * (array.ndim == 2), array


def _pickled(*values: Any) -> bytes:
    """The opcodes that put these values on a pickle's stack."""
    return b"".join(pickle.dumps(value, protocol=2)[2:-1] for value in values)


def _store_tensor(archive: zipfile.ZipFile, array: np.ndarray) -> bytes:
    """Add an array to a torch file, and return the opcodes that rebuild it. Python's pickler would need torch."""
    key, kind = str(len(archive.namelist())), {"float32": b"Float", "int32": b"Int"}[array.dtype.name]
    with archive.open(f"archive/data/{key}", "w", force_zip64=True) as file:
        file.write(array.data)
    storage = b"(%sctorch\n%sStorage\n%stQ" % (_pickled("storage"), kind, _pickled(key, "cpu", array.size))
    layout = _pickled(0, array.shape, tuple(stride // array.itemsize for stride in array.strides), False)
    return b"ctorch._utils\n_rebuild_tensor_v2\n(%s%sccollections\nOrderedDict\n)RtR" % (storage, layout)


def _write_pt(path: Path, content: np.ndarray | Iterator[tuple[str, np.ndarray]]) -> None:
    """What torch.save writes for a tensor or a state dict: a zip with a pickle, and a file for each tensor."""
    with zipfile.ZipFile(path, "w") as archive:
        if isinstance(content, np.ndarray):
            opcodes = _store_tensor(archive, content)
        else:
            opcodes = b"}(%su" % b"".join(_pickled(name) + _store_tensor(archive, array) for name, array in content)
        archive.writestr("archive/data.pkl", b"\x80\x02" + opcodes + b".")
        archive.writestr("archive/byteorder", sys.byteorder)
        archive.writestr("archive/version", "3\n")


def _to_nanochat(checkpoint: Checkpoint, work: Path, out: Path) -> str:
    config, tokenizer, step = _nanochat_config(checkpoint.config), checkpoint.tokenizer, checkpoint.run["step"]
    source = {"midtrain": "sft", "sft": "sft", "rl": "rl"}.get(checkpoint.run["stage"], "base")
    folder = work / ("base_checkpoints" if source == "base" else f"chat{source}_checkpoints") / f"d{config.depth}"
    folder.mkdir(parents=True)
    _write_pt(folder / f"model_{step:06d}.pt", _nanochat_arrays(checkpoint, config))
    shape = {"n_layer": config.depth, "n_embd": config.width, "n_head": config.heads, "n_kv_head": config.kv_heads}
    shape |= {"sequence_len": config.context, "vocab_size": config.vocab_size}
    meta = {"step": step, "model_config": shape | {"window_pattern": config.window_pattern}}
    meta |= {"max_seq_len": config.context, "total_batch_size": checkpoint.base.total_batch_size}
    common.write_json(folder / f"meta_{step:06d}.json", meta)

    (work / "tokenizer").mkdir()
    ranks = {piece: rank for rank, piece in enumerate(tokenizer.pieces)}
    special = dict(zip(_SPECIAL, tokenizer.special, strict=True))
    encoding = tiktoken.Encoding("jaxchat", pat_str=tokenizer.pattern, mergeable_ranks=ranks, special_tokens=special)
    (work / "tokenizer" / "tokenizer.pkl").write_bytes(pickle.dumps(encoding))
    _write_pt(work / "tokenizer" / "token_bytes.pt", np.array([*map(len, ranks), *[0] * len(special)], np.int32))
    return f"In nanochat: NANOCHAT_BASE_DIR={shlex.quote(str(out.resolve()))} python -m scripts.chat_cli -i {source}"


# ---- A portable model is an Apertus model, which transformers and llama.cpp have built in

# Apertus's activation is softplus(alpha_p) x^2 + beta x above zero. With the inputs divided by 8, these numbers make it
# squared ReLU, and they stay exact in sixteen bits.
_XIELU = {"alpha_p": 64.0, "alpha_n": -8192.0, "beta": 0.0, "eps": 0.0}
_CARD = """# A jaxchat model, in Apertus's architecture

**Do not install the `xielu` package for this model,** though transformers recommends it. On a GPU its kernel takes a
`beta` of 0.5 in place of this model's 0, and the replies are then wrong, with no error.
"""
_TINY_LAMBDAS = "resid_lambdas so near zero that the norms' epsilon shows"


def _norm(x: np.ndarray, epsilon: Any = _EPSILON) -> np.ndarray:
    return x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + epsilon)


def _folding_error(config: Config, weights: _Arrays) -> float:
    """How far `_as_apertus` moves the logits of some one-token texts, whose attention only passes the value on.

    It shrinks the residual stream by the product of the lambdas, which a norm cancels except for its epsilon.
    """
    tokens = np.linspace(0, config.vocab_size - 1, 32, dtype=int)
    x, scale = np.stack([_norm(weights["tables.wte"][tokens].astype(float))] * 2), 1.0
    for index, factor in enumerate(weights["resid_lambdas"].tolist()):
        v, attn_proj, fc, mlp_proj = (weights[f"layers.{index}.{name}"] for name in "v attn_proj fc mlp_proj".split())
        x, scale = factor * x, factor * scale
        if not 1e-12 < abs(scale) < 1e12:  # the stream's squares must stay within float32
            return np.inf
        epsilon = _EPSILON * np.array([1, scale**2])[:, None, None]  # here, and in effect there
        values = (_norm(x, epsilon) @ v.T).reshape(2, len(tokens), config.kv_heads, -1)
        x = x + values.repeat(config.heads // config.kv_heads, axis=2).reshape(x.shape) @ attn_proj.T
        x = x + np.maximum(_norm(x, epsilon) @ fc.T, 0) ** 2 @ mlp_proj.T
    here, there = _norm(x, epsilon)
    return np.abs((here - there) @ weights["lm_head"][: config.vocab_size].T).max()


def _beyond_apertus(config: Config, weights: _Arrays) -> list[str]:
    parts = ("value_embeddings", "smear", "backout", "x0", "soft_cap")
    found = [part.replace("_", " ") for part in parts if getattr(config, part)]
    found += ["short windows"] * (min(_reach(config)) < config.context - 1)
    if not found and _folding_error(config, weights) > 5e-5:
        found.append(_TINY_LAMBDAS)
    return found


def _as_apertus(config: Config, weights: _Arrays) -> _Arrays:
    """The same function under Apertus's names. It changes `weights` in place, so that memory holds only one copy."""
    arrays = {"model.embed_tokens": _norm(weights.pop("tables.wte")[: config.vocab_size])}
    for index, scale in enumerate(np.cumprod(weights["resid_lambdas"], dtype=float)):
        names = ("q", "k", "v", "attn_proj", "fc", "mlp_proj")
        q, k, v, attn_proj, fc, mlp_proj = (weights.pop(f"layers.{index}.{name}") for name in names)
        for matrix in (q, k):  # its rotary embedding turns the other way
            matrix.reshape(-1, 2, config.head_dim // 2, config.width)[:, 1] *= -1
        fc /= 8  # see _XIELU
        # It has no lambdas, so its stream is ours divided by their product. The norms hide all but the sign of that.
        attn_proj /= scale
        mlp_proj /= scale
        sign = np.full(config.width, np.sign(scale), np.float32)
        gain = np.full(config.head_dim, config.qk_gain, np.float32)
        attention = {"q_proj": q, "k_proj": k, "v_proj": v, "o_proj": attn_proj, "q_norm": gain, "k_norm": gain}
        layer = {f"self_attn.{name}": array for name, array in attention.items()}
        layer |= {"attention_layernorm": sign, "feedforward_layernorm": sign}
        layer |= {"mlp.up_proj": fc, "mlp.down_proj": mlp_proj}
        arrays |= {f"model.layers.{index}.{name}": array for name, array in layer.items()}
    arrays |= {"model.norm": sign, "lm_head": weights["lm_head"][: config.vocab_size]}
    return {f"{name}.weight": array for name, array in arrays.items()}


# ---- The tokenizer and the chat format

# `Tokenizer.render`, in Jinja. GUARD stands for what a "<|" in a message's text becomes. The calculator's tokens are
# let through in a reply, since that is how an exported model's calls come back to it. An empty system message counts
# as none, as in chat.py and in training.
_TEMPLATE = r"""{%- macro text(message) -%}
    {%- set content = message['content'] -%}
    {%- for part in ([{'type': 'text', 'text': content}] if content is string else content) -%}
        {%- if part['type'] == 'text' -%}
            {{- part['text'] | replace('<|', 'GUARD') -}}
        {%- elif part['type'] in ['python', 'python_output'] and message['role'] == 'assistant' -%}
            {%- set kind = 'python' if part['type'] == 'python' else 'output' -%}
            {{- '<|' + kind + '_start|>' + part['text'] | replace('<|', 'GUARD') + '<|' + kind + '_end|>' -}}
        {%- else -%}
            {{- raise_exception('this model reads only text') -}}
        {%- endif -%}
    {%- endfor -%}
{%- endmacro -%}
{%- set held = namespace(system='') -%}
{{- '<|bos|>' -}}
{%- for message in messages -%}
    {%- if message['role'] in ['system', 'developer'] -%}
        {%- set held.system = text(message) + '\n\n' if message['content'] else '' -%}
    {%- elif message['role'] == 'user' -%}
        {{- '<|user_start|>' + held.system + text(message) + '<|user_end|>' -}}
        {%- set held.system = '' -%}
    {%- elif message['role'] == 'assistant' -%}
        {{- '<|assistant_start|>' -}}
        {%- generation -%}
        {{- text(message) | replace('GUARDpython_', '<|python_') | replace('GUARDoutput_', '<|output_') -}}
        {{- '<|assistant_end|>' -}}
        {%- endgeneration -%}
    {%- else -%}
        {{- raise_exception('this model knows only the roles system, user and assistant') -}}
    {%- endif -%}
{%- endfor -%}
{{- '<|assistant_start|>' if add_generation_prompt else '' -}}
"""
# The same in Go's templates. Ollama adds BOS, and a reply that comes last is left open, to be continued.
_OLLAMA_TEMPLATE = r"""{{- $system := "" }}
{{- range $index, $_ := .Messages }}
    {{- if eq .Role "system" }}{{ if .Content }}{{ $system = printf "%s\n\n" .Content }}{{ end }}
    {{- else if eq .Role "user" }}<|user_start|>{{ $system }}{{ .Content }}<|user_end|><|assistant_start|>
        {{- $system = "" }}
    {{- else }}{{ .Content }}{{ if gt (len (slice $.Messages $index)) 1 }}<|assistant_end|>{{ end }}
    {{- end }}
{{- end }}"""
_NO_CALCULATOR = "There is no calculator: a reply stops at a call, such as <|python_start|>6*7. See docs/export.md."


def _check_chat_format(tokenizer: Tokenizer) -> None:
    roles = ("system", "user", "assistant", "user")
    found = tokenizer.decode(tokenizer.prompt([{"role": role, "content": role[0]} for role in roles]))
    turn = "<|user_start|>{}<|user_end|><|assistant_start|>".format
    if found != "<|bos|>" + turn("s\n\nu") + "a<|assistant_end|>" + turn("u") or len(_SPECIAL) != 9:
        _refuse(["an edited chat format"], "an export", "Make the same edit to the templates in tools/export.py.")


def _vocabulary(tokenizer: Tokenizer) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """The tokens in GPT-2's alphabet, which has a visible letter for each byte, and the merges that make them."""
    hidden = [*range(33), *range(127, 161), 173]
    letters = {byte: 256 + index for index, byte in enumerate(hidden)}
    ranks = {piece.decode("latin-1").translate(letters): rank for rank, piece in enumerate(tokenizer.pieces)}
    merges = []
    for token in ranks:  # tiktoken keeps no merges, so follow it: join the neighbours of lowest rank, until two remain
        parts = list(token)
        while len(parts) > 2 and (
            joins := [(ranks[a + b], at) for at, (a, b) in enumerate(itertools.pairwise(parts)) if a + b in ranks]
        ):
            _, at = min(joins)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        if len(parts) == 2:
            merges.append((parts[0], parts[1]))
    return ranks, merges


# ---- transformers


def _write_hf_tokenizer(tokenizer: Tokenizer, context: int, is_chat: bool, work: Path) -> None:
    import tokenizers
    from tokenizers import pre_tokenizers

    if not tokenizers.__version__.startswith("0."):
        raise UserError("--format hf needs the tokenizers that transformers takes: pip install 'tokenizers<1'")
    # The template puts a non-character into any special token's name that a user types. The normalizer takes it out
    # again, but only after the special tokens have been found. So the name stays text.
    guard = "<\ufdd0|"
    built = tokenizers.Tokenizer(tokenizers.models.BPE(*_vocabulary(tokenizer), ignore_merges=True))
    built.normalizer = tokenizers.normalizers.Replace(guard, "<|")
    split = pre_tokenizers.Split(tokenizers.Regex(tokenizer.pattern), "isolated")
    built.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    built.decoder = tokenizers.decoders.ByteLevel()
    built.add_tokens(
        [tokenizers.AddedToken(name, special=name not in _CALCULATOR, normalized=False) for name in _SPECIAL]
    )
    if not is_chat:  # the template has its own BOS, and encoding its text must not add a second
        bos = [("<|bos|>", tokenizer.special.bos)]
        built.post_processor = tokenizers.processors.TemplateProcessing("<|bos|> $A", "<|bos|> $A <|bos|> $B", bos)
    (work / "tokenizer.json").write_text(built.to_str(), "utf-8")
    (work / "chat_template.jinja").write_text(_TEMPLATE.replace("GUARD", guard), "utf-8")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": context, "padding_side": "left"}
    settings |= {"bos_token": "<|bos|>", "eos_token": "<|assistant_end|>", "pad_token": "<|bos|>"}
    settings |= {"model_input_names": ["input_ids", "attention_mask"], "clean_up_tokenization_spaces": False}
    common.write_json(work / "tokenizer_config.json", settings)


def _to_hf(checkpoint: Checkpoint, work: Path, out: Path) -> str:
    import safetensors.numpy

    config, weights, special = checkpoint.config, checkpoint.weights, checkpoint.tokenizer.special
    is_chat = checkpoint.run["stage"] in ("midtrain", "sft", "rl")
    _write_hf_tokenizer(checkpoint.tokenizer, config.context, is_chat, work)
    ends = {"bos_token_id": special.bos, "eos_token_id": [*special.ends, special.python_end]}
    settings: dict[str, Any] = {"vocab_size": config.vocab_size, "max_position_embeddings": config.context}
    settings |= {"hidden_size": config.width, "head_dim": config.head_dim, "num_hidden_layers": config.depth}
    settings |= {"num_attention_heads": config.heads, "num_key_value_heads": config.kv_heads}
    settings |= {"tie_word_embeddings": False, "dtype": "float32", "pad_token_id": None, **ends}
    if extras := _beyond_apertus(config, weights):
        shutil.copyfile(Path(__file__).with_name("modeling_jaxchat.py"), work / "modeling_jaxchat.py")
        classes = {"AutoConfig": "JaxchatConfig", "AutoModelForCausalLM": "JaxchatForCausalLM"}
        settings |= asdict(config) | {"windows": config.windows, "num_hidden_layers": config.depth + 1}  # see `_embed`
        settings |= {"model_type": "jaxchat", "architectures": ["JaxchatForCausalLM"]}
        settings |= {"auto_map": {auto: f"modeling_jaxchat.{name}" for auto, name in classes.items()}}
        arrays = {}
        for name, weight in weights.items():
            is_table = name.startswith(("tables.", "lm_head"))
            arrays[name + ".weight" * (weight.ndim == 2)] = weight[: config.vocab_size] if is_table else weight
    else:
        settings |= {"model_type": "apertus", "architectures": ["ApertusForCausalLM"], "hidden_act": "xielu"}
        settings |= {"intermediate_size": len(weights["layers.0.fc"]), "rms_norm_eps": _EPSILON}
        # transformers 5 reads this form too, and 4 would ignore the newer one without a word.
        settings |= {"rope_theta": float(config.rotary_base), "rope_scaling": {"rope_type": "default"}}
        settings |= {"mlp_bias": False, "attention_bias": False, "post_norm": False, "qk_norm": True}  # for mlx-lm
        (work / "README.md").write_text(_CARD, "utf-8")
        arrays = _as_apertus(config, weights)
        for index in range(config.depth):
            for name, value in _XIELU.items():
                shape = (1,) if name.startswith("alpha") else ()
                arrays[f"model.layers.{index}.mlp.act_fn.{name}"] = np.full(shape, value, np.float32)
    try:
        safetensors.numpy.save_file(arrays, work / "model.safetensors", {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(error) from None
    common.write_json(work / "config.json", settings)
    shutil.copymode(work / "config.json", work / "model.safetensors")  # which only its owner could read
    generation = {"do_sample": True, **_SAMPLING, "max_new_tokens": 256, "pad_token_id": special.bos, **ends}
    common.write_json(work / "generation_config.json", generation)
    code = f", with trust_remote_code=True, as it has {', '.join(extras)}" if extras else ""
    bos = "Its BOS comes from the chat template, so put <|bos|> before any plain text."
    if not is_chat:
        bos = "Its tokenizer adds BOS, so encode a rendered chat template with add_special_tokens=False."
    return f"transformers loads it by from_pretrained{code}.\n{bos}\n{_NO_CALCULATOR}"


# ---- llama.cpp and Ollama


def _to_gguf(checkpoint: Checkpoint, work: Path, out: Path) -> str:
    import gguf

    config, weights, tokenizer = checkpoint.config, checkpoint.weights, checkpoint.tokenizer
    ranks, merges = _vocabulary(tokenizer)
    reasons = _beyond_apertus(config, weights)
    reasons += ["a tokenizer made without --portable"] * (tokenizer.pattern != common.PORTABLE_PATTERN)
    if set(reasons) - {_TINY_LAMBDAS}:
        _refuse(reasons, "GGUF", "It takes a model trained by PORTABLE=1 ./run.sh. --format hf takes this one.")
    reasons += ["tokens that no merge makes"] * (len(merges) < len(ranks) - 256)
    _refuse(reasons, "GGUF", "--format hf takes it.")

    writer = gguf.GGUFWriter(work / out.name, "apertus")
    writer.add_name(out.stem)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(config.depth)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(len(weights["layers.0.fc"]))
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_rope_freq_base(config.rotary_base)
    writer.add_layer_norm_rms_eps(_EPSILON)
    for name, value in _XIELU.items():
        writer.add_array(f"xielu.{name}", [value] * config.depth)

    kinds = [gguf.TokenType.USER_DEFINED if name in _CALCULATOR else gguf.TokenType.CONTROL for name in _SPECIAL]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")  # which splits text as PORTABLE_PATTERN does
    writer.add_token_list([*ranks, *_SPECIAL])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(ranks) + kinds)
    writer.add_token_merges([" ".join(pair) for pair in merges] or ["no merges"])  # llama.cpp wants at least one
    writer.add_bos_token_id(tokenizer.special.bos)
    writer.add_add_bos_token(True)
    writer.add_eos_token_id(tokenizer.special.bos)  # a reply stops at any of these three
    writer.add_eot_token_id(tokenizer.special.assistant_end)
    writer.add_eom_token_id(tokenizer.special.python_end)
    # llama.cpp has no normalizer to undo a guard, and no use for transformers' marks around what is trained.
    writer.add_chat_template(re.sub(r" *\{%- (end)?generation -%\}\n", "", _TEMPLATE).replace("GUARD", "<|"))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.APERTUS, config.depth)
    for name, array in _as_apertus(config, weights).items():
        writer.add_tensor(names[name.removesuffix(".weight")] + ".weight", array)
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()

    template = "{{ .Prompt }}" if checkpoint.run["stage"] == "pretrain" else _OLLAMA_TEMPLATE
    settings = _SAMPLING | {"repeat_penalty": 1, "num_ctx": config.context, "num_predict": 256}
    lines = [f"FROM ./{out.name}", f'TEMPLATE """{template}"""', *(f"PARAMETER {k} {v}" for k, v in settings.items())]
    (work / _modelfile(out).name).write_text("\n".join(lines) + "\n", "utf-8")
    return f"For Ollama: ollama create jaxchat -f {shlex.quote(str(_modelfile(out)))}\n{_NO_CALCULATOR}"


def _modelfile(out: Path) -> Path:
    return out.with_suffix(".Modelfile")


# ---- The command

# Each writes its files into `work`, and returns what to tell the user. Beside it are the packages that it needs.
_FORMATS = {
    "nanochat": (_to_nanochat, ()),
    "hf": (_to_hf, ("safetensors", "tokenizers")),
    "gguf": (_to_gguf, ("gguf",)),
}


@contextlib.contextmanager
def _staged(partial: Path) -> Iterator[Path]:
    """An empty folder inside `partial`. What is written there moves up beside `partial`, once all of it is on disk."""
    is_new, work = not partial.parent.exists(), partial / "files"
    ours = {"files", ".lock"} if (partial / ".lock").exists() else set()  # left by an export that was killed
    if others := [path for path in partial.glob("*") if path.name not in ours]:
        raise UserError(f"{others[0]} is in the way, and an export replaces nothing; move it, or choose another --out")
    with common.lock_folder(partial):
        try:
            shutil.rmtree(work, ignore_errors=True)
            work.mkdir()
            yield work
            for path in filter(Path.is_file, work.rglob("*")):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            for path in sorted(work.iterdir()):
                path.rename(partial.parent / path.name)
        except OSError as error:
            raise UserError(f"cannot write to {partial.parent}: {error.strerror or error}") from None
        finally:
            shutil.rmtree(partial)
            if is_new and not any(partial.parent.iterdir()):
                partial.parent.rmdir()


def _parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = common.Parser(__doc__)
    parser.flag("--from", Path, None, "the checkpoint", dest="parent", metavar="DIR", required=True)
    parser.flag("--format", str, None, "see above", choices=_FORMATS, required=True)
    parser.flag("--out", Path, None, "a new or empty folder; for gguf, a new file", metavar="PATH", required=True)
    args = parser.parse_args(argv)
    if args.format == "gguf" and args.out.suffix != ".gguf":
        parser.error("with --format gguf, --out is a file whose name ends in .gguf")
    return args


@common.stage
def main(argv: Sequence[str] | None = None) -> None:
    args = _parse_args(argv)
    (write, packages), out = _FORMATS[args.format], args.out
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise UserError(f"--format {args.format} needs {missing[0]}; use ./run.sh export, or pip install '.[export]'")
    is_file = args.format == "gguf"
    partial = out.with_suffix(".gguf.partial") if is_file else out / "export.partial"
    taken = [out, _modelfile(out)] if is_file else [out] if out.is_file() else sorted(out.glob("[!.]*"))
    if taken := [path for path in taken if path.exists() and path != partial]:
        raise UserError(f"{taken[0]} is in the way, and an export replaces nothing; remove it, or choose another --out")
    jax.config.update("jax_platforms", "cpu")  # an accelerator may be busy training
    checkpoint = common.load_checkpoint(args.parent)
    _check_known(checkpoint)
    _check_chat_format(checkpoint.tokenizer)
    for name, weight in checkpoint.weights.items():  # safetensors would write a transposed array's memory as it lies
        checkpoint.weights[name] = np.ascontiguousarray(weight, np.float32)
    with _staged(partial) as work:
        advice = write(checkpoint, work, out)
    log(f"wrote {out}\n{advice}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that what is half written is removed
    common.run_script(main)
