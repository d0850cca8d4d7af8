# Not in the paper: input_subtraction.py with each clip's temporal median, for data without empty clips or masks.
_base_ = ["input_subtraction.py"]

train_dataloader = test_dataloader = dict(dataset=dict(background="median"))
val_dataloader = _base_.get("val_dataloader") and train_dataloader
