"""Patches that hold for the whole suite, in pytest's process and in each forked process."""

import ast
import copy
import hashlib
import os
from collections import OrderedDict

import huggingface_hub
import mmengine.config.config
import numpy as np
import pytest

from bgdebias.closed_form import presets
from bgdebias.transforms import watching
from bgdebias.video import disk_cache
from bgdebias.vision.tracked_views import make_tracked_views

# The views of one clip take 2.9 MB.
MAX_MEMOIZED_CLIP_COUNT = 300
# Names the directory of the encoder that replaces DINOv2-small as `localizer_encoder`. Forked processes inherit it.
TINY_LOCALIZER_VARIABLE = "TEST_LOCALIZER_ENCODER"

original_cache_lookup = huggingface_hub.try_to_load_from_cache
views_by_frame_hash = OrderedDict()


def reject_large_models(name, file, *args, **kwargs):
    """Fail a test that would load an encoder of the standard preset. Every load starts with this cache lookup."""
    if "vjepa2" in name or name == presets.SEMANTIC.name:
        pytest.fail(f"This test would load {name}. Give it the preset `small` or the fixture `encoder`.")
    return original_cache_lookup(name, file, *args, **kwargs)


def check_syntax_only(text, **style):
    """Replace yapf, which formats a config three times in each run and takes longer than most of these runs train."""
    ast.parse(text)
    return text + "\n", False


def make_memoized_views(frames, frame_indices, fps, detections):
    """Share the views of equal frames between tests, most of which generate the same clips under new paths.

    `make_tracked_views` is a pure function. tests/vision calls it directly.
    """
    array = np.ascontiguousarray(frames)
    key = array.shape, hashlib.sha1(array).digest(), frame_indices.tobytes(), fps, detections
    views = views_by_frame_hash.pop(key, None) or make_tracked_views(frames, frame_indices, fps, detections)
    views_by_frame_hash[key] = views
    if len(views_by_frame_hash) > MAX_MEMOIZED_CLIP_COUNT:
        views_by_frame_hash.popitem(last=False)
    return copy.deepcopy(views)


def make_localizer_config(directory):
    """Return a replacement of `presets.LOCALIZER_ENCODER` for the one-layer encoder in `directory`."""
    return dict(presets.LOCALIZER_ENCODER, name=str(directory), layers=1)


def apply_suite_patches(monkeypatch):
    if directory := os.environ.get(TINY_LOCALIZER_VARIABLE):  # DINOv2-small would add 70 MB to every checkpoint.
        monkeypatch.setattr(presets, "LOCALIZER_ENCODER", make_localizer_config(directory))
    monkeypatch.setattr(watching, "make_tracked_views", make_memoized_views)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", reject_large_models)
    monkeypatch.setattr(mmengine.config.config, "FormatCode", check_syntax_only)
    # With the default margin, the cache would reject every entry on a nearly full disk.
    monkeypatch.setattr(disk_cache, "MIN_FREE_DISK_BYTES", 10e6)
