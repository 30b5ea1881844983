"""The benchmark's models, with random weights. Each returns what its training step goes back from."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tritonops

# name -> (batch, the image's side)
SIZES = {
    "segformer_b0": (16, 512),
    "segformer_b0_fused_loss": (16, 512),
    "unet": (16, 512),
    "depth_anything": (16, 518),
    "deformable_detr": (4, 896),
    "mask2former": (8, 640),
    "yolo": (64, 640),
    "mask_rcnn": (8, 800),
    "inception_v3": (128, 299),
    "resnet18": (256, 224),
}


def convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1, activation: Any = nn.ReLU) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), activation())


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 256), classes: int = 8) -> None:
        super().__init__()

        def level(inputs: int, middle: int, outputs: int) -> nn.Module:
            return nn.Sequential(convolution(inputs, middle), convolution(middle, outputs))

        skips = widths[-2::-1]
        self.down = nn.ModuleList(map(level, (3, *widths), widths, widths))
        self.up = nn.ModuleList(level(2 * skip, skip, max(skip // 2, widths[0])) for skip in skips)
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level in self.down:
            skips.append(x := level(F.max_pool2d(x, 2) if skips else x))
        for level, skip in zip(self.up, skips[-2::-1], strict=True):
            x = level(torch.cat([skip, F.interpolate(x, scale_factor=2, mode="bilinear")], 1))
        return self.head(x)


class Yolo(nn.Module):
    """A small one-stage detector: residual stages, three chained 5x5 maxima, and a neck that goes up and down."""

    def __init__(self) -> None:
        super().__init__()

        def layer(*sizes: int) -> nn.Module:
            return convolution(*sizes, activation=nn.SiLU)

        widths = 16, 32, 64, 128, 256
        self.strided = nn.ModuleList(layer(*pair, 3, 2) for pair in zip((3, *widths), widths, strict=False))
        self.blocks = nn.ModuleList(nn.Sequential(layer(n, n // 2, 1), layer(n // 2, n)) for n in widths)
        self.squeeze, self.merge, self.pool = layer(256, 128, 1), layer(512, 256, 1), nn.MaxPool2d(5, 1, 2)
        self.up, self.upsample = nn.ModuleList([layer(384, 128), layer(192, 64)]), nn.Upsample(scale_factor=2)
        self.down = nn.ModuleList([layer(64, 128, 3, 2), layer(128, 256, 3, 2)])
        self.heads = nn.ModuleList(nn.Conv2d(n, 144, 1) for n in widths[2:])

    def forward(self, x: Tensor) -> list[Tensor]:
        stages = []
        for strided, block in zip(self.strided, self.blocks, strict=True):
            x = strided(x)
            stages.append(x := x + block(x))
        pyramid = [self.squeeze(x)]
        for _ in range(3):
            pyramid.append(self.pool(pyramid[-1]))
        levels = [self.merge(torch.cat(pyramid, 1))]
        for up, skip in zip(self.up, stages[-2::-1], strict=False):
            levels.insert(0, up(torch.cat([self.upsample(levels[0]), skip], 1)))
        for i, down in enumerate(self.down):
            levels[i + 1] = levels[i + 1] + down(levels[i])
        return [head(level) for head, level in zip(self.heads, levels, strict=True)]


class Step(nn.Module):
    """A network and its loss. With `fuses`, a segmenter's loss is called by our name."""

    def __init__(self, network: nn.Module, loss: Callable[..., Tensor], *targets: Any) -> None:
        super().__init__()
        self.network, self.loss, self.targets, self.fuses = network, loss, targets, False

    def forward(self, images: Tensor) -> Tensor:
        return self.loss(self, images)


def _segmentation_loss(step: Step, images: Tensor) -> Tensor:
    logits, (labels,) = step.network(images).logits, step.targets
    if step.fuses:
        return tritonops.interpolate_cross_entropy(logits, labels)
    return F.cross_entropy(F.interpolate(logits, labels.shape[1:], mode="bilinear"), labels)


def _mean_square(network: nn.Module, pick: Callable[[Any], Any]) -> Step:
    return Step(network, lambda step, images: sum(out.float().square().mean() for out in pick(step.network(images))))


def _instances(side: int, count: int = 8) -> dict[str, Tensor]:
    corners, sides = torch.rand(2, count, 2) * side / 2
    boxes, masks = torch.cat([corners, corners + sides + 8], 1), torch.rand(count, side, side) < 0.5
    return {"boxes": boxes, "labels": torch.randint(1, 91, (count,)), "masks": masks.byte()}


def build(name: str, batch: int, side: int) -> Step:
    import torchvision
    import transformers

    if name.startswith("segformer_b0"):
        network = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=150))
        return Step(network, _segmentation_loss, torch.randint(150, (batch, side, side)))
    if name == "unet":
        labels = torch.randint(8, (batch, side, side))
        return Step(UNet(), lambda step, images: F.cross_entropy(step.network(images), *step.targets), labels)
    if name == "depth_anything":
        network = transformers.DepthAnythingForDepthEstimation(transformers.DepthAnythingConfig())
        return _mean_square(network, lambda out: [out.predicted_depth])
    if name == "deformable_detr":
        backbone = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
        network = transformers.DeformableDetrModel(transformers.DeformableDetrConfig(backbone_config=backbone))
        return _mean_square(network, lambda out: [out.last_hidden_state])
    if name == "mask2former":
        network = transformers.Mask2FormerModel(transformers.Mask2FormerConfig())
        return _mean_square(network, lambda out: [out.masks_queries_logits[-1]])
    if name == "mask_rcnn":
        network = torchvision.models.detection.maskrcnn_resnet50_fpn(weights_backbone=None)
        targets = [_instances(side) for _ in range(batch)]
        return Step(network, lambda step, images: sum(step.network(list(images), step.targets).values()), *targets)
    if name == "resnet18":
        return _mean_square(torchvision.models.resnet18(), lambda out: [out])
    return _mean_square(Yolo() if name == "yolo" else torchvision.models.inception_v3(init_weights=False), list)
