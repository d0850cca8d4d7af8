# Table 1, synthetic B: background_only.py with the actor masked out. Each row needs a mask or boxes.
_base_ = ["background_only.py"]

train_dataloader = dict(dataset=dict(background="synthetic"))
