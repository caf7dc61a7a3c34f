"""Evaluate a checkpoint: CORE, ChatCORE, bits per byte, or any task with answers.

    python core_eval.py --from runs/gpu/base --tasks core bpb --data runs/gpu/tokens --json runs/gpu/base/eval.json
    python core_eval.py --from runs/demo/sft --tasks arithmetic questions.jsonl --num-samples 8
    python core_eval.py --report runs/demo      # the report card, by tools/report.py

To put a model of another project through CORE, give a `Scorer` to `core_verdicts`, and the accuracies to `core_score`.
"""

import argparse
import functools
import itertools
import math
import os
import random
import re
import secrets
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.experimental import multihost_utils

import common

# ---- What CORE needs of a model


class Option(NamedTuple):
    """A prompt that ends in one possible answer."""

    tokens: np.ndarray
    start: int  # the tokens from here on are scored, each given all those before it; at least 1


class Score(NamedTuple):
    loss: float  # the mean over the scored tokens, in nats
    greedy: bool  # whether each of them is the model's first choice


class Scorer(NamedTuple):
    """Any model with its tokenizer."""

    encode: Callable[[str], Sequence[int]]  # BOS, then the text's tokens; called from several threads
    score: Callable[[list[list[Option]]], list[list[Score]]]  # gets all of a task's rows, so it may batch as it likes
    limit: int | None = None  # a hard limit on tokens; a longer prompt keeps its last ones


class Verdict(NamedTuple):
    correct: bool
    options: list[Option]
    scores: list[Score]  # the loss is NaN for an option with no token to score
    length: int  # of the longest prompt, before any cropping


# ---- CORE (arXiv 2406.11794)


class _CoreTask(NamedTuple):
    folder: str
    rows: int
    shots: int
    baseline: float  # the accuracy of guessing
    gpt2: float  # the published accuracies of GPT-2 at 124M and 1.6B parameters
    gpt2_xl: float
    delimiter: str = " "
    file: str = ""  # if it differs from the task's name


_LANGUAGE, _WORLD, _SENSE = "language_understanding", "world_knowledge", "commonsense_reasoning"
_SYMBOLS, _READING = "symbolic_problem_solving", "reading_comprehension"
_CORE = {
    "hellaswag_zeroshot": _CoreTask(_LANGUAGE, 10042, 0, 0.25, 0.3085, 0.5020, file="hellaswag"),
    "jeopardy": _CoreTask(_WORLD, 2117, 10, 0, 0.0019, 0.0920, "\nAnswer: ", file="jeopardy_all"),
    "bigbench_qa_wikidata": _CoreTask(_WORLD, 20321, 10, 0, 0.2827, 0.5310),
    "arc_easy": _CoreTask(_WORLD, 2376, 10, 0.25, 0.4125, 0.5950, "\nAnswer: "),
    "arc_challenge": _CoreTask(_WORLD, 1172, 10, 0.25, 0.2218, 0.2990, "\nAnswer: "),
    "copa": _CoreTask(_SENSE, 100, 0, 0.5, 0.6000, 0.6700),
    "commonsense_qa": _CoreTask(_SENSE, 1221, 10, 0.2, 0.2244, 0.2270),
    "piqa": _CoreTask(_SENSE, 1838, 10, 0.5, 0.6230, 0.7250, "\nAnswer: "),
    "openbook_qa": _CoreTask(_SENSE, 500, 0, 0.25, 0.2780, 0.3460),
    "lambada_openai": _CoreTask(_LANGUAGE, 5153, 0, 0, 0.3229, 0.5230),
    "hellaswag": _CoreTask(_LANGUAGE, 10042, 10, 0.25, 0.3079, 0.5120),
    "winograd": _CoreTask(_LANGUAGE, 273, 0, 0.5, 0.5788, 0.7143, file="winograd_wsc"),
    "winogrande": _CoreTask(_LANGUAGE, 1267, 0, 0.5, 0.4862, 0.5690),
    "bigbench_dyck_languages": _CoreTask(_SYMBOLS, 1000, 10, 0, 0.1550, 0.2470),
    "agi_eval_lsat_ar": _CoreTask(_SYMBOLS, 230, 3, 0.2, 0.2261, 0.2739),
    "bigbench_cs_algorithms": _CoreTask(_SYMBOLS, 1320, 10, 0, 0.4197, 0.4170),
    "bigbench_operators": _CoreTask(_SYMBOLS, 210, 10, 0, 0.0857, 0.1571),
    "bigbench_repeat_copy_logic": _CoreTask(_SYMBOLS, 32, 10, 0, 0.0312, 0.0938),
    "squad": _CoreTask(_READING, 10570, 10, 0, 0.0583, 0.3090),
    "coqa": _CoreTask(_READING, 7983, 0, 0, 0.1337, 0.2800),
    "boolq": _CoreTask(_READING, 3270, 10, 0.62, 0.5523, 0.6190, "\nAnswer: "),
    "bigbench_language_identification": _CoreTask(_LANGUAGE, 10000, 10, 0.091, 0.2566, 0.2500),
}
CORE_TASKS = tuple(_CORE)
_GPT2_NAMES, _GPT2_CORE = ("GPT-2", "GPT-2 XL"), (0.1139, 0.2565)
_BUNDLE_URL = "https://karpathy-public.s3.us-west-2.amazonaws.com/eval_bundle.zip"


