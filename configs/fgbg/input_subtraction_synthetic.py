# Table 2, F - synthetic B: input_subtraction.py with the actor masked out. Each row needs a mask or boxes.
_base_ = ["input_subtraction.py"]

train_dataloader = test_dataloader = dict(dataset=dict(background="synthetic"))
val_dataloader = _base_.get("val_dataloader") and train_dataloader
