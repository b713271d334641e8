"""Builds a ResNet-50 with seeded random weights, and images to send it.

The images are random crops of the two photographs that scikit-learn ships: china.jpg by
danielbuechele and flower.jpg by vultilion, both from Flickr under CC BY 2.0.
"""

import torch
from sklearn.datasets import load_sample_images
from torch import Tensor, nn

CLASSES = 1000
STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # the width of each, and its number of blocks
# With random weights, residual branches at full strength amplify any change to their input.
BRANCH_SCALE = 0.2
CALIBRATION_IMAGES = 64
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, for each colour


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    # With a momentum of 1, one batch in training mode sets the statistics outright.
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs, momentum=1.0))


class Bottleneck(nn.Module):
    """One residual block, with its stride on the 3x3 convolution as in ResNet v1.5."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            *_convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            *_convolution(width, 4 * width, 1),
        )
        nn.init.constant_(self.branch[-1].weight, BRANCH_SCALE)
        same_shape = inputs == 4 * width and stride == 1
        self.shortcut = nn.Identity() if same_shape else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, features: Tensor) -> Tensor:
        return torch.relu(self.branch(features) + self.shortcut(features))


class ResNet50(nn.Module):
    """Scores 1,000 classes for each image of a batch."""

    def __init__(self) -> None:
        super().__init__()
        layers = [*_convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        channels = 64
        for stage, (width, blocks) in enumerate(STAGES):
            for block in range(blocks):
                layers.append(Bottleneck(channels, width, 2 if stage > 0 and block == 0 else 1))
                channels = 4 * width
        self.body = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(channels, CLASSES)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.body(pixels))


def crops(count: int, side: int) -> Tensor:
    """Return normalised square crops of the photographs, of random size and place."""
    photographs = [torch.tensor(p).permute(2, 0, 1) / 255 for p in load_sample_images().images]
    images = []
    for number in range(count):
        photograph = photographs[number % len(photographs)]
        height, width = photograph.shape[1:]
        size = int(torch.randint(height // 5, height, ()))
        top, left = (int(torch.randint(extent - size, ())) for extent in (height, width))
        crop = photograph[None, :, top : top + size, left : left + size]
        images.append(nn.functional.interpolate(crop, side, mode="bilinear", antialias=True))
    mean, deviation = (torch.tensor(values)[:, None, None] for values in (MEAN, DEVIATION))
    return ((torch.cat(images) - mean) / deviation).contiguous()


@torch.no_grad()
def build(rows: int, side: int, device: str) -> tuple[ResNet50, Tensor]:
    """Return the model on the device, and `rows` images other than those it was calibrated on."""
    torch.manual_seed(0)
    model, images = ResNet50().to(device), crops(CALIBRATION_IMAGES + rows, side)
    # Measured statistics keep the activations near 1, far from the ends of fp16's range.
    features = model.train().body(images[:CALIBRATION_IMAGES].to(device))
    # What all images share would dominate the scores, and a wrong answer would look right.
    model.head.bias.copy_(-model.head.weight @ features.mean(0))
    return model.eval(), images[CALIBRATION_IMAGES:]
