"""Turn a model of any of nanochat's eras into a checkpoint. `pretrain.py --import-nanochat` loads this file."""

import argparse
import collections
import math
import pickle
import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

import common
from common import Config, UserError, log

_Arrays = dict[str, np.ndarray]

# How nanochat's model differed from today's Config, from each commit on. The short window is a share of the context.
_EARLY = {"smear": False, "backout": False, "qk_gain": 1.0, "rotary_base": 10_000.0, "short_window": 1 / 2}
_ERAS: dict[str, dict[str, Any]] = {
    "3a5e0bc": _EARLY | {"value_embeddings": False, "x0": False},
    "aa530cd": _EARLY | {"value_embeddings": False},
    "85b3e95": _EARLY | {"value_gate_channels": 32, "value_gate_scale": 2.0},
    "324e69c": _EARLY | {"value_gate_channels": 32, "value_gate_scale": 2.0, "soft_cap": 20.0},
    "6ed7d1d": {"smear": False, "backout": False, "qk_gain": 1.15, "short_window": 1 / 3},
    "a825e63": {},
}
_TRIALS = {"bigram": "a bigram table", "v0_lambdas": "value tables without gates"}  # each lasted a day or two
_RENAMED = (
    (r"^_orig_mod\.|\.weight$", ""),
    (r"^transformer\.wte", "tables.wte"),
    (r"^value_embeds\.", "tables.value_"),
    (r"^transformer\.h\.", "layers."),
    (r"(attn|mlp)\.c_proj", r"\1_proj"),
    (r"(attn|mlp)\.c_", ""),
    (r"attn\.ve_gate", "value_gate"),
)


def _from_nanochat(arrays: _Arrays) -> _Arrays:
    def rename(name: str) -> str:
        for pattern, replacement in _RENAMED:
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): np.asarray(array, np.float32) for name, array in arrays.items()}


def _unpickle(file: IO[bytes], stand_ins: dict[str, Any], load_storage: Any = None) -> Any:
    """Read a pickle that can reach nothing but `stand_ins`, and so cannot run code."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" not in stand_ins:
                raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is refused since it could run code")
            return stand_ins[f"{module}.{name}"]

        def persistent_load(self, reference: Any) -> Any:
            return load_storage(*reference)

    return Unpickler(file).load()


def _read_pt(path: Path) -> _Arrays:
    """A state dict saved by torch: a zip with a pickle, and a file for each tensor's storage."""

    def tensor(storage: np.ndarray, offset: int, shape: Any, strides: Any, *_: Any) -> np.ndarray:
        steps = [stride * storage.itemsize for stride in strides]
        # Unlike as_strided, this checks that the tensor lies within its storage.
        return np.ndarray(shape, storage.dtype, storage.view(np.uint8), offset * storage.itemsize, steps)

    stand_ins = {"collections.OrderedDict": collections.OrderedDict, "torch._utils._rebuild_tensor_v2": tensor}
    stand_ins |= {"torch.FloatStorage": "float32", "torch.BFloat16Storage": "bfloat16", "torch.HalfStorage": "float16"}
    with zipfile.ZipFile(path) as archive:
        top = archive.namelist()[0].split("/")[0]

        def load_storage(_: str, dtype: str, key: str, *__: Any) -> np.ndarray:
            return np.frombuffer(archive.read(f"{top}/data/{key}"), jnp.dtype(dtype))

        with archive.open(f"{top}/data.pkl") as file:
            return _unpickle(file, stand_ins, load_storage)


def _read_pickled_tokenizer(path: Path) -> common.Tokenizer:
    with path.open("rb") as file:
        saved = vars(_unpickle(file, {"tiktoken.core.Encoding": type("Fields", (), {})}))
    tokenizer = common.tokenizer_from_ranks(saved["mergeable_ranks"], path, saved["pat_str"])
    special = {f"<|{name}|>": token for name, token in tokenizer.special._asdict().items()}
    if saved["special_tokens"] != special:
        raise ValueError("its special tokens are not nanochat's")
    return tokenizer


def _era_config(shape: Config, era: str) -> Config:
    changes = dict(_ERAS[era])
    if share := changes.get("short_window"):
        tokens = share * shape.context
        changes["short_window"] = common.round_up(math.ceil(tokens), 128) if era == "6ed7d1d" else int(tokens)
    return replace(shape, **changes)


