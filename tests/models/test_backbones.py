"""The TSM backbone, and clip backbones in the incremental loop: 3D CNNs, Video Swin and VideoMAE."""

import re
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch
from mmaction.models import ResNetTSM, SlowFastHead
from mmaction.registry import MODELS
from mmaction.structures import ActionDataSample
from mmengine import Config

import bgdebias
from bgdebias import InputError
from bgdebias.models import IncrementalRecognizer, Outputs, TSMBackbone
from bgdebias.models.backbones import to_frame_layout
from helpers.support import CONFIGS, ROOT, assert_same_run, make_ucf_like, read_results, run_cli, run_training

TWO_STAGES = dict(num_stages=2, spatial_strides=(1, 2), temporal_strides=(1, 2), dilations=(1, 1), inflate=(1, 1))
CNN = dict(type="ResNet3d", depth=18, base_channels=8, out_indices=(0, 1), with_pool2=False, **TWO_STAGES)
SWIN = dict(
    type="SwinTransformer3D",
    arch=dict(embed_dims=8, depths=[1, 1], num_heads=[1, 1]),
    window_size=(2, 4, 4),
    out_indices=(0, 1),
)
VIDEOMAE = dict(type="VisionTransformer", img_size=32, embed_dims=16, depth=1, num_heads=1, num_frames=4)
SCORE_TERMS = ["SigmoidDistillation", "SoftmaxDistillation", "MarginRanking"]
EMBEDDING_TERMS = ["EmbeddingDistillation", "CosineDistillation", "TCDEmbeddingDistillation"]
FEATURE_MAP_TERMS = [
    "StageDistillation",
    "PODDistillation",
    "AttentionDistillation",
    "FrameOrthogonality",
    "TCDStageDistillation",
]
# For each backbone, all with 16 output channels: its config, and the terms that are incompatible with it.
BACKBONES = {
    "cnn": (dict(CNN, conv1_stride_t=1), []),
    "swin": (SWIN, ["TCDStageDistillation"]),
    "swin, last stage": (dict(SWIN, out_indices=(1,)), []),
    "swin, one time step": (dict(SWIN, out_indices=(1,), patch_size=(4, 4, 4)), ["FrameOrthogonality"]),
    "videomae": (VIDEOMAE, FEATURE_MAP_TERMS),
    "videomae, maps": (dict(VIDEOMAE, return_feat_map=True), []),
}


def build_recognizer(backbone, terms=(), width=16):
    return IncrementalRecognizer(
        backbone=backbone,
        cls_head=dict(type="LSCHead", num_classes=4, in_channels=width),
        distillation=[dict(type=term) for term in terms],
        data_preprocessor=dict(type="ActionDataPreprocessor", format_shape="NCTHW"),
    )


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    return make_ucf_like(tmp_path_factory.mktemp("few"), ["Jump", "Run", "Sit", "Wave"], train=2, test=1)


@pytest.fixture
def write_config(tiny_config, small_dataset, tmp_path):
    """Return a function that writes the shipped 3D config, at a tiny size, with the given backbone and terms."""

    def write_clip_config(backbone, terms):
        text = (CONFIGS / "cil/slowonly_r18_ucf9.py").read_text().replace("tsm_r18_ucf9.py", str(tiny_config))
        (tmp_path / "clips.py").write_text(f"""{text}
model["backbone"] = dict(_delete_=True, **{backbone!r})
model.update(cls_head=dict(in_channels=16), distillation={[dict(type=term) for term in terms]!r})
train_cfg.update(classes_per_task=2, max_epochs=1, finetune=dict(max_epochs=1))
train_dataloader["dataset"]["data_root"] = val_dataloader["dataset"]["data_root"] = {str(small_dataset)!r}
default_hooks = dict(checkpoint=dict(max_keep_ckpts=-1))
""")
        return tmp_path / "clips.py"

    return write_clip_config


