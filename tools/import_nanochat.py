"""Turn a model of any of nanochat's eras into a checkpoint.

python pretrain.py --import-nanochat downloads/nanochat-d32 --out runs/imported
"""

import argparse
import collections
import pickle
import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy import float32, ndarray

import common
from common import Config, UserError, log

# ---- How our model corresponds to nanochat's. export.py uses this part too.

# nanochat's names for Config's first fields.
SIZES = "n_layer n_embd n_head n_kv_head sequence_len vocab_size window_pattern".split()
_RENAMED = {
    r"^tables\.wte": "transformer.wte",
    r"^tables\.value_": "value_embeds.",
    r"^layers": "transformer.h",
    r"\.([qkv])$": r".attn.c_\1",
    r"\.fc$": ".mlp.c_fc",
    r"(attn|mlp)_proj": r"\1.c_proj",
    r"value_gate": "attn.ve_gate",
}


def their_name(name: str) -> str:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


def specs_of(config: Config) -> dict:
    return common.named(common.param_specs(config))


def check_unedited() -> None:
    if not common.load_tool("earlier_formats", "an import or export").is_unedited():
        raise UserError(f"the model in {common.__file__} was edited; only the unedited one can be imported or exported")


# ---- nanochat's files


def _unpickle(path: Any, stand_ins: dict, load_storage: Any = None) -> Any:
    """Read a pickle that can reach nothing but `stand_ins`, and so cannot run code."""

    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(load_storage)

        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" not in stand_ins:
                raise ValueError(f"it refers to {module}.{name}, which is refused since it could run code")
            return stand_ins[f"{module}.{name}"]

    with path.open("rb") as file:
        return Unpickler(file).load()


def _tensor(storage: ndarray, offset: int, shape: tuple, strides: tuple, *_: Any) -> ndarray:
    """Unlike as_strided, this checks that the tensor lies within its storage."""
    return ndarray(shape, float32, storage, 4 * offset, [4 * stride for stride in strides])


_TORCH = {
    "collections.OrderedDict": collections.OrderedDict,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch.FloatStorage": "float32",
    "torch.BFloat16Storage": "bfloat16",
    "torch.HalfStorage": "float16",
}


def read_pt(path: Path) -> dict:
    """A state dict saved by torch: a zip with a pickle, and a file for each tensor's storage."""
    [folder] = zipfile.Path(path).iterdir()

    def load_storage(reference: tuple) -> ndarray:
        _, dtype, key, *_ = reference
        return np.frombuffer((folder / f"data/{key}").read_bytes(), dtype).astype(float32)

    return _unpickle(folder / "data.pkl", _TORCH, load_storage)


def _read_pickled_tokenizer(path: Path) -> common.Tokenizer:
    saved = _unpickle(path, {"tiktoken.core.Encoding": argparse.Namespace})
    tokenizer = common.tokenizer_from_ranks(saved.mergeable_ranks, path, saved.pat_str)
    if saved.special_tokens != {tokenizer.decode([token]): token for token in tokenizer.special}:
        raise ValueError("its special tokens are not nanochat's")
    return tokenizer


# ---- Its eras


