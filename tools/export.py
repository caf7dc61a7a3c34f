"""Write a checkpoint for another program. A model that the format cannot hold exactly is refused.

python tools/export.py --from runs/demo/sft --format nanochat --out out/nanochat    a NANOCHAT_BASE_DIR
python tools/export.py --from runs/demo/sft --format hf --out out/hf                for transformers
python tools/export.py --from runs/demo/sft --format gguf --out out/demo.gguf       for llama.cpp and Ollama

gguf takes only an imported Llama, or a model trained with PORTABLE=1. With hf, any other needs trust_remote_code.
"""

import json
import os
import pickle
import re
import shlex
import string
import sys
import zipfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import astuple
from itertools import compress
from pathlib import Path
from shutil import copy, copymode, rmtree
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import jax
import numpy as np
from numpy import asarray, float32, full, ndarray

import common
from common import Checkpoint, Config, Tokenizer, UserError, Words, own_logits, write_json

nanochat, llama = (common.load_tool(name, "an export") for name in ("import_nanochat", "import_llama"))

_SAMPLING = {"temperature": 0.6, "top_k": 50, "top_p": 1.0}  # chat.py's
_CHAT_STAGES = {"midtrain": "sft", "sft": "sft", "rl": "rl"}  # and nanochat's names for them

# ---- What this file knows of the model. Anything else might change the logits.

_FIELDS = """depth width heads kv_heads context vocab_size window_pattern short_window rotary_base qk_gain mlp_ratio
soft_cap smear_channels value_gate_channels value_gate_scale value_embeddings smear backout x0 optimizer gated_mlp
qk_norm embedding_norm norm_eps""".split()
_RENDERED = (
    "<|bos|><|user_start|>system\n\nuser<|user_end|><|assistant_start|>assistant<|assistant_end|><|assistant_start|>"
)


def _refuse(reasons: Words, cure: str) -> None:
    if reasons:
        raise UserError(f"this format cannot hold the model exactly: it has {', '.join(reasons)}.\n{cure}")


def _check_known(checkpoint: Checkpoint) -> None:
    """A new weight needs no check of its own: if the model reads it, its logits are not the unedited model's."""
    unknown = [f"the setting {name}" for name in vars(checkpoint.config) if name not in _FIELDS]
    chat = [{"role": role, "content": role} for role in "system user assistant".split()]
    own = Tokenizer([bytes([byte]) for byte in range(256)])
    if own.decode(own.prompt(chat)) != _RENDERED:
        unknown.append("an edited chat format")
    _refuse(unknown, "tools/export.py knows only the unedited model; teach it yours first.")
    nanochat.check_unedited()


# ---- nanochat, at commit 92d63d4

_MAY_BE_SMALLER = "mlp_ratio smear_channels value_gate_channels".split()


def _nanochat_config(config: Config) -> Config:
    """nanochat's model of the same shape, which has Config's defaults. Zeros stand in for a smaller or missing part."""
    theirs = Config(*astuple(config)[:7])
    reasons = []
    for name in (
        "rotary_base qk_gain soft_cap windows gated_mlp qk_norm embedding_norm norm_eps".split() + _MAY_BE_SMALLER
    ):
        ours = getattr(config, name)
        fixed = getattr(theirs, name)
        if ours > fixed if name in _MAY_BE_SMALLER else ours != fixed:
            reasons.append(f"{name} {ours} (not {fixed})")
    if config.width < theirs.smear_channels:
        reasons.append(f"a width of {config.width} (under {theirs.smear_channels})")
    _refuse(reasons, "nanochat's code fixes these. --format hf takes this model.")
    return theirs


def _nanochat_arrays(checkpoint: Checkpoint, theirs: Config) -> Iterator:
    for name, spec in nanochat.specs_of(theirs).items():
        array = np.zeros(spec.shape, float32)
        weight = checkpoint.weights.get(name, array)  # a missing one stays zero
        array[tuple(map(slice, weight.shape))] = weight
        if spec.group == "value":
            array *= checkpoint.config.value_gate_scale / theirs.value_gate_scale
        yield nanochat.their_name(name) + ".weight" * (array.ndim == 2), array


def _pickled(*values: Any) -> bytes:
    """The opcodes that put these values on a pickle's stack."""
    return b"".join(pickle.dumps(value, protocol=2)[2:-1] for value in values)


