# The model of tiny.yaml on random tokens, for timing.
model:
  family: gpt2
  num_layers: 4
  hidden_size: 128
  num_heads: 4
  vocab_size: 257
data:
  train: random
  seq_length: 64
train:
  steps: 200
  global_batch_size: 12
optimizer:
  lr: 1e-3
checkpoint:
  every: never
