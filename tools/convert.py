"""Read users' files. Every format, folder rule, encoding, limit and field name is here, and only plain values leave.

    find_files      a file or a folder -> its data files
    documents       a file -> texts
    conversations   files -> {"messages": [...]}, perhaps with "answer" and "letters"

A mistake in a file raises ValueError. To see what is made of one: ./run.sh convert FILE --out OUT.jsonl
"""

import ast
import csv
import functools
import gzip
import io
import itertools
import json
import os
import re
import string
import sys
import warnings
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

_Item = dict[str, Any]  # a record, a turn or a part
_Records = Iterator[tuple[str, Any]]  # each with its place; a broken one is its ValueError

_FORMATS = ".txt .md .jsonl .ndjson .json .csv .tsv .parquet .arrow".split()
_PROSE = (".txt", ".md")
_END_OF_TEXT = "<|endoftext|>"
_PIECE = 1 << 20  # characters after which a text file's document ends, so that memory stays bounded
_MAX_LINE = 1 << 27  # characters in a line or a CSV field
_MAX_JSON = 1 << 30  # characters in a .json file, which is read whole
_MAX_NESTING = 64


@functools.cache
def _notice(message: str) -> None:
    print(message, file=sys.stderr)


# ---- Folders

_SPLIT = re.compile(r"(?<![^-_.])(auxiliary_train|train|test|dev|e?val(?:id|idation)?)(?:ing)?(?![a-z ])")


def find_files(
    path: Path, split: str | None = None, text_column: str = "", extensions: Sequence[str] = ()
) -> list[Path]:
    """The data files of a file or a folder, each once. Without `text_column`, those that may hold conversations."""
    endings = tuple("." + name.lstrip("*.") for name in ",".join(extensions).split(",") if name)
    found = _of_split(path, list(_walk(path, set())), split)
    if endings and (path.is_dir() or not _format(path)):
        files = [file for file in found if file.name.lower().endswith(endings)]
    else:
        files = _choose(path, found, text_column)
    if not files:
        cure = ". --extensions names others, as in --extensions .py" * bool(text_column)
        raise ValueError(f"found nothing to read in {path}: the formats are {' '.join(_FORMATS)}, or .gz or .zst{cure}")
    if missing := [file for file in files if not file.exists()]:
        raise ValueError(f"{missing[0]} is missing")
    if others := set(found) - set(files):
        _notice(f"{path}: left out {len(others)} file(s) of notes, settings or other formats, such as {min(others)}")
    return sorted({file.resolve(): file for file in reversed(files)}.values())


def _format(file: Path) -> str:
    """Empty if it is none that we know."""
    suffix = Path(re.sub(r"\.(gz|zstd?)$", "", file.name.lower())).suffix
    return suffix if suffix in _FORMATS else ""


def _walk(path: Path, seen: set[str]) -> Iterator[Path]:
    """Links are followed, but never into a folder met before."""
    if not path.is_dir():
        yield path
    elif (real := os.path.realpath(path)) not in seen:
        seen.add(real)
        own = _saved_rows(path)
        for entry in own or sorted(path.iterdir()):
            if not entry.name.startswith(".") and entry.name != "dataset_dict.json":
                yield from _walk(entry, seen)


