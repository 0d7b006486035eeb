# The paper's Type-II recipe for Cityscapes Panoptic Parts, on 8 GPUs.
# The paper starts from AdelaiDet's COCO weights, which are non-commercial: docs/training.md says how to.
network: {family: condinst, encoder: resnet50}
start: {weights: timm/resnet50.a1_in1k, licence: Apache-2.0}
knowledge: cpp
data: [{format: cityscapes-parts, split: train}]
validation: [{format: cityscapes-parts, split: val}]
gammas: [0, 0.2, 0.5, 1]
augmentation: {crop: [2048, 1024], scales: [0.78125, 1], jitter: 0} # a short side of 800 to 1,024, and no cropping
instances: {sampling: mask, masks: 500}
optimiser: {kind: sgd, rate: 0.01, head_factor: 1, weight_decay: 1.0e-4, warm_up: 0.041667, drops: [0.75]}
frozen: [conv1, bn1, layer1]
frozen_norms: encoder
steps: 24000
batch: 8
save_every: 2000
validate_every: 6000
workers: 4
