# LwF-MC (Rebuffi et al., 2017): iCaRL's loss without its memory.
_base_ = ["icarl.py"]

train_cfg = dict(memory=None)
