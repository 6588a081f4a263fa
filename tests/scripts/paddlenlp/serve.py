"""Classify some texts with the model in a folder: serve.py LIBRARY FOLDER."""

import sys

library, folder = sys.argv[1:]
if library == "paddlenlp":
    from paddle import no_grad
    from paddlenlp.transformers import AutoModelForSequenceClassification, AutoTokenizer

    options, tensors = {}, "pd"
else:
    from torch import no_grad
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    options, tensors = {"trust_remote_code": True}, "pt"

tokenizer = AutoTokenizer.from_pretrained(folder, **options)
model = AutoModelForSequenceClassification.from_pretrained(folder, **options)
model.eval()
with no_grad():
    for texts in (["好不好", "Playing 30"], ["不", "30 好 不 play"]):
        model(**tokenizer(texts, padding=True, truncation=True, return_tensors=tensors))
