"""Read the files and shapes that people publish: mixed folders, CSV, .json, Arrow, .zst, other names for fields.

common.py loads this file when it meets something that is not plain, and gets plain records back. To see them:

    ./run.sh convert FILE --out OUT.jsonl

Importing common.py here would make a cycle, so it passes in the few of its functions that are needed.
"""

import ast
import csv
import io
import itertools
import json
import re
import string
import warnings
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

_Item = dict[str, Any]  # a record, a turn or a part
_Records = Iterator[tuple[Any, Any]]  # each with its line; a bad one is its error
_MAX_FIELD = 1 << 27  # characters in a CSV field
_MAX_JSON = 1 << 30  # characters in a .json file, which is read whole


class BadFile(Exception):
    """Its message names the file, the line and the cause."""


# ---- Folders

_PROSE = (".txt", ".md")
_FORMATS = "the formats are .txt .md .jsonl .ndjson .json .csv .tsv .parquet .arrow, also as .gz or .zst"


def choose_files(
    path: Path,
    found: list[Path],
    formats: dict[Path, str],
    split: str | None,
    column: str,
    extensions: Sequence[str],
    notice: Callable,
) -> list[Path]:
    """Which of the files under `path` are data. `formats` has those that can be read. `column` asks for text."""
    found = _without_other_splits(path, found, split, notice)
    endings = tuple("." + name.lstrip("*.") for names in extensions for name in names.split(",") if name)
    if not path.is_dir():
        files = [path] * (path in formats or path.name.lower().endswith(endings))
    elif endings:
        files = [file for file in found if file.name.lower().endswith(endings)]
    else:
        files = [file for file in found if file in formats]
    if path.is_dir() and column and not endings:
        files = [file for file in files if not _is_settings(file, column)] or files
        if any(formats[file] not in _PROSE for file in files):  # beside records, a README describes them
            found = [file for file in found if not _is_card(file)]
            cards, files = [file for file in files if file not in found], [file for file in files if file in found]
            if cards:
                notice(f"{path}: left out {len(cards)} file(s) of notes on the data, such as {cards[0].name}")

    others = sorted(set(found) - set(files), key=_size, reverse=True)
    cure = "--extensions names the files to read, as in --extensions .md or, for source code, --extensions .py"
    if not files:
        raise BadFile(f"found nothing to read in {path}: {_FORMATS}" + f". For others, {cure}" * bool(column))
    if others and column and not endings:
        lost, kept = sum(map(_size, others)), sum(map(_size, files))
        if lost > kept or all(map(_is_card, files)):
            raise BadFile(
                f"{path}: only {kept:,} bytes would be read, such as {files[0].name}, and {lost:,} left out, such as "
                f"{others[0].name}. {cure}; --text-column names the field of a .json"
            )
    if others:
        notice(f"{path}: left out {len(others)} file(s) of other formats or of settings, such as {others[0].name}")
    return files


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0  # a link may be broken


def _is_card(file: Path) -> bool:
    return bool(re.fullmatch(r"(?i)(readme|licen[cs]e|citation)(\.md|\.txt)?", file.name))


def _is_settings(file: Path, column: str) -> bool:
    """A .json such as package.json, which is one object and holds no document."""
    if "dataset_info" in file.name:
        return True
    if file.suffix.lower() != ".json":
        return False
    with file.open("rb") as opened:
        start = opened.read(1 << 20)
    text = start.decode(json.detect_encoding(start), "replace").lstrip().lower()
    return text.startswith("{") and not re.search(rf'"\s*{re.escape(column)}\s*"\s*:', text)


