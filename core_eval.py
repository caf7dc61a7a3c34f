"""Evaluate a checkpoint: CORE, ChatCORE, bits per byte, or any task with answers.

    python core_eval.py --from runs/gpu/base --tasks core bpb --data runs/gpu/tokens --json runs/gpu/base/eval.json
    python core_eval.py --from runs/demo/sft --tasks arithmetic questions.jsonl --num-samples 8
    python core_eval.py --report runs/demo      # only write the run's report card, by tools/report.py

To put a model of another project through CORE, give a `Scorer` to `core_verdicts`, and the accuracies to `core_score`.
"""

import math
import random
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, groupby, islice
from pathlib import Path
from statistics import fmean, mode
from typing import Any, NamedTuple

import jax
import numpy as np

import common
from common import Checkpoint, Conversation, Model, UserError, is_first_host, log

# ---- CORE (arXiv 2406.11794): show a few worked examples, and see whether the right answer is the likeliest


# Each task, and how many worked examples come before its questions.
_SHOTS = {
    "hellaswag_zeroshot": 0,
    "jeopardy": 10,
    "bigbench_qa_wikidata": 10,
    "arc_easy": 10,
    "arc_challenge": 10,
    "copa": 0,
    "commonsense_qa": 10,
    "piqa": 10,
    "openbook_qa": 0,
    "lambada_openai": 0,
    "hellaswag": 10,
    "winograd": 0,
    "winogrande": 0,
    "bigbench_dyck_languages": 10,
    "agi_eval_lsat_ar": 3,
    "bigbench_cs_algorithms": 10,
    "bigbench_operators": 10,
    "bigbench_repeat_copy_logic": 10,
    "squad": 10,
    "coqa": 0,
    "boolq": 10,
    "bigbench_language_identification": 10,
}
_CUED = ("jeopardy", "arc_easy", "arc_challenge", "piqa", "boolq")  # their answers follow "Answer:"
_FILES = {"hellaswag_zeroshot": "hellaswag", "jeopardy": "jeopardy_all", "winograd": "winograd_wsc"}  # or else its name
CORE_TASKS = tuple(_SHOTS)
_CHAT_TASKS = ("arc-easy", "arc-challenge", "mmlu", "gsm8k", "humaneval")  # ChatCORE's

# The accuracy of guessing.
BASELINES = dict.fromkeys(CORE_TASKS + _CHAT_TASKS, 0.0) | {
    "hellaswag_zeroshot": 0.25,
    "arc_easy": 0.25,
    "arc_challenge": 0.25,
    "copa": 0.5,
    "commonsense_qa": 0.2,
    "piqa": 0.5,
    "openbook_qa": 0.25,
    "hellaswag": 0.25,
    "winograd": 0.5,
    "winogrande": 0.5,
    "agi_eval_lsat_ar": 0.2,
    "boolq": 0.62,
    "bigbench_language_identification": 0.091,
    "arc-easy": 0.25,
    "arc-challenge": 0.25,
    "mmlu": 0.25,
}


def core_score(accuracies: dict[str, float]) -> float:
    """The mean accuracy, on a scale from 0 for guessing to 1. Over all rows of all `CORE_TASKS`, this is CORE."""
    return fmean((value - BASELINES[name]) / (1 - BASELINES[name]) for name, value in accuracies.items())


class Option(NamedTuple):
    """A prompt that ends in one possible answer."""

    tokens: np.ndarray
    start: int  # the tokens from here on are scored, each given all those before it; at least 1


class Score(NamedTuple):
    loss: float  # the mean over the scored tokens, in nats
    greedy: bool  # whether each of them is the model's first choice


class Scorer(NamedTuple):
    """What CORE needs of any model and its tokenizer."""

    encode: Callable[[str], Sequence[int]]  # BOS, then the text's tokens; called from several threads
    score: Callable[[list[list[Option]]], list[list[Score]]]  # gets all of a task's rows, so it may batch as it likes
    limit: int | None = None  # a hard limit on tokens; a longer prompt keeps its last ones


class Verdict(NamedTuple):
    correct: bool
    options: list[Option]
    scores: list[Score]  # the loss is NaN for an option with no token to score


class _Question(NamedTuple):
    kind: str
    texts: list[tuple[str, str]]  # each option's context and answer
    gold: int  # which option is right


