# The runtime settings of every run. `randomness` is omitted, because mmaction2 ignores --seed if a config sets it.
import sys

custom_imports = dict(imports=["bgdebias"])
default_scope = "mmaction"

default_hooks = dict(
    logger=dict(type="LoggerHook", interval=20, ignore_last=False),
    param_scheduler=dict(type="ParamSchedulerHook"),  # the default, but vis_scheduler.py needs it listed
    checkpoint=dict(type="ResumableCheckpointHook", interval=1, max_keep_ckpts=2),
)
log_processor = dict(type="LogProcessor", window_size=20)
log_level = "INFO"
visualizer = dict(type="ActionVisualizer", vis_backends=[dict(type="LocalVisBackend")])
env_cfg = dict(
    cudnn_benchmark=False,
    mp_cfg=dict(mp_start_method="fork" if sys.platform == "linux" else "spawn", opencv_num_threads=0),
    # Without a GPU, gloo is used. The timeout in seconds is gloo's default: the other ranks wait while one saves.
    dist_cfg=dict(backend="nccl", timeout=1800),
)
load_from = None
resume = False
