"""Each hook, wrapper and runner setting of mmengine and mmaction2 either works or is rejected at startup."""

import inspect
import json
import re

import pytest
import torch
from mmaction import registry as mmaction_registry
from mmengine import registry as mmengine_registry
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner

from bgdebias import InputError
from bgdebias.checkpoint import convert_to_builtin_types
from bgdebias.engine import Schedule
from bgdebias.engine.schedule import check_all_optimized, get_scheduler_state
from helpers.runs import KINDS, read_logged_scalars
from helpers.support import ROOT, load_saved_file, run_test_script


def make_hook_settings(name, **arguments):
    return dict(custom_hooks=[dict(type=name, **arguments)])


def make_replacement(**config):
    return dict(config, _delete_=True)


WRAPPERS = ["DataParallel", "DistributedDataParallel", "MMSeparateDistributedDataParallel"]
WRAPPERS += ["MMFullyShardedDataParallel", "FullyShardedDataParallel", "MMDeepSpeedEngineWrapper"]
WRAPPERS += ["ColossalAIModelWrapper", "CollosalAIModelWrapper"]
# Maps the name that the error must contain to the settings that cause it.
UNSUPPORTED = {
    "CheckpointHook": dict(default_hooks=dict(checkpoint=dict(type="CheckpointHook"))),
    "EarlyStoppingHook": make_hook_settings("EarlyStoppingHook", monitor="mAP"),
    "NaiveVisualizationHook": make_hook_settings("NaiveVisualizationHook"),
    "VisualizationHook": make_hook_settings("VisualizationHook", enable=True),
    "PrepareTTAHook": make_hook_settings("PrepareTTAHook", tta_cfg=dict(type="BaseTTAModel")),
    **{name: dict(model_wrapper_cfg=dict(type=name)) for name in WRAPPERS},
    **{
        name: dict(optim_wrapper=dict(type=name))
        for name in ("ApexOptimWrapper", "DeepSpeedOptimWrapper", "ColossalAIOptimWrapper")
    },
    "OptimWrapperDict": dict(optim_wrapper=make_replacement(backbone=dict(optimizer=dict(type="SGD", lr=0.1)))),
    "ZeroRedundancyOptimizer": dict(optim_wrapper=dict(optimizer=dict(type="ZeroRedundancyOptimizer"))),
    "ReduceOnPlateauLR": dict(param_scheduler=[dict(type="ReduceOnPlateauLR")]),
    "efficient_conv_bn_eval": dict(efficient_conv_bn_eval=["backbone"]),
    "compile": dict(compile=True),
    "FlexibleRunner": dict(runner_type="FlexibleRunner"),
    "EpochBasedTrainLoop": dict(train_cfg=make_replacement(type="EpochBasedTrainLoop", max_epochs=3)),
    "IterBasedTrainLoop": dict(train_cfg=make_replacement(type="IterBasedTrainLoop", max_iters=9), param_scheduler=[]),
    "num_batch_per_epoch": dict(train_dataloader=dict(num_batch_per_epoch=1)),
    "shuffle=False": dict(train_dataloader=dict(sampler=dict(shuffle=False))),
}
UNSUPPORTED_IF_INCREMENTAL = {"EMAHook": make_hook_settings("EMAHook"), "ValLoop": dict(val_cfg=dict(type="ValLoop"))}

# These must not change the weights, so one run tests them all.
NEUTRAL_HOOKS = ["EmptyCacheHook", "SyncBuffersHook", "VisualizationHook", "ProfilerHook"]
NEUTRAL_SETTINGS = dict(
    sync_bn="torch",
    find_unused_parameters=True,
    model_wrapper_cfg=dict(type="MMDistributedDataParallel"),
    log_processor=dict(by_epoch=False),
    log_level="DEBUG",
    env_cfg=dict(resource_limit=4096),
    randomness=dict(seed=0, diff_rank_seed=True),
)
IN_EVERY_RUN = {"RuntimeInfoHook", "IterTimerHook", "DistSamplerSeedHook", "LoggerHook", "ParamSchedulerHook"}
IN_EVERY_RUN |= {"OptimWrapper", "DefaultOptimWrapperConstructor"}
# Tested in this file, test_amp.py, test_activation_checkpointing.py or test_multiprocess_training.py.
TESTED_SEPARATELY = {"NPUProfilerHook", "AmpOptimWrapper", "MMDistributedDataParallel"}
TESTED_SEPARATELY |= {"activation_checkpointing"}
CONSTRUCTORS = {
    "TSMOptimWrapperConstructor": dict(fc_lr5=True),
    "SwinOptimWrapperConstructor": dict(backbone=dict(lr_mult=0.1)),
    "LearningRateDecayOptimizerConstructor": dict(decay_rate=0.75, decay_type="layer_wise", num_layers=2),
}


