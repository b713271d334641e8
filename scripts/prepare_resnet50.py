"""Builds the model and the arrays of studies/resnet50.yaml, from a folder of your own photographs.

    scripts/install.sh resnet50
    python scripts/prepare_resnet50.py FOLDER

The model is microsoft/resnet-50 (Apache-2.0), trained on ImageNet. The study asks how often a
variant names the same class as the original, so the photographs need no labels.
"""

import argparse
import os
from pathlib import Path

import numpy as np

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
REPOSITORY = "microsoft/resnet-50"
OUTPUT = Path(__file__).resolve().parent.parent / "studies" / "resnet50"
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")
CALIBRATION_ROWS, FEWEST = 128, 20
SIDE, RESIZED = 224, 256
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def pixels(path: Path) -> np.ndarray:
    from PIL import Image, ImageOps

    with Image.open(path) as image:
        square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (RESIZED, RESIZED))
    centre = np.asarray(ImageOps.crop(square, (RESIZED - SIDE) // 2), np.float32)
    return ((centre / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def export(path: Path) -> None:
    import onnx
    import torch
    from transformers import ResNetForImageClassification

    network = ResNetForImageClassification.from_pretrained(REPOSITORY).eval()
    torch.onnx.export(
        network,
        (torch.zeros(2, 3, SIDE, SIDE),),
        path,
        input_names=["pixels"],
        output_names=["logits"],
        dynamic_axes={"pixels": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
    model = onnx.load(path)
    model.metadata_props.add(key="source", value=f"hf://{REPOSITORY}@{network.config._commit_hash}")
    onnx.save(model, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="of photographs, at any depth")
    parser.add_argument("--rows", type=int, default=2000, help="the most to score: 600 KB each")
    options = parser.parse_args()
    paths = sorted(p for p in options.folder.rglob("*") if p.suffix.lower() in SUFFIXES)
    if min(len(paths), options.rows) < FEWEST:
        parser.error(f"{options.folder} has {len(paths)} photographs: use at least {FEWEST}")
    np.random.default_rng(0).shuffle(paths)
    held = min(CALIBRATION_ROWS, len(paths) // 5)
    OUTPUT.mkdir(exist_ok=True)
    for name, chosen in (("calibration", paths[:held]), ("eval", paths[held:][: options.rows])):
        try:
            np.savez(OUTPUT / f"{name}.npz", pixels=np.stack(list(map(pixels, chosen))))
        except OSError as error:
            parser.error(f"{error}: remove that file, or free some space")
    export(OUTPUT / "resnet50.onnx")
    print(f"Wrote {OUTPUT}. Next: autotune run {OUTPUT.with_suffix('.yaml')}")


if __name__ == "__main__":
    main()
