# A small GPT-2 that learns a text byte by byte, on a laptop's CPU:
#   keel train tiny data.train=book.txt
model:
  family: gpt2
  num_layers: 4
  hidden_size: 128
  num_heads: 4
data:
  train: input.txt
  val_fraction: 0.1
  seq_length: 64
train:
  steps: 2000
  global_batch_size: 12
optimizer:
  lr: 1e-3
  betas: [0.9, 0.99]
  warmup_steps: 100
eval:
  every: 250
  tokens: 128K
