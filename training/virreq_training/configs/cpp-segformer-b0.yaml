# The paper's Type-I recipe for Cityscapes Panoptic Parts, on 8 GPUs.
network: {family: segformer, encoder: mit_b0}
start: {weights: nvidia/mit-b0, licence: non-commercial (NVIDIA)}
knowledge: cpp
data: [{format: cityscapes-parts, split: train}]
validation: [{format: cityscapes-parts, split: val}]
augmentation: {crop: [1024, 1024]}
regions:
  levels:
    - {weight: 1, unlabelled: 0.01}
    - {weight: 3, unlabelled: 0.01, rivals: all}
optimiser: {rate: 6.0e-5, head_factor: 10, weight_decay: 0.01, warm_up: 0.009375} # 1,500 steps
steps: 160000
batch: 8
save_every: 4000
validate_every: 16000
workers: 4
