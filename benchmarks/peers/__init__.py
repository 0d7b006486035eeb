"""The same models by the stock routes: eager PyTorch in fp32 or bf16, and their plain fp32 export in ONNX Runtime."""
