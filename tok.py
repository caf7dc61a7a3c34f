"""Train a BPE tokenizer on some text, then encode the text once into token files.

python tok.py --data demo --vocab-size 4096 --out runs/demo/tokens
python tok.py --data climbmix:170 --no-keep-marks --out runs/speedrun/tokens
python tok.py --data my_books/ notes.jsonl:x3 --out runs/mine/tokens
"""

import gc
import heapq
import random
import re
import time
import zlib
from argparse import BooleanOptionalAction, Namespace
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, groupby, islice, pairwise
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import regex

import common
from common import Tokenizer, UserError, log

_HEAD_CHARS = 10_000  # of each document count towards the merges, so that no one document sways them
_ENOUGH_CHARS = 100_000_000  # if the heads come to less, the tails count too
_MAX_WORD_BYTES = 40_000_000  # in the distinct words that merges are learnt from, as memory grows with them
_SHARD_CHARS = 250_000_000  # in a token file; an interrupted run loses at most one
_TASK_CHARS = 500_000  # that a core takes at a time
_VAL_SHARE, _MAX_VAL_CHARS = 0.02, 100_000_000
# nanochat's pattern ends a word at each combining mark, such as a vowel sign in Hindi or Tamil. This one does not.
MARKS_PATTERN = common.SPLIT_PATTERN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\p{L}\p{N}]", r"\p{L}\p{M}\p{N}]")

Reader = Callable[[], Iterator[str]]  # starts a pass over some documents


class _Part(NamedTuple):
    """One source, as files."""

    source: common.Source
    files: list[Path]
    fingerprint: str


@common.stage
def main(argv: Sequence[str]) -> None:
    args = parse_args(argv)
    tokenizer = args.tokenizer and common.load_tokenizer(args.tokenizer)
    if tokenizer and args.portable and tokenizer.pattern != args.pattern:
        raise UserError(f"{args.tokenizer} is not portable; leave out --tokenizer to learn one that is")
    earlier = _earlier_work(args)
    val = [_locate(text, args, []) for text in args.val_data]
    train = [_locate(text, args, val) for text in args.data]
    recipe = {
        "--data": [part.fingerprint for part in train],
        "--val-data": [part.fingerprint for part in val],
        "--text-column": args.text_column,
        "--separator": args.separator,
        "--tokenizer": tokenizer and tokenizer.fingerprint,
        "--vocab-size": args.vocab_size,
        "--max-chars": args.max_chars,
        "--portable": args.portable,
        "--no-keep-marks": args.keep_marks is False,
    }
    work = {"recipe": recipe, "code": common.code_fingerprint()}
    manifest: dict = {}
    if earlier and common.is_same_work(args.out, "tok", earlier, work, args.overwrite):
        tokenizer, manifest = common.load_tokenizer(args.out), earlier
        work["recipe"] = earlier["recipe"]
        # This needs no lock and no write access, so that all the hosts of a run can pass through at once.
        if _is_finished(args.out, manifest):
            return log(f"tok: {args.out} is finished; nothing to do")

    with common.lock_folder(args.out):
        for text in args.val_data + args.data:
            _files(common.parse_source(text), args, download=True)
        started = time.monotonic() - manifest.get("seconds", 0)
        read_train, val_texts = _hold_out(args, train, val)
        # Work is replaced only by text that reads to its end. Otherwise a long corpus is not read just for that.
        if not sum(map(len, islice(read_train(), None if earlier else 1))):
            raise UserError("--data holds no text that is not also held out for validation")
        if not tokenizer:
            log(f"learning up to {args.vocab_size:,} tokens")
            words = count_words(_training_text(read_train, args.max_chars), args.pattern)
            tokenizer = Tokenizer(learn_merges(words, args.vocab_size - len(common.Special._fields)), args.pattern)
        # Other code may read other documents, so of its work only the tokenizer is kept.
        if manifest.get("code") != work["code"]:
            manifest = work | _start_folder(args.out, tokenizer)

        # Write the shards that are missing. The manifest is progress.json until all are there.
        progress, dtype = args.out / "progress.json", manifest["dtype"]
        for split, documents in ("train", read_train()), ("val", val_texts):
            missing = _missing(args.out / split, documents, manifest[split], dtype)
            for index, pieces in groupby(_on_all_cores(partial(_encode, tokenizer, dtype), missing), itemgetter(0)):
                manifest[split][index : index + 1] = [_write_shard(args.out / f"{split}_{index:05d}", pieces)]
                manifest["seconds"] = time.monotonic() - started
                common.write_json(progress, manifest)
        shards = manifest["train"] + manifest["val"]
        ratio = sum(shard["bytes"] for shard in shards) / sum(shard["tokens"] - shard["documents"] for shard in shards)
        common.write_json(progress, manifest | {"bytes_per_token": ratio})
        progress.replace(args.out / "tokens.json")
    log(f"tok: {ratio:.2f} bytes per token with {tokenizer.vocab_size:,} tokens; the files are in {args.out}")


