# The paper's Type-I recipe for ADE20K (the 2021 release), on 8 GPUs.
extends: cpp-segformer-b0
network:
  sizing: {short_side: 512, long_side: 2048, enlarge: true}
  windows: null
knowledge: ade20k
data: [{format: ade20k, split: train}]
validation: [{format: ade20k, split: val}]
augmentation: {crop: [512, 512]}
regions:
  levels:
    - {weight: 1, unlabelled: 0.1}
    - {weight: 1, unlabelled: 0.0001, rivals: labelled}
batch: 16