class _Question(NamedTuple):
    kind: str
    texts: list[tuple[str, str]]  # each option's context and answer
    gold: int


def _task_file(name: str, bundle: Path | None) -> Path:
    """A task's file in `bundle`, or else in the default bundle, which is downloaded if need be."""
    members = {key: f"eval_data/{task.folder}/{task.file or key}.jsonl" for key, task in _CORE.items()}
    path = (bundle or common.data_dir() / "eval_bundle") / members[name]
    if path.is_file():
        return path
    if bundle:
        raise common.UserError(f"{path} is missing; give --bundle an unpacked eval_bundle, or leave it out to download")

    def check(file: Path) -> None:
        with zipfile.ZipFile(file) as archive:
            if archive.testzip() or {f"eval_bundle/{member}" for member in members.values()} - {*archive.namelist()}:
                raise ValueError("not the whole CORE bundle")

    zipped = common.data_dir() / "eval_bundle.zip"
    common.download({zipped: os.environ.get("JAXCHAT_BUNDLE_URL") or _BUNDLE_URL}, check)
    # Files are asked for by our own names, so the archive has no say in where anything is written.
    with common.lock_folder(path.parent, wait=True), zipfile.ZipFile(zipped) as archive:
        content = archive.read(f"eval_bundle/{members[name]}")
        with common.write_atomically(path) as file:
            file.write(content)
    return path


def _read_questions(path: Path) -> list[_Question]:
    questions = []
    for where, record in common.read_records(path):
        match record:
            case {"query": str(query), "choices": list(choices), "gold": int(gold)}:
                question = _Question("multiple_choice", [(query, choice) for choice in choices], gold)
            case {"context_options": list(contexts), "continuation": str(ending), "gold": int(gold)}:
                question = _Question("schema", [(context, ending) for context in contexts], gold)
            case {"context": str(context), "continuation": str(ending)}:
                question = _Question("language_modeling", [(context.strip(), ending)], 0)
            case _:
                raise common.UserError(f"{where}: this is not a row of a CORE task; unpack the bundle again")
        if not 0 <= question.gold < len(question.texts):
            raise common.UserError(f"{where}: gold is {question.gold}, but there are {len(question.texts)} options")
        questions.append(question)
    if not questions:
        raise common.UserError(f"{path} is empty; unpack the bundle again")
    random.Random(1337).shuffle(questions)
    return questions


def _common_length(sequences: Sequence[np.ndarray]) -> int:
    """How many leading tokens they all share."""
    shortest = min(map(len, sequences))
    differs = (np.stack([tokens[:shortest] for tokens in sequences]) != sequences[0][:shortest]).any(axis=0)
    return int(differs.argmax()) if differs.any() else shortest


