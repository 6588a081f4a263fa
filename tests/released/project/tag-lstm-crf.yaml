task: tag
model: lstm-crf
architecture: {embedding_size: 8, hidden_size: 8, spelling_size: 4}
data: {train: tags.conll}
train: {steps: 30, batch_size: 4, save_every: 28, device: cpu}
optimizer: {lr: 0.05}
