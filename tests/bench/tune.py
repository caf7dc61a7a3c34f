"""Show that `./run.sh tune` teaches 200 conversations, and that the model keeps what it knew.

    python tests/bench/tune.py OUT [SEED ...]

A seed takes under ten minutes on two cores. It exits with status 1 unless each answers 7 of 8 questions in wordings
that it never saw, keeps three quarters of the general answers that it knew, and ends its replies.
"""

import json
import os
import random
import re
import resource
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from own import ASKING, DESK, GREETINGS

import common

# Three sets, for the first eight topics. None shares its frame with a question that is trained on.
NEW_WORDINGS = (
    # These name the wish, in other words.
    "What's the way to set a fresh password?",
    "Is there any chance of a refund, please?",
    "Tell me how parcel tracking works",
    "Please shut down my account",
    "I'd rather speak to someone on the phone",
    "Where are my invoices kept?",
    "Is it possible to change the address?",
    "What do I do with this discount voucher?",
    # These mostly tell a story, and leave the wish to be guessed.
    "I can't remember my password any more",
    "This thing is broken, so I'd like you to give back what I paid",
    "My package hasn't come yet. Any way to see how far it has got?",
    "Please erase my account for good",
    "Is there a real human I could speak with?",
    "My accountant is asking for last month's invoice",
    "I've moved house, and you still have the old address",
    "A friend gave me a promo code. What now?",
    # So do these.
    "The site says my password is wrong, and I'm locked out",
    "Is it possible to be paid back for this order?",
    "Where has my parcel got to?",
    "I no longer want an account with you",
    "Put me through to one of your staff, please",
    "Could you send me a copy of the invoice?",
    "The delivery address on my order is wrong",
    "I've got a coupon but don't see where it goes",
)
GENERAL = {
    "What is the capital of France?": "paris",
    "What is the capital of Japan?": "tokyo",
    "Who wrote Romeo and Juliet?": "shakespeare",
    "What is the largest planet in the solar system?": "jupiter",
    "What color is a ripe banana?": "yellow",
    "How many days are there in a week?": "seven|7",
    "Which ocean is the largest?": "pacific",
    "What language is spoken in Brazil?": "portuguese",
    "Who painted the Mona Lisa?": "leonardo|vinci",
    "What gas do plants take in from the air?": "carbon dioxide|co2",
    "In which country is the city of Rome?": "italy",
    "What is frozen water called?": "ice",
    "Give me the chemical symbol for gold.": "au",
    "What do bees make?": "honey",
    "I need to know the capital of Germany.": "berlin",
    "Explain photosynthesis in one sentence.": "light|sun",
    "On which continent is Egypt?": "africa",
    "Who was the first president of the United States?": "washington",
    "What organ pumps blood through the body?": "heart",
    "Hi. What is the opposite of hot?": "cold",
    "Which animal is called the king of the jungle?": "lion",
    "What is the currency of the United Kingdom?": "pound|sterling",
    "Help me remember the tallest mountain on Earth.": "everest",
    "Who developed the theory of relativity?": "einstein",
}
TOPICS = list(DESK.items())[:8]


def write_chats(path):
    rng, rows = random.Random(0), []
    for wishes, answer in TOPICS:
        questions = [hi + form.format(wish) for wish in wishes.split("|") for form in ASKING for hi in GREETINGS]
        rows += [{"question": question, "answer": answer} for question in rng.sample(questions, 25)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def answers(folder, limit):
    """The first 64 tokens of each question's greedy reply, and whether it ended."""
    model, questions = common.load_model(folder), [*NEW_WORDINGS, *GENERAL]
    tokenizer = model.tokenizer
    prompts = [tokenizer.prompt([{"role": "user", "content": question}]) for question in questions]
    replies = [reply.tokens for [reply] in common.generate(model, prompts, common.Sampling(limit, temperature=0))]
    pairs = zip(questions, replies, strict=True)
    return {
        question: (tokenizer.spoken(tokens[:64]), tokens[-1] in tokenizer.special.ends) for question, tokens in pairs
    }


def known(replies):
    return {question for question, words in GENERAL.items() if re.search(rf"(?i)\b({words})", replies[question][0])}


def main(out, seeds):
    out.mkdir(parents=True, exist_ok=True)
    write_chats(out / "chats.jsonl")
    common.start_jax()
    misses, knew = 0, None
    for seed in seeds:
        folder, began = out / f"seed-{seed}", time.monotonic()
        env = os.environ | {"RUN_DIR": str(folder), "SFT_FLAGS": f"--seed {seed} {os.getenv('SFT_FLAGS', '')}"}
        with (out / f"seed-{seed}.log").open("a") as log:
            subprocess.run([ROOT / "run.sh", "tune", out / "chats.jsonl"], env=env, stdout=log, stderr=log, check=True)
        minutes, peak = (time.monotonic() - began) / 60, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
        knew, replies = knew or known(answers(next(folder.glob("pretrained-*")), 64)), answers(folder / "sft", 256)
        (out / f"seed-{seed}.json").write_text(json.dumps(replies, indent=1))
        pairs = zip(NEW_WORDINGS, TOPICS * 3, strict=True)
        right = [answer.lower() in replies[asked][0].lower() for asked, (_, answer) in pairs]
        learned = [sum(right[first : first + 8]) for first in (0, 8, 16)]
        kept, ended = len(knew & known(replies)), sum(has_ended for _, has_ended in replies.values())
        print(
            f"seed {seed}: {minutes:.1f} minutes, {peak:.1f} GB at most so far; {learned} of 8 new wordings, "
            f"{kept} of {len(knew)} general answers kept, {ended} of {len(replies)} replies ended"
        )
        misses += min(learned) < 7 or peak > 6 or minutes > 15 or kept < 0.75 * len(knew) or ended < len(replies)
    return misses


if __name__ == "__main__":
    sys.exit(bool(main(Path(sys.argv[1]).resolve(), sys.argv[2:] or range(3))) if sys.argv[1:] else __doc__)