def _eras(context: int) -> dict:
    """How nanochat's model differed from today's Config, from each commit on."""
    plain = {"smear": False, "backout": False}
    early = plain | {"qk_gain": 1.0, "rotary_base": 10_000.0, "short_window": context // 2}
    gated = early | {"value_gate_channels": 32, "value_gate_scale": 2.0}
    return {
        "3a5e0bc": early | {"value_embeddings": False, "x0": False},
        "aa530cd": early | {"value_embeddings": False},
        "85b3e95": gated,
        "324e69c": gated | {"soft_cap": 20.0},
        "6ed7d1d": plain | {"qk_gain": 1.15, "short_window": common.round_up(context, 3 * 128) // 3},
        "a825e63": {},
    }


def _shapes(arrays: dict) -> dict:
    return {name: array.shape for name, array in arrays.items()}


def _identify(today: Config, weights: dict, era: str | None) -> Config:
    """The config of the era that has these arrays. Its meta file names no commit."""
    fitting = {}
    for name, changes in _eras(today.context).items():
        config = replace(today, **changes)
        if era in (None, name) and _shapes(specs_of(config)) == _shapes(weights):
            fitting[name] = config
    if not fitting:
        raise ValueError(
            f"it is no model of {f'the era {era}' if era else 'any era'} with the sizes in its meta file.\n"
            "Nor are those with a bigram table or value tables without gates, which nanochat tried only briefly."
        )
    if len(fitting) > 1:
        raise ValueError(
            "its arrays fit two eras, which compute otherwise.\n"
            "Give --era 85b3e95 if its code is from before 2 March 2026, or else --era 324e69c, as for nanochat-jax."
        )
    [name] = fitting
    log(f"taking it for nanochat's model from commit {name} on")
    return fitting[name]


def _our_weights(today: Config, arrays: dict) -> dict:
    """Early models lack the residual scales and the vocabulary's padding. These values leave the logits as they are."""
    ours = {their_name(name): name for name in specs_of(today)}
    weights = {"resid_lambdas": np.ones(today.depth, float32)}
    for name, array in arrays.items():
        name = re.sub(r"^_orig_mod\.|\.weight$", "", name)
        weights[ours.get(name, name)] = np.asarray(array, float32)
    for name in "tables.wte", "lm_head":
        weights[name] = np.pad(weights[name], ((0, -len(weights[name]) % 64), (0, 0)))
    return weights


def main(argv: common.Words) -> None:
    parser = common.Parser(__doc__)
    flag = parser.flag
    flag("--import-nanochat", Path, None, "a model_N.pt or .npz, or a folder that holds it", required=True)
    flag("--out", Path, None, "a new folder", required=True)
    parser.switch("--overwrite", "replace an earlier import")
    flag("--tokenizer", Path, None, "a .tiktoken or .pkl file (default: tokenizer.pkl beside the model)")
    flag("--era", str, None, "nanochat's commit (default: told from the arrays)", choices=_eras(0))
    args = parser.parse_args(argv)
    common.start_jax()
    check_unedited()

    given = model = args.import_nanochat
    if given.is_dir():  # take its newest model, as the Hub or nanochat's own cache lays them out
        found = [path for path in given.rglob("model_*") if re.fullmatch(r"model_\d+\.(pt|npz)", path.name)]
        folders = {str(path.parent) for path in found}
        if len(folders) != 1:
            raise UserError(
                f"{given} holds models in {' and '.join(sorted(folders)) or 'no folder'}; name one model_N.pt"
            )
        model = max(found, key=lambda path: int(path.stem[6:]))
    found = list(given.rglob("tokenizer.pkl"))
    path = args.tokenizer or (found[0] if len(found) == 1 else model.with_name("tokenizer.pkl"))
    if not path.exists():
        raise UserError(f"{path} does not exist; give the model's tokenizer.pkl or .tiktoken file as --tokenizer")
    try:  # `path` is always the file that an error would be about
        tokenizer = _read_pickled_tokenizer(path) if path.suffix.lower() == ".pkl" else common.load_tokenizer(path)
        path = model
        arrays = dict(np.load(path)) if path.suffix.lower() == ".npz" else read_pt(path)
        path = model.with_name(model.stem.replace("model_", "meta_", 1) + ".json")
        meta = common.read_json(path)
        sizes = meta["model_config"]
        sizes["window_pattern"] = sizes.get("window_pattern", "L").upper()
        today = Config(*map(sizes.pop, SIZES))
        path = model
        weights = _our_weights(today, arrays)
        config = _identify(today, weights, args.era)
    except Exception as error:  # a damaged file raises many kinds
        raise UserError(f"cannot import {path}: {'it lacks ' if isinstance(error, KeyError) else ''}{error}") from None
    if tokenizer.vocab_size != config.vocab_size:
        raise UserError(f"the model has {config.vocab_size} tokens, but its tokenizer has {tokenizer.vocab_size}")

    base = common.Base(meta.get("total_batch_size") or 256 * config.context, common.Rates(), "crop")
    save_import(args, common.Checkpoint(config, tokenizer, base, weights, {}, {"source": str(model)}))


def save_import(args: argparse.Namespace, checkpoint: common.Checkpoint) -> None:
    run = checkpoint.run | {"stage": "import", "step": 0, "steps": 0, "recipe": {"the stage": "import"}}
    with common.lock_folder(args.out):
        for path in args.out.glob("[!.]*"):
            if path.name != "step_000000" or not args.overwrite:
                raise UserError(f"{path} is in the way; import into a new folder (--overwrite replaces an import)")
        common.save_checkpoint(args.out / "step_000000", checkpoint._replace(run=run))
    log(f"imported {common.count_params(checkpoint.config):,} parameters from {run['source']} into {args.out}")