def _options(scorer: Scorer, task: _CoreTask, questions: list[_Question], index: int) -> list[Option]:
    """One row's prompts, after its worked examples. Each is tokenized whole, since tokens can span a boundary."""
    others = len(questions) - 1
    drawn = random.Random(1234 + index).sample(range(others), min(task.shots, others))
    examples = [questions[at + (at >= index)] for at in drawn]
    lead = "".join(task.delimiter.join(example.texts[example.gold]) + "\n\n" for example in examples)
    kind, texts, _ = questions[index]
    prompts = [np.array(scorer.encode(lead + task.delimiter.join(text)), np.int32) for text in texts]
    if kind == "multiple_choice":
        start = _common_length(prompts)
        return [Option(tokens, start) for tokens in prompts]
    if kind == "schema":
        ending = _common_length([tokens[:0:-1] for tokens in prompts])
        return [Option(tokens, len(tokens) - ending) for tokens in prompts]
    return [Option(prompts[0], len(scorer.encode((lead + texts[0][0] + task.delimiter).strip())))]


def _likeliest(scores: Sequence[Score]) -> int:
    """The first on a tie. As in the published scores, a NaN wins if it comes first, and otherwise never."""
    return min(range(len(scores)), key=lambda index: scores[index].loss)


def core_verdicts(
    scorer: Scorer, name: str, bundle: Path | str | None = None, max_rows: int | None = None
) -> list[Verdict]:
    """Grade the rows of one of `CORE_TASKS`, in their shuffled order. Examples come from all rows, whatever the cap."""

    def crop(option: Option) -> Option:
        excess = max(0, len(option.tokens) - scorer.limit) if scorer.limit else 0
        return Option(option.tokens[excess:], max(1, option.start - excess))

    questions = _read_questions(_task_file(name, Path(bundle) if bundle else None))
    build = functools.partial(_options, scorer, _CORE[name], questions)
    whole = list(common.parallel_map(build, range(len(questions))[:max_rows]))
    rows = [[crop(option) for option in options] for options in whole]
    scored = scorer.score([[option for option in options if option.start < len(option.tokens)] for options in rows])
    if any(math.isnan(score.loss) for scores in scored for score in scores):
        raise common.UserError(f"the model gave a loss of NaN on {name}, so it has no score; check its weights")
    verdicts = []
    for index, (options, found) in enumerate(zip(rows, map(iter, scored), strict=True)):
        scores = [next(found) if start < len(tokens) else Score(math.nan, False) for tokens, start in options]
        kind, _, gold = questions[index]
        correct = scores[0].greedy if kind == "language_modeling" else _likeliest(scores) == gold
        verdicts.append(Verdict(bool(correct), options, scores, max(len(option.tokens) for option in whole[index])))
    return verdicts


_CHAT = {"arc-easy": 0.25, "arc-challenge": 0.25, "mmlu": 0.25, "gsm8k": 0.0, "humaneval": 0.0}  # with baselines
_BASELINES = {name: task.baseline for name, task in _CORE.items()} | _CHAT


def core_score(accuracies: dict[str, float]) -> float:
    """The mean accuracy, on a scale from 0 for guessing to 1. Over all rows of all `CORE_TASKS`, this is CORE."""
    return float(np.mean([(value - _BASELINES[name]) / (1 - _BASELINES[name]) for name, value in accuracies.items()]))


# ---- Scoring with our model: a row's shared prefix runs once, and then its options' tails run against the cache.

_CHUNK = 16  # tokens of a tail in one call; being fixed, it leaves two programs to compile for each bucket


@functools.partial(common.row_program, donate=[3])
def _score_chunk(
    config: common.Config, devices: common.Devices, params: common.Params, cache: common.Cache, plan: Array
) -> tuple[common.Cache, tuple[Array, Array]]:
    """A row of `plan` holds a position and the _CHUNK + 1 tokens from there. All but the first get a loss."""
    hidden, cache = common.forward(config, devices, params, plan[:, 1:-1], past=(cache, plan[:, 0]))
    scores, targets = common.logits(config, params["lm_head"], hidden), plan[:, 2:]
    return cache, (common.cross_entropy(scores, targets), scores.argmax(axis=-1) == targets)