@pytest.mark.parametrize("name", BACKBONES)
def test_distillation_term_gives_gradient_or_reports_incompatibility(name):
    backbone, incompatible_terms = BACKBONES[name]
    model = build_recognizer(backbone, SCORE_TERMS + EMBEDDING_TERMS + FEATURE_MAP_TERMS).eval()
    model.cls_head.reset_classes()
    model.begin_task([0, 1])
    model.begin_task([2, 3])
    for weight in model.backbone.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    inputs = torch.randn(2, 1, 3, 4, 32, 32)
    samples = [ActionDataSample().set_gt_label(label) for label in (0, 2)]
    student = model.compute_outputs(inputs)._replace(labels=model.cls_head.encode_labels(samples))
    assert [
        type(term).__name__ for term in model.distillation if term.get_incompatibility_reason(student)
    ] == incompatible_terms

    first_weight = next(weight for weight in model.backbone.parameters() if weight.ndim == 5)
    for term in model.distillation:
        if not term.get_incompatibility_reason(student):
            term.observed = term.observe(student, student.scores.sum())
            loss = term(student, model.teacher.compute_outputs(inputs))
            (gradient,) = torch.autograd.grad(loss, first_weight, retain_graph=True)
            assert 0 < gradient.norm() < torch.inf, term


@pytest.mark.parametrize("name", FEATURE_MAP_TERMS)
def test_distillation_term_is_equal_in_clip_and_frame_layout(name):
    def make_both_layouts(classes):
        maps = torch.rand(2, 4, 3, 5, 6)  # two clips of three time steps
        frames = torch.stack([maps[clip, :, time] for clip in range(2) for time in range(3)])
        embedding = maps.mean(dim=(3, 4)).transpose(1, 2)
        outputs = Outputs((maps,), embedding, embedding.mean(dim=1)[:, :classes], lambda rows: rows.mean(dim=1))
        return outputs, outputs._replace(stages=(frames,))

    term = MODELS.build(dict(type=name))
    term.observed = [torch.rand(3, 4)]
    on_clips, on_frames = map(term, make_both_layouts(classes=4), make_both_layouts(classes=2))
    assert on_clips.item() == pytest.approx(on_frames.item())


def test_slowfast_embedding_matches_upstream_head():
    pathway = dict(type="resnet3d", depth=18, pretrained=None, conv1_stride_t=1, pool1_stride_t=1)
    slow, fast = dict(pathway, lateral=False, base_channels=4), dict(pathway, lateral=False, base_channels=2)
    model = build_recognizer(
        dict(type="ResNet3dSlowFast", resample_rate=2, speed_ratio=2, slow_pathway=slow, fast_pathway=fast), width=48
    ).eval()
    inputs = torch.randn(2, 1, 3, 8, 32, 32)
    upstream_head = SlowFastHead(num_classes=48, in_channels=48, dropout_ratio=0)
    upstream_head.fc_cls = torch.nn.Identity()
    expected = upstream_head(model.backbone(inputs[:, 0])).roll(-16, dims=1)  # It has the fast pathway first.
    torch.testing.assert_close(model.compute_outputs(inputs).embedding.mean(dim=1), expected)


def test_inflated_resnet_matches_2d_resnet_on_static_clip():
    """Only the middle frame is compared, because zero padding affects both ends of the clip."""
    model = MODELS.build(Config.fromfile(CONFIGS / "cil/slowonly_r18_ucf9.py").model)
    image_network = TSMBackbone(depth=18, pretrained="timm/resnet18.tv_in1k", is_shift=False)
    for network in (model, image_network):
        network.init_weights()
        network.eval()
    image = torch.randn(1, 3, 32, 32)
    with torch.no_grad():
        maps = model.run_backbone(image[:, None, :, None].expand(1, 1, 3, 17, 32, 32))[-1]
        torch.testing.assert_close(to_frame_layout(maps)[8:9], image_network(image), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["cnn", "swin", "videomae"])
