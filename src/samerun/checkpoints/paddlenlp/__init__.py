"""Carry BERT, ERNIE and NeZha between the model folders of transformers and of PaddleNLP, with neither installed."""