def _score_batch(model: common.Model, rows: list[list[Option]], shape: tuple[int, int]) -> list[list[Score]]:
    config, _, devices, params = model
    prefixes = np.zeros(shape, np.int32)
    chunks: list[list[list[int]]] = [[] for _ in rows]  # each row's plans; one option after another, in the same slots
    spans: list[list[slice]] = [[] for _ in rows]  # where each option's scored tokens lie among its row's results
    for row, options in enumerate(rows):
        shared = _common_length([tokens[: start - 1] for tokens, start in options])
        prefixes[row, :shared] = options[0].tokens[:shared]
        for tokens, start in options:
            offset = len(chunks[row]) * _CHUNK - shared - 1
            spans[row].append(slice(offset + start, offset + len(tokens)))
            chunks[row] += [[at, *tokens[at : at + _CHUNK + 1]] for at in range(shared, len(tokens) - 1, _CHUNK)]

    cache = common.prefill(config, devices, params, *common.split_rows(devices, prefixes))
    outputs = []
    for step in itertools.zip_longest(*chunks, fillvalue=[]):
        plan = np.zeros((shape[0], _CHUNK + 2), np.int32)
        for row, chunk in enumerate(step):
            plan[row, : len(chunk)] = chunk
        cache, output = _score_chunk(config, devices, params, cache, *common.split_rows(devices, plan))
        outputs.append(output)
    losses, hits = (np.hstack([common.to_host(part) for part in parts]) for parts in zip(*outputs, strict=True))
    return [
        [Score(float(losses[row, span].mean()), bool(hits[row, span].all())) for span in spans[row]]
        for row in range(len(rows))
    ]


def _score(model: common.Model, microbatch: int | None, rows: list[list[Option]]) -> list[list[Score]]:
    """Score rows in batches of one bucket. Every host makes the same batches."""
    buckets = {at: common.bucket(max(len(option.tokens) for option in row)) for at, row in enumerate(rows) if row}
    # Rows with tails of like length finish together.
    order = sorted(buckets, key=lambda at: (buckets[at], sum(len(tokens) - start for tokens, start in rows[at])))
    scores: dict[int, list[Score]] = {}
    with common.progress(total=len(order), desc="scoring", leave=False, delay=2) as bar:
        for length, members in itertools.groupby(order, buckets.__getitem__):
            size = model.devices.count * (microbatch or common.rows_at_once(model.devices, length))
            while batch := list(itertools.islice(members, size)):
                scores.update(zip(batch, _score_batch(model, [rows[at] for at in batch], (size, length)), strict=True))
                bar.update(len(batch))
    return [scores.get(at, []) for at in range(len(rows))]


def _scorer(model: common.Model, microbatch: int | None) -> Scorer:
    tokenizer = model.tokenizer
    return Scorer(
        lambda text: [tokenizer.special.bos, *tokenizer.encode(text)], functools.partial(_score, model, microbatch)
    )


# ---- Running the model's code. The limits stop accidents, and are no defence against a program that means harm.

# It forks, and the parent waits and then ends the whole process group, even if the evaluation has died meanwhile.
_SUPERVISOR = """
import os, resource, signal, sys
seconds, proof = int(sys.argv[1]), sys.argv[2].encode()
if os.fork():
    signal.signal(signal.SIGALRM, lambda *_: os.killpg(0, signal.SIGKILL))
    signal.alarm(seconds)
    os.wait()
    os.killpg(0, signal.SIGKILL)
if sys.platform != "darwin":  # which cannot limit memory
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
exec(sys.stdin.buffer.read(), {})
os.write(1, proof)
os._exit(0)
"""


def _runs_to_end(program: str, seconds: int = 5) -> bool:
    """Whether a program gets past its last line. Its exit status cannot tell, since it may exit early with 0."""
    proof = secrets.token_hex()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, tempfile.TemporaryFile() as output:
        subprocess.run(
            [sys.executable, "-I", "-c", _SUPERVISOR, str(seconds), proof],
            input=program.encode(),
            stdout=output,
            stderr=output,
            cwd=folder,
            env={},
            start_new_session=True,
        )
        output.seek(0)
        return proof.encode() in output.read()


