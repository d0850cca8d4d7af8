# The settings shared by all runs on foreground-background pairs. A derived config adds the model, the data and the
# schedule.
_base_ = ["runtime.py"]

model = dict(
    type="ForegroundRecognizer",
    data_preprocessor=dict(type="ActionDataPreprocessor", mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375]),
    cls_head=dict(multi_class=True, loss_cls=dict(type="BCELossWithLogits")),
)
train_cfg = dict(type="PairedTrainLoop")
test_cfg = dict(type="PairedTestLoop")
test_evaluator = dict(type="AveragePrecision", resamples=200, with_dummies=True)
default_hooks = dict(pairs=dict(type="PairHook"))
