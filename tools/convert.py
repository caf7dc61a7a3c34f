"""Read users' files. Every format, folder rule, encoding, limit and field name is here, and only plain values leave.

    find_files      a file or a folder -> its data files
    documents       a file -> texts
    conversations   files -> {"messages": [...]}, perhaps with "answer" and "letters"

A mistake in a file raises ValueError. To see what is made of one: ./run.sh convert FILE --out OUT.jsonl
"""

import ast
import csv
import io
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from decimal import Decimal
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

_Scalar = str | int | float | Decimal
_Item = dict[str, Any]  # a record, a turn or a part
_Items = list[_Item]
_Words = Collection[str]
_Files = list[Path]
_Records = Iterator[tuple]  # a place and its record; a broken one is its ValueError

_FORMATS = ".txt .md .jsonl .ndjson .json .csv .tsv .parquet .arrow".split()
_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_PROSE = {".txt", ".md"}
_END_OF_TEXT = "<|endoftext|>"
_PIECE = 1 << 20  # characters after which a text file's document ends, so that memory stays bounded
_MAX_LINE = 1 << 27  # characters in a line or a CSV field
_MAX_JSON = 1 << 30  # characters in a .json file, which is read whole
_MAX_NESTING = 64


@cache
def _notice(message: str) -> None:
    print(message, file=sys.stderr)


# ---- Folders

_SPLIT = r"(?s)(.*?)(?<![^-_.])(auxiliary_train|train|test|dev|e?val(?:id|idation)?)(?:ing)?(?![a-z ])(.*)"


def find_files(path: Path, split: str | None = None, text_column: str = "", extensions: _Words = ()) -> _Files:
    """The data files of a file or a folder, each once. Without `text_column`, those that may hold conversations."""
    endings = tuple("." + name.lstrip("*.") for name in extensions)
    found = _of_split(path, list(_walk(path, set())), split)
    files = list(filter(_format, found))
    if endings and (path.is_dir() or not _format(path)):
        files = [file for file in found if file.name.lower().endswith(endings)]
    elif not text_column:
        files = [file for file in files if _format(file) not in _PROSE] or files
    else:  # leave out settings, and the notes beside records; but not if that would lose the data
        files = [file for file in files if not _is_settings(file, text_column)] or files
        others = set(found) - set(files)
        data = [file for file in files if not re.fullmatch(r"(?i)(readme|licen[cs]e|citation)\.(md|txt)", file.name)]
        if set(map(_format, files)) - _PROSE:
            files = data
        lost, kept = _size(*others), _size(*files)
        if files and others and (lost > kept or not data):
            raise ValueError(
                f"{path}: only {kept:,} bytes would be read, such as {files[0].name}, and {lost:,} left out, such as "
                f"{max(others, key=_size).name}. Name the files to read, as in --extensions .py, or a .json's field "
                "with --text-column"
            )

    if not files:
        raise ValueError(
            f"found nothing to read in {path}: the formats are {' '.join(_FORMATS)}, also as .gz or .zst. "
            "For other text, give tok.py its ending, as in --extensions .py"
        )
    if others := set(found) - set(files):
        _notice(f"{path}: left out {len(others)} file(s) of notes, settings or other formats, such as {min(others)}")
    return sorted({file.resolve(): file for file in reversed(files)}.values())


def _format(file: Path) -> str:
    """Empty if it is none that we know."""
    suffix = Path(re.sub(r"\.(gz|zstd?)$", "", file.name.lower())).suffix
    return suffix if suffix in _FORMATS else ""


def _walk(path: Path, seen: set[Path]) -> Iterator[Path]:
    """Links are followed, but never into a folder met before."""
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in seen:
        seen.add(real)
        # `datasets.save_to_disk` lists its files of rows. The rest of its folder is notes and a cache.
        state = path / "state.json"
        listing = state.read_text(errors="replace") if state.is_file() else ""
        for name in re.findall(r'"filename": "([^"/]+\.arrow)"', listing) or sorted(os.listdir(path)):
            if not name.startswith((".", "dataset_dict.json", "dataset_info")):
                yield from _walk(path / name, seen)