def list_upstream_names(registry_name):
    """Return the names that mmengine and mmaction2 register in the registry `registry_name`."""
    names = set()
    for package in (mmengine_registry, mmaction_registry):
        registry = getattr(package, registry_name)
        registry.import_from_location()
        for name, component in registry.module_dict.items():
            if component.__module__.startswith(("mmengine.", "mmaction.", "torch.")):
                names.add(name)
    return names


def test_every_upstream_component_is_tested_and_documented():
    tested = {*UNSUPPORTED, *UNSUPPORTED_IF_INCREMENTAL, *NEUTRAL_HOOKS, *NEUTRAL_SETTINGS, *CONSTRUCTORS}
    tested |= IN_EVERY_RUN | TESTED_SEPARATELY
    components = set(re.findall(r"self\.cfg\.get\(\s*'(\w+)'", inspect.getsource(Runner)))
    for registry_name in ("HOOKS", "OPTIM_WRAPPERS", "OPTIM_WRAPPER_CONSTRUCTORS", "MODEL_WRAPPERS"):
        components |= list_upstream_names(registry_name)
    assert {"EMAHook", "VisualizationHook", "AmpOptimWrapper", "sync_bn"} <= components
    assert components - tested == set()
    docs = (ROOT / "docs/training.md").read_text()
    assert {name for name in components if f"`{name}`" not in docs} == set()


@pytest.mark.parametrize(
    "kind, name",
    [(kind, name) for kind in KINDS for name in UNSUPPORTED] + [("incremental", n) for n in UNSUPPORTED_IF_INCREMENTAL],
)
def test_unsupported_component_is_rejected_at_startup(small_runs, tmp_path, kind, name):
    run = small_runs[kind].override_settings(tmp_path, **(UNSUPPORTED | UNSUPPORTED_IF_INCREMENTAL)[name])
    with pytest.raises(InputError, match=rf"^{name} cannot be used in this run: |cannot use {name}"):
        run.train(tmp_path / "run")
    assert not list(tmp_path.glob("run/*.pth"))


@pytest.mark.parametrize(
    "option, message",
    [
        ("train_cfg.finetune.optim_wrapper.optimizer.type=ZeroRedundancyOptimizer", "cannot be used"),
        ("train_cfg.later_tasks.optim_wrapper.type=AmpOptimWrapper", "All stages share one type"),
        ("activation_checkpointing=neck", "names 'neck', which is not in the model"),
    ],
)
def test_invalid_stage_override_or_module_name_is_rejected_at_startup(small_runs, tmp_path, option, message):
    with pytest.raises(InputError, match=message):
        small_runs["incremental"].train(tmp_path, options=[option])
    assert not list(tmp_path.glob("*.pth"))


def test_npu_profiler_is_rejected_by_mmengine(small_runs, tmp_path):
    run = small_runs["paired"].override_settings(tmp_path, **make_hook_settings("NPUProfilerHook"))
    with pytest.raises(ImportError, match="torch_npu"):
        run.train(tmp_path / "run")


@pytest.mark.parametrize("kind", KINDS)
def test_neutral_components_change_no_weight_and_resume(small_runs, plain_runs, tmp_path, kind):
    trace = tmp_path / "trace.json"
    arguments = dict(ProfilerHook=dict(by_epoch=False, json_trace_path=str(trace)))
    hooks = [dict(type=name, **arguments.get(name, {})) for name in NEUTRAL_HOOKS]
    run = small_runs[kind].override_settings(tmp_path, custom_hooks=hooks, **NEUTRAL_SETTINGS)
    uninterrupted = run.train(tmp_path / "uninterrupted")
    run.assert_same_weights(uninterrupted, plain_runs[kind])
    assert any("convolution" in event["name"] for event in json.loads(trace.read_text())["traceEvents"])
    run.assert_resumes(uninterrupted, tmp_path / "resumed")


@pytest.mark.parametrize("kind", KINDS)
def test_half_precision_validation_changes_no_weight(small_runs, plain_runs, tmp_path, kind):
    run = small_runs[kind].override_settings(tmp_path, val_cfg=dict(fp16=True))
    run.assert_same_weights(run.train(tmp_path / "run"), plain_runs[kind])