def core_verdicts(
    scorer: Scorer, name: str, bundle: Path | str | None = None, max_rows: int | None = None
) -> list[Verdict]:
    """Grade the rows of one of `CORE_TASKS`, in their shuffled order. Examples come from all rows, whatever the cap."""
    questions = _read_questions(name, bundle)
    asked = questions[:max_rows]
    rows = list(common.parallel_map(partial(_options, scorer, name, questions), range(len(asked))))
    scored = scorer.score([[option for option in options if option.start < len(option.tokens)] for options in rows])
    verdicts = []
    for (kind, _, gold), options, found in zip(asked, rows, scored, strict=True):
        if any(math.isnan(loss) for loss, _ in found):
            raise UserError(f"the model gave a loss of NaN on {name}, so it has no score; check its weights")
        remaining = iter(found)
        scores = [next(remaining) if start < len(tokens) else Score(math.nan, False) for tokens, start in options]
        correct = scores[0].greedy if kind == "language_modeling" else _likeliest(scores) == gold
        verdicts.append(Verdict(bool(correct), options, scores))
    return verdicts


def _options(scorer: Scorer, name: str, questions: list[_Question], index: int) -> list[Option]:
    """One row's prompts, after its worked examples. Each is tokenized whole, since tokens can span a boundary."""
    delimiter = "\nAnswer: " if name in _CUED else " "
    others = len(questions) - 1
    drawn = random.Random(1234 + index).sample(range(others), min(_SHOTS[name], others))
    examples = [questions[at + (at >= index)] for at in drawn]
    lead = "".join(delimiter.join(texts[gold]) + "\n\n" for _, texts, gold in examples)
    kind, texts, _ = questions[index]
    prompts = [np.array(scorer.encode(lead + delimiter.join(text)), np.int32) for text in texts]
    if kind == "multiple_choice":  # score what follows the options' shared beginning
        start = _common_length(prompts)
        return [_cropped(scorer, tokens, start) for tokens in prompts]
    if kind == "schema":  # score their shared ending
        ending = _common_length([tokens[:0:-1] for tokens in prompts])
        return [_cropped(scorer, tokens, len(tokens) - ending) for tokens in prompts]
    return [_cropped(scorer, prompts[0], len(scorer.encode((lead + texts[0][0] + delimiter).strip())))]


def _cropped(scorer: Scorer, tokens: np.ndarray, start: int) -> Option:
    excess = len(tokens[: -scorer.limit]) if scorer.limit else 0
    return Option(tokens[excess:], max(1, start - excess))


def _common_length(sequences: list[np.ndarray]) -> int:
    """How many leading tokens they all share."""
    shortest = min(map(len, sequences))
    is_shared = np.ptp([tokens[:shortest] for tokens in sequences], axis=0) == 0
    return int(is_shared.cumprod().sum())


def _likeliest(scores: list[Score]) -> int:
    """The first on a tie. As in the published scores, a NaN wins if it comes first, and otherwise never."""
    losses = [loss for loss, _ in scores]
    return losses.index(min(losses))


def _read_questions(name: str, bundle: Path | str | None) -> list[_Question]:
    """A task's rows, in nanochat's shuffled order. The default bundle is downloaded if need be."""
    if not bundle:
        with common.feeder("tasks", "CORE without --bundle") as tasks:
            bundle = tasks.core_bundle()
    pattern = f"eval_data/*/{_FILES.get(name, name)}.jsonl"
    questions = [_question(*line) for path in Path(bundle).glob(pattern) for line in common.read_jsonl(path)]
    if not questions:
        raise UserError(f"{bundle}/{pattern} is missing or empty; give --bundle a whole, unpacked eval_bundle")
    random.Random(1337).shuffle(questions)
    return questions


def _question(where: str, record: object) -> _Question:
    match record:
        case {"query": query, "choices": choices, "gold": gold} if gold in range(len(choices)):
            return _Question("multiple_choice", [(query, choice) for choice in choices], gold)
        case {"context_options": contexts, "continuation": ending, "gold": gold} if gold in range(len(contexts)):
            return _Question("schema", [(context, ending) for context in contexts], gold)
        case {"context": context, "continuation": ending}:
            return _Question("language_modeling", [(context.strip(), ending)], 0)
    raise UserError(f"{where}: this is not a row of a CORE task; unpack the bundle again")