def _without_other_splits(path: Path, found: list[Path], split: str | None, notice: Callable) -> list[Path]:
    """Of a folder from `datasets.save_to_disk`, only the rows of one split, and neither its notes nor its cache."""
    dropped: set[Path] = set()
    with_splits = [file for file in found if file.name == "dataset_dict.json"]
    if split and not with_splits:
        raise BadFile(f"{path} has no split called {split}: only named data sets and saved ones have splits")
    for listing in with_splits:
        folder, wanted, names = listing.parent, split or "train", _read_listing(listing, "splits")
        if wanted not in names:
            raise BadFile(f"{folder} has no split called {wanted}; name one of its folders: {', '.join(names)}")
        if others := [name for name in names if name != wanted]:
            notice(f"{folder}: reading the split {wanted}, and not {', '.join(others)}")
        dropped |= {listing, *(file for file in found for name in others if folder / name in file.parents)}
    for listing in found:
        if listing.name == "state.json" and (info := listing.with_name("dataset_info.json")) in found:
            rows = {listing.with_name(entry["filename"]) for entry in _read_listing(listing, "_data_files")}
            if missing := sorted(rows - set(found)):
                raise BadFile(f"{missing[0]} is missing, and {listing.name} says that it holds rows")
            beside = {file for file in found if file.parent == listing.parent and file.suffix == ".arrow"}
            dropped |= {listing, info} | (beside - rows)
    return [file for file in found if file not in dropped]


def _read_listing(file: Path, key: str) -> Any:
    try:
        return json.loads(file.read_bytes())[key]
    except (ValueError, KeyError, TypeError):
        raise BadFile(f"{file} is not as datasets.save_to_disk writes it: it needs JSON with {key}") from None


# ---- Files


def open_zst(path: Path, mode: str) -> Any:
    stream = pa.CompressedInputStream(str(path), "zstd")
    if Path(path.stem).suffix.lower() in (".csv", ".tsv", ".parquet", ".arrow"):  # their readers go back and forth
        with stream:
            return io.BufferedReader(io.BytesIO(stream.read()))
    return io.BufferedReader(stream)


def arrow_records(file: Any, columns: Container[str] | None) -> _Records:
    """Columns that are not wanted hold `...`."""
    if file.peek(6).startswith(b"ARROW1"):
        table = pa.ipc.open_file(file)
        batches: Any = map(table.get_batch, range(table.num_record_batches))
    else:
        batches = table = pa.ipc.open_stream(file)
    names = table.schema.names
    used = [name for name in names if columns is None or name.strip().lower() in columns]
    rows = (row for batch in batches for row in batch.select(used).to_pylist())
    return enumerate((dict.fromkeys(names, ...) | row for row in rows), 1)


class _Cell(str):
    """A table's cell that opens with a bracket. Unlike a string in JSON, it may stand for a list."""

    may_be_list = True


