"""Write a file's records in the plain form, to show what was made of them. Training on the result is the same.

./run.sh convert chats.csv --out chats.jsonl                       conversations, as messages
./run.sh convert posts.csv --out posts.jsonl --text-column body    documents, as text
"""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import common
import tok


def _conversations(source: common.Source, fields: common.Fields | None) -> Iterator[dict[str, Any]]:
    for messages, answer, letters in common._read_conversations(source, fields):
        record: dict[str, Any] = {
            "messages": [turn for turn in messages if turn["content"]]
        }  # not a greeting's question
        if letters or answer != common._said(messages[-1]["content"]):
            record["answer"] = answer.split(common._OR) if common._OR in answer else answer
        yield record | {"letters": letters} if letters else record


@common.stage
def main(argv: Sequence[str] | None = None) -> None:
    parser = common.Parser(__doc__)
    parser.add_argument("file", help="a file or a folder")
    parser.flag("--out", Path, None, "the new .jsonl file", required=True)
    parser.flag("--text-column", str.lower, None, "read documents from this field, such as text, and not conversations")
    common.add_fields_flag(parser)
    args = parser.parse_args(argv)
    if args.out.suffix != ".jsonl" or args.out.exists():
        parser.error("--out must be a .jsonl file that does not exist yet")
    if args.text_column:
        part = tok._locate(args.file, args.text_column)
        records = [{"text": text} for text in tok._read_documents(part, args.text_column)]
    else:
        common.log("reading conversations; for documents, give --text-column text")
        records = list(_conversations(common.parse_source(args.file), args.fields))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with common.write_atomically(args.out) as file:
        file.writelines(json.dumps(record, ensure_ascii=False).encode() + b"\n" for record in records)
    common.log(f"wrote {len(records):,} records to {args.out}")


if __name__ == "__main__":
    common.run_script(main)