# ---- Documents


def _read(args: Namespace, parts: list[_Part]) -> Iterator[str]:
    for source, files, _ in parts:
        yield from islice((text for file in files for text in _documents(args, file)), source.limit)


def _documents(args: Namespace, file: Path) -> Iterator[str]:
    if common.has_tool("convert") or args.separator:
        with common.feeder("convert", "--separator") as convert:
            yield from convert.documents(file, args.text_column, args.separator)
        return
    try:
        records = common.read_jsonl(file) if file.suffix == ".jsonl" else [(file, file.read_text("utf-8-sig"))]
        for where, record in records:
            text = record.get(args.text_column) if isinstance(record, dict) else record
            if not isinstance(text, str):
                raise UserError(f"{where}: no text under {args.text_column!r}; name its field with --text-column")
            text.encode()  # JSON can hold half of a character
            yield from (piece.strip("\r\n") for piece in text.split("<|endoftext|>") if piece.strip())
    except UnicodeError:
        raise UserError(f"{file} is not UTF-8 text; save the file as UTF-8") from None


def _passages(text: str, size: int) -> list[str]:
    """Cut text into pieces of up to about `size` characters. A longer line is cut the same way wherever it stands."""
    most = f"{{1,{size}}}"
    # The rest of a line that was cut, the rest of the text, whole lines, whole words, or else whatever fits.
    return re.findall(rf"(?s)(?<=[^\n])[^\n]{most}\n|.{most}\Z|.{most}(?<=\n)|.{most}(?= )|.{most}", text)


def _groups(texts: Iterable[str], chars: int) -> Iterator[Iterator[str]]:
    """Runs of texts, each starting within the same multiple of `chars` characters."""
    seen = 0

    def group_of(text: str) -> int:
        nonlocal seen
        seen += len(text)
        return (seen - len(text)) // chars

    return (group for _, group in groupby(texts, group_of))


def _on_all_cores(function: Callable, items: Iterable) -> Iterator:
    """`map`, in order. Threads would spend much of their time waiting for the GIL."""
    each = common.load_tool("chips").in_processes if common.has_tool("chips") else common.parallel_map
    return each(function, items)


# ---- Holding out

# From the start of each line, the fewest whole lines that hold twelve words. Shorter stretches recur by chance.
# The group is optional so that a long run with no words is scanned only once.
_STRETCH = re.compile(r"\n\W*+(?=((?:\w++\W++){11}\w.*)?)")