@pytest.mark.parametrize("arguments", [dict(momentum=0.5), dict(momentum=0.5, update_buffers=True, begin_epoch=2)])
def test_ema_hook_saves_averaged_weights_and_resumes(small_runs, plain_runs, tmp_path, arguments):
    run = small_runs["paired"].override_settings(tmp_path, **make_hook_settings("EMAHook", **arguments))
    uninterrupted = run.train(tmp_path / "uninterrupted")
    final, trained = load_saved_file(uninterrupted / "final.pth"), run.load_weights(plain_runs["paired"])
    raw_weights = {name: final["ema_state_dict"][f"module.{name}"] for name in trained}
    torch.testing.assert_close(raw_weights, trained, rtol=0, atol=0)
    assert final["state_dict"].keys() == trained.keys()
    assert not final["state_dict"]["cls_head.fc_cls.weight"].equal(trained["cls_head.fc_cls.weight"])
    assert load_saved_file(uninterrupted / "epoch_2.pth")["state_dict"]["alpha"] == 0.5
    run.assert_resumes(uninterrupted, tmp_path / "resumed")

    without_hook = small_runs["paired"]
    metrics = run_test_script(without_hook.config, uninterrupted / "final.pth", tmp_path / "test")
    assert metrics["mAP"] == read_logged_scalars(uninterrupted, "mAP")[-1]
    with pytest.raises(InputError, match=r"EMAHook was .* and is now not set"):
        without_hook.train(tmp_path / "without", "--resume", uninterrupted / run.midway_checkpoint)


@pytest.mark.parametrize("name", CONSTRUCTORS)
@pytest.mark.parametrize("kind", KINDS)
def test_upstream_optimizer_constructor_resumes_or_is_rejected(small_runs, tmp_path, kind, name):
    optimizer = dict(type="SGD", lr=0.01, momentum=0.9, weight_decay=1e-4)
    wrapper = make_replacement(constructor=name, paramwise_cfg=CONSTRUCTORS[name], optimizer=optimizer)
    run = small_runs[kind].override_settings(tmp_path, optim_wrapper=wrapper)
    if name == "LearningRateDecayOptimizerConstructor":  # It supports only transformers.
        expected_error = pytest.raises(AssertionError, match="BN is not supported with layer decay")
    elif name == "TSMOptimWrapperConstructor" and kind == "incremental":
        expected_error = pytest.raises(ValueError, match=r"NCALoss.*Need to give it a learning policy")
    else:
        run.assert_resumes(run.train(tmp_path / "uninterrupted"), tmp_path / "resumed")
        return
    with expected_error:
        run.train(tmp_path / "rejected")
    assert not list(tmp_path.glob("rejected/*.pth"))


def test_check_all_optimized_rejects_omitted_parameter():
    layer = torch.nn.Linear(1, 1)
    with pytest.raises(InputError, match="leaves out bias"):
        check_all_optimized(layer, OptimWrapper(torch.optim.SGD([layer.weight], lr=0.1)))


SCHEDULER_ARGUMENTS = dict(
    CosineRestart=dict(periods=[3, 3], restart_weights=[1, 0.5], eta_min=0),
    Exponential=dict(gamma=0.5),
    MultiStep=dict(milestones=[1, 4]),
    OneCycle=dict(eta_max=0.1),
    Step=dict(step_size=2),
)


@pytest.mark.parametrize(
    "name", sorted(name for name in list_upstream_names("PARAM_SCHEDULERS") if "Plateau" not in name)
)
def test_scheduler_resumes_from_builtin_types(tmp_path, name):
    family = re.sub("(LR|Momentum|ParamScheduler)$", "", name)
    config = dict(type=name, **SCHEDULER_ARGUMENTS.get(family, {}))
    if name.endswith("ParamScheduler"):
        config["param_name"] = "lr"

    def build_scheduler():
        wrapper = OptimWrapper(torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1, momentum=0.9))
        return wrapper, Schedule(6, dict(optimizer={}), config).build_schedulers(wrapper, 1)[0]

    def run_two_steps(wrapper, scheduler):
        for _ in range(2):
            wrapper.step()
            scheduler.step()
        return wrapper.get_lr(), wrapper.get_momentum()

    wrapper, scheduler = build_scheduler()
    run_two_steps(wrapper, scheduler)
    torch.save(convert_to_builtin_types([wrapper.state_dict(), get_scheduler_state(scheduler)]), tmp_path / "state.pth")
    resumed = build_scheduler()
    for component, state in zip(resumed, load_saved_file(tmp_path / "state.pth"), strict=True):
        component.load_state_dict(state)
    assert run_two_steps(*resumed) == run_two_steps(wrapper, scheduler)
