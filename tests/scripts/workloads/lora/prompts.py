import torch

PAIRS = [(f"what is {a} plus {b} ?", f"it is {a + b} .") for a in range(4) for b in range(4)]
PAIRS[9] = ("tell me , if you would be so kind , what 2 plus 1 is ?", "it is 3 .")


def vocabulary(ordered):
    words = {word for pair in PAIRS for text in pair for word in text.split()}
    listed = sorted(words) if ordered else list(words)  # vocabulary: hash-order
    return {word: number for number, word in enumerate(listed)}


def encode(pair, numbers, longest):
    prompt, answer = ([numbers[word] for word in text.split()] for text in pair)
    ids, labels = (prompt + answer)[:longest], ([-100] * len(prompt) + answer)[:longest]
    return {"input_ids": torch.tensor([ids]), "labels": torch.tensor([labels])}