def _solves(reply: str, problem: common.Conversation) -> bool:
    """HumanEval: the prompt's imports, the reply's first fenced block or else all of it, and then the test."""
    imports = re.findall(r"^(?:import|from \S+ import) .*", problem.messages[0]["content"], re.MULTILINE)
    fenced = re.search(r"```\w*\s*\n(.*?)\n```", reply, re.DOTALL)
    return _runs_to_end("\n".join([*imports, (fenced[1] if fenced else reply).strip(), problem.answer]))


# ---- Tasks

_MAX_NEW_TOKENS = 512  # in ChatCORE


class _Result(NamedTuple):
    value: float  # the accuracy, or bits per byte
    rows: int
    total: int  # rows that the task has
    standard: bool = True  # False for too few shots, or for generation other than ChatCORE's
    too_long: int = 0  # prompts longer than the model's context, which ran uncropped
    cut: int = 0  # replies that reached --max-new-tokens
    pass_at: dict[str, float] | None = None


class _Job(NamedTuple):
    """A task whose data has been checked."""

    settings: dict[str, Any]  # all that the result depends on, besides the checkpoint and the dtype
    run: Callable[[common.Model], _Result]


def _core_job(name: str, args: argparse.Namespace) -> _Job:
    path = _task_file(name, args.bundle)
    total = len(_read_questions(path))

    def run(model: common.Model) -> _Result:
        verdicts = core_verdicts(_scorer(model, args.device_batch_size), name, args.bundle, args.max_per_task)
        accuracy = sum(verdict.correct for verdict in verdicts) / len(verdicts)
        too_long = sum(verdict.length > model.config.context for verdict in verdicts)
        return _Result(accuracy, len(verdicts), total, total > _CORE[name].shots, too_long)

    return _Job({"data": common.fingerprint_files([path]), "rows": min(total, args.max_per_task or total)}, run)


def _test_source(name: str) -> str:
    """A known name means its test split, unless it names another."""
    source = common.parse_source(name)
    if source.name in ("core", "chat", "bpb", *_CORE):
        raise common.UserError(f"{name}: {source.name} takes no options; --max-per-task N runs its first rows")
    if source.repeat > 1:
        raise common.UserError(f"{name}: repeating a test changes nothing; --num-samples draws several replies")
    if source.name in common.TASK_NAMES and not source.split:
        return name.replace(source.name, f"{source.name}:test", 1)
    if source.name not in common.TASK_NAMES:
        common.list_files(source, ["core", "chat", "bpb", *_CORE, *common.TASK_NAMES])  # or list the names
    return name


def _matches_as_text(reply: str, problem: common.Conversation) -> bool:
    """nanochat's rule for GSM8K, kept so that scores compare: the first marked number, character for character."""
    found, expected = (re.search(r"#### (-?[0-9.,]+)", text) for text in (reply, problem.answer))
    return bool(found and expected and found[1].replace(",", "") == expected[1].replace(",", ""))