def _identify(shape: Config, weights: _Arrays, era: str | None) -> Config:
    """The config of the era that has these arrays. Its meta file names no commit."""
    for mark, part in _TRIALS.items():
        if any(mark in name for name in weights):
            raise ValueError(f"it has {part}, which nanochat tried briefly in January 2026 and jaxchat lacks")
    fitting, problem = [], None
    for name in [era] if era else _ERAS:
        try:
            common.check_weights(_era_config(shape, name), weights)
            fitting.append(name)
        except (ValueError, UserError) as error:
            problem = f"it is no model of {f'the era {era}' if era else 'any era; taken for the latest'}: {error}"
    if not fitting:
        raise ValueError(problem)
    log(f"taking it for nanochat's model from commit {fitting[0]} on")
    for other in fitting[1:]:
        log(f"note: models from {other} (2 March 2026) on look alike but compute otherwise; --era {other} takes that")
    return _era_config(shape, fitting[0])


def _fill_in(weights: _Arrays, shape: Config) -> None:
    """Early models lack the vocabulary's padding and the residual scales. These values leave the logits as they are."""
    for name in ("tables.wte", "lm_head"):
        if len(weights[name]) == shape.vocab_size and shape.vocab_size % 64:
            weights[name] = np.pad(weights[name], ((0, -shape.vocab_size % 64), (0, 0)))
    if "x0_lambdas" not in weights:
        weights.setdefault("resid_lambdas", np.ones(shape.depth, np.float32))


def _locate_import(given: Path) -> tuple[Path, Path]:
    """A folder's newest model, and its tokenizer, as the Hub or nanochat's own cache lays them out."""
    if not given.is_dir():
        return given, given.with_name("tokenizer.pkl")
    found = [path for path in given.rglob("model_*") if re.fullmatch(r"model_\d+\.(pt|npz)", path.name)]
    if len(folders := sorted({str(path.parent) for path in found})) != 1:
        several = f"models in {' and '.join(folders)}; name one"
        raise UserError(f"{given} holds {several if folders else 'no model_N.pt'}")
    tokenizers = sorted(given.rglob("tokenizer.pkl"))
    newest = max(found, key=lambda path: (int(path.stem[6:]), path.suffix))
    return newest, tokenizers[0] if len(tokenizers) == 1 else newest.with_name("tokenizer.pkl")


def run(args: argparse.Namespace) -> None:
    model, beside = _locate_import(args.import_nanochat)
    meta_path = model.with_name(model.stem.replace("model_", "meta_", 1) + ".json")
    path = args.tokenizer = args.tokenizer or beside
    if not path.exists():
        raise UserError(f"{path} does not exist; give the model's tokenizer.pkl or .tiktoken file as --tokenizer")
    try:  # `path` is always the file that an error would be about
        tokenizer = _read_pickled_tokenizer(path) if path.suffix.lower() == ".pkl" else common.load_tokenizer(path)
        path = model
        weights = _from_nanochat(dict(np.load(path)) if path.suffix.lower() == ".npz" else _read_pt(path))
        path = meta_path
        meta = common.read_json(path)
        sizes = {"window_pattern": "L"} | meta["model_config"]
        names = ("n_layer", "n_embd", "n_head", "n_kv_head", "sequence_len", "vocab_size", "window_pattern")
        shape = Config(*(sizes[name] for name in names))
        path = model
        _fill_in(weights, shape)
        config = _identify(shape, weights, args.era)
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        EOFError,
        pickle.PickleError,
        zipfile.BadZipFile,
    ) as error:
        raise UserError(f"cannot import {path}: {'it lacks ' if isinstance(error, KeyError) else ''}{error}") from None
    if tokenizer.vocab_size != config.vocab_size:
        raise UserError(f"{args.tokenizer} has {tokenizer.vocab_size} tokens, but the model has {config.vocab_size}")
    base = common.Base(meta.get("total_batch_size") or 256 * config.context, common.Rates(), "crop")
    run = {"stage": "import", "step": 0, "steps": 0, "recipe": {"the stage": "import"}, "code": ""}
    with common.lock_folder(args.out):
        others = sorted({path.name for path in args.out.iterdir()} - {".lock", *["step_000000"] * args.overwrite})
        if others:
            raise UserError(
                f"{args.out} already holds {others[0]}; import into a new folder (--overwrite replaces an import)"
            )
        common.save_checkpoint(args.out / "step_000000", common.Checkpoint(config, tokenizer, base, weights, {}, run))
    log(f"imported {common.count_params(config):,} parameters from {model} into {args.out}")
