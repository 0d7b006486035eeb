from pathlib import Path

from setuptools import find_packages, setup

# The wheels of ONNX Runtime overwrite each other, and so do OpenCV's, so only extras name them.
OPENCV = "opencv-python-headless>=4.10.0.84"  # the first for NumPy 2
CPU = ["onnxruntime>=1.23", OPENCV]
EXPORT = [
    "torch>=2.9",
    "torchvision>=0.24",
    "onnx>=1.18",
    "onnxscript>=0.7",
    "open_clip_torch>=3.0",
    "transformers>=5.20",
    "huggingface_hub>=1.0",
    "timm>=1.0.22",
    "safetensors>=0.8",
    "scikit-image>=0.24",
]
SCIPY = "scipy>=1.13"
TRAIN = ["accelerate>=1.10", "tensorboard>=2.18", SCIPY]
NVRTC = ["cuda-bindings>=13,<14", "nvidia-cuda-nvrtc>=13,<14", "nvtx"]
GPU = ["onnxruntime-gpu[cuda,cudnn]>=1.27", OPENCV, "pycuda>=2026.1", *NVRTC]
SERVE = ["fastapi>=0.115", "uvicorn>=0.30", "prometheus_client>=0.20"]
RAY = ["ray[data]>=2.50"]
SUPERVISION = ["supervision>=0.34"]  # older ones bring an OpenCV wheel of their own
TOOLS = [
    *("playwright>=1.50", "schemathesis>=4.0", "requests"),
    *("pytest>=8", "hypothesis>=6.100", "ruff>=0.12", "mypy>=1.16", "types-PyYAML"),
    *("import-linter>=2.18", "pip", "setuptools>=77"),
    *("psutil", "pillow-heif", "tifffile", "scikit-learn", "hotcoco>=1.3", "matplotlib"),
    # These compile the kernels and build the engines without a GPU.
    *(f"{package}; sys_platform == 'linux'" for package in NVRTC),
    "tensorrt-rtx; sys_platform == 'linux' and platform_machine == 'x86_64'",
]

setup(
    name="virreq",
    version="0.1.0",
    description="Visual recognition by request: name things or click on them, and get a tree of masks.",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=[*find_packages(include=["virreq_sdk*"]), *find_packages("export"), *find_packages("training")],
    package_dir={"virreq_export": "export/virreq_export", "virreq_training": "training/virreq_training"},
    package_data={"": ["py.typed", "*.json", "*.yaml", "presets/*.yaml", "configs/*.yaml", "*.cu", "page/*"]},
    install_requires=[
        "numpy>=2.0",
        "Pillow>=11.3",
        "tokenizers>=0.21,<1",  # 1.0 has another API, and transformers does not take it yet
        "typer>=0.29.1",
        "rich>=13.8",
        "pydantic>=2.8",
        "PyYAML>=6.0",
        "pycocotools>=2.0.8",
        "platformdirs>=4.0",
        "filelock>=3.20.1",  # older ones empty the file that a lock links to
        "threadpoolctl>=3.5",
    ],
    extras_require={
        "cpu": CPU,
        "gpu": GPU,
        "tensorrt": [*GPU, "tensorrt>=10.1"],
        "datasets": [SCIPY],
        "export": EXPORT,
        "train": [*EXPORT, *TRAIN],
        "serve": SERVE,
        "ray": RAY,
        "supervision": SUPERVISION,
        "hub": ["huggingface_hub>=1.0"],
        "dev": [*CPU, *SERVE, *RAY, *SUPERVISION, *EXPORT, *TRAIN, *TOOLS],
    },
    entry_points={
        "console_scripts": ["virreq = virreq_sdk.cli:main"],
        "virreq.commands": [
            "export = virreq_export.cli:export",
            "train = virreq_training.cli:train",
            "distill = virreq_export.distill.cli:distill",
        ],
    },
)