def _chat_job(name: str, args: argparse.Namespace, tokenizer: common.Tokenizer) -> _Job:
    name = _test_source(name)
    source = common.parse_source(name)
    is_code = source.name == "humaneval"
    if is_code and not args.allow_code:
        raise common.UserError("humaneval runs code that the model writes, on this machine; add --allow-code to agree")
    if is_code and not _runs_to_end("pass"):
        raise common.UserError(f"{sys.executable} does not run in an empty environment, so leave out humaneval")
    every = common.load_conversations(source, tokenizer, 0, args.fields)
    problems = every[: args.max_per_task]
    prompts = [tokenizer.prompt(problem.messages[:-1]) for problem in problems]
    temperature = float(args.num_samples > 1) if args.temperature is None else args.temperature
    sampling = common.Sampling(args.max_new_tokens, temperature, args.top_k, seed=args.seed)

    def result(model: common.Model, accuracy: float, **more: Any) -> _Result:
        too_long = sum(len(prompt) > model.config.context for prompt in prompts)
        return _Result(accuracy, len(problems), len(every), too_long=too_long, **more)

    def choose(model: common.Model) -> _Result:
        rows = [
            [Option(np.array(prompt + tokenizer.encode(letter)), len(prompt)) for letter in problem.letters]
            for prompt, problem in zip(prompts, problems, strict=True)
        ]
        chosen = map(_likeliest, _score(model, args.device_batch_size, rows))
        right = sum(problem.letters[at] == problem.answer for problem, at in zip(problems, chosen, strict=True))
        return result(model, right / len(problems))

    def write(model: common.Model) -> _Result:
        def grade(at: int) -> list[bool]:
            texts, problem = [tokenizer.spoken(reply.tokens) for reply in replies[at]], problems[at]
            own_rule = {"humaneval": _solves, "gsm8k": _matches_as_text}.get(source.name)
            return [own_rule(text, problem) if own_rule else common.is_correct(text, problem.answer) for text in texts]

        replies = common.generate(model, prompts, sampling, args.num_samples)
        for problem, (reply, *_) in zip(problems[: args.show], replies, strict=False):
            question = problem.messages[-2]["content"]
            common.log(f"> {question}\nreply:  {tokenizer.spoken(reply.tokens)}\nanswer: {problem.answer}\n")
        rates = common.pass_rates(list((common.parallel_map if is_code else map)(grade, range(len(problems)))))
        cut = sum(reply.tokens[-1] not in tokenizer.special.ends for group in replies for reply in group)
        standard = temperature == 0 and args.max_new_tokens == _MAX_NEW_TOKENS
        return result(model, rates["pass@1"], standard=standard, cut=cut, pass_at=rates if len(rates) > 1 else None)

    settings = {"data": common.fetch_sources([name]), "rows": len(problems)}
    settings |= {"fields": args.fields} if args.fields else {}
    if all(problem.letters for problem in problems):
        return _Job(settings, choose)
    return _Job(settings | sampling._asdict() | {"samples": args.num_samples}, write)


def _bpb_job(args: argparse.Namespace, checkpoint: common.Checkpoint) -> _Job:
    if not args.data:
        raise common.UserError("bpb needs --data, the tokens folder that tok.py wrote")
    corpus, context = common.Corpus(args.data, "val"), checkpoint.config.context
    if corpus.tokenizer.fingerprint != checkpoint.tokenizer.fingerprint:
        raise common.UserError(
            f"{args.data} has another tokenizer than the model; give the model's to tok.py --tokenizer"
        )
    tokens = args.eval_tokens or common.default_eval_tokens(context)
    rows = corpus.first_rows(tokens, context, checkpoint.base.packing)

    def run(model: common.Model) -> _Result:
        microbatch = args.device_batch_size or common.rows_at_once(model.devices, context)
        layout = common.Layout(microbatch * model.devices.count, context, microbatch)
        return _Result(common.bits_per_byte(model, rows, layout), len(rows), len(rows))

    return _Job({"data": corpus.fingerprint, "rows": len(rows)}, run)


# ---- Results


class _Mean(NamedTuple):
    key: str  # in the JSON file
    label: str
    value: float
    baselines: dict[str, float]  # of the tasks that it is the mean of


def _means(results: dict[str, _Result]) -> list[_Mean]:
    """CORE and ChatCORE. Anything less than the whole measurement says so in its name."""
    means = []
    for key, title, tasks in (("core", "CORE", _CORE), ("chat_core", "ChatCORE", _CHAT)):
        ran = {name: results[name] for name in tasks if name in results}
        if not ran:
            continue
        rows, total = sum(result.rows for result in ran.values()), sum(result.total for result in ran.values())
        gaps = [f"{len(ran)} of {len(tasks)} tasks"] if len(ran) < len(tasks) else []
        gaps += [f"{rows:,} of {total:,} rows"] if rows < total else []
        gaps += [] if all(result.standard for result in ran.values()) else ["other settings"]
        if gaps:
            key, title = f"{key}_partial", f"{title} (partial: {', '.join(gaps)})"
        elif any(name in _CORE and result.total != _CORE[name].rows for name, result in ran.items()):
            title = f"{title} (on a bundle of {total:,} rows, not the published one)"
        value = core_score({name: result.value for name, result in ran.items()})
        means.append(_Mean(key, title, value, {name: _BASELINES[name] for name in ran}))
    return means


