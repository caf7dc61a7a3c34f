"""Print conversations as the model will see them, for a chat stage's --preview."""

import argparse
import itertools

import common


def show(args: argparse.Namespace, parent: common.Checkpoint, reading: common.Reading, sampled: bool) -> None:
    """The first of each source in turn, and what the context costs all of them."""
    tokenizer, context = parent.tokenizer, parent.config.context
    loaded = [common.load_conversations(common.parse_source(text), tokenizer, args.seed, reading) for text in args.data]
    rows = [row for in_turn in itertools.zip_longest(*loaded) for row in in_turn if row]
    for row in rows[: args.preview]:
        if sampled:
            prompt = tokenizer.prompt(row.messages[:-1])
            note = " [too long, so left out]" * (len(prompt) > context)
            print(f"{tokenizer.decode(prompt)}⟦a sampled reply⟧\nthe answer to match: {row.answer}{note}\n")
            continue
        examples = common.fit_to(context, tokenizer.render(row.messages), tokenizer.special.assistant_end)
        for tokens, trained, _ in examples:
            for is_target, span in itertools.groupby(range(len(tokens)), trained.__getitem__):
                text = tokenizer.decode(tokens[list(span)].tolist())
                print(f"⟦{text}⟧" if is_target else text, end="")
            print()
        print("" if examples else "[a conversation that reaches no reply within the context is left out]\n")
    common.log("the trained spans are in ⟦ ⟧")
    if not sampled:
        common.render_all(rows, tokenizer, context, "given")
