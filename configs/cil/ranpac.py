# RanPAC (McDonnell et al., 2023). Task 0 trains the whole backbone, where the authors tune an adapter of a transformer.
_base_ = ["podnet_pixel.py"]

head = _base_.model.cls_head
model = dict(
    type="ClosedFormRecognizer",
    base_head=head,
    neck=dict(type="MeanEmbedding", in_channels=head.in_channels),
    cls_head=dict(_delete_=True, type="RanPACHead", num_classes=head.num_classes, width=10000),
    distillation=None,
)
train_cfg = dict(later_tasks=dict(max_epochs=0), memory=None, finetune=None)
head_lr_config = _base_.optim_wrapper.get("paramwise_cfg", {}).get("custom_keys", {}).get("cls_head", {})
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(base_head=head_lr_config)))
del head, head_lr_config
