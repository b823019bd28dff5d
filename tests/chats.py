"""Conversations for any test."""

import json
import random

QUESTIONS = ["why", "how so", "what is it", "tell me more about the cat"]
REPLIES = ["YES", "NO", "MAYBE", "CERTAINLYNOT"]  # in capitals, which nothing else is


def chat(question, reply):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]


def random_chats(count, seed=0):
    draw = random.Random(seed)
    return [
        [
            turn
            for _ in range(draw.randint(1, 2))
            for turn in chat(f"{draw.choice(QUESTIONS)} {seed}.{number}", draw.choice(REPLIES))
        ]
        for number in range(count)
    ]


def write_chats(path, chats):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))
    return path
