"""Text for a person to read: a run's plan, conversations as the model will see them (--preview), and samples."""

import argparse
from dataclasses import MISSING, fields
from itertools import chain, groupby, islice, zip_longest
from typing import Any

import common

_PROMPTS = ("The capital of France is", "If yesterday was Friday, then tomorrow will be", "The people of the")
# Every stage ends by answering these, and the report card sets its replies beside the right ones.
QUESTIONS = {
    "What is 127 times 46?": "5842",
    "Spell the word freedom.": "f r e e d o m",
    "Who are you?": "jaxchat",
    "Tom has 25 coins. He finds 17 more. Then Tom loses 8. How many coins does he have now?": "34",
    "What is the capital of France?": "Paris",
}


def show(args: argparse.Namespace, parent: common.Checkpoint, reading: common.Reading) -> None:
    """The first of each source in turn, and what the context costs all of them."""
    sampled = "num_samples" in args  # RL trains on the model's own replies
    tokenizer, context = parent.tokenizer, parent.config.context
    loaded = [common.load_conversations(common.parse_source(text), tokenizer, args.seed, reading) for text in args.data]
    rows = [row for in_turn in zip_longest(*loaded) for row in in_turn if row]
    for row in rows[: args.preview]:
        if sampled:
            prompt = tokenizer.prompt(row.messages[:-1])
            note = " [too long, so left out]" * (len(prompt) > context)
            print(f"{tokenizer.decode(prompt)}⟦a sampled reply⟧\nthe answer to match: {row.answer}{note}\n")
            continue
        examples = common.fit_to(context, tokenizer.render(row.messages), tokenizer.special.assistant_end)
        for tokens, trained, _ in examples:
            for is_target, span in groupby(range(len(tokens)), trained.__getitem__):
                text = tokenizer.decode(tokens[list(span)].tolist())
                print(f"⟦{text}⟧" if is_target else text, end="")
            print()
        print("" if examples else "[a conversation that reaches no reply within the context is left out]\n")
    common.log("the trained spans are in ⟦ ⟧")
    if not sampled:
        kept = sum(example.trained.sum() for example in common.render_all(rows, tokenizer, context, "given"))
        if lost := 1 - kept / sum(tokenizer.render(row.messages).trained.sum() for row in rows):
            common.log(f"the context loses {lost:.1%} of the targets")


def describe(config: common.Config, plan: Any, sources: list, packing: str) -> str:
    """The model, and pretraining's plan and data."""
    changed = [field.name for field in fields(config) if field.default not in (MISSING, vars(config)[field.name])]
    changes = "".join(f", {name}={vars(config)[name]}" for name in changed)
    lines = [
        f"model: depth {config.depth}, width {config.width}, {config.heads} heads of {config.head_dim} "
        f"({config.kv_heads} key/value), context {config.context}, vocabulary {config.vocab_size:,}, "
        f"windows {config.window_pattern}{changes}; {common.count_params(config):,} parameters",
        f"plan: {plan.steps:,} steps of {plan.total_batch_size:,} tokens = {plan.tokens:,} tokens, "
        f"{plan.tokens * common.flops_per_token(config):.3g} FLOPs; rates x {plan.lr_scale:.3f}, "
        f"decay {plan.weight_decay:.3f}",
    ]
    for name, corpus, share, start in sources:
        kept, sample = 1.0, list(islice(corpus, 20_000))
        if packing == "crop":
            pieces = chain(*common.best_fit(sample, config.context + 1, crop=True))
            kept = sum(len(piece.tokens) for piece in pieces) / sum(len(document.tokens) for document in sample)
        earlier = f", after the {start / kept / corpus.size:.2f} epochs that --from had read" if start else ""
        lines.append(
            f"data: {name} has {corpus.size:,} tokens, of which --packing {packing} keeps {kept:.0%}; "
            f"{share * plan.tokens / kept / corpus.size:.2f} epochs, or {share * plan.tokens:,.0f} tokens{earlier}"
        )
    return "\n".join(lines)


def _openings(tokenizer: common.Tokenizer, rows: list[common.Row]) -> list[list[int]]:
    """Prompts for a base model. Unless the validation text is English, they come from that."""
    texts = [tokenizer.spoken([token for piece in row for token in piece.tokens.tolist()]) for row in rows[:30]]
    is_english = sum(text.count(" the ") for text in texts) > sum(map(len, texts)) / 1000
    openings = _PROMPTS if is_english else [text.strip("\ufffd")[:30].rsplit(" ", 1)[0] for text in texts]
    return [[tokenizer.special.bos, *tokenizer.encode(text)] for text in openings]


def samples(model: common.Model, val: list) -> dict:
    """Three continuations of held-out text or conversations, spread evenly over them; and replies to `QUESTIONS`."""

    def continued(prompt: list[int]) -> list[int]:
        """One at a time, as in chat, so that all stages need the same programs."""
        return common.generate(model, [prompt], common.Sampling(48, temperature=0))[0][0].tokens

    tokenizer = model.tokenizer
    if isinstance(val[0], list):
        prompts = _openings(tokenizer, val)
    else:
        prompts = [prompt for row in val[:5000] if len(prompt := tokenizer.prompt(row.messages[:-1])) < 200]
    prompts = prompts[:: len(prompts) // 3 or 1][:3]
    asked = [tokenizer.prompt([{"role": "user", "content": question}]) for question in QUESTIONS]
    return {
        "samples": [tokenizer.decode(prompt[1:] + continued(prompt)) for prompt in prompts],
        "replies": [tokenizer.spoken(continued(prompt)) for prompt in asked],
    }