def _write_pt(path: Path, content: Any) -> None:
    """What torch.save writes for an array, or for a state dict's items: a zip with a pickle, and a file per tensor."""

    def store(key: str, array: ndarray, kind: bytes) -> bytes:
        """Returns the opcodes that rebuild it. Python's pickler would need torch."""
        archive.writestr(f"archive/data/{key}", array.tobytes())
        storage = b"(%sctorch\n%sStorage\n%stQ" % (_pickled("storage"), kind, _pickled(key, "cpu", array.size))
        layout = _pickled(0, array.shape, (*array.shape[1:], 1), False)  # the offset and strides of up to two axes
        return b"ctorch._utils\n_rebuild_tensor_v2\n(%s%sccollections\nOrderedDict\n)RtR" % (storage, layout)

    with zipfile.ZipFile(path, "w") as archive:
        if isinstance(content, ndarray):
            opcodes = store("0", content, b"Int")
        else:
            opcodes = b"}(%su" % b"".join(_pickled(name) + store(name, array, b"Float") for name, array in content)
        archive.writestr("archive/data.pkl", b"\x80\x02%s." % opcodes)
        archive.writestr("archive/version", "3\n")


def _to_nanochat(checkpoint: Checkpoint, work: Path, out: Path) -> str:
    _refuse(["another project's tokenizer"] * bool(checkpoint.tokenizer.foreign), "--format hf takes this model.")
    config = _nanochat_config(checkpoint.config)
    step = checkpoint.run["step"]
    source = _CHAT_STAGES.get(checkpoint.run["stage"], "base")
    prefix = "" if source == "base" else "chat"
    folder = work / f"{prefix}{source}_checkpoints/d{config.depth}"
    folder.mkdir(parents=True)
    _write_pt(folder / f"model_{step:06d}.pt", _nanochat_arrays(checkpoint, config))
    meta = {
        "step": step,
        "model_config": dict(zip(nanochat.SIZES, astuple(config), strict=False)),
        "max_seq_len": config.context,
        "total_batch_size": checkpoint.base.total_batch_size,
    }
    write_json(folder / f"meta_{step:06d}.json", meta)

    folder = work / "tokenizer"
    folder.mkdir()
    (folder / "tokenizer.pkl").write_bytes(pickle.dumps(checkpoint.tokenizer.encoding))
    _write_pt(folder / "token_bytes.pt", np.array(checkpoint.tokenizer.sizes, np.int32))
    return f"In nanochat: NANOCHAT_BASE_DIR={shlex.quote(str(out.resolve()))} python -m scripts.chat_cli -i {source}"


# ---- A portable model is a Llama or, with its QK norm, a Qwen3. transformers and llama.cpp have both built in

# x^2 sigmoid(k x) tends to squared ReLU, within 7e-6 at this k. The norm before the MLP takes some of the scale, so
# that the weights and the activations all fit in sixteen bits, and keep their precision in eight.
_STEEPNESS, _MLP_GAIN = 256, 1 / 32


def _beyond_llama(config: Config, weights: dict) -> list:
    """A Llama has no lambdas, so its stream is ours divided by their product. A norm cancels that but for epsilon."""
    parts = [part for part in "value_embeddings smear backout x0 soft_cap".split() if getattr(config, part)]
    if min(config.windows) < config.context - 1:
        parts.append("short windows")
    lambdas = weights["resid_lambdas"]
    if parts or (lambdas == 1).all():
        return parts
    divided = weights | {"resid_lambdas": np.sign(lambdas)}
    for index, scale in enumerate(abs(lambdas.cumprod())):
        for name in f"layers.{index}.attn_proj", f"layers.{index}.mlp_proj":
            divided[name] = jax.numpy.divide(weights[name], scale)  # by zero, it gives no numbers, which is refused
    errors = np.subtract(own_logits(config, divided), own_logits(config, weights))
    return [] if abs(errors).mean() < 5e-5 else ["resid_lambdas so near zero that the norms' epsilon shows"]