# ---- Scoring with our model: a row's shared prefix runs once, and then its options' tails run against the cache.

_CHUNK = 16  # tokens of a tail in one call; being fixed, it leaves two programs to compile for each bucket


def _scorer(model: Model, microbatch: int | None) -> Scorer:
    tokenizer = model.tokenizer
    return Scorer(lambda text: [tokenizer.special.bos, *tokenizer.encode(text)], partial(_score, model, microbatch))


def _score(model: Model, microbatch: int | None, rows: list[list[Option]]) -> list[list[Score]]:
    """Score rows in batches of one bucket. Every host makes the same batches."""
    buckets = {at: model.devices.bucket(max(len(x.tokens) for x in row)) for at, row in enumerate(rows) if row}
    # Rows with tails of like length finish together.
    order = sorted(buckets, key=lambda at: (buckets[at], sum(len(tokens) - start for tokens, start in rows[at])))
    scores: dict = {}
    for length, members in groupby(common.progress(order, desc="scoring", leave=False), buckets.__getitem__):
        size = model.devices.count * (microbatch or common.rows_at_once(model.devices, length))
        while batch := list(islice(members, size)):
            scores.update(zip(batch, _score_batch(model, [rows[at] for at in batch], size, length), strict=True))
    return [scores.get(at, []) for at in range(len(rows))]


def _score_batch(model: Model, rows: list[list[Option]], size: int, length: int) -> list[list[Score]]:
    config, _, devices, params = model
    prefixes: list = []
    plans: dict = defaultdict(lambda: np.zeros((size, _CHUNK + 2), np.int32))  # by step
    spans = defaultdict(list)  # by row: where each option's scored tokens lie among the results
    for row, options in enumerate(rows):
        shared = _common_length([tokens[: start - 1] for tokens, start in options])
        step = 0
        for tokens, start in options:  # each writes over the one before it in the cache
            offset = step * _CHUNK - shared - 1
            spans[row].append(np.s_[row, offset + start : offset + len(tokens)])
            for at in range(shared, len(tokens) - 1, _CHUNK):
                chunk = [at, *tokens[at : at + _CHUNK + 1]]
                plans[step][row, : len(chunk)] = chunk
                step += 1
        prefixes.append(tokens[:shared])

    cache = common.fill_cache(model, prefixes, size, length)
    outputs = []
    for plan in common.split_rows(devices, *plans.values()):
        cache, *output = _score_chunk(config, devices, params, cache, plan)
        outputs.append(output)
    losses, hits = np.concatenate(jax.tree.map(common.to_host, outputs), axis=-1)
    return [[Score(float(losses[span].mean()), hits[span].all()) for span in row] for row in spans.values()]


@partial(common.row_program, donate=[3])
def _score_chunk(
    config: common.Config, devices: common.Devices, params: common.Params, cache: common.Cache, plan: jax.Array
) -> tuple:
    """A row of `plan` holds a position and the _CHUNK + 1 tokens from there. All but the first are scored."""
    hidden, cache = common.forward(config, devices, params, plan[:, 1:-1], (cache, plan[:, 0]))
    scores, targets = common.logits(config, params["lm_head"], hidden), plan[:, 2:]
    return cache, common.cross_entropy(scores, targets), scores.argmax(-1) == targets


# ---- Tasks. Each reads and checks its data first, so that a mistake in the last shows before the first is run.

_MAX_NEW_TOKENS = 512  # in ChatCORE

# A task's entry in the JSON file: its "value", on how many "rows" of its "total", and what `remarks` explains. It is
# "standard" unless it had too few shots, or generation other than ChatCORE's.
Result = dict
_Job = tuple[dict, Callable[[Model], Result]]  # the data and flags that a result depends on, and what measures it


def _core_job(name: str, args: Namespace, _: Checkpoint) -> _Job:
    questions = _read_questions(name, args.bundle)

    def run(model: Model) -> Result:
        verdicts = core_verdicts(_scorer(model, args.device_batch_size), name, args.bundle, args.max_per_task)
        return {
            "value": fmean(verdict.correct for verdict in verdicts),
            "rows": len(verdicts),
            "total": len(questions),
            "standard": len(questions) > _SHOTS[name],
        }

    return {"data": common.digest(repr(questions).encode()), "rows": len(questions[: args.max_per_task])}, run