def test_clip_backbone_loads_pretrained_weights_strictly(name, tmp_path):
    """The checkpoint is an upstream recognizer's, whose backbone returns only its last stage."""
    backbone = BACKBONES[name][0] | dict(pretrained2d=False)
    published = MODELS.build(backbone | dict(out_indices=(1,)))
    weights = {f"backbone.{key}": tensor for key, tensor in published.state_dict().items()}
    torch.save(dict(state_dict=weights), tmp_path / "upstream.pth")
    model = build_recognizer(backbone | dict(pretrained=str(tmp_path / "upstream.pth")))
    model.init_weights()
    torch.testing.assert_close(model.backbone.state_dict(), published.state_dict())

    del weights[next(key for key in weights if key.endswith("weight"))]
    torch.save(dict(state_dict=weights), tmp_path / "upstream.pth")
    with pytest.raises(InputError, match="does not fit the model in 1 of"):
        build_recognizer(backbone | dict(pretrained=str(tmp_path / "upstream.pth"))).init_weights()


@pytest.mark.parametrize(
    "name, method, terms",
    [("cnn", "tcd", []), ("swin", "framemaker", []), ("videomae", "podnet_pixel", ["EmbeddingDistillation"])],
)
def test_clip_backbone_run_resumes_exactly_and_predicts(
    name, method, terms, write_config, small_dataset, tmp_path, monkeypatch
):
    monkeypatch.setenv("BGDEBIAS_BASE", str(write_config(BACKBONES[name][0], terms)))
    config, options = CONFIGS / f"cil/{method}.py", ["train_cfg.debias_from=0"]
    if method == "framemaker":
        options.append("train_cfg.memory.steps=1")
    uninterrupted_run = run_training(config, tmp_path / "whole", options=options)
    (tmp_path / "resumed").mkdir()
    shutil.copy(uninterrupted_run / "epoch_2.pth", tmp_path / "resumed")
    assert_same_run(run_training(config, tmp_path / "resumed", "--resume", options=options), uninterrupted_run)

    videos = [
        small_dataset / "UCF-101" / name
        for name in (small_dataset / "ucfTrainTestlist/testlist01.txt").read_text().split()
    ]
    predictions = bgdebias.Classifier(uninterrupted_run / "task_1.pth").predict(videos)
    is_correct = [prediction.labels == [Path(prediction.clip.path).parent.name] for prediction in predictions]
    assert 100 * sum(is_correct) / len(is_correct) == pytest.approx(read_results(uninterrupted_run)["tasks"][1]["cnn"])
    if name == "videomae":  # `report` must handle a backbone without feature maps.
        assert run_cli("report", uninterrupted_run, "--out", tmp_path / "report") == 0


@pytest.mark.slow
def test_ranpac_trains_on_clip_backbone(write_config, tmp_path, monkeypatch):
    monkeypatch.setenv("BGDEBIAS_BASE", str(write_config(VIDEOMAE, [])))
    assert read_results(run_training(CONFIGS / "cil/ranpac.py", tmp_path / "run"))["finished"]


@pytest.mark.parametrize(
    "option, message",
    [
        ("model.distillation.0.type=PODDistillation", "PODDistillation does not suit VisionTransformer: it compares"),
        ("model.cls_head.in_channels=512", "in_channels is 512, and the backbone gives 16"),
        ("model.data_preprocessor.format_shape=NCHW", "must all be 'NCTHW'"),
        ("train_cfg.feature_pipeline.5.input_format=NCHW", "must all be 'NCTHW'"),
        ("val_dataloader.dataset.pipeline.1.clip_len=1 val_dataloader.dataset.pipeline.1.num_clips=4", "no motion"),
    ],
)
def test_incompatible_config_is_rejected_before_training(option, message, write_config, tmp_path):
    with pytest.raises(InputError, match=message):
        run_training(write_config(VIDEOMAE, ["EmbeddingDistillation"]), tmp_path / "run", options=option.split())
    assert not list(tmp_path.glob("run/*.pth"))


@pytest.mark.slow
def test_documented_backbones_support_their_terms(tmp_path):
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/incremental.md").read_text(), re.DOTALL):
        (tmp_path / "mine.py").write_text(block)
        model = MODELS.build(Config.fromfile(tmp_path / "mine.py").model)
        outputs = model.compute_outputs(torch.zeros(1, 1, 3, 4, 112, 112))
        assert [term.get_incompatibility_reason(outputs) for term in model.distillation] == [None] * len(
            model.distillation
        )


