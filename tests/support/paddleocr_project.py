"""A tiny PaddleOCR project: its config, its labelled images and a saved run."""

import json
import pickle
from pathlib import Path

import cv2
import numpy as np
import torch

from samerun.models.sast.network import SAST, Architecture

TINY = {"width": 0.05, "depths": [1] * 5}
CONFIG = f"""
Global:
  use_gpu: true
  epoch_num: 2
  save_model_dir: ./output/sast/
  save_epoch_step: 1
  eval_batch_step: [0, 1000]
  print_batch_step: 2
  pretrained_model:
  checkpoints:
Architecture:
  model_type: det
  algorithm: SAST
  Transform:
  Backbone: {{name: ResNet_SAST, layers: 50}}
  Neck: {{name: SASTFPN, with_cab: True}}
Optimizer: {{name: Adam, beta1: 0.9, beta2: 0.999, lr: {{learning_rate: 1e-3}}, regularizer: {{name: L2, factor: 0}}}}
PostProcess: {{name: SASTPostProcess, score_thresh: 0.5, nms_thresh: 0.25}}
Train:
  dataset:
    data_dir: &here ./
    label_file_list: [./train.txt]
    ratio_list: [1]
    transforms:
      - DecodeImage: &decode {{img_mode: BGR, channel_first: False}}
      - DetLabelEncode:
      - SASTProcessTrain:
          image_shape: !!python/tuple [128, 128]
  loader: {{shuffle: True, drop_last: no, batch_size_per_card: 2}}
Eval:
  dataset:
    data_dir: *here
    label_file_list: [./valid.txt]
    transforms:
      - DecodeImage: *decode
      - DetResizeForTest: {{resize_long: 128}}
      - NormalizeImage: {{scale: 1./255., order: hwc}}
train: {{micro_batch: 1}}
architecture: {json.dumps(TINY)}
"""


def lay_images(project):
    rng, lines = np.random.default_rng(0), []
    for at in range(5):
        image, (x, y) = rng.integers(200, 255, (120, 160, 3), np.uint8), rng.integers(10, 60, 2).tolist()
        cv2.putText(image, "word", (x, y + 24), cv2.FONT_HERSHEY_SIMPLEX, 1.2, (0, 0, 0), 2)
        (project / f"图{at}.png").write_bytes(cv2.imencode(".png", image)[1])
        points = [[x, y], [x + 90, y], [x + 90, y + 28], [x, y + 28]]
        lines.append(f"图{at}.png\t{json.dumps([{'transcription': 'word', 'points': points}])}\n")
    project.write("train.txt", "".join(lines[:4]))
    project.write("valid.txt", lines[4])


def release(prefix, slots, *, table=True):
    """As PaddleOCR saves a run after its first epoch."""
    torch.manual_seed(1)
    model, leaves = SAST(Architecture(**TINY)), {"running_mean": "_mean", "running_var": "_variance"}
    weights, names = {}, {}
    for name, internal in model.paddle_names().items():
        layer, _, leaf = name.rpartition(".")
        names[key := f"{layer}.{leaves.get(leaf, leaf)}"] = internal
        weights[key] = model.state_dict()[name].numpy()
    state = {
        f"{model.paddle_names()[name]}_{slot}_0": np.full((1,) if "pow" in slot else tensor.shape, value, np.float32)
        for name, tensor in model.named_parameters()
        for slot, value in slots.items()
    }
    weights |= {"StructuredToParameterName@@": names} if table else {}
    for suffix, content in (("pdparams", weights), ("pdopt", state), ("states", {"best_model_dict": {}, "epoch": 1})):
        Path(f"{prefix}.{suffix}").write_bytes(pickle.dumps(content, 2))
    return weights