def _bpb_job(_: str, args: Namespace, checkpoint: Checkpoint) -> _Job:
    if not args.data:
        raise UserError("bpb needs --data, the tokens folder that tok.py wrote")
    corpus, context = common.Corpus(args.data, "val"), checkpoint.config.context
    if corpus.tokenizer.fingerprint != checkpoint.tokenizer.fingerprint:
        raise UserError(f"{args.data} has another tokenizer than the model; give the model's to tok.py --tokenizer")
    rows = corpus.sample_rows(args.eval_tokens or common.default_eval_tokens(context), context, checkpoint.base.packing)

    def run(model: Model) -> Result:
        microbatch = args.device_batch_size or common.rows_at_once(model.devices, context)
        layout = common.Layout(microbatch * model.devices.count, context, microbatch)
        return {"value": common.bits_per_byte(model, rows, layout), "rows": len(rows), "total": len(rows)}

    return {"data": corpus.fingerprint, "rows": len(rows)}, run


def _chat_job(name: str, args: Namespace, checkpoint: Checkpoint) -> _Job:
    """A row with options is answered by its likeliest letter, and any other by what the model writes."""
    every, tokenizer = _problems(name, args, checkpoint), checkpoint.tokenizer
    problems = every[: args.max_per_task]
    runs_code = any(problem.task == "humaneval" for problem in problems)
    if runs_code and not args.allow_code:
        raise UserError("humaneval runs code that the model writes, on this machine; add --allow-code to agree")
    if runs_code and not common.load_tool("tasks").runs_to_end("pass"):
        raise UserError("this Python does not run in an empty environment, so leave out humaneval")
    temperature = float(args.num_samples > 1) if args.temperature is None else args.temperature
    sampling = common.Sampling(args.max_new_tokens, temperature, args.top_k, seed=args.seed)

    def run(model: Model) -> Result:
        prompts = [tokenizer.prompt(problem.messages[:-1]) for problem in problems]
        options = [
            [Option(np.array(prompt + tokenizer.encode(letter)), len(prompt)) for letter in problem.letters]
            for prompt, problem in zip(prompts, problems, strict=True)
        ]
        to_write = [prompt for prompt, row in zip(prompts, options, strict=True) if not row]
        written = common.generate(model, to_write, sampling, args.num_samples)
        texts = ([tokenizer.spoken(tokens) for tokens, _ in replies] for replies in written)
        answered = [
            (problem, [problem.letters[_likeliest(scores)]] * args.num_samples if scores else next(texts))
            for problem, scores in zip(problems, _score(model, args.device_batch_size, options), strict=True)
        ]
        for problem, replies in answered[: args.show]:
            for turn in problem.messages[:-1]:
                log(f"{turn['role']}: {common.said(turn['content'])}")
            log(f"reply:  {replies[0]}\nanswer: {problem.answer}\n")
        rates = common.pass_rates(list((common.parallel_map if runs_code else map)(_grade, answered)))
        return {
            "value": rates["pass@1"],
            "rows": len(problems),
            "total": len(every),
            "standard": not written or (temperature == 0 and args.max_new_tokens == _MAX_NEW_TOKENS),
            "cut": sum(tokens[-1] not in tokenizer.special.ends for tokens, _ in chain(*written)),
            "pass_at": rates if len(rates) > 1 else None,
            "commonest": None if common.is_named(common.parse_source(name)) else _commonest(problems),
        }

    return {"data": common.digest(repr(problems).encode()), "samples": args.num_samples} | sampling._asdict(), run


def heldout_of(checkpoint: common.Checkpoint) -> list[Conversation]:
    """What the last midtraining or SFT of a model held out."""
    taught = checkpoint.run.get("taught")
    if not taught or not taught["the data"].startswith(common.fetch_sources(taught["data"])):
        raise UserError(f"{checkpoint.folder} has no record of its conversations as they are now; give FILE:heldout")
    reading = common.Reading(taught["fields"], taught["skip_bad"])
    return common.load_mixture(taught["data"], taught["val_data"], checkpoint.tokenizer, 0, reading)[1]