def _as_llama(config: Config, weights: dict) -> dict:
    """The same function under their names. It empties `weights`, so that memory holds one copy."""
    table = weights.pop("tables.wte")[: config.vocab_size]
    weights["tables.wte"] = asarray(common.norm(table, config.norm_eps)) if config.embedding_norm else table
    weights["lm_head"] = weights["lm_head"][: config.vocab_size]
    arrays: dict = {}
    for index, scale in enumerate(weights["resid_lambdas"].cumprod()):
        ours, theirs = f"layers.{index}.", f"model.layers.{index}."
        sign = full(config.width, np.sign(scale))  # which is all of the scale that a norm leaves
        gains = {"input_layernorm": sign, "post_attention_layernorm": sign}
        for name in "attn_proj", "mlp_proj":
            weights[ours + name] = weights[ours + name] / scale
        if not config.gated_mlp:
            weights[ours + "mlp_gate"] = weights[ours + "fc"] * (_STEEPNESS / _MLP_GAIN)
            weights[ours + "fc"] = weights[ours + "fc"] / (_STEEPNESS * _MLP_GAIN)
            gains["post_attention_layernorm"] = sign * _MLP_GAIN
        if config.qk_norm:
            gains |= {f"self_attn.{name}_norm": full(config.head_dim, config.qk_gain, float32) for name in "qk"}
        arrays |= {f"{theirs}{name}.weight": gain for name, gain in gains.items()}
    for ours, theirs, _ in llama.names(config):
        arrays[theirs] = llama.turned(config, ours, weights.pop(ours))
    return arrays | {"model.norm.weight": sign}


# ---- The tokenizer and the chat format

# `Tokenizer.render`, in Jinja. `_template` puts the tokenizer's format in place of each $NAME. In a message, a special
# token's name gets a guard after its first character, so that it stays text. The calculator's tokens are let through in
# a reply, since that is how an exported model's calls come back to it.
_TEMPLATE = r"""{%- macro joined(message) -%}
    {%- set content = message['content'] -%}
    {%- for part in ([{'type': 'text', 'text': content}] if content is string else content) -%}
        {%- if part['type'] == 'text' -%}
            {{- part['text'] -}}
        {%- elif part['type'] in ['python', 'python_output'] and message['role'] == 'assistant' -%}
            {%- set at = 0 if part['type'] == 'python' else 2 -%}
            {{- $CALCULATOR[at] + part['text'] + $CALCULATOR[at + 1] -}}
        {%- else -%}
            {{- raise_exception('this model reads only text') -}}
        {%- endif -%}
    {%- endfor -%}
{%- endmacro -%}
{%- macro text(message) -%}
    {%- set guarded = namespace(text=joined(message)) -%}
    {%- for name in $OTHERS + ([] if message['role'] == 'assistant' else $CALCULATOR) -%}
        {%- set guarded.text = guarded.text | replace(name, name[:1] + 'GUARD' + name[1:]) -%}
    {%- endfor -%}
    {{- guarded.text -}}
{%- endmacro -%}
{%- set held = namespace(system='', is_first=true) -%}
{{- $START -}}
{%- for message in messages -%}
    {%- if message['role'] in ['system', 'developer'] -%}
        {%- set held.system = text(message) -%}
    {%- elif message['role'] == 'user' -%}
        {%- if held.is_first -%}
            {{- ($FIRST1) if held.system else ($FIRST0) -}}
        {%- else -%}
            {{- ($LATER1) if held.system else ($LATER0) -}}
        {%- endif -%}
        {%- set held.system = '' -%}
        {%- set held.is_first = false -%}
    {%- elif message['role'] == 'assistant' -%}
        {{- $REPLY -}}
        {%- generation -%}
        {{- text(message) + $END -}}
        {%- endgeneration -%}
    {%- else -%}
        {{- raise_exception('this model knows only the roles system, user and assistant') -}}
    {%- endif -%}
{%- endfor -%}
{{- $REPLY if add_generation_prompt else '' -}}
"""
# The same in Go's templates, which cannot replace, and so copy a byte at a time. Ollama adds the first token, and a
# reply that comes last is left open, to be continued.
_OLLAMA_TEMPLATE = r"""{{- define "text" }}
    {{- range $at := len .Content }}
        {{- $rest := slice $.Content $at }}{{ slice $rest 0 1 }}{{ $name := printf "%.7s" $rest }}
        {{- if eq $name $OTHERS }}{{ " " }}
        {{- else if and (eq $name $CALCULATOR) (ne $.Role "assistant") }}{{ " " }}
        {{- end }}
    {{- end }}
{{- end }}
{{- $system := "" }}{{ $first := true }}
{{- range $index, $_ := .Messages }}
    {{- if eq .Role "system" }}{{ if .Content }}{{ $system = . }}{{ end }}
    {{- else if eq .Role "user" }}
        {{- if and $first $system }}{{ $FIRST1 }}{{ else if $first }}{{ $FIRST0 }}
        {{- else if $system }}{{ $LATER1 }}{{ else }}{{ $LATER0 }}{{ end }}
        {{- $system = "" }}{{ $first = false }}{{ $REPLY }}
    {{- else }}{{ template "text" . }}{{ if gt (len (slice $.Messages $index)) 1 }}{{ $END }}{{ end }}
    {{- end }}
{{- end }}"""
_NO_CALCULATOR = "There is no calculator: a reply stops at a call, such as <|python_start|>6*7. See docs/export.md."


