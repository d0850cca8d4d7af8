# FrameMaker (Pei et al., 2022), with the same frame budget as TCD. Its losses are not public; these are PODNet's.
_base_ = ["podnet.py"]

sampler = next(step for step in _base_.train_cfg.feature_pipeline if "clip_len" in step)
per_class = _base_.train_cfg.memory.per_class * sampler.clip_len * sampler.get("num_clips", 1)
train_cfg = dict(memory=dict(type="CondensedMemory", per_class=per_class, steps=30))
del sampler, per_class
