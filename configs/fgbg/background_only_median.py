# Not in the paper: background_only.py with each clip's temporal median, for data without empty clips or masks.
_base_ = ["background_only.py"]

train_dataloader = dict(dataset=dict(background="median"))
