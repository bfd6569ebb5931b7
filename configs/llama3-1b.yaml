# The sizes of Llama 3.2 1B, with plain rotary positions, for 20 tokens a parameter.
extends: llama3-8b.yaml
model:
  num_layers: 16
  hidden_size: 2048
  ffn_hidden_size: 8192
  tie_embeddings: true
train:
  tokens: 25B
  global_batch_size: 128  # 1,048,576 tokens
optimizer:
  lr: 4e-4
parallel:
  tensor: 1
