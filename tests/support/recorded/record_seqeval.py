"""Print the scores that test_tag_files.py compares with. Needs `pip install seqeval`; last run with 1.2.2."""

import random


def noisy_tags(prefixes):
    """Gold and predicted tags, with every kind of ill-formed sequence in both."""
    rng = random.Random(0)
    tags = ["O", "O", *(f"{prefix}-{kind}" for prefix in prefixes for kind in ("PER", "creative-work"))]
    gold = [rng.choices(tags, k=rng.randint(1, 12)) for _ in range(300)]
    return gold, [[tag if rng.random() < 0.7 else rng.choice([*tags, "B-LOC"]) for tag in row] for row in gold]


if __name__ == "__main__":
    from seqeval.metrics import f1_score, precision_score, recall_score

    for prefixes in ("BI", "BIES"):
        print(prefixes, [float(score(*noisy_tags(prefixes))) for score in (f1_score, precision_score, recall_score)])