def csv_records(text: IO[str], path: Path, lines_of: Callable, notice: Callable) -> _Records:
    """The rows of a table, by its headings. The header tells the delimiter."""
    filled = ((index, line) for index, line in enumerate(lines_of(text, path)) if line.strip(",;\t \n"))
    skipped, header = next(filled, (0, ""))
    is_tsv = ".tsv" in map(str.lower, path.suffixes)
    delimiter = max("\t,;" if is_tsv else ",;\t", key=header.count)
    if named := re.fullmatch(r"sep=(.)\s*", header, re.IGNORECASE):  # Excel's way to name the delimiter
        delimiter = named[1]
        skipped, header = next(filled, (skipped, ""))
    csv.field_size_limit(_MAX_FIELD)

    def read(quoting: Any = csv.QUOTE_MINIMAL) -> Any:
        text.seek(0)
        # Files that were joined keep a byte-order mark each.
        lines = (line.removeprefix("\ufeff") for line in itertools.islice(lines_of(text, path), skipped, None))
        return csv.reader(
            lines, delimiter=delimiter, skipinitialspace=f"{delimiter} " in header, quoting=quoting, strict=True
        )

    quoting: Any = csv.QUOTE_MINIMAL
    if delimiter == "\t":  # many programs write tabs with no quoting at all
        try:
            sum(1 for _ in read())
        except csv.Error:
            notice(f"{path}: its quotation marks do not enclose whole fields, so they are read as text")
            quoting = csv.QUOTE_NONE
    reader, line = read(quoting), skipped + 1
    rule = f"a field that holds {delimiter!r} or a quotation mark goes in quotes, with its own quotes doubled"
    try:
        headings = [name.strip() for name in next(reader, ())]
        names = [name or f"column {at}" for at, name in enumerate(headings, 1)]
        if len({name.lower() for name in names}) < len(names):
            raise csv.Error("two columns have the same name")
        line = skipped + reader.line_num + 1
        for cells in reader:
            cells = [_Cell(cell) if re.match(r"\s*[\[{]", cell) else cell.lstrip("\ufeff") for cell in cells]
            said = [cell.strip().lower() for cell in cells if cell.strip()]
            if said and sorted(said) == sorted(name.lower() for name in headings if name):
                notice(f"{path}: the header comes again, as where files were joined, and is not trained on")
                headings = [name.strip() for name in cells]  # the next file's columns may be in another order
                names = [name or f"column {at}" for at, name in enumerate(headings, 1)]
            elif said and (len(cells) < len(names) or any(cells[len(names) :])):
                title = f" (line {skipped + 1} is taken for the header: remove it if it is a title above that)"
                fault = f"{len(cells)} fields under {len(names)} headings{title if len(names) == 1 else ''}"
                yield line, BadFile(f"{path}, line {line}: {fault}; {rule}")
            elif said:
                if delimiter == "\t" and any("\n" in cell and ("\t" in cell or len(cells) == 1) for cell in cells):
                    raise csv.Error("a quotation mark seems to join several rows into one (JSONL leaves no doubt)")
                yield line, {name: cell for name, cell in zip(names, cells, strict=False) if cell or name in headings}
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise BadFile(f"{path}, line {line}: {error}; {rule}") from None


def json_records(
    file: IO[str],
    path: Path,
    columns: Container[str] | None,
    check_text: Callable,
    parse_json: Callable,
    notice: Callable,
) -> _Records:
    """The elements of an array, or else one value after another. An array of turns is one record."""
    text = file.read(_MAX_JSON + 1)
    if len(text) > _MAX_JSON:
        raise BadFile(f"{path} is longer than the limit of {_MAX_JSON:,} characters for .json; use JSONL")
    text = check_text(text, path, 1).rstrip()
    at, end = 0, len(text)
    if (opening := re.match(r"\s*\[\s*(?=(\{)?)", text)) and text.endswith("]"):
        first = parse_json(text, opening.end(), path, 1 + opening[0].count("\n"))[0] if opening[1] else {}
        keys = set(map(str.lower, first))
        if not ("role" in keys or keys >= {"from", "value"}):
            at, end = opening.end(), end - 1
    line, counted, next_value = 1, 0, re.compile(r"[^\s,]").search
    while found := next_value(text, at, end):
        line += text.count("\n", counted, found.start())
        is_first, counted = not at, found.start()
        record, at = parse_json(text, counted, path, line)
        if at > end:
            raise BadFile(f"{path}, line {line}: not valid JSON (the array is never closed)")
        if is_first and at == len(text) and (key := _wrapped_key(record, columns)):
            notice(f"{path}: reading the list {key!r} as its records, and no other key")
            yield from ((f"{line}, record {number} of {key!r}", one) for number, one in enumerate(record[key], 1))
        else:
            yield line, record


