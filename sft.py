"""Tune a model gently on a small set of whole conversations, one to a row, as it will meet them in chat.

python sft.py --from runs/gpu/mid --out runs/gpu/sft
python sft.py --from runs/gpu/mid --out runs/mine/sft --data chats.jsonl
"""

import argparse
import math
from collections.abc import Sequence

import common
from common import log

_MIXTURE = (
    *("arc-easy", "arc-challenge", "gsm8k", "smoltalk:10000"),
    *("identity:500", "spelling:300", "counting:300", "arithmetic:300", "stories:100"),
)
_VALIDATION = ("smoltalk:test:2000",)
_RATES = common.Rates(embedding_lr=0.2, unembedding_lr=0.004)


@common.stage
def main(argv: Sequence[str] | None = None) -> None:
    args = _parse_args(argv)
    sources, val_sources = args.data or _MIXTURE, args.val_data or (() if args.data else _VALIDATION)
    parent, data = common.open_inputs(args, sources, val_sources)
    config, tokenizer, base = parent.config, parent.tokenizer, parent.base
    devices = common.training_devices(args, config.head_dim)
    rates, peak = _RATES.suited_to(config).with_flags(args), common.tuning_peak(args, base.total_batch_size)
    rows = args.examples_per_step

    def layout_for(length: int) -> common.Layout:
        return common.make_layout(devices, rows, length, args.device_batch_size, "--examples-per-step", config)

    layout_for(config.context)  # refuse a batch that does not divide before the data are read
    with common.Run(args, "sft", parent, data) as run:
        # The data are drawn with another seed than in midtraining, so that generated problems are new ones.
        train, val = common.load_mixture(sources, val_sources, tokenizer, args.seed + 1, args.fields)
        examples = common.render_all(train, tokenizer, config.context, "training")
        val_examples = common.render_all(val, tokenizer, config.context, "validation")
        length = min(config.context, common.bucket(max(len(example.tokens) for example in examples + val_examples) - 1))
        layout = layout_for(length)
        val_count = math.ceil((args.eval_tokens or common.default_eval_tokens(config.context)) / length)
        val_rows = [[example] for example in common.shuffled(val_examples, seed=0)[:val_count]]
        steps = (
            common.steps_to_fit(len(examples) / rows, epochs=2)
            if args.fit_data
            else math.ceil(args.num_epochs * len(examples) / rows)
        )
        steps = run.length(args.num_iterations or steps)
        lengths = common.choose_lengths(
            devices, layout, [len(example.tokens) - 1 for example in examples], steps * rows
        )
        log(f"data: {steps * rows / len(examples):.2f} epochs; rows are padded to one of {lengths}")

        state = run.start(config, tokenizer, base, devices, layout, steps, rates)
        train_step = common.compile_train_step(config, devices, rates, layout, metrics=True, lengths=lengths)
        for step in run.steps():
            if run.due(min(args.eval_every, math.ceil(0.75 * steps))):  # a short run too shows if it is still learning
                run.note(val_bpb=common.bits_per_byte(run.model(state), val_rows, layout, lengths))
            drawn = [[examples[index]] for index in common.draw(len(examples), layout.rows, step, args.seed)]
            batch = common.make_batch(devices, drawn, layout.shape)
            state, metrics = train_step(state, batch, common.Schedule(peak * (1 - step / steps)))
            run.record(state, metrics)
        model = run.model(state)
        run.note(
            val_bpb=common.bits_per_byte(model, val_rows, layout, lengths), samples=common.sample_replies(model, val)
        )


def _parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = common.tuning_parser(__doc__, _MIXTURE, init_lr_frac=0.02, eval_every=100)
    parser.flag("--examples-per-step", common.at_least(1), 32, "conversations in a step")
    parser.flag("--num-epochs", common.at_least(1), 1, "passes over the data, unless --num-iterations is given")
    parser.switch("--fit-data", "take as many steps as the data need to be learned, in place of --num-epochs")
    about = "tokens to validate on, with padding (default: 5 x the context squared)"
    parser.flag("--eval-tokens", common.at_least(1), None, about, recipe=False)
    return parser.parse_args(argv)


if __name__ == "__main__":
    common.run_script(main)