def _saved_rows(folder: Path) -> list[Path]:
    """If `datasets.save_to_disk` wrote this folder, the files that it lists. The others are its notes and its cache."""
    listing = folder / "state.json"
    if not (listing.exists() and (folder / "dataset_info.json").exists()):
        return []
    try:
        return [folder / entry["filename"] for entry in json.loads(listing.read_bytes())["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{listing} is not as datasets.save_to_disk writes it: it must list _data_files") from None


def _of_split(path: Path, files: list[Path], split: str | None) -> list[Path]:
    """The files of a split. By default, all but those that stand beside a training split as another."""
    named = {file: dict(_split_names(file, path)) for file in files}
    beside_training = {place for names in named.values() for place, name in names.items() if "train" in name}
    splits = {}
    for file, names in named.items():
        for place, name in names.items():
            if place in beside_training or (split and file not in splits):
                splits[file] = name
    if split:
        kept = [file for file in splits if splits[file] == split]
    else:
        kept = [file for file in files if "train" in splits.get(file, "train")]
    if split and not kept:
        raise ValueError(
            f"{path} has no split called {split}; it has {', '.join(sorted({*splits.values()})) or 'none'}"
        )
    if others := {splits[file] for file in splits.keys() - kept}:
        _notice(f"{path}: reading the split {split or 'train'}, and not {', '.join(sorted(others))}")
    return kept


def _split_names(file: Path, top: Path) -> Iterator[tuple[Any, str]]:
    """Each split that a file's name or its folders name, with a place that the other splits of its set share."""
    kind = _format(file)
    if kind in ("", ".md"):  # train.py and test.py are no data set, and nor are two pages of a manual
        return
    for entry in (file, *file.parents)[: len(file.parts) - len(top.parts)]:
        if entry.with_name("dataset_dict.json").exists():
            yield entry.parent, entry.name
        elif found := _SPLIT.search(name := entry.name.lower()):
            # Prose may just have the word in its title, so there the rest of the name must match too.
            after = re.sub(r"[\W\d_]|-of-|\.txt.*", "", name[found.end() :]) if kind == ".txt" else ""
            yield (entry.parent, name[: found.start()], after), "validation" if "val" in found[1] else found[1]


def _choose(path: Path, found: list[Path], column: str) -> list[Path]:
    """Leave out other formats, settings, and the notes beside records; but not if that would lose the data."""
    files = [file for file in found if _format(file)]
    files = [file for file in files if not _is_settings(file, column)] or files
    records = [file for file in files if _format(file) not in _PROSE]
    if not column:
        return records or files
    cards = {file for file in files if re.fullmatch(r"(?i)(readme|licen[cs]e|citation)\.(md|txt)", file.name)}
    others = sorted(set(found) - set(files), key=_size)
    files = [file for file in files if not records or file not in cards]
    lost, kept = sum(map(_size, others)), sum(map(_size, files))
    if files and others and (lost > kept or cards.issuperset(files)):
        raise ValueError(
            f"{path}: only {kept:,} bytes would be read, such as {files[0].name}, and {lost:,} left out, such as "
            f"{others[-1].name}. Name the files to read, as in --extensions .py, or a .json's field with --text-column"
        )
    return files


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0  # a link may be broken


def _is_settings(file: Path, column: str) -> bool:
    """A .json such as package.json, which is one object and holds no document."""
    if not column or file.suffix.lower() != ".json":
        return "dataset_info" in file.name
    with _open_text(file) as text:
        start = text.read(_PIECE).lstrip().lower()
    return start.startswith("{") and not re.search(rf'"\s*{re.escape(column)}\s*"\s*:', start)


# ---- Formats


def _records(file: Path, columns: Collection[str], separator: str = _END_OF_TEXT) -> _Records:
    """A file's records as they were written. Of Parquet and Arrow only `columns` are read, if any are given."""
    match _format(file):
        case ".jsonl" | ".ndjson":
            records = _jsonl_records(file)
        case ".json":
            records = _json_records(file, columns)
        case ".csv" | ".tsv":
            records = _table_records(file)
        case ".parquet" | ".arrow":
            records = _arrow_records(file, columns)
        case _:
            records = _text_records(file, separator)
    try:
        for place, record in records:
            yield f"{file}, {place}", record
    except (OSError, EOFError, ValueError, RuntimeError, zlib.error) as error:
        raise ValueError(f"cannot read {file}: {error}") from None


def _open(file: Path) -> Any:
    if file.suffix.lower().startswith(".zst"):
        import pyarrow as pa

        return io.BufferedReader(pa.CompressedInputStream(str(file), "zstd"))
    return gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb")


def _open_text(file: Path) -> IO[str]:
    """UTF-8, -16 or -32, with any line ending. Bad bytes survive until `_checked` can name their line."""
    opened = _open(file)
    return io.TextIOWrapper(opened, json.detect_encoding(opened.peek(4)[:4]), "surrogateescape")


def _checked(text: str, line: int, limit: int) -> str:
    if len(text) > limit:
        raise ValueError(f"line {line}: longer than the limit of {limit:,} characters; use JSONL, with a record a line")
    if bad := re.search("[\0\ud800-\udfff]", text):
        line += text.count("\n", 0, bad.start())
        raise ValueError(f"line {line}: this is not UTF-8 text; save the file as UTF-8")
    return text


def _lines(file: Path) -> Iterator[str]:
    with _open_text(file) as text:
        for number, line in enumerate(iter(lambda: text.readline(_MAX_LINE + 1), ""), 1):
            yield _checked(line, number, _MAX_LINE).removeprefix("\ufeff")  # joined files keep a byte-order mark each


def _text_records(file: Path, separator: str) -> _Records:
    """Text in pieces, none of which ends within a separator, or within a document that is shorter than a piece."""
    line, rest = 1, ""
    beginnings = [marker[:size] for marker in (separator, _END_OF_TEXT) for size in range(len(marker))]
    with _open_text(file) as text:
        while piece := text.read(_PIECE) + text.readline(_PIECE):
            *whole, rest = _split(rest + _checked(piece, line, _MAX_LINE), separator)
            if len(rest) >= _PIECE:
                cut = len(rest) - max(map(len, filter(rest.endswith, beginnings)))
                whole.append(rest[:cut])
                rest = rest[cut:]
            yield from ((f"line {line}", document.strip("\n")) for document in whole)
            line += piece.count("\n")
    yield f"line {line}", rest.strip("\n")


def _split(text: str, separator: str) -> list[str]:
    return text.replace(_END_OF_TEXT, separator).split(separator)


class _Number(float):
    """Remembers how it was written, so that 3.50 is not trained as 3.5."""

    def __init__(self, written: Any) -> None:
        self.written = repr(self) if "e" in str(written).lower() else written


_JSON = json.JSONDecoder(parse_float=_Number)


def _jsonl_records(file: Path) -> _Records:
    for number, line in enumerate(map(str.strip, _lines(file)), 1):
        if line in ("[", "{", "[{"):
            raise ValueError(f"line {number}: a value spans several lines, which JSONL forbids; name the file .json")
        if line:
            try:
                record = _JSON.decode(line)
            except (ValueError, RecursionError) as error:
                record = ValueError(f"not valid JSON ({str(error).replace('line 1 ', '')}); JSONL has one value a line")
            yield f"line {number}", record


def _json_records(file: Path, columns: Collection[str]) -> _Records:
    """The elements of an array, or else one value after another. An array of turns is one record."""
    with _open_text(file) as opened:
        text = _checked(opened.read(_MAX_JSON + 1), 1, _MAX_JSON).rstrip()
    at, end = 0, len(text)
    opening = re.match(r"\s*\[\s*(?=(\{)?)", text)
    if opening and text.endswith("]") and not (opening[1] and _is_turn(_JSON.raw_decode(text, opening.end())[0])):
        at, end = opening.end(), end - 1
    line, start = 1, 0
    while found := re.compile(r"[^\s,]").search(text, at, end):
        line += text.count("\n", start, found.start())
        is_first, start = not at, found.start()
        record, at = _JSON.raw_decode(text, start)
        if at > end:
            raise ValueError(f"line {line}: the array is never closed")
        if is_first and at == end and (key := _wrapped_key(record, columns or _NAMES)):
            _notice(f"{file}: reading the list {key!r} as its records, and no other key")
            yield from ((f"record {number} of {key!r}", one) for number, one in enumerate(record[key], 1))
        else:
            yield f"line {line}", record


def _wrapped_key(value: Any, columns: Collection[str]) -> str | None:
    """Where an object keeps its one list of records, unless it is a record itself."""
    if not isinstance(value, dict):
        return None
    lists = [key for key, item in value.items() if _is_list_of(item, dict) and not _is_turn(item[0])]
    if len(lists) != 1:
        return None
    (key,) = lists
    used = (_lower(value).keys() & columns) - {"system", "label"}
    if _lower(value[key][0]).keys() & _TURNS:  # {"conversations": [{"messages": ...}]}
        used.discard(key.lower())
    return None if used else key


def _table_records(file: Path) -> _Records:
    """The rows of a table, by its headings. Its first line tells the delimiter."""
    header = next((line for line in _lines(file) if line.strip(",;\t \n")), "")
    delimiter = max("\t,;" if _format(file) == ".tsv" else ",;\t", key=header.count)
    if named := re.match(r"(?i)sep=(.)", header):  # Excel's way to name it
        delimiter = named[1]
    csv.field_size_limit(_MAX_LINE)
    read = functools.partial(csv.reader, delimiter=delimiter, skipinitialspace=f"{delimiter} " in header, strict=True)
    reader = read(_lines(file))
    if delimiter == "\t":  # many programs write tabs with no quoting at all
        try:
            sum(map(len, read(_lines(file))))
        except csv.Error:
            _notice(f"{file}: its quotation marks do not enclose whole fields, so they are read as text")
            reader = read(_lines(file), quoting=csv.QUOTE_NONE)

    rule = f"a field that holds {delimiter!r} or a quotation mark goes in quotes, with its own quotes doubled"
    names: list[str] = []
    headings, line = None, 1
    try:
        for cells in reader:
            said = sorted(filter(None, (cell.strip().lower() for cell in cells)))
            if said in ([], ["sep="]):
                pass
            elif headings in (None, said):
                if headings:
                    _notice(f"{file}: the header comes again, as where files were joined, and is not trained on")
                if len(set(said)) < len(said):
                    raise ValueError(f"line {line}: two columns have the same name")
                headings, names = said, [name.strip() or f"column {at}" for at, name in enumerate(cells, 1)]
            elif len(cells) < len(names) or any(cells[len(names) :]):
                title = "; the first line is taken for the header, so remove any title above it" * (len(names) == 1)
                yield f"line {line}", ValueError(f"{len(cells)} fields under {len(names)} headings{title}; {rule}")
            elif delimiter == "\t" and any("\n" in cell and ("\t" in cell or len(cells) == 1) for cell in cells):
                raise csv.Error("a quotation mark seems to join several rows into one (JSONL leaves no doubt)")
            else:
                yield f"line {line}", dict(zip(names, cells, strict=False))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}; {rule}") from None


