"""Compare a fitted model's predictions in int8 with those in float32, which a GPU's half precision is close to.

python -m benchmarks.accuracy.quantization model.pth data/arid6/test --clips 24
"""

import argparse
from pathlib import Path

import torch

from bgdebias import Classifier
from bgdebias.data import read_source
from bgdebias.inference import ClipReader, collate_samples, predict_batch
from bgdebias.models import HubEncoder
from bgdebias.video.reader import sample_uniform_indices


def main(model: Path, source: Path, clips: int) -> None:
    classifier = Classifier(model, device="cpu")
    all_clips = read_source(source, labelled=False).table.make_paths_absolute().clips
    sampled_clips = [all_clips[index] for index in sample_uniform_indices(min(clips, len(all_clips)), len(all_clips))]
    int8_scores = torch.tensor([list(prediction.scores.values()) for prediction in classifier.predict(sampled_clips)])

    for module in classifier.model.children():
        if isinstance(module, HubEncoder):
            module.fast = False
    reader = ClipReader(classifier.config.test_pipeline)
    results = (predict_batch(classifier.model, collate_samples([reader.read(clip)]))[0] for clip in sampled_clips)
    float_scores = torch.stack([result.pred_score[classifier.learned_labels] for result in results])
    agreement_count = int((int8_scores.argmax(dim=1) == float_scores.argmax(dim=1)).sum())
    print(f"The same top class in {agreement_count} of {len(sampled_clips)} clips.")
    print(f"The scores differ by at most {float((int8_scores - float_scores).abs().max()):.3f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("source", type=Path)
    parser.add_argument("--clips", type=int, default=24, help="default: %(default)s")
    main(**vars(parser.parse_args()))
