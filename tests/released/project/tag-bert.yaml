task: tag
model: bert
pretrained: false
data: {train: tags.conll, max_length: 16}
train: {steps: 30, batch_size: 4, save_every: 28, device: cpu}
optimizer: {lr: 0.01}
