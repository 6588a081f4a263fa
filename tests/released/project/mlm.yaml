task: mlm
model: bert
pretrained: false
architecture: {model_type: nezha}
data: {train: reviews.csv, text: review, max_length: 16}
masking: {rate: 0.3}
train: {steps: 30, batch_size: 4, save_every: 28, device: cpu}
optimizer: {lr: 0.01}