def _of_split(path: Path, files: _Files, split: str | None) -> _Files:
    """The files of a split. By default, all but those that stand beside a training split as another."""
    named: list = []  # a file, a place that the other splits of its set share, and a split that its path names
    for file in files:
        if _format(file) in ("", ".md"):  # train.py and test.py are no data set, and nor are two pages of a manual
            continue
        for entry in (file, *file.parents)[: len(file.parts) - len(path.parts)]:
            if entry.with_name("dataset_dict.json").exists():
                named.append((file, entry.parent, entry.name))
            elif found := re.match(_SPLIT, entry.name.lower()):
                before, name, after = found.groups()
                # Prose may just have the word in its title, so there the rest of the name must match too.
                after = re.sub(r"-of-|\.txt.*|[\W\d_]", "", after) if _format(file) == ".txt" else ""
                named.append((file, (entry.parent, before, after), "validation" if "val" in name else name))

    wanted = split or "train"
    places = {place for _, place, name in named if wanted in name}
    others = {file: name for file, place, name in named if place in places and wanted not in name}
    if split and not (files := [file for file, _, name in named if split in name]):
        raise ValueError(f"{path} has no split called {split}; it has {sorted({row[2] for row in named}) or 'none'}")
    if others:
        _notice(f"{path}: reading the split {wanted}, and not {', '.join(sorted(set(others.values())))}")
    return [file for file in files if file not in others]


def _size(*files: Path) -> int:
    return sum(file.stat().st_size for file in files if file.exists())  # a link may be broken


def _is_settings(file: Path, column: str) -> bool:
    """A .json such as package.json, which is one object and holds no document."""
    if _format(file) != ".json":
        return False
    with _open_text(file) as text:
        return bool(re.match(rf'(?is)\s*\{{(?!.*"\s*{re.escape(column)}\s*"\s*:)', text.read(_PIECE)))


# ---- Formats


def _records(file: Path, columns: _Words, separator: str = _END_OF_TEXT) -> _Records:
    """A file's records as they were written. Of Parquet and Arrow only `columns` are read, if any are given."""
    try:
        match _format(file):
            case ".jsonl" | ".ndjson":
                yield from _jsonl_records(file)
            case ".json":
                yield from _json_records(file, columns or _NAMES)
            case ".csv" | ".tsv":
                yield from _table_records(file)
            case ".parquet" | ".arrow":
                yield from _arrow_records(file, columns)
            case _:
                yield from _text_records(file, separator)
    except (OSError, ValueError, RuntimeError) as error:
        raise ValueError(f"cannot read {file}: {error}") from None


def _open(file: Path) -> Any:
    if codec := _CODECS.get(file.suffix.lower()):
        import pyarrow

        return io.BufferedReader(pyarrow.input_stream(file, codec))
    return file.open("rb")


def _open_text(file: Path) -> Any:
    """UTF-8, -16 or -32, with any line ending. Bad bytes survive until `_checked` can name their line."""
    opened = _open(file)
    return io.TextIOWrapper(opened, json.detect_encoding(opened.peek()), "surrogateescape")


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
    beginnings = ["", *accumulate(separator), *accumulate(_END_OF_TEXT)]
    with _open_text(file) as text:
        while piece := text.read(_PIECE) + text.readline(_PIECE):
            if len(rest) >= _PIECE:
                tail = max(filter(rest.endswith, beginnings), key=len)
                yield f"{file}, line {line}", rest.removesuffix(tail)
                rest = tail
            rest += _checked(piece, line, _MAX_LINE)
            whole, _, rest = rest.replace(_END_OF_TEXT, separator).rpartition(separator)
            yield f"{file}, line {line}", whole
            line += piece.count("\n")
    yield f"{file}, line {line}", rest


class _Number(float):
    """Remembers how it was written, so that 3.50 is not trained as 3.5."""

    def __init__(self, written: Any) -> None:
        self.written = repr(self) if "e" in str(written).lower() else written


_JSON = json.JSONDecoder(parse_float=_Number)