def _calculator(tokenizer: Tokenizer) -> list[str]:
    """The names of its four tokens, which stay in the text that a user sees."""
    return [tokenizer.names[token] for token in tokenizer.special[-4:]]


def _template(tokenizer: Tokenizer, for_ollama: bool = False) -> str:
    def quoted(parts: list) -> str:
        texts = (
            part if isinstance(part, str) else re.sub("[{}]", r"\g<0>\g<0>", tokenizer.decode([part])) for part in parts
        )
        return json.dumps("".join(texts), ensure_ascii=False).format(**slots)

    chat, calculator = tokenizer.chat, _calculator(tokenizer)
    lists = {"CALCULATOR": calculator, "OTHERS": [name for name in tokenizer.names.values() if name not in calculator]}
    slots = {"user": '" + text(message) + "', "system": '" + held.system + "'}
    values = {key: json.dumps(names, ensure_ascii=False) for key, names in lists.items()}
    if for_ollama:
        slots = {"user": '" }}{{ template "text" . }}{{ "', "system": '" }}{{ template "text" $system }}{{ "'}
        values = {key: " ".join(json.dumps(name[:7]) for name in names) for key, names in lists.items()}
    parts = {"START": chat["start"], "REPLY": chat["reply"], "END": [tokenizer.special.assistant_end]}
    parts |= {f"{key.upper()}{at}": ask for key in ("first", "later") for at, ask in enumerate(chat[key])}
    values |= {key: quoted(own) for key, own in parts.items()}
    return string.Template(_OLLAMA_TEMPLATE if for_ollama else _TEMPLATE).safe_substitute(values)


def _vocabulary(tokenizer: Tokenizer) -> tuple:
    """The tokens in GPT-2's alphabet, which has a visible letter for each byte, and the merges that make them."""
    from gguf.vocab import bytes_to_unicode

    letters = bytes_to_unicode()
    ranks = {piece.decode("latin-1").translate(letters): rank for rank, piece in enumerate(tokenizer.pieces)}
    # tiktoken keeps no merges: it joins any two neighbours that make a token, the token of lowest rank first.
    splits = [(token[:at], token[at:]) for token in ranks for at in range(1, len(token))]
    merges = list(filter(set(ranks).issuperset, splits))
    return ranks | {name: token for token, name in tokenizer.names.items()}, merges


# ---- transformers


def _write_hf_tokenizer(tokenizer: Tokenizer, is_chat: bool, work: Path) -> None:
    import tokenizers
    from tokenizers import pre_tokenizers
    from tokenizers.processors import TemplateProcessing

    # The guard is a non-character. The normalizer takes it out again, after the special tokens have been found.
    guard = "\ufdd0"
    built = tokenizers.Tokenizer(tokenizers.models.BPE(*_vocabulary(tokenizer), ignore_merges=True))
    built.normalizer = tokenizers.normalizers.Replace(guard, "")
    split = pre_tokenizers.Split(tokenizers.Regex(tokenizer.pattern), "isolated")
    built.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    built.decoder = tokenizers.decoders.ByteLevel()
    for name in tokenizer.names.values():
        built.add_tokens([tokenizers.AddedToken(name, special=name not in _calculator(tokenizer), normalized=False)])
    if not is_chat:  # the template has its own BOS, and encoding its text must not add a second
        bos = tokenizer.names[token := tokenizer.special.bos]
        built.post_processor = TemplateProcessing(f"{bos} $A", f"{bos} $A {bos} $B", [(bos, token)])
    (work / "tokenizer.json").write_text(built.to_str(), "utf-8")
    (work / "chat_template.jinja").write_text(_template(tokenizer).replace("GUARD", guard), "utf-8")


