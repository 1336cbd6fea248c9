"""Writes the quickstart's dialogues: made-up chats with a bookshop's assistant, the same on every run."""

import json
import random
import sys
from pathlib import Path

SYSTEM = "You are the assistant of a small bookshop. Answer politely, in one or two sentences."
BOOKS = ["Frankenstein", "Moby-Dick", "Jane Eyre", "Dracula", "Treasure Island", "Middlemarch", "Persuasion"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]
EXCHANGES = [
    ("Do you have {book} in stock?", "Yes, we have {copies} copies of {book}. Shall I put one aside for you?"),
    ("How much is {book}?", "{book} costs ${price} in paperback."),
    ("Can I pick up order {order} on {day}?", "Of course. Order {order} will be ready on {day} from nine o'clock."),
    ("Order {order} has not arrived.", "I am sorry about that. I will trace order {order} and write to you today."),
    ("I want to return {book}.", "No problem. Bring {book} and your receipt, and we will refund you in full."),
    ("Are you open on {day}?", "Yes, on {day} we are open from nine to six."),
    ("What would {copies} copies cost at ${price} each?", "{copies} copies at ${price} each come to ${total}."),
    ("Could you gift-wrap {book}?", "Gladly. We will wrap {book} for free."),
]


def dialogue(number: int) -> dict:
    chance = random.Random(number)
    copies, price = chance.randint(2, 9), chance.randint(6, 19)
    facts = {"book": chance.choice(BOOKS), "day": chance.choice(DAYS), "order": chance.randint(1000, 9999)}
    facts |= {"copies": copies, "price": price, "total": copies * price}
    messages = [{"role": "system", "content": SYSTEM}]
    for question, answer in chance.sample(EXCHANGES, chance.randint(1, 3)):
        messages.append({"role": "user", "content": question.format(**facts)})
        messages.append({"role": "assistant", "content": answer.format(**facts)})
    return {"id": f"chat-{number}", "messages": messages}


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(dialogue(number)) + "\n" for number in range(160)), encoding="utf-8")