def _markdown_table(rows: list[dict[str, str]]) -> str:
    """Aligned, so that it reads in a terminal too. Empty columns are left out."""
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    cells = [headings, *([row[heading].replace("|", r"\|") for heading in headings] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def _remarks(result: _Result) -> str:
    remarks = [f"{name} {rate:.4f}" for name, rate in (result.pass_at or {}).items()]
    counts = {
        f"of {result.total:,} rows (partial)": result.rows if result.rows < result.total else 0,
        "prompts past the context, run uncropped": result.too_long,
        "replies cut at the token limit": result.cut,
    }
    return "; ".join(remarks + [f"{count:,} {what}" for what, count in counts.items() if count])


def _score_table(columns: dict[str, dict[str, _Result]], notes: dict[tuple[str, str], str]) -> str:
    """Tasks down and models across, beside GPT-2's published scores. `notes` follow the scores, by column and line."""
    lines: dict[str, dict[str, float]] = {}
    remarks = ""
    for column, results in columns.items():
        for name, result in results.items():
            lines.setdefault(name, {})[column] = result.value
            if remark := _remarks(result):
                remarks += f"\n- {column}, {name}: {remark}" if len(columns) > 1 else f"\n- {name}: {remark}"
    for column, results in columns.items():
        for mean in _means(results):
            lines.setdefault(mean.label, {})[column] = mean.value
    published = {name: (task.gpt2, task.gpt2_xl) for name, task in _CORE.items()} | {"CORE": _GPT2_CORE}
    rows = []
    for name, scores in lines.items():
        scores.update(zip(_GPT2_NAMES, published.get(name, ()), strict=False))
        cells = {column: f"{score:.4f}{notes.get((column, name), '')}" for column, score in scores.items()}
        rows.append(dict.fromkeys(["Task", *columns, *_GPT2_NAMES], "") | cells | {"Task": name})
    return f"{_markdown_table(rows)}\n{remarks}".rstrip()


def _read_stored(path: Path | None, fingerprint: str | None) -> dict[str, Any]:
    """The entries that an earlier --json left, unless they are another checkpoint's."""
    if not path or not path.exists() or not path.stat().st_size:
        return {}
    match common.read_json(path):
        case {"checkpoint": checkpoint, "details": dict(details)}:
            if fingerprint in (None, checkpoint):
                return details
            common.log(f"{path} holds the scores of another checkpoint, so they do not count")
            return {}
    raise common.UserError(f"{path} was not written by core_eval.py; remove it, or choose another --json")


def _results(stored: dict[str, Any]) -> dict[str, _Result]:
    return {name: _Result(*(entry[field] for field in _Result._fields)) for name, entry in stored.items()}


def _write_stored(path: Path, fingerprint: str, stored: dict[str, Any]) -> None:
    results = _results(stored)
    summary: dict[str, Any] = {"tasks": {name: result.value for name, result in results.items() if name != "bpb"}}
    summary |= {mean.key: mean.value for mean in _means(results)}
    summary |= {"val_bpb": results["bpb"].value} if "bpb" in results else {}
    common.write_json(path, summary | {"checkpoint": fingerprint, "details": stored})


def _evaluate(names: list[str], args: argparse.Namespace) -> None:
    common.start_jax(args)
    checkpoint = common.load_checkpoint(args.model)
    stored = _read_stored(args.json, checkpoint.fingerprint)
    if args.json and common.is_first_host():
        args.json.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=args.json.parent).close()  # fail now if it cannot be written
    jobs = {}
    for name in names:
        if name == "bpb":
            jobs[name] = _bpb_job(args, checkpoint)
        else:
            jobs[name] = _core_job(name, args) if name in _CORE else _chat_job(name, args, checkpoint.tokenizer)

    model = common.load_model(checkpoint, args.dtype)
    common.log(f"evaluating {args.model} on {model.devices}")
    for name, job in jobs.items():
        entry = {"settings": job.settings | {"dtype": model.devices.dtype}, "code": common.code_fingerprint()}
        is_done = stored.get(name, {}).get("settings") == entry["settings"]
        if multihost_utils.broadcast_one_to_all(np.array(is_done)):  # the first host decides, so that all keep in step
            is_stale = is_done and stored[name]["code"] != entry["code"]
            note = "; the code has changed since, so remove that file to measure again" if is_stale else ""
            common.log(f"{name}: kept from {args.json}{note}")
            continue
        began = time.monotonic()
        result = job.run(model)
        stored[name] = result._asdict() | entry | {"seconds": round(time.monotonic() - began, 1)}
        common.log(f"{name}: {result.value:.4f} on {result.rows:,} rows, in {stored[name]['seconds']} s")
        if args.json and common.is_first_host():
            _write_stored(args.json, checkpoint.fingerprint, stored)
    if common.is_first_host():
        print(_score_table({"Score": _results({name: stored[name] for name in names})}, {}))


# ---- Command line


@common.stage
def main(argv: Sequence[str] | None = None) -> None:
    args = _parse_args(argv)
    if args.report:
        report = common.load_tool("report", "--report")
        return report.write(args.report, report.Scores(_read_stored, _results, _means, _score_table, _markdown_table))
    groups = {"core": [*_CORE], "chat": [*_CHAT]}
    if "chat" in args.tasks and "humaneval" not in args.tasks and not (args.allow_code or args.download_only):
        common.log("leaving out humaneval, so ChatCORE will be partial; --allow-code lets it run the model's code")
        groups["chat"].remove("humaneval")
    names = list(dict.fromkeys(name for task in args.tasks for name in groups.get(task, [task])))
    if not args.download_only:
        return _evaluate(names, args)
    for name in names:
        if name in _CORE:
            _task_file(name, args.bundle)
        elif name != "bpb":
            common.fetch_sources([_test_source(name)])


def _parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = common.Parser(__doc__)
    count = common.at_least(1)
    parser.flag("--from", Path, None, "the checkpoint, or the folder of a training stage", dest="model")
    tasks = f"core, chat, bpb, a task of CORE, a file of questions and answers, or: {', '.join(common.TASK_NAMES)}"
    parser.flag("--tasks", str, ["core"], tasks, nargs="+", metavar="NAME")
    common.add_fields_flag(parser)
    parser.flag("--bundle", Path, None, "CORE's data (default: $JAXCHAT_DATA/eval_bundle, downloaded if missing)")
    parser.flag("--max-per-task", count, None, "rows of each task, for a quick, partial result (default: all)")
    parser.flag("--json", Path, None, "where to write the scores; tasks that it holds already are not run again")
    parser.flag("--data", Path, None, "for bpb: the tokens folder")
    parser.flag("--eval-tokens", count, None, "for bpb: tokens to read (default: 5 x the context squared)")
    parser.flag("--device-batch-size", count, None, "rows in a device's microbatch; changes only speed and memory")
    parser.flag("--num-samples", count, 1, "replies to each problem, for pass@k")
    parser.flag("--temperature", common.at_least(0, float), None, "default: 0 for one sample, and 1 for several")
    parser.flag("--top-k", common.at_least(0), 50, "0 samples from all tokens")
    parser.flag("--max-new-tokens", count, _MAX_NEW_TOKENS, "the longest reply")
    parser.flag("--seed", common.at_least(0), 0, "for sampling")
    parser.flag("--show", common.at_least(0), 0, "print this many questions of a task, each with its reply and answer")
    parser.switch("--allow-code", "let humaneval run the model's code on this machine")
    parser.switch("--download-only", "only fetch the data of --tasks")
    parser.flag("--report", Path, None, "only write RUN_DIR/report.md, from that run's files", metavar="RUN_DIR")
    common.add_device_flags(parser)
    args = parser.parse_args(argv)
    if [args.model is not None, args.download_only, args.report is not None].count(True) != 1:
        parser.error("give one of --from DIR, --report RUN_DIR and --download-only")
    return args


if __name__ == "__main__":
    common.run_script(main)