def _to_hf(checkpoint: Checkpoint, work: Path, out: Path) -> str:
    import safetensors.numpy

    config, tokenizer, _, weights, *_ = checkpoint
    special, bos = tokenizer.special, tokenizer.names[tokenizer.special.bos]
    is_chat = checkpoint.like in _CHAT_STAGES
    _write_hf_tokenizer(tokenizer, is_chat, work)
    settings: dict = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": config.context,
        "padding_side": "left",
        "bos_token": bos,
        "eos_token": tokenizer.names[special.assistant_end],
        "pad_token": bos,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    write_json(work / "tokenizer_config.json", settings)
    ends = {"bos_token_id": special.bos, "eos_token_id": special.pauses}
    generation = {"do_sample": True, **_SAMPLING, "max_new_tokens": 256, "pad_token_id": special.bos, **ends}
    write_json(work / "generation_config.json", generation)
    settings = {theirs: getattr(config, ours) for ours, theirs in llama.SETTINGS.items()} | {
        "head_dim": config.head_dim,
        "tie_word_embeddings": False,
        "dtype": "float32",
        "pad_token_id": None,
    }
    if extras := _beyond_llama(config, weights):
        copy(Path(__file__).with_name("modeling_jaxchat.py"), work)
        shapes = jax.tree.map(lambda spec: spec.shape, common.param_specs(config))
        settings |= vars(config) | {
            "model_type": "jaxchat",
            "architectures": ["JaxchatForCausalLM"],
            "auto_map": {
                "AutoConfig": "modeling_jaxchat.JaxchatConfig",
                "AutoModelForCausalLM": "modeling_jaxchat.JaxchatForCausalLM",
            },
            "num_hidden_layers": config.depth + 1,  # see `_embed` there
            "windows": config.windows,
            "tables": shapes.pop("tables"),
            "shapes": shapes,
        }
        arrays = {name + ".weight" * (weight.ndim == 2): weight for name, weight in weights.items()}
    else:
        settings |= {
            "model_type": "qwen3" if config.qk_norm else "llama",
            "architectures": ["Qwen3ForCausalLM" if config.qk_norm else "LlamaForCausalLM"],
            "hidden_act": "silu",
            "intermediate_size": len(weights["layers.0.fc"]),
        }
        arrays = _as_llama(config, weights)
    write_json(work / "config.json", settings | ends)
    try:
        safetensors.numpy.save_file(arrays, work / "model.safetensors", {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(error) from None
    copymode(work / "config.json", work / "model.safetensors")  # which only its owner could read
    code = f", with trust_remote_code=True, as it has {', '.join(extras)}" if extras else ""
    advice = f"Put {bos} before plain text." if is_chat else "Encode a rendered chat with add_special_tokens=False."
    return f"transformers loads it by from_pretrained{code}.\n{advice}\n{_NO_CALCULATOR}"


# ---- llama.cpp and Ollama


def _to_gguf(checkpoint: Checkpoint, work: Path, out: Path) -> str:
    from gguf import MODEL_ARCH, GGUFWriter, LlamaFileType, TokenType, get_tensor_name_map

    config, tokenizer, _, weights, *_ = checkpoint
    reasons = _beyond_llama(config, weights)
    rule = {common.PORTABLE_PATTERN: "qwen2", llama.DIGITS_PATTERN: "smollm"}.get(tokenizer.pattern)
    if not rule:  # Ollama has none for pairs of digits, or for combining marks
        reasons.append("a tokenizer made without --portable")
    # tiktoken looks a whole word up before it merges, which llama.cpp does not. A byte that never merges prevents that.
    if any(
        len(tokenizer.encoding._encode_single_piece(piece + b"\xff")) > 2
        for piece in compress(tokenizer.pieces, tokenizer.sizes)
    ):
        reasons.append("tokens that no merge makes")
    _refuse(reasons, "--format hf takes this model. GGUF takes only a portable one, as PORTABLE=1 ./run.sh trains.")

    writer = GGUFWriter(work / out.name, "qwen3" if config.qk_norm else "llama")
    writer.add_name(out.stem)
    writer.add_file_type(LlamaFileType.ALL_F32)
    writer.add_block_count(config.depth)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(len(weights["layers.0.fc"]))
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_rope_freq_base(config.rotary_base)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)

    ranks, merges = _vocabulary(tokenizer)
    kinds = dict.fromkeys(tokenizer.names, TokenType.CONTROL) | dict.fromkeys(
        tokenizer.special[-4:], TokenType.USER_DEFINED
    )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(str(rule))
    writer.add_token_list(sorted(ranks, key=ranks.get))
    writer.add_token_types([kinds.get(token, TokenType.NORMAL) for token in range(config.vocab_size)])
    writer.add_token_merges([" ".join(pair) for pair in merges] or ["no merges"])  # llama.cpp wants at least one
    writer.add_bos_token_id(*tokenizer.chat["start"])
    writer.add_add_bos_token(True)
    writer.add_eos_token_id(tokenizer.special.bos)  # a reply stops at any of these three
    writer.add_eot_token_id(tokenizer.special.assistant_end)
    writer.add_eom_token_id(tokenizer.special.python_end)
    writer.add_array("tokenizer.ggml.eos_token_ids", tokenizer.special.pauses)  # Ollama's own engine reads only these
    # llama.cpp has no normalizer, so its guard is a space, which the model reads. It has no marks of what is trained.
    writer.add_chat_template(re.sub(r" *\{%- (end)?generation -%\}\n", "", _template(tokenizer)).replace("GUARD", " "))

    names = get_tensor_name_map(MODEL_ARCH.QWEN3, config.depth)
    for name, array in _as_llama(config, weights).items():
        if re.search("[qk]_proj", name) and not config.qk_norm:  # its Llama rotates neighbouring channels, not halves
            array = array.reshape(-1, 2, config.head_dim // 2, config.width).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names[name.removesuffix(".weight")] + ".weight", array)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()

    template = "{{ .Prompt }}" if checkpoint.like == "pretrain" else _template(tokenizer, for_ollama=True)
    modelfile = f'''FROM ./{out.name}
TEMPLATE """{template}"""
PARAMETER temperature {_SAMPLING["temperature"]}
PARAMETER top_k {_SAMPLING["top_k"]}
PARAMETER top_p {_SAMPLING["top_p"]}
PARAMETER repeat_penalty 1
PARAMETER num_ctx {config.context}
PARAMETER num_predict 256
'''
    (work / f"{out.stem}.Modelfile").write_text(modelfile, "utf-8")
    return f"For Ollama: ollama create jaxchat -f {shlex.quote(str(out.with_suffix('.Modelfile')))}\n{_NO_CALCULATOR}"


# ---- The command

# Each writes its files into `work`, and returns what to tell the user.
_FORMATS = {"nanochat": _to_nanochat, "hf": _to_hf, "gguf": _to_gguf}


@common.stage
def main(argv: Words) -> None:
    parser = common.Parser(__doc__)
    parser.flag("--from", Path, None, "the checkpoint", dest="parent", metavar="DIR", required=True)
    parser.flag("--format", str, None, "see above", choices=_FORMATS, required=True)
    parser.flag("--out", Path, None, "a new or empty folder; for gguf, a new file", required=True)
    parser.switch("--other-code", "take weights that were trained by other model code, as the unedited model's")
    args = parser.parse_args(argv)
    out = args.out
    if args.format != "gguf":
        folder, needed = out, [out] if out.is_file() else out.glob("[!.]*")
    elif out.suffix == ".gguf":
        folder, needed = out.parent, [out, out.with_suffix(".Modelfile")]
    else:
        parser.error("with --format gguf, --out is a file whose name ends in .gguf")
    for path in filter(Path.exists, needed):
        raise UserError(f"{path} is in the way, and an export replaces nothing; remove it, or choose another --out")

    jax.config.update("jax_platforms", "cpu")  # an accelerator may be busy training
    checkpoint = common.load_checkpoint(args.parent)
    # Each array moves into JAX's memory, so that the checks need no second copy. That also puts it in row order, and
    # safetensors would write a transposed array's memory as it lies.
    for name, weight in checkpoint.weights.items():
        checkpoint.weights[name] = asarray(jax.numpy.array(weight))
    _check_known(checkpoint)
    common.check_model(checkpoint, args.other_code)

    # The files are written in a hidden folder, and move up to `folder` once all of them are on disk.
    partial = folder / f".{out.name}.jaxchat-partial"
    work = partial / "files"
    with common.lock_folder(partial):
        try:
            rmtree(work, ignore_errors=True)  # left by an export that was killed
            work.mkdir()
            advice = _FORMATS[args.format](checkpoint, work, out)
            os.sync()
            for path in work.iterdir():
                path.rename(folder / path.name)
        except ModuleNotFoundError as error:
            raise UserError(f"this needs {error.name}; use ./run.sh export, or pip install '.[export]'") from None
        finally:
            rmtree(partial, ignore_errors=True)  # NFS keeps the lock's file while it is open
    common.log(f"wrote {out}\n{advice}")


if __name__ == "__main__":
    common.run_script(main)
