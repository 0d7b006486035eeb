# A refiner for Cityscapes, with the patches of BPR's release: 64 pixels, seen at 128, thinned at an IoU of 0.55.
network: {family: bpr, width: 48, overlap: 0.55}
start: {weights: timm/resnet18.a1_in1k, licence: Apache-2.0}
knowledge: cpp
data: [{format: cityscapes-parts, split: train}]
validation: [{format: cityscapes-parts, split: val}]
augmentation: {crop: [1024, 1024], scales: [0.75, 1.25]}
optimiser: {rate: 2.0e-4, head_factor: 10, weight_decay: 0.05, clip: 5}
steps: 40000
batch: 16
save_every: 4000
workers: 4