def _problems(name: str, args: Namespace, checkpoint: Any) -> list[Conversation]:
    """In an order of which any first part is a fair sample. Under --download-only there is no checkpoint."""
    source = common.parse_source(name)
    if common.is_named(source):  # these come shuffled, in nanochat's order
        source = source._replace(split=source.split or "test")
        return common.load_conversations(source, checkpoint and checkpoint.tokenizer)
    reading, run = common.Reading(args.fields, args.skip_bad), checkpoint.run if checkpoint else {}
    if name == "heldout":
        rows = heldout_of(checkpoint)
    elif source.split == "heldout" and run.get("stage") in ("midtrain", "sft", "rl") and not run.get("taught"):
        rows = common.load_tool("earlier_formats", "an older checkpoint").held_out(source, reading)
    else:
        rows = common.load_conversations(source, None, 0, reading)
    if "heldout" in (name, source.split):  # ask every turn, since a conversation's last is often a mere goodbye
        earlier = [
            Conversation(row.messages[:end], answer)
            for row in rows
            for end, turn in enumerate(row.messages[:-1], 1)
            if turn["role"] == "assistant" and (answer := common.said(turn["content"]))
        ]
        rows = list({repr(row.messages): row for row in earlier + rows}.values())  # some files have a row for each turn
    return common.shuffled(rows, seed=0)


def _grade(answered: tuple[Conversation, list[str]]) -> list[bool]:
    problem, replies = answered
    if problem.task and (own_rule := common.load_tool("tasks").BENCHMARKS.get(problem.task)):
        return [own_rule(reply, problem._asdict()) for reply in replies]
    return [common.is_correct(reply, problem.answer) for reply in replies]


def _commonest(problems: list[Conversation]) -> float:
    """The accuracy of always giving the commonest answer, which a model must beat to show anything."""
    reply = mode(answer for problem in problems for answer in np.ravel(problem.answer))
    return fmean(common.is_correct(reply, problem.answer) for problem in problems)


# ---- Results


def remarks(result: Result) -> list[str]:
    """What a reader of a score should know besides."""
    found = [f"{k} {rate:.4f}" for k, rate in (result.get("pass_at") or {}).items()]
    if result["rows"] < result["total"]:
        found.append(f"{result['rows']:,} of {result['total']:,} rows (partial)")
    if result.get("commonest"):
        found.append(f"the commonest answer would score {result['commonest']:.4f}")
    if result.get("cut"):
        found.append(f"{result['cut']:,} replies cut at the token limit")
    return found


def means(results: dict[str, Result]) -> Iterator[tuple[str, dict[str, float]]]:
    """CORE and ChatCORE: each one's key, and the accuracies behind it. Less than the whole measurement is "partial"."""
    whole = {name for name, result in results.items() if result.get("standard") and result["rows"] == result["total"]}
    for key, tasks in (("core", CORE_TASKS), ("chat_core", _CHAT_TASKS)):
        if accuracies := {name: results[name]["value"] for name in tasks if name in results}:
            scorers = {results[name].get("code") for name in accuracies}  # a file may hold some from before an edit
            yield key if whole.issuperset(tasks) and len(scorers) == 1 else f"{key}_partial", accuracies


def read_scores(path: Path | None) -> dict[str, dict[str, Result]]:
    """The results in a --json file, by checkpoint and task. The checkpoint that was scored last comes last."""
    if not (path and path.exists() and path.stat().st_size):
        return {}
    match stored := common.read_json(path):
        case {"checkpoint": fingerprint, "details": results}:
            return stored.get("others", {}) | {fingerprint: results}
    raise UserError(f"{path} was not written by core_eval.py; remove it, or choose another --json")


def _write_scores(path: Path | None, fingerprint: str, results: dict[str, Result]) -> None:
    if path and is_first_host():
        others = read_scores(path)
        others.pop(fingerprint, None)
        stored = {key: core_score(accuracies) for key, accuracies in means(results)}
        tasks = {name: result["value"] for name, result in results.items()}
        if "bpb" in tasks:
            stored["val_bpb"] = tasks.pop("bpb")
        path.parent.mkdir(parents=True, exist_ok=True)
        common.write_json(
            path, stored | {"tasks": tasks, "checkpoint": fingerprint, "details": results, "others": others}
        )


# ---- Command line


