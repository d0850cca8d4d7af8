# Time-channel distillation (Park et al., 2021). Each exemplar is stored as the sampled frames of one clip.
_base_ = ["podnet_pixel.py"]

model = dict(
    distillation=[
        dict(type="TCDStageDistillation", weight=0.3, adaptive=False),
        dict(type="TCDEmbeddingDistillation", weight=0.01),
        dict(type="FrameOrthogonality", weight=0.01, adaptive=False),
    ],
)
sampler = next(step for step in _base_.train_cfg.feature_pipeline if "clip_len" in step)
frame_count = sampler.clip_len * sampler.get("num_clips", 1)
train_cfg = dict(memory=dict(frames=frame_count), finetune=dict(freeze_backbone=True))
del sampler, frame_count
