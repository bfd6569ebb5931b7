# A small Llama with grouped-query attention on random tokens, for timing.
model:
  family: llama
  num_layers: 4
  hidden_size: 256
  num_heads: 4
  vocab_size: 4096
  num_kv_heads: 2
  ffn_hidden_size: 704
  tie_embeddings: true
data:
  train: random
  seq_length: 512
train:
  steps: 30
  global_batch_size: 2
optimizer:
  lr: 1e-3
checkpoint:
  every: never