@common.stage
def main(argv: Sequence[str]) -> None:
    common.hand_over(argv, "--report", "report")
    args = _parse_args(argv)
    groups = {"core": CORE_TASKS, "chat": _CHAT_TASKS}
    if "chat" in args.tasks and not (args.allow_code or args.download_only):
        log("leaving out humaneval, so ChatCORE will be partial; --allow-code lets it run the model's code")
        groups["chat"] = _CHAT_TASKS[:-1]
    names = [name for task in args.tasks for name in groups.get(task, [task])]
    if args.download_only:
        for name in names:
            if name in CORE_TASKS:
                _read_questions(name, args.bundle)
            elif name not in ("bpb", "heldout"):
                _problems(name, args, None)
        return

    common.start_jax(args)
    stored = read_scores(args.json)
    checkpoint = common.load_checkpoint(args.model, arrays=not stored)
    results = stored.get(checkpoint.fingerprint, {})
    devices = common.choose_devices(checkpoint.config.head_dim, args.dtype)
    makers = dict.fromkeys(CORE_TASKS, _core_job) | {"bpb": _bpb_job}
    jobs = {name: makers.get(name, _chat_job)(name, args, checkpoint) for name in names}
    model = cache(partial(common.load_model, checkpoint, args.dtype, args.other_code))
    log(f"scoring {args.model} on {devices}; a task's score is the share of its questions that are answered rightly")
    if "core" in args.tasks and not (results or devices.on_cpu or jax.process_count() > 1):
        for length in 2048, 8192:  # compile for the long rows while the short ones are scored
            common.in_background(_score, model(), args.device_batch_size, [[Option(np.zeros(length, int), length - 1)]])
    _write_scores(args.json, checkpoint.fingerprint, results)  # fail now if it cannot be written
    code = common.code_fingerprint() + common.fingerprint_files([Path(__file__)])  # even if this file is imported
    for name, (settings, run) in jobs.items():
        how = {"settings": settings | {"dtype": devices.dtype}, "code": code}
        is_stored = how.items() <= results.get(name, {}).items()
        if common.on_any_host(is_stored and is_first_host())[0]:  # the first decides, so that all keep in step
            log(f"{name}: kept from {args.json}")
        else:
            loaded, began = model(), time.monotonic()
            results[name] = run(loaded) | how | {"seconds": round(time.monotonic() - began, 1)}
            _write_scores(args.json, checkpoint.fingerprint, results)
        if is_first_host():
            print(f"{name}: {results[name]['value']:.4f}", *remarks(results[name]), sep="; ", flush=True)
    if is_first_host():
        for key, accuracies in means({name: results[name] for name in names}):
            print(f"{key}: {core_score(accuracies):.4f}")


def _parse_args(argv: Sequence[str]) -> Namespace:
    parser = common.Parser(__doc__)
    flag, count, number = parser.flag, common.at_least(1), common.at_least(0)
    flag("--from", Path, None, "the checkpoint, or the folder of a training stage", dest="model")
    flag("--tasks", str, ["core"], "core, chat, bpb, heldout, a task's name, or a file of questions", nargs="+")
    common.add_fields_flag(parser)
    flag("--bundle", Path, None, "CORE's data (default: $JAXCHAT_DATA/eval_bundle, downloaded if missing)")
    flag("--max-per-task", count, None, "rows to draw from each task, for a quick, partial result (default: all)")
    flag("--json", Path, None, "where to write the scores; tasks that it holds already are not run again")
    flag("--data", Path, None, "for bpb: the tokens folder")
    flag("--eval-tokens", count, None, "for bpb: tokens to read (default: 5 x the context squared)")
    flag("--device-batch-size", count, None, "rows in a device's microbatch; changes only speed and memory")
    flag("--num-samples", count, 1, "replies to each problem, for pass@k")
    flag("--temperature", common.at_least(0, float), None, "default: 0 for one sample, and 1 for several")
    flag("--top-k", number, 50, "0 samples from all tokens")
    flag("--max-new-tokens", count, _MAX_NEW_TOKENS, "the longest reply")
    flag("--seed", number, 0, "for sampling")
    flag("--show", number, 0, "print this many questions of a task, each with its history, reply and answer")
    parser.switch("--allow-code", "let humaneval run the model's code on this machine")
    parser.switch("--download-only", "only fetch the data of --tasks")
    common.add_device_flags(parser)
    args = parser.parse_args(argv)
    if bool(args.model) == args.download_only:
        parser.error("give one of --from DIR, --report RUN_DIR and --download-only")
    return args


if __name__ == "__main__":
    common.run_script(main)
