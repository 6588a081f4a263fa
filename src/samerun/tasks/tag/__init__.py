"""Task `tag`: find entities in sentences, with an LSTM or a transformers encoder under a CRF."""

from samerun.tasks.tag.config import Config
from samerun.tasks.tag.job import prepare
from samerun.tasks.tag.predicting import predictor
from samerun.tasks.tag.tagger import Tagger, load

__all__ = ["Config", "Tagger", "load", "predictor", "prepare"]
