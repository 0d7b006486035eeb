extends: coco-san-b16
network: {clip: ViT-L-14-336, clip_stride: 20}