def _arrow_records(file: Path, columns: Collection[str]) -> _Records:
    """Columns that are not wanted, such as pictures, are not read, and hold `...`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def wanted(names: list[str]) -> list[str]:
        return [name for name in names if not columns or name.strip().lower() in columns]

    with _open(file) as opened:
        source = opened if opened.seekable() else io.BufferedReader(io.BytesIO(opened.read()))
        if _format(file) == ".parquet":
            table = pq.ParquetFile(source, pre_buffer=False, buffer_size=1 << 20)
            names = table.schema_arrow.names
            batches = table.iter_batches(1024, columns=wanted(names))
        else:
            if source.peek(6).startswith(b"ARROW1"):  # such a file holds a stream, after eight bytes
                source.read(8)
            batches = pa.ipc.open_stream(source)
            names = batches.schema.names
        numbers = itertools.count(1)
        for batch in batches:
            rows = batch.select(wanted(names))
            for row in _with_json(rows.to_pylist(), pa.list_(pa.struct(rows.schema))):
                yield f"row {next(numbers)}", dict.fromkeys(names, ...) | row


def _with_json(value: Any, kind: Any) -> Any:
    """Parse whatever has Arrow's type for JSON, in which `datasets` keeps values that differ in shape."""
    if value is None or "arrow.json" not in str(kind):
        return value
    if isinstance(value, list):
        return [_with_json(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {key: _with_json(item, kind[key].type) for key, item in value.items()}
    return _JSON.decode(value)


# ---- Values


def _tidy(value: Any, depth: int = 0) -> Any:
    """A copy with its keys in lower case, and without nulls, with which Parquet fills gaps."""
    if depth > _MAX_NESTING:
        raise ValueError(f"nested deeper than the limit of {_MAX_NESTING} levels")
    match value:
        case str() if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise ValueError("a \\u escape holds half of a character") from None
        case dict():
            tidied = ((key, _tidy(item, depth + 1)) for key, item in _lower(value, not depth).items())
            return {key: item for key, item in tidied if item is not None}
        case list():
            return [_tidy(item, depth + 1) for item in value]
        case ValueError():
            raise value
    return value if value == value else None  # NaN is how pandas writes a gap


def _lower(item: _Item, is_record: bool = False) -> _Item:
    lowered = {str(key).strip().lower(): value for key, value in item.items()}
    if len(lowered) < len(item) and (is_record or lowered.keys() & _TURN_KEYS):
        raise ValueError("two keys differ only in letter case")
    return lowered


def _as_text(value: Any, name: str) -> str:
    if not isinstance(value, _Scalar) or _is_blank(value):
        raise ValueError(f"{name} must be some text, not {value!r:.40}")
    return format(Decimal(str(getattr(value, "written", value))), "f") if isinstance(value, float) else str(value)


def _is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def _is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _take(item: _Item, names: Iterable[str]) -> Any:
    """Remove and return the first of these fields that holds something."""
    return next((item.pop(name) for name in names if name in item and not _is_blank(item[name])), None)


def _pluck(item: _Item, path: str) -> Any:
    """Remove and return a field, which may lie within others, as reward_model.ground_truth does."""
    outer, _, rest = path.partition(".")
    if path in item or not isinstance(item.get(outer), dict):
        return item.pop(path, None)
    value = _pluck(item[outer], rest)
    item[outer] = item[outer] or None
    return value


def _literal(text: str) -> Any:
    """A list or an object as JSON or Python prints it, or None."""
    try:
        value = _JSON.decode(text)
    except (ValueError, RecursionError):
        try:
            with warnings.catch_warnings(action="ignore"):
                value = json.loads(json.dumps(ast.literal_eval(text.strip())))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return None
        if _is_list_of(value, str) and len(value) == 1 and re.search(r"""['"]\s+['"]""", text):
            return None  # NumPy prints no commas, and Python joins such strings into one
    return _tidy(value) if isinstance(value, list | dict) else None


# ---- Documents


def documents(file: Path, text_column: str, separator: str | None = None) -> Iterator[str]:
    """A file's texts, one by one and none blank. `separator` ends one, and so does <|endoftext|>."""
    separator = separator or _END_OF_TEXT
    for where, record in _records(file, [text_column], separator):
        try:
            texts = _split(_text_of(record, text_column), separator)
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
        yield from (text.strip("\r\n") if len(texts) > 1 else text for text in texts if text.strip())


def _text_of(record: Any, column: str) -> str:
    if isinstance(record, dict):
        record = _lower(record, is_record=True)
        if column not in record:
            cure = "name one with --text-column, remove any line above a table's header, or choose other --extensions"
            raise ValueError(f"no {column!r} among the fields {list(record)}; {cure}")
        record = record[column]
    if not isinstance(text := _tidy(record), str | None):
        raise ValueError(f"expected text, but found {text!r:.40}")
    return text or ""


# ---- Conversations

# The names that published files give to each thing. --fields adds a user's own.
_SYSTEMS = "system system_prompt system_message system_instruction systeminstruction".split()
_TURNS = "messages conversations conversation contents".split()
_PASSAGES = "context passage body".split()
_PROMPTS = "question instruction prompt problem query input".split()
_OPTIONS = "options choices".split()
_ANSWERS = "answer output completion solution response chosen target answerkey".split()
_MARKS = "train training weight loss_weight loss_mask loss kto_tag label masked".split()
_REFUSED = (
    "image images image_url video videos audio audios train_detail tools functions tool_calls function_call".split()
)
_NAMES = {*_SYSTEMS, *_TURNS, *_PASSAGES, *_PROMPTS, *_OPTIONS, *_ANSWERS, *_MARKS, *_REFUSED}
_NAMES.update("history letters reward_model".split())
# What each role of --fields takes the place of.
_REPLACED = {"system": _SYSTEMS, "prompt": _PROMPTS + _TURNS + _PASSAGES + _OPTIONS, "answer": _ANSWERS, "ignore": []}
# Where a row has several prompts or answers, those that go together come first.
_PAIRS = [*zip(_PROMPTS[:4], _ANSWERS, strict=False), *itertools.product(_PROMPTS, _ANSWERS)]
_TURN_KEYS = "role from content value".split()
_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys("assistant gpt model bot".split(), "assistant")
_PRINTED_TURNS = re.compile(rf"""(?is)\s*(\[\s*)?\{{.*?\b(role|from)['"]\s*:\s*['"]({"|".join(_ROLES)})['"]""")
_ASK_FOR_LETTER = "Respond only with the letter of the correct answer."
_NO_REPLY = "(none)"
_Scalar = str | int | float | Decimal


class _Doubt(ValueError):
    """A column that can be read in two ways. Leaving out the records that show it would misread the others."""


def conversations(
    files: Sequence[Path],
    fields: Sequence[str] = (),
    skip_bad: bool = False,
    limit: int | None = None,
    prompts_only: bool = False,
) -> list[_Item]:
    """The first `limit` conversations, as plain records. `fields` are the words of --fields.

    Their messages are perhaps a system turn, and then user and assistant in turn, up to a reply that is trained. With
    `prompts_only` that reply is "(none)", and a record also has its "row" as written, and "where" that is.
    """
    reader = _Reader(_parse_fields(fields), prompts_only, first_place=0)
    rows, problems = reader.read(files, limit)
    if 1 in reader.counted_from:
        reader = _Reader(reader.fields, prompts_only, first_place=1)
        rows, problems = reader.read(files, limit)

    source = os.path.commonpath(files)
    if problems and not (rows and skip_bad):
        cure = f". {len(problems):,} record(s) are bad and {len(rows):,} good; --skip-bad leaves out the bad"
        raise ValueError(problems[0] + cure * bool(rows))
    if problems:
        _notice(f"{source}: left out {len(problems):,} bad record(s), such as {problems[0]}")
    for what, count in reader.counts.items():
        _notice(f"{source}: {count:,} {what}")
    if reader.unused and not prompts_only:
        _notice(f"{source}: not used: {', '.join(reader.unused)}. --fields can put a row's field to use")
    for name in sorted(reader.missing):
        _notice(f"{source}: --fields names {name!r}, which no record has")
    if not rows:
        raise ValueError(f"{source} holds no conversations")
    return rows[:limit]


def _parse_fields(words: Sequence[str]) -> dict[str, list[str]]:
    fields: dict[str, list[str]] = {}
    role = ""
    for word in ",".join(words).lower().split(",") if words else ():
        role, column = map(str.strip, word.split("=", 1) if "=" in word else (role, word))
        if role not in _REPLACED or not column:
            raise ValueError(f"--fields takes system=, prompt=, answer= or ignore=, and columns; not {word!r}")
        fields.setdefault(role, []).append(column)
    return fields


class _Reader:
    """Rewrites records of any shape as plain ones. It takes each field out as it uses it, and notes what is left."""

    def __init__(self, fields: dict[str, list[str]], prompts_only: bool, first_place: int) -> None:
        self.fields, self.prompts_only = fields, prompts_only
        self.first_place = first_place  # the answer that names the first option
        self.counted_from: set[int | None] = set()  # what each such answer shows of that: 0, 1 or nothing
        self.named = set(itertools.chain(*fields.values()))
        self.missing = set(self.named)  # until a record has them
        self.counts: Counter[str] = Counter()
        self.unused: dict[str, None] = {}

    def read(self, files: Sequence[Path], limit: int | None) -> tuple[list[_Item], list[str]]:
        """The conversations, and what is wrong with each bad record on the way to them."""
        columns = _NAMES.union(self.named, (name.partition(".")[0] for name in self.named))
        columns.difference_update(self.fields.get("ignore", ()))
        rows, problems = [], []
        for file in files:
            self.is_table = _format(file) in (".csv", ".tsv")  # whose cells can hold a list only by printing it
            for where, written in _records(file, () if self.prompts_only else columns):
                # Past the limit, read on only if it takes later rows to tell how places are counted.
                if limit and len(rows) >= limit and self.counted_from != {None}:
                    return rows, problems
                try:
                    if record := self.convert(written, where):
                        rows.append(record)
                    else:
                        self.counts["record(s) marked as not for training are left out (--fields ignore=MARK)"] += 1
                except _Doubt as error:
                    raise ValueError(f"{where}: {error}") from None
                except ValueError as error:
                    problems.append(f"{where}: {error}")
        return rows, problems

    def convert(self, written: Any, where: str) -> _Item | None:
        """None if there is nothing to train on."""
        if isinstance(written, str):
            raise ValueError("a conversation needs more than plain text. A table that was saved as .txt is named .tsv")
        if isinstance(written, list):
            if _is_list_of(written, dict) and not _is_turn(written[0]):
                raise ValueError("this is an array of records, and not of turns. A file of one array is named .json")
            written = {"messages": written}
        if not isinstance(row := _tidy(written), dict):
            raise ValueError(f"a conversation must be an object or a list, not {row!r:.40}")
        self.rename(row)
        if self.prompts_only:
            row = {key: value for key, value in row.items() if key not in (*_ANSWERS, "label")} | {"answer": _NO_REPLY}
        if not row.keys() & {"completion", *_TURNS} and str(row.get("label")).strip().lower() == "false":
            raise _Doubt(
                "a label of False may be a fact about the row, or may mean that it is not for training. Give --fields "
                "ignore=label to train on every row, or answer=label; or name the column train, to leave such rows out"
            )
        if not self.is_trained(row, "the record"):
            return None

        turns, reference = self.exchange(row)
        history = self.listed(_take(row, ["history"]), "history") or []
        if not isinstance(history, list):
            raise ValueError("history must be a list of [prompt, reply] pairs; --fields ignore=history passes over it")
        messages = self.messages(_from_pairs(history) + turns, row)
        self.note_unused(row)
        if not messages:
            return None
        if self.prompts_only:
            messages[-1]["content"] = _NO_REPLY
            return {"messages": messages, "row": written, "where": where}
        return {"messages": messages} | reference

    def rename(self, row: _Item) -> None:
        """The columns that --fields names take the place of the usual ones."""
        found = {name: value for name in self.named if (value := _pluck(row, name)) is not None}
        self.missing.difference_update(found)
        for role, names in self.fields.items():
            values, usual = [found[name] for name in names if name in found], _REPLACED[role]
            if not values and role in ("prompt", "answer"):
                raise ValueError(f"--fields names {names[0]!r} as the {role}, but it is null or missing")
            if usual:
                self.note_unused({name: row.pop(name) for name in usual if name in row})
                texts = (_as_text(value, f"the {role}") for value in values if not _is_blank(value))
                row[usual[0]] = values[0] if len(values) == 1 else "\n\n".join(texts)
        if not row.keys() & _ANSWERS and (truth := _pluck(row, "reward_model.ground_truth")) is not None:
            row["answer"] = truth  # verl's layout

    def note_unused(self, item: _Item, place: str = "") -> None:
        self.unused |= {f"{key!r}{place}": None for key, value in item.items() if not _is_blank(value)}

    def is_trained(self, item: _Item, name: str) -> bool:
        """Take out an item's marks, and say whether they allow training. What the model cannot learn is refused."""
        allowed = True
        for key, value in list(item.items()):
            if key in _REFUSED and not _is_blank(self.listed(value, key)):
                cure = "--fields ignore=NAME passes over a record's field"
                raise ValueError(f"{name} has {key}, but the model learns only from text and its calculator; {cure}")
            if key not in _MARKS:
                continue
            if isinstance(value, list) and 0 in value and key != "label":
                raise ValueError(f"{name} has a list in {key}; put each mark on its turn, or --fields ignore={key}")
            # A label of 0 names a class, except in KTO's files, and a loss of 0 is a score.
            takes_numbers = key not in ("label", "loss") or (key == "label" and "completion" in item)
            said = str(value).strip().lower().removesuffix(".0")
            if said in ("true", "false") or (takes_numbers and said in ("0", "1")):
                allowed &= (said in ("true", "1")) != (key == "masked")
                del item[key]
        return allowed

    def listed(self, value: Any, name: str) -> Any:
        """Read back a list that was printed as text."""
        if not isinstance(value, str):
            return value
        if (found := _literal(value)) is not None:
            self.counts[f"printed list(s) in {name!r} are read as lists"] += 1
            return found
        if re.fullmatch(r"""(?s)\s*(\[.*\]|\[\s*[{'"].*)\s*""", value):
            raise ValueError(f"{name} looks like a printed list, but is neither JSON nor Python; save it as JSONL")
        return value

    def turns_in(self, row: _Item, key: str, may_be_printed: bool = True) -> list[Any]:
        """Take out a prompt or an answer if it is a turn or several, and not text."""
        value = row[key]
        if may_be_printed and isinstance(value, str) and _PRINTED_TURNS.match(value):
            value = self.listed(value, key)
        turns = [value] if isinstance(value, dict) and (self.is_table or value is row[key]) else value
        if not _is_list_of(turns, dict):
            return []
        del row[key]
        return turns

    def exchange(self, row: _Item) -> tuple[list[Any], _Item]:
        """A record's turns, still as they were written, and its answer and letters if it has them."""
        for key in row.keys() & {*_TURNS, *_OPTIONS}:
            row[key] = self.listed(row[key], key)
        turns = _take(row, [key for key in _TURNS if isinstance(row.get(key), list)])
        if not turns and _is_list_of(row.get("chosen"), dict) and _role(row["chosen"][0]) != "assistant":
            turns = row.pop("chosen")  # it repeats the prompt
        options: dict[str, str] = {}
        if turns:
            turns = _from_pairs(turns)
            key = next((key for key in _ANSWERS if not _is_blank(row.get(key)) and _role(turns[-1]) == "user"), "")
        else:
            prompt, key = _prompt_and_answer(row)
            turns = self.turns_in(row, prompt)
        # JSON in answer to a plain question is what the model should write.
        reply = key and self.turns_in(row, key, self.is_table or bool(turns))

        if not turns:
            question, given = self.question(row, prompt), _take(row, _OPTIONS)
            options = _lettered(given)
            if options and (letter := self.letter(row.get(key), options)):
                del row[key]
                # With the letter after "=" and no space, it is the same token as the reply.
                lines = "".join(f"- {text}={name}\n" for name, text in options.items())
                text = f"Multiple Choice question: {question}\n{lines}\n{_ASK_FOR_LETTER}"
                return [_turn("user", text), _turn("assistant", letter)], {"answer": letter, "letters": list(options)}
            if given is not None:
                lines = "\n".join(f"{name}. {text}" for name, text in options.items())
                question += "\n" + (lines or _as_text(given, "the options"))
            turns = [_turn("user", question)]
        if key and not reply:
            answer = row.pop(key)
            if _is_list_of(answer, _Scalar):
                row["answer"], answer = answer, answer[0]
            reply = [_turn("assistant", _as_text(answer, "the answer"))]
        return [*turns, *reply], self.reference(row, options)

    def reference(self, row: _Item, options: dict[str, str]) -> _Item:
        """An answer that is left beside the reply is what RL and evaluation grade against."""
        if _is_list_of(row.get("answer"), _Scalar):
            self.counts["answer(s) are lists, of which any one is right and the first is trained"] += 1
            return {"answer": [_as_text(answer, "each answer") for answer in row.pop("answer")]}
        if not isinstance(row.get("answer"), _Scalar) or (given := _take(row, ["answer"])) is None:
            return {}
        answer = self.letter(given, options) or _as_text(given, "the answer")
        if _is_list_of(row.get("letters"), str) and answer in row["letters"]:
            return {"answer": answer, "letters": row.pop("letters")}
        self.counts["answer(s) beside a reply are what RL and evaluation grade against"] += 1
        return {"answer": answer}

    def question(self, row: _Item, prompt: str) -> str:
        """The prompt, with its passage before it and its input after it."""
        question = _as_text(row.pop(prompt), "the question")
        for key in (*_PASSAGES, "input"):
            text = _take(row, [key])
            paragraphs = _literal(text) if self.is_table and text and key != "input" else text
            if paragraphs == [] or _is_list_of(paragraphs, str):
                text = "\n\n".join(paragraphs)
            if _is_blank(text):
                continue
            text = _as_text(text, f"{key}, which joins the prompt unless you give --fields ignore={key},")
            is_repeated = text == question or (len(text) > 20 and text in question)  # a short one may be by chance
            if is_repeated and (key, prompt) != ("input", "instruction"):
                self.counts[f"prompt(s) hold their {key!r} already"] += 1
            else:
                question = f"{question}\n\n{text}" if key == "input" else f"{text}\n\n{question}"
                self.counts[f"prompt(s) are joined with {key!r}"] += 1
        return question

    def letter(self, answer: Any, options: dict[str, str]) -> str | None:
        """The option that an answer names by its letter or, as in MMLU, by its place. None if it is just text."""
        said, texts = str(answer).strip(), options.values()
        if not any(re.fullmatch(r"[\d.]+", text) for text in texts):
            said = said.removesuffix(".0")  # as pandas writes a column of whole numbers that has a gap
        letter = said if said in options else None
        if options and not letter and said.isdecimal() and (type(answer) is int or said not in texts):
            letter = dict(enumerate(options, self.first_place)).get(int(said))
            if said not in texts:
                self.counts[f"answer(s) are taken as the place of an option, counted from {self.first_place}"] += 1
                self.counted_from.add({0: 0, len(options): 1}.get(int(said)))
                if self.counted_from >= {0, 1}:
                    raise _Doubt("some answers count the options from 0, and some from 1; write them as letters")
                if not letter:
                    raise ValueError(f"the answer {said} is no option, and no place among them")
        if letter and said in texts and options[letter] != said:
            raise ValueError(
                f"the answer {said} could be option {letter} or the option that reads {said}; write each option and "
                "the answer so that they cannot be confused, or put the options in the question"
            )
        return letter

    def messages(self, turns: list[Any], row: _Item) -> list[_Item]:
        """Strict turns, which are all that the model knows, up to the last one that teaches something."""
        said: list[tuple[str, list[_Item]]] = []  # each role, with its parts
        for number, turn in enumerate(turns, 1):
            name = f"message {number}"
            if not (role := _role(turn)):
                raise ValueError(f"{name} must be an object with the role system, user or assistant, not {turn!r:.60}")
            if role == "system" and said and said[-1][0] != "system":
                role = "user"
            if not (parts := self.parts(turn, role, name)):
                continue
            if said and said[-1][0] == role:  # as in the server
                self.counts["turn(s) that run on from the same side are joined"] += 1
                said[-1][1].extend([parts[0] | {"type": "text", "text": "\n\n"}, *parts])
            else:
                said.append((role, parts))
        messages = [_turn(role, _content(parts)) for role, parts in said]

        roles = [role for role, _ in said]
        for role in ("user", "assistant"):
            if role not in roles:
                raise ValueError(f"the {role} never speaks, so there is nothing to learn")
        if (first := roles.index("assistant")) < roles.index("user"):
            self.counts["opening greeting(s) answer an empty question"] += 1
            messages.insert(first, _turn("user", ""))
        if roles[0] != "system" and (system := _take(row, _SYSTEMS)) is not None:
            parts = self.parts(system if isinstance(system, dict) else {"content": system}, "system", "the system")
            messages[:0] = [_turn("system", _content(parts))] * bool(parts)
        if roles[-1] == "user":
            self.counts["last user turn(s) with no reply are dropped"] += 1
        for role, parts in reversed(said):
            if role == "assistant" and any("train" not in part for part in parts):
                return messages
            messages.pop()
        return []

    def parts(self, turn: _Item, role: str, name: str) -> list[_Item]:
        """Only the system's may be none."""
        kinds = ("text", "python", "python_output") if role == "assistant" else ("text",)
        is_trained = self.is_trained(turn, name)
        content = _take(turn, ["content", "value", "parts", "text"])
        self.note_unused({key: turn[key] for key in turn if key not in _TURN_KEYS}, " of a turn")
        if content is None and role == "system":
            return []
        parts = []
        for given in content if isinstance(content, list) else [_as_text(content, f"the content of {name}")]:
            part = given if isinstance(given, dict) else {"text": given}
            kind, text = str(part.pop("type", "text")).lower(), part.pop("text", None)
            if kind not in kinds or not isinstance(text, str):
                raise ValueError(f"each part of {name} needs a text and a type among: {', '.join(kinds)}")
            is_marked = not (self.is_trained(part, name) and is_trained) and role == "assistant"
            parts.append({"type": kind, "text": text} | ({"train": False} if is_marked else {}))
            self.note_unused(part, " of a part")
        return parts


def _turn(role: str, content: Any) -> _Item:
    return {"role": role, "content": content}


def _role(turn: Any) -> str:
    name = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    return _ROLES.get(str(name).strip().lower(), "")


def _is_turn(item: _Item) -> bool:
    keys = _lower(item).keys()
    return "role" in keys or keys >= {"from", "value"}


def _content(parts: list[_Item]) -> str | list[_Item]:
    """A string if it is all text to train on. Running texts are joined, since a token may span two."""
    joined = parts[:1]
    for part in parts[1:]:
        if part["type"] == joined[-1]["type"] == "text" and part.keys() == joined[-1].keys():
            joined[-1]["text"] += part["text"]
        else:
            joined.append(part)
    match joined:
        case [{"type": "text", "text": text, **marks}] if not marks:
            return _as_text(text, "the content of each message")
    return joined


def _prompt_and_answer(row: _Item) -> tuple[str, str]:
    """Their keys: the first pair that is filled in, if any is."""
    pairs = [(prompt, answer) for prompt, answer in _PAIRS if prompt in row and answer in row]
    if not pairs:
        raise ValueError(
            "a conversation needs messages, or a prompt and an answer (--fields names their columns; a table's header "
            f"is its first line); found the keys {list(row)}, leaving out any null"
        )
    return min(pairs, key=lambda pair: any(_is_blank(row[key]) for key in pair))


def _lettered(options: Any) -> dict[str, str]:
    """Empty if the options are just text."""
    if isinstance(options, list):
        options = dict(zip(string.ascii_uppercase[: len(options)], options, strict=True))
    elif not isinstance(options, dict):
        return {}
    elif options.keys() == {"label", "text"} and all(isinstance(column, list) for column in options.values()):  # ARC
        options = dict(zip(options["label"], options["text"], strict=True))
    return {str(key).upper(): _as_text(text, "an option") for key, text in options.items() if text is not None}


def _from_pairs(items: list[Any]) -> list[Any]:
    """Turns, where an item may hold both a prompt and its reply, or be a role and its text."""
    if all(_is_list_of(item, str) and len(item) == 2 and item[0].lower() in _ROLES for item in items):
        return [_turn(*item) for item in items]
    turns = []
    for item in items:
        if _is_list_of(item, str) and len(item) == 2:
            item = {"user": item[0], "assistant": item[1]}
        if isinstance(item, dict) and not _is_turn(item):
            for prompt, reply in [*itertools.product(("user", "human"), ("assistant", "gpt", "bot")), *_PAIRS]:
                if prompt in item and reply in item:
                    if system := _take(item, _SYSTEMS):
                        turns.append(_turn("system", system))
                    turns.append(_turn("user", item.pop(prompt)))
                    item |= _turn("assistant", item.pop(reply))
                    break
        turns.append(item)
    return turns
