task: pair
model: bert
pretrained: false
objective: cosent
pooling: max
data: {train: pairs.tsv, text: [first, second], label: score, max_length: 16}
train: {steps: 30, batch_size: 4, save_every: 28, device: cpu}
optimizer: {lr: 0.01}
