"""Task `detect`: find the texts in images, with SAST."""

from samerun.tasks.detect.config import Config
from samerun.tasks.detect.detector import Detector, load
from samerun.tasks.detect.job import prepare
from samerun.tasks.detect.predicting import predictor

__all__ = ["Config", "Detector", "load", "predictor", "prepare"]
