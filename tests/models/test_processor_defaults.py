"""Keys that a preprocessor config omits get the defaults of transformers' processor class."""

import json

import numpy as np
import pytest
import torch
import transformers

from bgdebias.auditing.model_adapters import HubClassifier
from bgdebias.models.encoders.architectures import IMAGENET_STATISTICS
from bgdebias.models.encoders.huggingface import read_pixel_statistics
from bgdebias.testing import paint_scene
from helpers.tiny_encoders import TRANSFORMER_CONFIG, VJEPA_CONFIG


def get_processor_class(family):
    """Return the image processor that needs no torchvision."""
    return getattr(transformers, f"{family}ImageProcessorPil", None) or getattr(transformers, f"{family}ImageProcessor")


@pytest.mark.parametrize(
    "family, processor_family, settings",
    [
        (
            "VideoMAE",
            "VideoMAE",
            dict(feature_extractor_type="VideoMAEFeatureExtractor", size=224, image_mean=[0.4] * 3),
        ),
        ("VideoMAE", "VideoMAE", dict(do_resize=True)),
        ("Timesformer", "VideoMAE", dict(image_processor_type="VideoMAEImageProcessor")),
        ("Vivit", "Vivit", dict(image_processor_type="VivitImageProcessor")),
    ],
)
def test_classifier_pixels_equal_those_of_the_processor_class(tmp_path, family, processor_family, settings):
    config = getattr(transformers, f"{family}Config")(num_frames=2, **TRANSFORMER_CONFIG)
    getattr(transformers, f"{family}ForVideoClassification")(config).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    frames = np.stack([paint_scene(index, height=90, width=160) for index in range(2)])
    processor = get_processor_class(processor_family).from_pretrained(tmp_path)

    classifier = HubClassifier(str(tmp_path))
    torch.testing.assert_close(
        classifier.preprocess_frames(frames), processor(list(frames), return_tensors="pt")["pixel_values"][0]
    )
    assert classifier(frames).shape == (2,)


def test_vjepa_classifier_derives_its_size_from_crop_size(tmp_path):
    config = transformers.VJEPA2Config(**VJEPA_CONFIG, frames_per_clip=2)
    transformers.VJEPA2ForVideoClassification(config).save_pretrained(tmp_path)
    (tmp_path / "video_preprocessor_config.json").write_text(json.dumps(dict(crop_size=dict(height=56, width=56))))
    frames = np.stack([paint_scene(index, height=64, width=100) for index in range(2)])  # 56 * 256 / 224 = 64
    expected = (frames[:, 4:60, 22:78] / 255 - IMAGENET_STATISTICS[0]) / IMAGENET_STATISTICS[1]
    torch.testing.assert_close(
        HubClassifier(str(tmp_path)).preprocess_frames(frames), torch.tensor(expected).permute(0, 3, 1, 2).float()
    )


@pytest.mark.parametrize("family", ["Bit", "CLIP", "ConvNext", "DeiT", "Siglip", "ViT"])
def test_encoder_statistics_default_to_those_of_the_processor_class(tmp_path, family):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(dict(image_processor_type=f"{family}ImageProcessor")))
    processor = get_processor_class(family)()
    expected = 255 * torch.tensor([processor.image_mean, processor.image_std])
    torch.testing.assert_close(read_pixel_statistics(str(tmp_path), default=None), expected)
