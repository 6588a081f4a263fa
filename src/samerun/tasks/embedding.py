"""Predict with a sentence encoder: embeddings, similarities, and the labels of pairs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from samerun.tasks import tokens
from samerun.tasks.encoders import Encoder
from samerun.tasks.predictor import Answer, Fields, Predictor, Texts, label_answer, label_fields, number
from samerun.tasks.saved import SavedModel
from samerun.tasks.sentences import HEAD, Embedder, cosines, features


class _Predicting:
    """One column gives embeddings. Two give a similarity, and a label or score if the model has learnt those."""

    def __init__(self, saved: SavedModel) -> None:
        encoder, self._model = Encoder.load(saved.folder, transformers.AutoModel)
        self._card, self._embedder = saved.card, Embedder(encoder, saved.card.pooling or "mean", saved.card.max_length)
        self._head = [encoder.saved_tensor(f"{HEAD}.{name}") for name in ("weight", "bias") if saved.card.labels]

    def fields(self, columns: int) -> Fields:
        if columns == 1:
            return {"embedding": ()}
        scored = {"predicted_score": ()} if self._card.score_range else {}
        return {"similarity": (), **scored, **(label_fields(self._card.labels) if self._card.labels else {})}

    def _embed(self, texts: Sequence[str]) -> torch.Tensor:
        """A text that recurs, such as one query beside many answers, is encoded once."""
        embedder, places = self._embedder, {text: at for at, text in enumerate(dict.fromkeys(texts))}
        vectors = tokens.apply(embedder.encoder, self._model, embedder.encode(list(places)), embedder.embed)
        return vectors[[places[text] for text in texts]]

    def _compare(self, first: torch.Tensor, second: torch.Tensor) -> Answer:
        answer: dict[str, Any] = {"similarity": number(cosine := cosines(first, second).clamp(-1, 1).item())}
        if self._card.score_range:
            low, high = self._card.score_range
            answer["predicted_score"] = number(low + max(cosine, 0) * (high - low))
        if self._card.labels:
            logits = torch.nn.functional.linear(features(first, second), *self._head)
            answer |= label_answer(self._card.labels, logits[0].softmax(0).tolist())
        return answer

    def predict(self, rows: Sequence[Texts]) -> list[Answer]:
        vectors = self._embed([text for row in rows for text in row])
        if len(rows[0]) == 1:
            return [{"embedding": list(map(number, vector))} for vector in vectors.tolist()]
        return [
            self._compare(*pair.chunk(2)) if all(text.strip() for text in row) else "an empty sentence"
            for row, pair in zip(rows, vectors.split(2), strict=True)
        ]


def predictor(saved: SavedModel) -> Predictor:
    predicting = _Predicting(saved)
    return Predictor(predicting.fields, predicting.predict)