def _hold_out(args: Namespace, train: list[_Part], given: list[_Part]) -> tuple[Reader, list[str]]:
    """The training and the validation text. The latter is cut out of the former wherever it occurs."""
    unsplit = _read(Namespace(text_column=args.text_column, separator=None), train)
    if args.separator not in (None, "<|endoftext|>") and not any(args.separator in text for text in unsplit):
        raise UserError(f"--separator {args.separator!r} is nowhere in the text; it is taken as typed, with no escapes")
    val, size = list(_read(args, given)), 2**30
    if not given:  # take an evenly spread share, for which a long document gives only a passage
        total = 1 + sum(map(len, _read(args, train)))
        size, share, owed = max(200, total // 200), min(_VAL_SHARE, _MAX_VAL_CHARS / total), 0.0
        for document in _read(args, train):
            for passage in _passages(document, size):
                if owed >= 0:
                    val.append(passage)
                    owed -= len(passage)
                owed += share * len(passage)
    if not val:
        raise UserError(f"{' '.join(args.val_data or args.data)} holds no text")
    held = {_key(stretch) for text in val for stretch in [text, *_STRETCH.findall("\n" + text)] if stretch}

    def unheld(documents: list[str]) -> list[str]:
        kept: list[str] = []
        for document in documents:
            for is_held, passages in groupby(_passages(document, size), lambda text: _key(text) in held):
                if not is_held:
                    kept += filter(str.strip, _between_stretches("".join(passages), held))
        return kept

    def read_train() -> Iterator[str]:
        documents = _read(args, [part for part in train for _ in range(part.source.repeat)])
        return chain.from_iterable(_on_all_cores(unheld, map(list, _groups(documents, _TASK_CHARS))))

    return read_train, val


def _key(text: str) -> int:
    return hash(text.encode().translate(None, b" \t\r\n"))  # however it is wrapped


def _between_stretches(text: str, held: set[int]) -> Iterator[str]:
    at = 0
    for found in _STRETCH.finditer("\n" + text):
        if found[1] and _key(found[1]) in held:
            yield text[at : found.start()]
            at = found.end(1)
    yield text[at:]


# ---- Byte-pair encoding


def _training_text(read: Reader, max_chars: int) -> Iterator[str]:
    """The heads of the documents, and then, from a corpus that would otherwise give too little, their tails."""
    heads = (text[:_HEAD_CHARS] for text in read())
    tails = (passage for text in read() for passage in _passages(text[_HEAD_CHARS:], _HEAD_CHARS))
    total = 0
    for texts, limit in (heads, max_chars), (tails, min(max_chars, _ENOUGH_CHARS)):
        while total < limit and (text := next(texts, "")):
            yield text
            total += len(text)


_START = " \ud800"  # stands before each text, as no text holds half of a character


def count_words(texts: Iterable[str], pattern: str) -> Counter[str]:
    """How often the split pattern gives each word.

    Patterns are slow, but most start a new word wherever `_count_pieces` cuts. If this one is seen to, it runs just
    once on each distinct piece.
    """
    split = regex.compile(pattern)

    def slowly(texts: list[str]) -> dict:
        return Counter(word[0] for text in texts for word in split.finditer(text))

    def quickly(texts: list[str]) -> dict:
        pieces: Counter[str] = Counter()
        for found in _on_all_cores(_count_pieces, map(list, _groups(texts, 4 * _TASK_CHARS))):
            pieces.update(found)
        counts: dict = defaultdict(int)
        for piece, count in pieces.items():
            for word in split.findall(f" {piece}".removeprefix(_START)):
                counts[word] += count
        return counts

    words: Counter[str] = Counter()
    for group in map(list, _groups(texts, 100_000_000)):
        sample = [text[:1000] for text in group[:100]]
        words.update(quickly(group) if quickly(sample) == slowly(sample) else slowly(group))
        # In Chinese a word is a whole clause, so few repeat. Keep a sample of the rarest, which count for the rest.
        rng, least = random.Random(0), 1
        while len(" ".join(words).encode()) > _MAX_WORD_BYTES:
            least *= 2
            words = Counter({word: max(count, least) for word, count in words.items() if rng.random() < count / least})
    return words


def _count_pieces(texts: list[str]) -> Counter[str]:
    """Cut texts at each space that a visible character follows, and count the distinct pieces, less that space."""
    return Counter(re.split(r" (?=\S)", _START.join(["", *texts]))[1:])


def learn_merges(words: Counter[str], size: int) -> list[bytes]:
    """Up to `size` tokens: the bytes, then again and again the most frequent pair, the lowest ranks winning a tie."""
    # Most pairs are too rare ever to be merged, and would take most of the memory. If the guess was high, guess again.
    least = sum(len(word.encode()) * count for word, count in words.items()) // (400 * size)
    gc.disable()  # it would scan millions of lists that hold only numbers, again and again
    try:
        while len(pieces := _merge(words, size, least)) < size and least:
            least //= 8
    finally:
        gc.enable()
    return pieces


def _merge(words: Counter[str], size: int, least: int) -> list[bytes]:
    """`learn_merges`, as far as the pairs occur more than `least` times.

    All distinct words lie in one list, with a slot for each byte and -1 between words. A token's first and last slots
    hold its rank, so both neighbours are one step away, and a merge touches only the places where its pair occurs.
    """
    slots, weights = [-1], [0]
    for word, count in sorted(words.items()):  # so that the places of a pair lie close together
        slots += (*word.encode(), -1)
        weights += [count] * (len(slots) - len(weights))
    pieces, weight_at = [bytes([byte]) for byte in range(256)], weights.__getitem__
    heap: list[tuple] = []  # of (-count, pair, places)

    def enqueue(found: dict) -> None:
        for pair, places in found.items():
            if (count := sum(map(weight_at, places))) > least and -1 not in pair:
                heapq.heappush(heap, (-count, pair, array("i", places)))  # a tenth the size of a list

    born: defaultdict = defaultdict(lambda: array("i"))
    for at, pair in enumerate(pairwise(slots)):
        born[pair].append(at)
    enqueue(born)
    while heap and len(pieces) < size:
        _, (left, right), queued = heapq.heappop(heap)
        left_size = len(pieces[left])
        places = [at for at in queued if slots[at] == left and slots[at + left_size] == right]
        if len(places) < len(queued):  # counts only fall, so they are corrected when they surface
            enqueue({(left, right): places})
            continue
        new, new_size, born = len(pieces), left_size + len(pieces[right]), defaultdict(list)
        pieces.append(pieces[left] + pieces[right])
        for at in places:
            if slots[at] == left:  # unless the place before took it, as in aaa
                before, after = slots[at - 1], slots[at + new_size]
                slots[at] = slots[at + left_size] = slots[at + new_size - 1] = new
                if before >= 0:
                    born[before, new].append(at - len(pieces[before]))
                if after >= 0:
                    born[new, after].append(at)
        enqueue(born)
    return pieces


# ---- Token files


def _start_folder(folder: Path, tokenizer: Tokenizer) -> dict:
    """Clear out any earlier work, and write the tokenizer. Returns what the manifest of such a folder says."""
    for path in folder.iterdir():
        if re.fullmatch(r"(tokens|progress)\.json|(train|val)_\d{5}\.(tokens|lengths)", path.name):
            path.unlink()
    with common.write_atomically(folder / "tokenizer.tiktoken") as file:
        file.write(tokenizer.serialize())
    return {
        "format": 1,  # which common.read_manifest checks
        "tokenizer": tokenizer.fingerprint,
        "vocab_size": tokenizer.vocab_size,
        "dtype": "<u2" if tokenizer.vocab_size <= 2**16 else "<u4",
        "train": [],
        "val": [],
    }


def _missing(prefix: Path, documents: Iterable[str], shards: list, dtype: str) -> Iterator[tuple[int, list[str]]]:
    """The documents of the shards that are not there, a few at a time, with their shard's index."""
    for index, texts in enumerate(_groups(documents, _SHARD_CHARS)):
        with suppress(UserError, IndexError):
            common.read_shard(f"{prefix}_{index:05d}", shards[index], dtype)
            continue
        yield from ((index, list(group)) for group in _groups(texts, _TASK_CHARS))


def _encode(tokenizer: Tokenizer, dtype: str, task: tuple[int, list[str]]) -> tuple:
    """The shard's index, the tokens, in which each document starts with BOS, the lengths, and the text's bytes."""
    index, texts = task
    documents = [np.append(tokenizer.special.bos, tokenizer.encode_to_array(text)) for text in texts]
    return index, np.concatenate(documents).astype(dtype), list(map(len, documents)), len("".join(texts).encode())


def _write_shard(stem: Path, pieces: Iterable[tuple]) -> dict:
    """Write STEM.tokens and STEM.lengths, from what `_encode` gave."""
    lengths, size, crc = array("I"), 0, 0
    with common.write_atomically(stem.with_suffix(".tokens")) as file:
        for _, tokens, own_lengths, own_size in pieces:
            file.write(tokens.data)
            lengths.extend(own_lengths)
            size += own_size
            crc = zlib.crc32(tokens.data, crc)
    with common.write_atomically(stem.with_suffix(".lengths")) as file:
        file.write(np.array(lengths, "<u4").data)
    log(f"{stem.name}: {len(lengths):,} documents, {sum(lengths):,} tokens")
    return {"name": stem.name, "tokens": sum(lengths), "documents": len(lengths), "bytes": size, "crc32": crc}


# ---- Which files, and what --out already holds


def _earlier_work(args: Namespace) -> dict:
    """The manifest that a finished or interrupted run left in --out. Under --overwrite, a damaged one is as none."""
    if common.is_checkpoint(args.out):
        raise UserError(f"{args.out} holds a checkpoint, which must keep its tokenizer; choose another --out")
    path = args.out / "tokens.json"
    if not path.exists() and not (path := args.out / "progress.json").exists():
        return {}
    try:
        manifest = common.read_manifest(path)
        if common.load_tokenizer(args.out).fingerprint != manifest["tokenizer"]:
            raise UserError(f"{args.out} has not the tokenizer that made its token files; --overwrite makes them again")
    except (UserError, OSError):
        if args.overwrite:
            return {}
        raise
    # Earlier releases recorded less. Their folders keep their own way with marks, unless one is asked for.
    recipe = manifest["recipe"] = {"--portable": False, "--separator": None} | manifest["recipe"]
    if args.keep_marks is not None:
        recipe.setdefault("--no-keep-marks", not recipe.get("--keep-marks"))
    return manifest


def _is_finished(folder: Path, manifest: dict) -> bool:
    """Whether all the files are there. Pretraining checks what they hold."""
    names = [shard["name"] + end for shard in manifest["train"] + manifest["val"] for end in (".tokens", ".lengths")]
    return all((folder / name).exists() for name in ["tokens.json", *names])


def _files(source: common.Source, args: Namespace, download: bool) -> list[Path]:
    if source.name not in ("demo", "climbmix"):
        return common.source_files(source, args.text_column, args.extensions)
    with common.feeder("tasks", source.name) as tasks:
        return tasks.text_files(source.name, source.split, source.limit, download)


def _locate(text: str, args: Namespace, val: list[_Part]) -> _Part:
    source = common.parse_source(text)
    files = _files(source, args, download=False)
    if source.name == "climbmix":  # its N counts shards, which never change and so need not be read
        shards = f"{int(files[0].stem[-5:])}-{int(files[-1].stem[-5:])}"
        return _Part(source._replace(limit=None), files, f"climbmix-{shards}:all:x{source.repeat}")
    left_out = {file.resolve() for part in val for file in part.files}  # a training folder may hold a validation file
    files = [file for file in files if file.resolve() not in left_out]
    return _Part(source, files, f"{common.fingerprint_files(files)}:{source.limit or 'all'}:x{source.repeat}")


def parse_args(argv: Sequence[str]) -> Namespace:
    parser = common.Parser(__doc__)
    flag = parser.flag
    sources = "files, folders, demo or climbmix, as NAME[:FIRST_N][:xREPEATS]; for climbmix N counts shards (default 8)"
    flag("--data", str, None, sources, nargs="+", required=True)
    flag("--val-data", str, [], "text to validate on; without it, 2%% is held out", nargs="+")
    flag("--out", Path, None, "the tokens folder to write, or to resume in", required=True)
    flag("--vocab-size", common.at_least(265), 32768, "tokens, with the 256 bytes and 9 special ones")
    flag("--tokenizer", Path, None, "a .tiktoken file to use instead of training one")
    flag("--max-chars", common.at_least(1), 2_000_000_000, "the most text to learn merges from")
    flag("--text-column", str.lower, "text", "the field that holds the text in JSON, CSV and Parquet")
    flag("--extensions", str.lower, [], "read only a folder's files that end so, as in .py .c; any is text", nargs="+")
    flag("--separator", str, None, "a document ends at this text, which is dropped, as it does at <|endoftext|>")
    parser.add_argument("--keep-marks", action=BooleanOptionalAction, help="in their words (default), unlike nanochat")
    parser.switch("--portable", "split numbers into single digits and words at marks, as llama.cpp needs")
    parser.switch("--overwrite", "replace what --out holds, if it was made with other flags, text or code")
    args = parser.parse_args(argv)
    pattern = common.SPLIT_PATTERN if args.keep_marks is False else MARKS_PATTERN
    args.pattern = common.PORTABLE_PATTERN if args.portable else pattern
    if not args.val_data and all(common.parse_source(text).name == "climbmix" for text in args.data):
        args.val_data = ["climbmix:validation"]
    return args


if __name__ == "__main__":
    common.run_script(main)
