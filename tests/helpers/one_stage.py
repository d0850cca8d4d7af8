"""Overrides that cut a config's ResNet-18 or ResNet-34 down to its first stage, which makes a training run cheaper."""

from helpers.runs import ONE_STAGE

ONE_STAGE_MODEL = dict(backbone=ONE_STAGE, cls_head=dict(in_channels=64))
ONE_STAGE_OPTIONS = [
    f"model.{component}.{name}={value}"
    for component, settings in ONE_STAGE_MODEL.items()
    for name, value in settings.items()
]
