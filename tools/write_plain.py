"""Write a file's records in the plain form, to show what was made of them. Training on the result is the same.

./run.sh convert chats.csv --out chats.jsonl                       conversations, as messages
./run.sh convert posts.csv --out posts.jsonl --text-column body    documents, as text
"""

import json
import sys
from itertools import islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import common


@common.stage
def main(argv: common.Words) -> None:
    parser = common.Parser(__doc__)
    parser.add_argument("file", type=common.parse_source, help="a file or a folder, as NAME[:SPLIT][:FIRST_N]")
    parser.flag("--out", Path, None, "the new .jsonl file", required=True)
    parser.flag("--text-column", str.lower, "", "read documents from this field, such as text, and not conversations")
    common.add_fields_flag(parser)
    args = parser.parse_args(argv)
    source, column, out = args.file, args.text_column, args.out
    if out.suffix != ".jsonl" or out.exists():
        parser.error("--out must be a .jsonl file that does not exist yet")
    if source.name in (*common.task_names(), "demo", "climbmix") or source.split == "heldout":
        parser.error("only your own files are converted; sft.py --preview 5 shows a named task, or what is held out")

    files = common.source_files(source, column)
    with common.feeder("convert", "converting") as convert:
        if column:
            documents = ({"text": text} for file in files for text in convert.documents(file, column))
            records = list(islice(documents, source.limit))
        else:
            records = convert.conversations(files, args.fields, args.skip_bad, source.limit)
    out.parent.mkdir(parents=True, exist_ok=True)
    with common.write_atomically(out) as file:
        file.writelines(f"{json.dumps(record, ensure_ascii=False)}\n".encode() for record in records)
    common.log(f"wrote {len(records):,} records to {out}")


if __name__ == "__main__":
    common.run_script(main)
