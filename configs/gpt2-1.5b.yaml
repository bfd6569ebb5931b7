# GPT-2 1.5B on 100 billion tokens of FineWeb. The batch and learning rate are GPT-3's for a model of this size.
# Its 25 heads allow parallel.tensor of 1, 5 or 25.
extends: gpt2-774m.yaml
model:
  num_layers: 48
  hidden_size: 1600
  num_heads: 25
train:
  global_batch_size: 1024
optimizer:
  lr: 2e-4