def test_tsm_backbone_matches_upstream_values_and_gradients():
    shape = dict(depth=18, num_segments=3, out_indices=(0, 3))
    backbone, upstream = TSMBackbone(**shape).double(), ResNetTSM(**shape, pretrained2d=False).double()
    upstream.load_state_dict(backbone.state_dict())
    frames = torch.randn(6, 3, 32, 32, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(backbone(frames), upstream(frames))
    torch.testing.assert_close(
        *(torch.autograd.grad(net(frames)[1].square().sum(), frames) for net in (backbone, upstream))
    )


@pytest.fixture
def zero_init(monkeypatch):
    """Initialize convolutions with zeros. Random initialization would take most of a loading test's time."""
    for initializer in ("kaiming_normal_", "kaiming_uniform_"):
        monkeypatch.setattr(torch.nn.init, initializer, lambda tensor, **options: torch.nn.init.zeros_(tensor))


def make_torchvision_weights(depth):
    """Return random tensors with the names and shapes of torchvision's ResNet."""
    shapes, width = {}, 64

    def add_conv_bn(conv, bn, *shape):
        shapes[f"{conv}.weight"] = shape
        shapes.update({f"{bn}.{name}": shape[:1] for name in ("weight", "bias", "running_mean", "running_var")})

    add_conv_bn("conv1", "bn1", 64, 3, 7, 7)
    for stage, blocks in enumerate((2, 2, 2, 2) if depth == 18 else (3, 4, 6, 3)):
        planes = 64 * 2**stage
        for block in range(blocks):
            prefix, start = f"layer{stage + 1}.{block}", width
            layers = [(planes, 1), (planes, 3), (4 * planes, 1)] if depth == 50 else [(planes, 3)] * 2
            for n, (channels, kernel) in enumerate(layers, 1):
                add_conv_bn(f"{prefix}.conv{n}", f"{prefix}.bn{n}", channels, width, kernel, kernel)
                width = channels
            if start != width:
                add_conv_bn(f"{prefix}.downsample.0", f"{prefix}.downsample.1", width, start, 1, 1)
    return {name: torch.rand(shape) for name, shape in (shapes | {"fc.weight": (1000, width)}).items()}


@pytest.mark.parametrize("depth", [18, 34, 50])
def test_tsm_backbone_loads_imagenet_weights_like_upstream(zero_init, tmp_path, monkeypatch, depth):
    weights = make_torchvision_weights(depth)
    torch.save(weights, tmp_path / "resnet.pth")
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    upstream = ResNetTSM(depth, pretrained=str(tmp_path / "resnet.pth"))
    upstream.init_weights()
    expected = upstream.state_dict()
    recognizer_weights = {f"backbone.{name}": tensor for name, tensor in expected.items()}
    torch.save(dict(state_dict=recognizer_weights | {"cls_head.fc_cls.bias": torch.ones(1)}), tmp_path / "mmaction.pth")
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda name, file, revision: str(tmp_path / file))
    for source in ("someone/resnet", str(tmp_path / "resnet.pth"), str(tmp_path / "mmaction.pth")):
        backbone = TSMBackbone(depth, pretrained=source)
        backbone.init_weights()
        assert backbone.state_dict().keys() == expected.keys()
        assert [name for name, tensor in backbone.state_dict().items() if not torch.equal(tensor, expected[name])] == []


@pytest.mark.parametrize(
    "depth, dropped, message", [(18, "layer3.1.bn2.bias", "layer3.1.bn2.bias: absent"), (34, "fc.weight", "layer1.2")]
)
def test_tsm_backbone_rejects_mismatched_weights(zero_init, tmp_path, depth, dropped, message):
    torch.save({name: w for name, w in make_torchvision_weights(depth).items() if name != dropped}, tmp_path / "a.pth")
    with pytest.raises(InputError, match=message):
        TSMBackbone(18, pretrained=str(tmp_path / "a.pth")).init_weights()


@pytest.mark.parametrize(
    "source, message", [("weights/gone.pth", "are missing"), ("someone/uncached", "Cannot download")]
)
def test_tsm_backbone_rejects_unavailable_weights(zero_init, monkeypatch, source, message):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=message):
        TSMBackbone(18, pretrained=source).init_weights()