def _wrapped_key(value: Any, columns: Container[str] | None) -> str | None:
    """Where an object keeps its one list of records, unless it is a record itself."""
    if not isinstance(value, dict) or columns is None:
        return None
    lists = [key for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
    if len(lists) != 1 or _role(first := _lower(value[lists[0]][0])):
        return None
    wanted = _ALL_NAMES if "" in columns else columns  # a user's reward wants every column
    others = [key for key in _lower(value) if key in wanted and key not in ("system", "label")]
    holds_conversations = others == [lists[0].lower()] and first.keys() & _NAMES_OF["turns"]
    return lists[0] if not others or holds_conversations else None


def _lower(item: _Item) -> _Item:
    return {key.strip().lower(): value for key, value in item.items()}


# ---- Conversations

# The names that published files give to each thing. `--fields` adds a user's own.
_NAMES_OF = {
    "system": ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction"),
    "history": ("history",),
    "turns": ("messages", "conversations", "conversation", "contents"),
    "passage": ("context", "passage", "body"),
    "prompt": ("question", "instruction", "prompt", "problem", "query", "input"),
    "options": ("options", "choices"),
    "answer": ("answer", "output", "completion", "solution", "response", "chosen", "target", "answerkey"),
    # False or 0 in one of these means "do not train on this", on a row, a turn or a part.
    "mark": ("train", "training", "weight", "loss_weight", "loss_mask", "loss", "kto_tag", "label"),
    "refused": ("image", "images", "image_url", "video", "videos", "audio", "audios", "train_detail")
    + ("tools", "functions", "tool_calls", "function_call"),
}
# Where a row has several prompts or answers, those that go together come first.
_PAIRS = [*zip(_NAMES_OF["prompt"][:4], _NAMES_OF["answer"][:4], strict=True)]
_PAIRS += itertools.product(_NAMES_OF["prompt"], _NAMES_OF["answer"])
_ALL_NAMES = {"masked", "reward_model"}.union(*_NAMES_OF.values())
_OR = "\x1e"  # parts the answers of which any is right, as in common.py
_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant")


def add_fields(fields: dict[str, list[str]], words: list[str], fail: Callable) -> dict[str, list[str]]:
    """`fields`, with what the words of one --fields add to it."""
    role = ""
    for word in ",".join(words).lower().split(","):
        role, column = map(str.strip, word.split("=", 1) if "=" in word else (role, word))
        if role not in ("system", "prompt", "answer", "ignore") or not column:
            fail(f"--fields takes system=, prompt=, answer= or ignore=, and columns; not {word!r}")
        fields.setdefault(role, []).append(column)
    return fields


class Converter:
    """Rewrites records of any shape as plain ones. It takes each field out as it uses it, and notes what is left."""

    def __init__(
        self, fields: dict, counts: Counter[str], as_text: Callable, as_reply: Callable, multiple_choice: Callable
    ) -> None:
        self._fields, self._counts = fields, counts
        self._as_text, self._as_reply, self._multiple_choice = as_text, as_reply, multiple_choice
        self._prompts_only = fields.get("answer") == []
        self._missing = set(itertools.chain(*fields.values()))  # until a record has them
        self._unused: dict[str, None] = {}
        outer = {name.partition(".")[0] for name in self._missing}
        self.columns = (_ALL_NAMES | self._missing | outer) - set(fields.get("ignore", ()))

    def notices(self) -> list[str]:
        found = [f"--fields names {name!r}, which no record has" for name in sorted(self._missing)]
        if self._unused and not self._prompts_only:
            found.insert(0, f"not used: {', '.join(self._unused)}. --fields can put a row's field to use")
        return found

    def __call__(self, record: Any) -> _Item | None:
        """None for a record that is marked as not for training. Raises ValueError, naming what is wrong."""
        if isinstance(record, list) and any(isinstance(item, dict) and not _has_role(item) for item in record):
            raise ValueError("this is an array of records, and not of turns. A file that is one array is named .json")
        row = self._unprinted(self._renamed(record)) if isinstance(record, dict) else {"messages": record}
        if not self._is_for_training(row, "the record"):
            return None
        if self._prompts_only:
            row = {key: value for key, value in row.items() if key not in _NAMES_OF["answer"]} | {"answer": "(none)"}
        plain = self._exchange(row)
        system = _take(row, _NAMES_OF["system"])
        history = _history(_take(row, _NAMES_OF["history"]) or [])
        plain["messages"] = self._messages(history + plain["messages"], system)
        self._note_unused(row)
        return plain

    def _renamed(self, record: _Item) -> _Item:
        """The columns that --fields names take the place of the usual ones."""
        named = set(itertools.chain(*self._fields.values()))
        if "answer" not in self._fields and not record.keys() & _NAMES_OF["answer"] and "reward_model" not in named:
            record = _with_nested(record, "reward_model.ground_truth", "answer")  # verl's layout
        for name in sorted(named - record.keys()):
            record = _with_nested(record, name, name)
        self._missing -= record.keys()
        row = _without_nulls(record)  # Parquet fills gaps with nulls
        chosen = {role: [row[name] for name in names if name in row] for role, names in self._fields.items() if names}
        row = {key: value for key, value in row.items() if all(key not in names for names in self._fields.values())}
        chosen.pop("ignore", None)
        for role, values in chosen.items():
            if role != "system" and not values:
                raise ValueError(f"--fields names {self._fields[role][0]!r} as the {role}, but it is null or missing")
            replaced = ("prompt", "turns", "passage", "options") if role == "prompt" else (role,)
            self._note_unused({name: row.pop(name) for kind in replaced for name in _NAMES_OF[kind] if name in row})
            texts = (self._as_text(value, f"the {role}") for value in values if not _is_blank(value))
            row[_NAMES_OF[role][0]] = values[0] if len(values) == 1 else "\n\n".join(texts)
        return row

    def _unprinted(self, row: _Item) -> _Item:
        """Read back a printed list: in a field that takes lists, or as turns or paragraphs in a table's cell."""
        for key, text in row.items():
            if key not in _ALL_NAMES or not isinstance(text, str) or not re.match(r"\s*[\[{(]", text):
                continue
            value, is_cell = _literal(text), isinstance(text, _Cell)
            takes_list = key in _NAMES_OF["turns"] + _NAMES_OF["options"] + _NAMES_OF["history"]
            has_roles = is_cell and re.search(r"""['"](role|from)['"]\s*:""", text)
            if value is None and (has_roles or (takes_list and re.fullmatch(r"(?s)\s*(\[.*\]|\[[{'\"].*)\s*", text))):
                raise ValueError(f"{key} looks like a printed list, but is neither JSON nor Python; save it as JSONL")
            is_turns = has_roles and all(map(_role, value if isinstance(value, list) else [value]))
            is_paragraphs = is_cell and key in _NAMES_OF["passage"] and _is_list_of(value, str)
            is_empty = value == [] and key not in _NAMES_OF["prompt"] + _NAMES_OF["answer"]
            if is_turns or is_paragraphs or is_empty or (takes_list and value is not None):
                row[key] = [value] if is_turns and isinstance(value, dict) else value
                self._counts[f"printed list(s) in {key!r} are read as lists"] += 1
            elif is_cell and key in _NAMES_OF["answer"] and isinstance(value, list):
                self._counts[f"printed list(s) in {key!r} are trained as text; several answers need JSONL"] += 1
        return row

    def _is_for_training(self, item: _Item, name: str) -> bool:
        """Take out an item's marks, and say whether they allow training. What the model cannot learn is refused."""
        for key in _NAMES_OF["refused"]:
            if not _is_blank(item.get(key)):
                cure = "--fields ignore=NAME passes over a record's field"
                raise ValueError(f"{name} has {key}, but the model learns only from text and its calculator; {cure}")
        allowed = not item.pop("masked") if isinstance(item.get("masked"), bool) else True
        for key in _NAMES_OF["mark"]:
            if isinstance(item.get(key), list) and 0 in item[key] and key != "label":
                raise ValueError(
                    f"{name} has a list in {key}; put each mark on its turn, or give --fields ignore={key}"
                )
            # A label of 0 names a class, except in KTO's files, and a loss of 0 is a score.
            takes_numbers = key not in ("label", "loss") or (key == "label" and "completion" in item)
            value = str(item.get(key)).strip().lower()
            if value in ("true", "false") or (takes_numbers and value in ("0", "1", "0.0", "1.0")):
                allowed &= value in ("true", "1", "1.0")
                del item[key]
        return allowed

    def _note_unused(self, item: _Item, place: str = "") -> None:
        self._unused |= {f"{key!r}{place}": None for key, value in item.items() if not _is_blank(value)}

    def _exchange(self, row: _Item) -> _Item:
        """A record's turns, still as they were written, and its answer and letters if it has them."""
        if turns := _take(row, [key for key in _NAMES_OF["turns"] if isinstance(row.get(key), list)]):
            name = next((name for name in _NAMES_OF["answer"] if not _is_blank(row.get(name))), None)
            turns = _from_pairs(turns)
            if name and _role(turns[-1]) == "user":
                return self._answered(turns, row, name)
            if name == "answer" and _is_list_of(row[name], str | int | float) and row[name]:
                return {"messages": turns, "answer": self._any_of(row.pop(name))}
            if name == "answer" and isinstance(row[name], str | int | float) and not isinstance(row[name], bool):
                plain = {"messages": turns, "answer": self._as_text(row.pop(name), "the answer")}
                if isinstance(row.get("letters"), list) and plain["answer"] in row["letters"]:
                    plain["letters"] = row.pop("letters")
                return plain
            return {"messages": turns}
        chosen = row.get("chosen")
        if isinstance(chosen, list) and chosen and _role(chosen[0]) != "assistant":  # it repeats the prompt
            return {"messages": self._reply(row, "chosen")}

        pairs = [pair for pair in _PAIRS if row.keys() >= set(pair)]
        if not pairs and row.keys() - {"answer"} == {"text"}:
            raise ValueError("a conversation needs more than plain text. A table that was saved as .txt is named .tsv")
        if not pairs:
            shapes = (
                "messages, or a prompt and an answer (--fields names their columns; a table's header is its first line)"
            )
            raise ValueError(f"a conversation needs {shapes}; found the keys {list(row)}, leaving out any null")
        prompt_key, answer_key = min(pairs, key=lambda pair: any(_is_blank(row[name]) for name in pair))
        if isinstance(row[prompt_key], list):
            return self._answered(row.pop(prompt_key), row, answer_key)

        question, options = self._question(row, prompt_key), _take(row, _NAMES_OF["options"])
        lettered = self._lettered(options) if isinstance(options, list | dict) else {}
        if lettered and (letter := self._letter(row[answer_key], lettered)):
            del row[answer_key]
            return self._multiple_choice(question, lettered.values(), lettered, letter)._asdict()
        if lettered:
            options = "\n".join(f"{letter}. {text}" for letter, text in lettered.items())
        if options is not None:
            question += "\n" + self._as_text(options, "the options")
        plain = self._answered([{"role": "user", "content": question}], row, answer_key)
        if answer_key == "solution" and (answer := _take(row, ["answer"])) is not None:
            plain["answer"] = self._as_text(self._letter(answer, lettered) or answer, "the answer")
        return plain

    def _question(self, row: _Item, prompt_key: str) -> str:
        """The prompt, with its passage before it and its input after it."""
        question = self._as_text(row.pop(prompt_key), "the question")
        for key in (*_NAMES_OF["passage"], "input"):
            if (text := _take(row, [key])) is None:
                continue
            if isinstance(text, list) and all(isinstance(paragraph, str) for paragraph in text):
                text = "\n\n".join(text)
            text = self._as_text(text, f"{key}, which joins the prompt unless you give --fields ignore={key},")
            is_repeated = text == question or (
                len(text) > 20 and text in question
            )  # a short one may be there by chance
            if is_repeated and (key, prompt_key) != ("input", "instruction"):
                self._counts[f"prompt(s) hold their {key!r} already"] += 1
            else:
                question = f"{question}\n\n{text}" if key == "input" else f"{text}\n\n{question}"
                self._counts[f"prompt(s) are joined with {key!r}"] += 1
        return question

    def _answered(self, turns: list[Any], row: _Item, name: str) -> _Item:
        if row[name] and _is_list_of(row[name], str | int | float):
            answers = row.pop(name)
            return {"messages": [*turns, self._as_reply(answers[0])], "answer": self._any_of(answers)}
        return {"messages": turns + self._reply(row, name)}

    def _any_of(self, answers: list[Any]) -> str:
        self._counts["answer(s) are lists, of which any one is right and the first is trained"] += 1
        return _OR.join(self._as_text(answer, "each answer") for answer in answers)

    def _reply(self, row: _Item, name: str) -> list[Any]:
        if name == "chosen":
            self._counts["record(s) of preferences are trained on 'chosen' alone"] += 1
        reply = row.pop(name)
        if reply and isinstance(reply, list | dict):
            return reply if isinstance(reply, list) else [reply]
        return [self._as_reply(reply)]

    def _lettered(self, options: Any) -> dict[str, str]:
        if isinstance(options, list):
            options = dict(zip(string.ascii_uppercase[: len(options)], options, strict=True))
        elif options.keys() == {"label", "text"}:  # as in ARC
            options = dict(zip(options["label"], options["text"], strict=True))
        return {str(key).upper(): self._as_text(text, "an option") for key, text in options.items() if text is not None}

    def _letter(self, answer: Any, options: dict[str, str]) -> str | None:
        """The option that an answer names by its letter or, as in MMLU, by its place. None if it is just text."""
        said = str(answer).strip()
        if re.fullmatch(r"\d\.0", said) and not any(re.fullmatch(r"[\d.]+", text) for text in options.values()):
            said = said[0]  # as pandas writes a column of whole numbers that has a gap
        is_place = said not in options and said.isdecimal() and (type(answer) is int or said not in options.values())
        letter = [*options][int(said)] if is_place and int(said) < len(options) else said
        if letter not in options:
            if is_place and options and said not in options.values():
                raise ValueError(f"the answer {said} is no option, and no place among them counted from 0")
            return None
        if said in options.values() and options[letter] != said:
            raise ValueError(
                f"the answer {said} could be option {letter} or the option that reads {said}; write each option and "
                "the answer so that they cannot be confused, or put the options in the question"
            )
        if is_place:
            self._counts["answer(s) are taken as the place of an option, counted from 0"] += 1
        return letter

    def _messages(self, turns: list[Any], system: Any) -> list[_Item]:
        if not all(isinstance(turn, dict) for turn in turns):
            raise ValueError("the messages must be a list of objects with a role and a content")
        messages: list[_Item] = []
        for number, turn in enumerate(map(dict, turns), 1):
            role, given, name = _role(turn), _take(turn, ["role", "from"]), f"message {number}"
            if not role:
                raise ValueError(f"{name} has the role {given!r}, and not system, user or assistant")
            if role == "system" and any(message["role"] != "system" for message in messages):
                role = "user"
            is_trained = self._is_for_training(turn, name)
            key = next((key for key in ("content", "value", "parts", "text") if turn.get(key) is not None), "content")
            if (content := turn.pop(key, None)) or role != "system":
                self._add_turn(messages, role, self._content(content, role, is_trained, name), name)
            self._note_unused(turn, " of a turn")
        spoken = [message["role"] for message in messages if message["role"] != "system"]
        if "user" not in spoken:
            raise ValueError("the user never speaks, so there is nothing to answer")
        if spoken[0] == "assistant":
            self._counts["opening greeting(s) answer an empty question"] += 1
        if system is not None:
            text = self._content(system.get("parts") if isinstance(system, dict) else system, "system", True, "system")
            if not messages or messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": text})
            elif messages[0]["content"] != text:
                self._note_unused({"system": text}, " beside a system turn")
        return messages

    def _add_turn(self, messages: list[_Item], role: str, content: Any, name: str) -> None:
        """The model knows only strict turns, so one side's running turns are joined, as in the server."""
        if not messages or messages[-1]["role"] != role:
            return messages.append({"role": role, "content": content})
        self._counts["turn(s) that run on from the same side are joined"] += 1
        if not content:
            raise ValueError(f"{name} is empty")
        gap = [content[0] | {"type": "text", "text": "\n\n"}] if role == "assistant" else "\n\n"
        messages[-1]["content"] += gap + content

    def _content(self, content: Any, role: str, is_trained: bool, name: str) -> Any:
        """An assistant's parts, or anyone else's text."""
        kinds = ("text", "python", "python_output") if role == "assistant" else ("text",)
        what = f"the content of {name}"
        parts: list[_Item] = []
        for part in content if isinstance(content, list) else [self._as_text(content, what)]:
            part = dict(part) if isinstance(part, dict) else {"text": part}
            kind, text = str(part.pop("type", None) or "text").lower(), part.pop("text", None)
            if kind not in kinds or not isinstance(text, str):
                raise ValueError(f"each part of {what} needs a text and a type among: {', '.join(kinds)}")
            mark = {} if self._is_for_training(part, name) and is_trained else {"train": False}
            self._note_unused(part, " of a part")
            parts.append({"type": kind, "text": text} | mark)
        return parts if role == "assistant" else self._as_text("".join(part["text"] for part in parts), what)


def _is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def _take(item: _Item, names: Iterable[str]) -> Any:
    """Remove and return the first of these fields that holds something."""
    return next((item.pop(name) for name in names if not _is_blank(item.get(name))), None)


def _role(turn: Any) -> str:
    name = (turn.get("role") or turn.get("from")) if isinstance(turn, dict) else None
    return _ROLES.get(str(name).strip().lower(), "")


def _has_role(turn: _Item) -> bool:
    return bool(turn.keys() & {"role", "from", "content", "value"})


def _is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _literal(text: str) -> Any:
    """A list or an object as JSON or Python prints it, or None. Decimals stay as they were written."""
    try:
        return json.loads(text, parse_float=str, object_hook=_lower)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            value = json.loads(json.dumps(ast.literal_eval(text.strip())), object_hook=_lower)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
    # NumPy prints no commas, and Python joins such strings into one.
    is_joined = _is_list_of(value, str) and len(value) == 1 and re.search(r"""['"]\s+['"]""", text)
    return value if isinstance(value, list | dict) and not is_joined else None


def _without_nulls(item: _Item) -> _Item:
    return {key: value for key, value in item.items() if value is not None}


def _with_nested(record: _Item, path: str, name: str) -> _Item:
    """The record with the value at a dotted path, such as reward_model.ground_truth, moved to the top as `name`."""
    outer, _, rest = path.partition(".")
    if not isinstance(inner := record.get(outer), dict):
        return record
    inner = dict(_with_nested(inner, rest, rest))
    return record | {name: inner.pop(rest), outer: _without_nulls(inner) or None} if rest in inner else record


def _from_pairs(items: list[Any]) -> list[Any]:
    """Turns, where an item may hold both a prompt and its reply."""
    if all(_is_list_of(item, str) and len(item) == 2 and item[0].lower() in _ROLES for item in items):
        return [{"role": role, "content": text} for role, text in items]
    turns = []
    for item in items:
        if _is_list_of(item, str) and len(item) == 2:
            item = dict(zip(("user", "assistant"), item, strict=True))
        keys = item.keys() if isinstance(item, dict) and not _has_role(item) else ()
        sides = [("user", "assistant"), ("human", "assistant"), ("human", "gpt"), ("user", "bot"), *_PAIRS]
        if pair := next((pair for pair in sides if set(pair).issubset(keys)), None):
            rest = {key: value for key, value in item.items() if key not in pair}
            if system := _take(rest, _NAMES_OF["system"]):
                turns.append({"role": "system", "content": system})
            turns += [
                {"role": "user", "content": item[pair[0]]},
                rest | {"role": "assistant", "content": item[pair[1]]},
            ]
        else:
            turns.append(item)
    return turns


def _history(pairs: Any) -> list[_Item]:
    if not isinstance(pairs, list) or not all(map(_role, turns := _from_pairs(pairs))):
        raise ValueError("history must be a list of [prompt, reply] pairs; --fields ignore=history passes over it")
    return turns


if __name__ == "__main__":
    raise SystemExit("error: the command is ./run.sh convert, or python tools/write_plain.py")
