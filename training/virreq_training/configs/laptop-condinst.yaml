# A small Type-II network for a CPU.
network:
  family: condinst
  encoder: resnet18
  width: 64
  tower_layers: 2
  mask_width: 32
  mask_layers: 2
  sizing: {short_side: 288, long_side: 512}
start: {weights: timm/resnet18.a1_in1k, licence: Apache-2.0}
data: [{}]
augmentation: {crop: [256, 256], scales: [0.7, 1.25], jitter: 0.5}
instances: {masks: 32}
optimiser: {rate: 3.0e-4, head_factor: 4, weight_decay: 0.05, warm_up: 0.03, clip: 5}
frozen: [conv1, bn1, layer1]
frozen_norms: encoder
steps: 2500
batch: 4
save_every: 500
validate_every: 500
