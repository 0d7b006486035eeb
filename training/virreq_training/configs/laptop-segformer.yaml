# A small Type-I network that learns a few hundred photographs in minutes on a CPU.
network:
  family: segformer
  encoder: resnet18
  decoder_width: 32
  channels: 48
  text_layers: 1
  sizing: {short_side: 288, long_side: 512}
  windows: null
start: {weights: timm/resnet18.a1_in1k, licence: Apache-2.0}
data: [{}]
augmentation: {crop: [224, 224], scales: [0.75, 1.4], jitter: 0.5}
regions: {stride: 2, balance: 0.35}
optimiser: {rate: 1.0e-3, head_factor: 3, weight_decay: 0.05, warm_up: 0.03, clip: 5}
frozen: [conv1, bn1]
dropout: false
steps: 2000
batch: 6
save_every: 500
validate_every: 500
