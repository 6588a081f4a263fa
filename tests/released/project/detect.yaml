task: detect
model: sast
architecture: {width: 0.01, depths: [1, 1, 1, 1, 1], attention: false}
data: {train: images.txt}
augment: {size: 128, min_crop_size: 96}
detection: {resize_long: 128}
train: {steps: 150, batch_size: 2, save_every: 148, device: cpu}
optimizer:
  lr: 0.01
  groups:
    - {match: "head.*.3.bn.*", lr: 0.1}
