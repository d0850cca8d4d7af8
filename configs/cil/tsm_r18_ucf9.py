# The paper's method, sized for two CPU cores: 3 of UCF-101's classes and then 3 tasks of 2, on 4 frames of 112 pixels.
# tools/make_ucf9.py creates the dataset. The schedule and eta were chosen with train_cfg.holdout=0.2.
_base_ = ["../_base_/podnet_tsm.py"]

train_pipeline = _base_.train_pipeline
test_pipeline = centre_pipeline = _base_.centre_pipeline
train_pipeline[1].num_clips = test_pipeline[1].num_clips = 4
train_pipeline[2].size = test_pipeline[2].size = 128
del test_pipeline[2].cache  # To save time on two cores, the test too reads its frames from the cache.
test_pipeline[3].scale = (-1, 128)
train_pipeline[3].crop[0].input_size = test_pipeline[4].crop_size = 112
train_pipeline[3].crop[1].scale = (112, 112)

data_root = "{{$BGDEBIAS_DATA:data/ucf9}}"
train_dataloader = dict(
    batch_size=16, num_workers=0, dataset=dict(name="ucf101", data_root=data_root, pipeline=train_pipeline)
)
val_dataloader = dict(
    batch_size=16, num_workers=0, dataset=dict(name="ucf101", data_root=data_root, pipeline=test_pipeline)
)
test_dataloader = val_dataloader

model = dict(
    backbone=dict(depth=18, pretrained="timm/resnet18.tv_in1k", num_segments=4),
    cls_head=dict(num_classes=9, loss_cls=dict(eta=20.0)),
    distillation=[dict(type="StageDistillation", weight=1.0), dict(type="EmbeddingDistillation", weight=0.01)],
)
train_cfg = dict(
    base_classes=3,
    classes_per_task=2,
    global_batch_size=16,
    max_epochs=8,
    memory=dict(per_class=2),
    # Gradients are clipped after task 0, so the learning rate is then the step size, and there are few steps.
    later_tasks=dict(max_epochs=3, optim_wrapper=dict(optimizer=dict(lr=0.02))),
    finetune=dict(max_epochs=40, optim_wrapper=dict(optimizer=dict(lr=0.1))),
    feature_pipeline=test_pipeline,
)
optim_wrapper = dict(optimizer=dict(lr=0.002))
param_scheduler = [dict(type="CosineAnnealingLR", convert_to_iter_based=True)]
auto_scale_lr = dict(enable=False, base_batch_size=16)
default_hooks = dict(checkpoint=dict(interval=4))  # A fine-tuning epoch has one or two steps.
