# The paper's few-shot recipe. Set `knowledge` to a knowledge base that has the new labels too.
extends: ade20k-segformer-b5
network: {adapter: {}}
start: {weights: runs/ade20k-segformer-b5/checkpoint.safetensors, layout: checkpoint}
data:
  - {format: ade20k, split: train, knowledge: ade20k}
  - {format: ade20k, split: train, shots: 20, repeat: 20}
steps: 40000
