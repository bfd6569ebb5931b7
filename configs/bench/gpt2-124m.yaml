# GPT-2 124M on random tokens, for timing a GPU.
model:
  family: gpt2
  num_layers: 12
  hidden_size: 768
  num_heads: 12
  vocab_size: 50257
  max_positions: 1024
data:
  train: random
  seq_length: 1024
train:
  steps: 10
  global_batch_size: 512
optimizer:
  lr: 6e-4
checkpoint:
  every: never