def _jsonl_records(file: Path) -> _Records:
    for number, line in enumerate(_lines(file), 1):
        if text := line.strip():
            try:
                record = _JSON.decode(text)
            except (ValueError, RecursionError) as error:
                record = ValueError(
                    f"not valid JSON ({str(error).replace('line 1 ', '')}). JSONL has one value on each line; "
                    "if one spans several lines, name the file .json"
                )
            yield f"{file}, line {number}", record


def _json_records(file: Path, columns: _Words) -> _Records:
    """The elements of an array, or else one value after another. An array of turns is one record."""
    with _open_text(file) as opened:
        text = _checked(opened.read(_MAX_JSON + 1), 1, _MAX_JSON)
    records, at = [], 0
    while found := re.compile(r"[^\s,]").search(text, at):
        record, at = _JSON.raw_decode(text, found.start())
        records.append(record)
    match records:
        case [list(items)] if _is_records(items) or not _is_list_of(items, dict):
            records = items
        case [dict(whole)] if len(lists := [key for key in whole if _is_records(whole[key])]) == 1:
            key, own = lists[0], _lower(whole).keys() & columns
            if _first(_lower(whole[key][0]), _TURNS):  # so it is no list of turns, whatever it is called
                own.discard(_folded(key))
            if own <= {"system", "label"}:  # the object wraps its one list of records, and is no record itself
                _notice(f"{file}: reading the list {key!r} as its records, and no other key")
                records = whole[key]
    for number, record in enumerate(records, 1):
        yield f"{file}, record {number}", record


class _Cell(str):
    """Unlike a string in JSON, a table's cell can hold a list only by printing it."""


def _table_records(file: Path) -> _Records:
    """The rows of a table, by its headings. Its first line tells the delimiter."""
    header = next((line for line in _lines(file) if line.strip(",;\t \n")), "")
    delimiter = max("\t,;" if _format(file) == ".tsv" else ",;\t", key=header.count)
    if named := re.match(r"(?i)sep=(.)", header):  # Excel's way to name it
        delimiter = named[1]
    csv.field_size_limit(_MAX_LINE)
    read = partial(csv.reader, delimiter=delimiter, skipinitialspace=f"{delimiter} " in header, strict=True)
    reader = read(_lines(file))
    if delimiter == "\t":  # many programs write tabs with no quoting at all
        try:
            for _ in read(_lines(file)):
                pass
        except csv.Error:
            _notice(f"{file}: its quotation marks do not enclose whole fields, so they are read as text")
            reader = read(_lines(file), quoting=csv.QUOTE_NONE)

    rule = f"a field that holds {delimiter!r} or a quotation mark goes in quotes, with its own quotes doubled"
    headings, line = None, 1
    try:
        for cells in reader:
            said = sorted(filter(None, map(_folded, cells)))
            if said in ([], ["sep="]):
                pass
            elif headings in (None, said):
                if headings:
                    _notice(f"{file}: the header comes again, as where files were joined, and is not trained on")
                if len(set(said)) < len(said):
                    raise ValueError(f"line {line}: two columns have the same name")
                headings, names = said, [name.strip() or f"column {at}" for at, name in enumerate(cells, 1)]
            elif len(cells) < len(names) or any(cells[len(names) :]):
                fault = f"{len(cells)} fields under {len(names)} headings (the first line is taken for the header)"
                yield f"{file}, line {line}", ValueError(f"{fault}; {rule}")
            elif delimiter == "\t" and any("\n" in cell and ("\t" in cell or len(cells) == 1) for cell in cells):
                raise csv.Error("a quotation mark seems to join several rows into one (JSONL leaves no doubt)")
            else:
                yield f"{file}, line {line}", dict(zip(names, map(_Cell, cells), strict=False))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}; {rule}") from None


