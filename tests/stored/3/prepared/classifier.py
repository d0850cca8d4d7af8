# All classes at once, by bgdebias's own method on a frozen encoder.
_base_ = ["_base_/encoder.py"]
import os
import sys

here = """{{ fileDirname }}/"""
data_root = os.environ.get("BGDEBIAS_DATA") or '/tmp/stored/videos'
env_cfg = dict(mp_cfg=dict(mp_start_method="fork" if sys.platform == "linux" else "spawn"))
model = dict(
    backbone=dict(frames=4, name='/tmp/stored/encoder'),
    cls_head=dict(multi_class=False, num_classes=3),
    localizer_encoder=dict(
        fast=True, frames=1, layers=1, name='encoder', type='HubEncoder'),
    neck=dict(in_channels=8),
    side=112)
test_dataloader = dict(
    batch_size=4,
    dataset=dict(
        ann_file=here + 'videos.csv',
        data_root=data_root,
        multi_class=False,
        split='test',
        type='VideoTableDataset'),
    num_workers=0)
train_cfg = dict(base_classes=3, classes_per_task=1)
train_dataloader = dict(
    batch_size=4,
    dataset=dict(
        ann_file=here + 'videos.csv',
        data_root=data_root,
        multi_class=False,
        split='train',
        type='VideoTableDataset'),
    num_workers=0)
val_dataloader = dict(
    batch_size=4,
    dataset=dict(
        ann_file=here + 'videos.csv',
        data_root=data_root,
        multi_class=False,
        split='test',
        type='VideoTableDataset'),
    num_workers=0)
work_dir = here + 'classifier'