def _arrow_records(file: Path, columns: _Words) -> _Records:
    """Columns that are not wanted, such as pictures, are not read, and hold `...`."""
    from pyarrow import ipc, parquet

    with _open(file) as opened:
        source = opened if opened.seekable() else io.BufferedReader(io.BytesIO(opened.read()))
        if is_parquet := _format(file) == ".parquet":
            table = parquet.ParquetFile(source, pre_buffer=False, buffer_size=1 << 20)
        elif source.peek().startswith(b"ARROW1"):
            table = ipc.open_file(source)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = table = ipc.open_stream(source)
        names = (table.schema_arrow if is_parquet else table.schema).names
        used = [name for name in names if not columns or _folded(name) in columns]
        if is_parquet:
            batches = table.iter_batches(1024, columns=used)
        arrays = (batch.select(used).to_struct_array() for batch in batches)
        rows = (_with_json(row, array.type) for array in arrays for row in array.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"{file}, row {number}", dict.fromkeys(names, ...) | row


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
            fields = _lower(value, is_record=not depth).items()
            return {key: tidied for key, item in fields if (tidied := _tidy(item, depth + 1)) is not None}
        case list():
            return [_tidy(item, depth + 1) for item in value]
        case ValueError():
            raise value
    return value if value == value else None  # NaN is how pandas writes a gap


def _folded(word: Any) -> str:
    return str(word).strip().lower()


def _lower(item: _Item, is_record: bool = False) -> _Item:
    lowered = {_folded(key): value for key, value in item.items()}
    if len(lowered) < len(item) and (is_record or _role(lowered)):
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


def _first(item: _Item, names: _Words) -> Any:
    """The first of these fields that holds something, if any does."""
    return next((name for name in names if not _is_blank(item.get(name))), None)


def _take(item: _Item, names: _Words) -> Any:
    return item.pop(_first(item, names), None)


def _pluck(item: _Item, path: str) -> Any:
    """Remove and return a field, which may lie within others, as reward_model.ground_truth does."""
    outer, _, rest = path.partition(".")
    if path in item or not isinstance(item.get(outer), dict):
        return item.pop(path, None)
    value = _pluck(item[outer], rest)
    if not item[outer]:
        del item[outer]
    return value


def _literal(text: str) -> Any:
    """A list or an object as JSON or Python prints it, or None."""
    try:
        value = _JSON.decode(text)
    except (ValueError, RecursionError):
        try:
            value = json.loads(json.dumps(ast.literal_eval(text.strip())))
        except Exception:  # it has five kinds for bad text, which share no other base
            return None
    match value:
        case [str()] if re.search(r"""[^\\]['"]\s+['"]""", text):
            return None  # NumPy prints no commas, and Python joins such strings into one
    return _tidy(value) if isinstance(value, list | dict) else None


# ---- Documents


def documents(file: Path, text_column: str, separator: str | None = None) -> Iterator[str]:
    """A file's texts, one by one and none blank. `separator` ends one, and so does <|endoftext|>."""
    separator = separator or _END_OF_TEXT
    for where, record in _records(file, [text_column], separator):
        try:
            whole = _tidy(_lower(record, is_record=True)[text_column] if isinstance(record, dict) else record)
            if _is_blank(whole):
                continue
            texts = _as_text(whole, "a document").replace(_END_OF_TEXT, separator).split(separator)
        except KeyError:
            raise ValueError(
                f"{where}: no {text_column!r} among the fields {list(record)}; name one with --text-column, remove "
                "any line above a table's header, or choose other --extensions"
            ) from None
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
        if len(texts) > 1 or isinstance(record, str):  # only a whole field keeps the line breaks around it
            texts = [text.strip("\r\n") for text in texts]
        yield from filter(str.strip, texts)


# ---- Conversations

# The names that published files give to each thing. --fields adds a user's own.
_SYSTEMS = "system system_prompt system_message system_instruction systeminstruction".split()
_TURNS = "messages conversations conversation contents".split()
_PASSAGES = "context passage body".split()
_PROMPTS = "question instruction prompt problem query input".split()
_OPTIONS = "options choices".split()
_ANSWERS = "output completion solution response chosen answer target answerkey".split()  # the first found is the reply
_MARKS = "train training weight loss_weight loss_mask loss kto_tag label masked".split()
_REFUSED = (
    "image images image_url video videos audio audios train_detail tools functions tool_calls function_call".split()
)
_LISTS = {*_TURNS, *_OPTIONS, *_REFUSED, "history"}
_NAMES = _LISTS.union(_SYSTEMS, _PASSAGES, _PROMPTS, _ANSWERS, _MARKS, ["letters", "reward_model"])
# What each role of --fields takes the place of.
_REPLACED = {
    "system": _SYSTEMS,
    "prompt": _PROMPTS + _TURNS + _PASSAGES + _OPTIONS,
    "answer": ["answer", *_ANSWERS],
    "ignore": [],
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys("assistant gpt model bot".split(), "assistant")
_A_ROLE = r"""\{.*?\b(role|from)['"]\s*:\s*['"]"""
_PRINTED_TURNS = re.compile(rf"(?is)\s*(\[\s*{_A_ROLE}({'|'.join(_ROLES)})|{_A_ROLE}(assistant|gpt))\b")  # or one reply


class _Miscounted(ValueError):
    """An answer names an option's place as only the other way of counting does: from 1, or from 0."""


def conversations(
    files: _Files,
    fields: _Words = (),
    skip_bad: bool = False,
    limit: int | None = None,
    prompts_only: bool = False,
    first_place: int = 0,
) -> _Items:
    """The first `limit` conversations, as plain records. `fields` are the words of --fields.

    Their messages are perhaps a system turn, and then user and assistant in turn, up to a reply that is trained. With
    `prompts_only` that reply is "(none)", and a record also has its "row" as written, and "where" that is.
    `first_place` is the answer that names the first option, unless the files show it to be 1.
    """
    roles, source = _parse_fields(fields), os.path.commonpath(files)
    unseen = set().union(*roles.values())  # the columns of --fields that no record has had yet
    ignored = set(roles["ignore"])
    columns = _NAMES.union(unseen, *(name.split(".") for name in unseen)) - ignored
    rows, problems, marked = [], [], 0
    for where, written in (found for file in files for found in _records(file, () if prompts_only else columns)):
        try:
            row = _row(written, roles, prompts_only, unseen)
            record = _conversation(row, first_place)
        except _Miscounted as error:  # leaving such records out would misread all the others
            if first_place:
                raise ValueError(f"{where}: {error}") from None
            return conversations(files, fields, skip_bad, limit, prompts_only, first_place=1)
        except ValueError as error:
            problems.append(f"{where}: {error}")
            continue
        if not record:
            marked += 1
            continue
        rows.append(record)
        if prompts_only:
            record["messages"][-1]["content"] = "(none)"
            record.update(row=written if isinstance(written, dict) else {"messages": written}, where=where)
        else:
            _note_unused(row, f"of {source}; --fields can put it to use")
        # A later record may yet have a column of --fields, or show that options count from 1.
        if len(rows) == limit and not unseen and "letters" not in record:
            break

    if problems and not (rows and skip_bad):
        cure = f". {len(problems):,} record(s) are bad and {len(rows):,} good; --skip-bad leaves out the bad"
        raise ValueError(problems[0] + (cure if rows else ""))
    if missing := unseen - ignored:
        raise ValueError(f"--fields names {min(missing)!r}, but no record of {source} has it; check its spelling")
    if unseen:  # another source may have it
        _notice(f"{source} has no {min(unseen)!r} for --fields to ignore")
    if problems:
        _notice(f"{source}: left out {len(problems):,} bad record(s), such as {problems[0]}")
    if marked:
        _notice(f"{source}: {marked:,} record(s) marked as not for training are left out; see --fields ignore=NAME")
    if not rows:
        raise ValueError(f"{source} holds no conversations")
    return rows[:limit]


def _parse_fields(words: _Words) -> _Item:
    """The columns for each role."""
    roles = defaultdict(list)
    role = ""
    for word in filter(None, ",".join(words).lower().split(",")):
        role, column = map(str.strip, word.split("=", 1) if "=" in word else (role, word))
        if role not in _REPLACED or not column:
            raise ValueError(f"--fields takes system=, prompt=, answer= or ignore=, and columns; not {word!r}")
        roles[role].append(column)
    return roles


def _row(written: Any, roles: _Item, prompts_only: bool, unseen: set[str]) -> _Item:
    """A record's fields, under the usual names. Whatever uses one takes it out, so what is left was not used."""
    row = _tidy(written)
    if _is_records(row):
        raise ValueError("this is an array of records, and not of turns. A file that is one array is named .json")
    if isinstance(row, list):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise ValueError("a conversation needs more than plain text. A table that was saved as .txt is named .tsv")
    found = {name: value for name in set().union(*roles.values()) if (value := _pluck(row, name)) is not None}
    unseen -= set(found)
    for role, names in roles.items():
        values = [found[name] for name in names if name in found]
        if not values and role in ("prompt", "answer"):
            raise ValueError(f"--fields names {names[0]!r} as the {role}, but it is null or missing")
        if usual := _REPLACED[role]:
            _note_unused({name: row.pop(name) for name in usual if name in row}, "beside --fields")
            texts = (_as_text(value, f"the {role}") for value in values if not _is_blank(value))
            row[usual[0]] = values[0] if len(values) == 1 else "\n\n".join(texts)
    if prompts_only:  # the reward may use these as it likes
        return {key: row[key] for key in row if key not in (*_ANSWERS, "label")} | {"answer": "(none)"}
    if not row.keys() & _ANSWERS and (truth := _pluck(row, "reward_model.ground_truth")) is not None:
        row["answer"] = truth  # verl's layout
    return row


def _note_unused(item: _Item, place: str) -> None:
    for key, value in item.items():
        if not _is_blank(value):
            _notice(f"not used: {key!r} {place}")


def _conversation(row: _Item, first_place: int) -> _Item | None:
    """None if there is nothing to train on."""
    _read_printed(row)
    if not row.keys() & {"completion", *_TURNS} and _folded(row.get("label")) == "false":
        raise ValueError(
            "a label of False may mean 'do not train', or be a fact about the row. To train on every row, give "
            "--fields ignore=label or answer=label; to leave out such rows, name the column train"
        )
    if not _is_trained(row, "the record"):
        return None
    history = _take(row, ["history"]) or []
    if not isinstance(history, list):
        raise ValueError("history must be a list of [prompt, reply] pairs; --fields ignore=history passes over it")
    turns = _from_pairs(history) + _exchange(row, first_place)
    if _role(turns[0]) != "system" and (system := _take(row, _SYSTEMS)):
        turns.insert(0, _turn("system", system.get("parts", system) if isinstance(system, dict) else system))
    messages = _messages(turns)
    if not messages:
        return None

    # An answer that is left beside the reply is what RL and evaluation grade against.
    record: _Item = {"messages": messages}
    answer = _take(row, ["answer"])
    if isinstance(answer, _Scalar):
        record["answer"] = _as_text(answer, "the answer")
    elif _is_list_of(answer, _Scalar):
        record["answer"] = [_as_text(one, "each answer") for one in answer]
    else:
        row["answer"] = answer
    if _is_list_of(row.get("letters"), str) and record.get("answer", messages[-1]["content"]) in row["letters"]:
        record["letters"] = row.pop("letters")
    return record


def _read_printed(row: _Item) -> None:
    """Read back lists that were printed as text. JSON in answer to a plain question is what the model should write."""
    asks_in_turns = _PRINTED_TURNS.match(str(row.get(_first(row, _PROMPTS))))
    for key, text in row.items():
        if not isinstance(text, str):
            continue
        may_be_turns = key in _PROMPTS + _ANSWERS and (asks_in_turns or isinstance(text, _Cell))
        if key in _LISTS or (may_be_turns and _PRINTED_TURNS.match(text)):
            if (value := _literal(text)) is not None:
                _notice(f"printed lists in {key!r} are read as lists")
                row[key] = value
            elif re.fullmatch(r"""(?s)\s*(\[.*\]|\[\s*[{'"].*)\s*""", text):
                raise ValueError(f"{key} looks like a printed list, but is neither JSON nor Python; save it as JSONL")


def _is_trained(item: _Item, name: str) -> bool:
    """Take out an item's marks, and say whether they allow training. What the model cannot learn is refused."""
    if key := _first(item, _REFUSED):
        raise ValueError(
            f"{name} has {key}, but the model learns only from text and its calculator; "
            "--fields ignore=NAME passes over a record's field"
        )
    allowed = True
    for key in item.keys() & _MARKS:
        mark = item[key]
        if isinstance(mark, list) and 0 in mark and key != "label":
            raise ValueError(f"{name} has a list in {key}; put each mark on its turn, or give --fields ignore={key}")
        # A label of 0 names a class, except in KTO's files, and a loss of 0 is a score.
        takes_numbers = key != "loss" and (key != "label" or "completion" in item)
        said = _folded(mark).removesuffix(".0")
        if said in ("true", "false") or (takes_numbers and said in ("0", "1")):
            allowed &= (said in ("true", "1")) != (key == "masked")
            del item[key]
    return allowed


def _exchange(row: _Item, first_place: int) -> list:
    """A record's turns, still as they were written."""
    prompt, key = _first(row, _PROMPTS), _first(row, _ANSWERS)
    if turns := _take(row, [name for name in _TURNS if isinstance(row.get(name), list)]):
        turns = _from_pairs(turns)
        if not key or _role(turns[-1]) != "user":
            return turns
    elif _is_list_of(row.get("chosen"), dict) and _role(row["chosen"][0]) != "assistant":
        return row.pop("chosen")  # it repeats the prompt
    elif not (prompt and key):
        raise ValueError(
            "a conversation needs messages, or a prompt and an answer that are not blank (--fields names their "
            f"columns; a table's header is its first line); found the keys {list(row)}, leaving out any null"
        )
    elif isinstance(row[prompt], list):
        turns = row.pop(prompt)
    else:
        turns = [_turn("user", _question(row, prompt, key, first_place))]

    reply = row.pop(key)
    if _is_list_of(reply, _Scalar):  # any is right, and the first is trained
        row["answer"], reply = reply, reply[0]
    if _is_list_of(reply, dict):
        return turns + reply
    return [*turns, reply if isinstance(reply, dict) else _turn("assistant", _as_text(reply, "the answer"))]


def _question(row: _Item, prompt: str, key: str, first_place: int) -> str:
    """The prompt with its passage, input and options. If the answer names an option, the row gets that letter."""
    question = _as_text(row.pop(prompt), "the question")
    while name := _first(row, [*_PASSAGES, "input"]):
        text = row.pop(name)
        if _is_list_of(text, str):
            text = "\n\n".join(text)
        text = _as_text(text, f"{name}, which joins the prompt unless you give --fields ignore={name},")
        is_repeated = text == question or (len(text) > 20 and text in question)  # a short one may be there by chance
        if not is_repeated or (prompt, name) == ("instruction", "input"):
            _notice(f"{name!r} is joined to the prompt")
            question = f"{question}\n\n{text}" if name == "input" else f"{text}\n\n{question}"

    match _take(row, _OPTIONS):
        case None:
            return question
        case {"label": list(labels), "text": list(texts)}:  # as in ARC
            given: Any = zip(labels, texts, strict=True)
        case dict(by_label):
            given = by_label.items()
        case list(texts):
            given = zip("ABCDEFGHIJKLMNOPQRSTUVWXYZ"[: len(texts)], texts, strict=True)
        case text:
            return f"{question}\n{text}"
    options = {str(label).upper(): _as_text(text, "an option") for label, text in given if text is not None}
    if letter := _letter(row[key], options, first_place):
        row |= {key: letter, "letters": list(options)}
        # With the letter after "=" and no space, it is the same token as the reply.
        lines = "".join(f"- {text}={name}\n" for name, text in options.items())
        return f"Multiple Choice question: {question}\n{lines}\nRespond only with the letter of the correct answer."
    if letter := _letter(row.get("answer"), options, first_place):  # beside a worked solution
        row["answer"] = letter
    return question + "".join(f"\n{name}. {text}" for name, text in options.items())


def _letter(answer: Any, options: _Item, first_place: int) -> str | None:
    """The option that an answer names by its letter or, as in MMLU, by its place. None if it is just text."""
    said, texts = str(answer).strip(), options.values()
    if said not in texts:
        said = re.sub(r"(?i)(\.0+)?(e\+0+)?$", "", said)  # as pandas and spreadsheets may write a whole number
    letter = said if said in options else None
    if not letter and said.isdecimal() and (type(answer) is int or said not in texts):
        _notice("a number among the answers is an option's place: from 0, or from 1 if any is the count of options")
        letter = dict(enumerate(options, first_place)).get(int(said))
        if not letter and said not in texts:
            if int(said) in (0, len(options)):
                raise _Miscounted("some answers count the options from 0, and some from 1; write them as letters")
            raise ValueError(f"the answer {said} is no option, and no place among them")
    if letter and said in texts and options[letter] != said:
        raise ValueError(
            f"the answer {said} could be option {letter} or the option that reads {said}; write each option and "
            "the answer so that they cannot be confused, or put the options in the question"
        )
    return letter


def _messages(turns: list) -> _Items:
    """Strict turns, which are all that the model knows, up to the last one that teaches something."""
    roles: list = []
    contents = []
    for number, turn in enumerate(turns, 1):
        role = _role(turn)
        if not role:
            raise ValueError(f"message {number} needs the role system, user or assistant, but is {turn!r:.60}")
        has_begun = roles not in ([], ["system"])
        if role == "system" and has_begun:
            role = "user"
        parts = _parts(turn, role, f"message {number}")
        if not parts:
            if has_begun or role == "assistant":
                raise ValueError(f"the content of message {number} must be some text")
            continue
        if roles[-1:] != [role]:
            roles.append(role)
            contents.append(parts)
        else:
            _notice("turns that run on from the same side are joined")  # as in the server
            contents[-1] += [parts[0] | {"type": "text", "text": "\n\n"}, *parts]
    for role in ("user", "assistant"):
        if role not in roles:
            raise ValueError(f"the {role} never speaks, so there is nothing to learn")

    messages = list(map(_turn, roles, map(_content, contents)))
    if (first := roles.index("assistant")) < roles.index("user"):
        _notice("an opening greeting answers an empty question")
        messages.insert(first, _turn("user", ""))
    while roles:
        parts = contents.pop()
        if roles.pop() == "assistant" and any("train" not in part for part in parts):
            return messages
        _notice("turns after the last reply that is trained are dropped")
        messages.pop()
    return []


def _parts(turn: _Item, role: str, name: str) -> _Items:
    kinds = ["text", "python", "python_output"] if role == "assistant" else ["text"]
    is_trained = _is_trained(turn, name)
    _take(turn, ["role", "from"])
    content = _take(turn, ["content", "value", "parts", "text"])
    _note_unused(turn, "of a turn")
    if content is None:
        return []
    parts: list = []
    for given in content if isinstance(content, list) else [_as_text(content, f"the content of {name}")]:
        part = given if isinstance(given, dict) else {"text": given}
        kind, text = _folded(part.pop("type", "text")), part.pop("text", None)
        if kind not in kinds or not isinstance(text, str):
            raise ValueError(f"each part of {name} needs a text and a type among: {', '.join(kinds)}")
        parts.append({"type": kind, "text": text})
        if not (_is_trained(part, name) and is_trained) and role == "assistant":
            parts[-1]["train"] = False
        _note_unused(part, "of a part")
    return parts


def _turn(role: str, content: Any) -> _Item:
    return {"role": role, "content": content}


def _role(turn: Any) -> str:
    name = isinstance(turn, dict) and turn.get("role", turn.get("from"))
    return _ROLES.get(_folded(name), "")


def _is_records(value: Any) -> bool:
    return _is_list_of(value, dict) and not _role(_lower(value[0]))


def _content(parts: _Items) -> str | _Items:
    """A string if it is all text to train on."""
    if any(part["type"] != "text" or "train" in part for part in parts):
        return parts
    return _as_text("".join(part["text"] for part in parts), "the content of each message")


def _from_pairs(items: list) -> list:
    """Turns, where an item may hold both a prompt and its reply, or be a role and its text."""
    if all(_is_list_of(item, str) and len(item) == 2 for item in items):
        if all(first.lower() in _ROLES for first, _ in items):
            return [_turn(*item) for item in items]
        items = [{"user": prompt, "assistant": reply} for prompt, reply in items]
    turns = []
    for item in items:
        if isinstance(item, dict) and not _first(item, ["role", "from"]):
            if system := _take(item, _SYSTEMS):
                turns.append(_turn("system", system))
            turns.append(_turn("user", _take(item, ["user", "human", *_PROMPTS])))
            item |= _turn("assistant", _take(item, [*_ROLES, *_ANSWERS]))
        turns.append(item)
    return turns
