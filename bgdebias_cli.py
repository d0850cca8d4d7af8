"""The `bgdebias` command. It lies outside the package, whose import loads torch, so that `--help` is instant."""

import argparse
import gc
import importlib
import io
import logging
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

MMACTION_SCRIPTS = ("train", "test")  # These are mmaction2's scripts, which parse their own flags.

EXIT_ERROR = 1
EXIT_THRESHOLD = 3  # The command has finished, and a metric misses the user's threshold.
EXIT_INTERRUPTED = 130

Subparsers = Any  # The return type of `add_subparsers`, for which argparse has no public name.


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse_seed(text: str) -> int:
    if not 0 <= int(text) < 2**32:
        raise argparse.ArgumentTypeError(f"must lie between 0 and 2**32 - 1, got {text}")
    return int(text)


def parse_assignment(text: str) -> tuple[str, str]:
    field, name = text.split("=", 1)
    return field, name


# The options that several commands have.
SHARED_OPTIONS: dict[str, dict[str, Any]] = {
    "--overwrite": dict(action="store_true", help="replace the results that are there"),
    "--workers": dict(
        type=parse_positive_int, help="videos at a time (default: one a core, and for a model at most 4)"
    ),
    "--seed": dict(type=parse_seed, default=0, help="default: 0"),
    "--camera": dict(metavar="REGEX", help="finds the camera in a video's path, as '(cam[0-9]+)_' does"),
    "--column": dict(
        type=parse_assignment,
        action="append",
        default=[],
        dest="columns",
        metavar="FIELD=NAME",
        help="a table's own name for its foreground, labels, start, end, site, camera, split or background",
    ),
    "--format": dict(
        metavar="NAME",
        help="what the source is: folders, videos, table, timelapse, camtrap, boris, boris-complete (its gaps are "
        "negatives), list, ucf101, hmdb51, ssv2 or panaf (default: detected)",
    ),
    "--root": dict(type=Path, help="the directory that a table's or a list's paths start from (default: near it)"),
    "--classes": dict(metavar="FILE", help="the class names in order, one on each line"),
    "--device": dict(help="such as cpu or cuda:1 (default: a CUDA GPU, or else the CPU)"),
    "--preset": dict(
        choices=["standard", "small"],
        default="standard",
        help="the encoder; small is for a slow computer or a slow line (default: standard)",
    ),
    "--encoder": dict(help="one of Hugging Face, or a directory, in place of the preset's"),
    "--detections": dict(
        type=Path, metavar="FILE.json", help="take the actors' boxes from this file in MegaDetector's format"
    ),
    "--frame-rate": dict(
        type=float, metavar="FPS", help="of raw streams that state none, and of directories of images"
    ),
    "--timezone": dict(metavar="ZONE", help="of local time at the cameras, such as Europe/Berlin"),
    "--utc-offset": dict(type=float, metavar="HOURS", help="in place of --timezone, such as -5 or 5.5"),
    "--clock-timezone": dict(
        metavar="ZONE", help="of the times that state no zone, such as UTC or UTC+1 (default: they are local time)"
    ),
    "--cfg-options": dict(nargs="+", default=(), dest="options", metavar="KEY=VALUE", help="as for train"),
}
SOURCE_OPTIONS = ("--format", "--camera", "--column", "--root", "--classes", "--frame-rate", "--workers", "--overwrite")
TIME_OPTIONS = ("--frame-rate", "--timezone", "--utc-offset", "--clock-timezone")

# The help for arguments that several commands have.
CHECKPOINT_HELP = "a trained model, such as task_0.pth"
CONFIG_HELP = "of bgdebias or of mmaction2"
LABELED_SOURCE_HELP = (
    "a directory for each class, a table, a Camtrap DP directory, BORIS's files, mmaction2's lists, or a benchmark"
)


def add_subparser(commands: Subparsers, name: str, description: str) -> argparse.ArgumentParser:
    return commands.add_parser(name, description=description)


def add_output_option(command: argparse.ArgumentParser, metavar: str = "DIR", default: str | None = None) -> None:
    command.add_argument(
        "--out", type=Path, required=default is None, default=default, metavar=metavar, help="where to write"
    )


def add_shared_options(command: argparse.ArgumentParser, *options: str) -> None:
    for option in options:
        command.add_argument(option, **SHARED_OPTIONS[option])


def add_demo(commands: Subparsers) -> None:
    command = add_subparser(commands, "demo", "find an actor, and train with and without debiasing")
    add_output_option(command, default="bgdebias_demo")
    add_shared_options(command, "--seed", "--overwrite")


def add_practice(commands: Subparsers) -> None:
    command = add_subparser(commands, "practice", "write camera-trap clips on which to follow the tutorial")
    add_output_option(command, default="practice")
    add_shared_options(command, "--seed")


def add_review(commands: Subparsers) -> None:
    command = add_subparser(commands, "review", "write a page on which you label clips by key")
    command.add_argument("source", type=Path, help="a directory of videos, or a table with or without labels")
    add_output_option(command, "PAGE.html")
    add_shared_options(command, "--detections")
    command.add_argument(
        "--model", type=Path, help="offer the clips that would teach it most, and the labels that it doubts"
    )
    command.add_argument(
        "--labels",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="TABLE",
        help="your labels so far, as the last page saved them; the new table will have them too",
    )
    command.add_argument("--like", metavar="CLASS|VIDEO", help="with a model, offer the clips that are most like it")
    command.add_argument("--clips", type=parse_positive_int, default=50, help="how many the page shows (default: 50)")
    command.add_argument("--window", type=float, metavar="SECONDS", help="offer parts of long recordings")
    add_shared_options(command, "--frame-rate")
    add_shared_options(command, "--format", "--camera", "--column", "--root", "--device", "--workers", "--overwrite")


def add_scan(commands: Subparsers) -> None:
    add_ranking_options(add_subparser(commands, "scan", "rank videos by what moves in them, without labels or a model"))


def add_detect(commands: Subparsers) -> None:
    add_ranking_options(add_subparser(commands, "detect", "find the actors, moving or still, without labels"))


def add_ranking_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("source", type=Path, help="a video, a directory of them, a list or a table")
    add_output_option(command, "FILE.csv")
    add_shared_options(command, "--format", "--camera", "--column", "--root", "--workers", "--overwrite", *TIME_OPTIONS)


def add_fit(commands: Subparsers) -> None:
    command = add_subparser(commands, "fit", "make a model from labelled videos")
    command.add_argument("source", type=Path, help=LABELED_SOURCE_HELP)
    add_output_option(command, "MODEL.pth")
    add_shared_options(command, *SOURCE_OPTIONS, "--detections", "--device", "--preset", "--encoder")


def add_info(commands: Subparsers) -> None:
    command = add_subparser(commands, "info", "show a model's classes, clips, encoders and validation metrics")
    command.add_argument("model", type=Path, help=CHECKPOINT_HELP)


def add_evaluate(commands: Subparsers) -> None:
    command = add_subparser(commands, "evaluate", "show how well a model does on labelled videos")
    command.add_argument("model", type=Path, help="a trained model")
    command.add_argument("source", type=Path, help=LABELED_SOURCE_HELP)
    add_output_option(command)
    add_shared_options(command, *SOURCE_OPTIONS, "--detections", "--device")


def add_prepare(commands: Subparsers) -> None:
    command = add_subparser(commands, "prepare", "check labelled videos, split them, and write configs")
    command.add_argument("source", type=Path, help=LABELED_SOURCE_HELP)
    add_output_option(command)
    add_shared_options(command, *SOURCE_OPTIONS, "--seed", "--preset", "--encoder")


def add_mmaction_scripts(commands: Subparsers) -> None:
    for script in MMACTION_SCRIPTS:
        add_subparser(commands, script, f"run mmaction2's {script}.py on a shipped config or on your own")


def add_learn(commands: Subparsers) -> None:
    command = add_subparser(commands, "learn", "add classes or videos to a trained model")
    command.add_argument("checkpoint", type=Path, help=CHECKPOINT_HELP)
    command.add_argument("source", type=Path, help=LABELED_SOURCE_HELP)
    add_output_option(command, "NEW.pth")
    add_shared_options(command, *SOURCE_OPTIONS, "--detections", "--device")
    command.add_argument(
        "--test", type=Path, metavar="SOURCE", help="labelled videos on which to show old and new accuracy"
    )
    command.add_argument(
        "--exemplars", type=Path, metavar="DIR", help="where the old videos are now, for a method that keeps some"
    )


def add_predict(commands: Subparsers) -> None:
    command = add_subparser(commands, "predict", "write a score for each class of each video")
    command.add_argument("checkpoint", type=Path, help=CHECKPOINT_HELP)
    command.add_argument("source", type=Path, help="a video, a directory of them, a list or a table")
    add_output_option(command, "FILE.csv")
    add_shared_options(command, "--format", "--camera", "--column", "--root", "--frame-rate")
    add_shared_options(command, "--detections", "--device", "--workers", "--overwrite")
    command.add_argument(
        "--labels", action="store_true", help="add the columns labels, with the classes decided for, and unknown"
    )
    command.add_argument(
        "--window", type=float, metavar="SECONDS", help="write a row for each window of a long recording"
    )
    command.add_argument(
        "--timelapse", action="store_true", help="write a file that Timelapse imports, with a field for each class"
    )
    command.add_argument(
        "--field", metavar="NAME", help="the same, with only the labels, in this field of Timelapse's template"
    )
    command.add_argument(
        "--batch-size", type=parse_positive_int, default=8, help="clips at a time on a GPU (default: 8)"
    )


def add_events(commands: Subparsers) -> None:
    command = add_subparser(commands, "events", "find the bouts of each behaviour, and their time budgets")
    command.add_argument("model", type=Path, help="a trained model")
    command.add_argument(
        "source", type=Path, help="a video, a directory of them, a list, a table or a Camtrap DP directory"
    )
    add_output_option(command)
    add_shared_options(command, "--detections")
    add_shared_options(command, "--format", "--camera", "--column", "--root", "--device", "--workers", "--overwrite")
    command.add_argument(
        "--window", type=float, default=2, metavar="SECONDS", help="what the model labels at a time (default: 2)"
    )
    add_shared_options(command, *TIME_OPTIONS)
    command.add_argument(
        "--label-column",
        choices=["behavior", "scientificName"],
        help="for the labels in observations.csv (default: scientificName for Latin names, and else behavior)",
    )


def add_audit(commands: Subparsers) -> None:
    command = add_subparser(commands, "audit", "measure how much a model leans on backgrounds")
    command.add_argument("model", help="a checkpoint, a video classifier of Hugging Face, or a config")
    command.add_argument("source", type=Path, help="labelled videos or, after a config, its checkpoint")
    add_output_option(command)
    add_shared_options(command, "--detections")
    add_shared_options(
        command, "--format", "--camera", "--column", "--root", "--classes", "--seed", "--device", "--overwrite"
    )
    add_shared_options(command, "--frame-rate")
    command.add_argument(
        "--map",
        type=parse_assignment,
        nargs="+",
        action="extend",
        default=[],
        dest="class_map",
        metavar="NAME=MODEL_NAME",
        help="the model's name for a class that the source names otherwise",
    )
    command.add_argument("--boxes", type=Path, metavar="FILE.json", help="the actor's box in each frame of each video")
    command.add_argument(
        "--limit", type=parse_positive_int, default=500, help="the most clips to look at (default: 500)"
    )
    command.add_argument(
        "--swaps", type=parse_positive_int, default=6, help="foreign scenes for each actor (default: 6)"
    )
    command.add_argument(
        "--max-reliance", type=float, metavar="PERCENT", help="exit with 3 unless the reliance is surely at most this"
    )
    command.add_argument("--export", action="store_true", help="also write the probes as videos")
    command.add_argument(
        "--scuba",
        type=Path,
        nargs=3,
        action="append",
        default=[],
        metavar=("LIST", "SCUBA_FRAMES", "SCUFO_FRAMES"),
        help="also test on the published benchmarks; once for each kind of background",
    )
    command.add_argument(
        "--conflfg", type=Path, nargs=2, metavar=("DYNAMIC_LIST", "FRAMES"), help="also test on the published ConflFG"
    )
    command.add_argument("--data", type=Path, metavar="SOURCE", help="labelled videos, in place of a config's test set")
    add_shared_options(command, "--cfg-options")


def add_report(commands: Subparsers) -> None:
    command = add_subparser(commands, "report", "put runs side by side, on a page and in tables")
    command.add_argument(
        "folders", type=Path, nargs="+", help="work directories and audits, or directories that hold some"
    )
    add_output_option(command)
    add_shared_options(command, "--overwrite")
    command.add_argument("--clip", type=Path, help="the video for Grad-CAM (default: a test video of task 0)")


def add_sweep(commands: Subparsers) -> None:
    command = add_subparser(commands, "sweep", "run configs over seeds and class orders, and print their means")
    command.add_argument("configs", nargs="+", help="incremental, paired or ordinary mmaction2 configs")
    add_output_option(command)
    add_shared_options(command, "--cfg-options")
    command.add_argument(
        "--orders",
        type=parse_seed,
        nargs="+",
        default=(1000, 1993, 2021),
        help="of the classes (default: 1000 1993 2021)",
    )
    command.add_argument("--seeds", type=parse_seed, nargs="+", default=(0,), help="of the training (default: 0)")
    command.add_argument(
        "--ablation",
        dest="ablations",
        action="append",
        nargs="+",
        default=[],
        metavar=("NAME", "KEY=VALUE"),
        help="also run each config with these settings, under this name; may be repeated",
    )
    command.add_argument("--audit", action="store_true", help="also audit each run's last model")
    command.add_argument("--amp", action="store_true", help="train in mixed precision")
    command.add_argument(
        "--print", action="store_true", dest="print_only", help="print each open run's command, and run nothing"
    )


def add_preview(commands: Subparsers) -> None:
    command = add_subparser(commands, "preview", "show what a model looks at, or what an augmentation does")
    command.add_argument("config", help="a video, a directory or a table; or a config " + CONFIG_HELP)
    add_output_option(command, "FILE.png")
    add_shared_options(command, "--detections")
    add_shared_options(command, "--cfg-options", "--seed", "--overwrite")
    command.add_argument("--clips", type=parse_positive_int, default=6, help="rows (default: 6)")
    command.add_argument("--draws", type=parse_positive_int, default=4, help="of each clip (default: 4)")


def add_split(commands: Subparsers) -> None:
    command = add_subparser(commands, "split", "split a table of clips, with and without shared cameras")
    command.add_argument("table", type=Path, help="a CSV file with a path, labels and a camera in each row")
    add_output_option(command)
    add_shared_options(command, "--column", "--classes", "--seed", "--overwrite")
    command.add_argument(
        "--shares", type=float, nargs=3, default=(0.7, 0.1, 0.2), metavar=("TRAIN", "VAL", "TEST"), help="0.7 0.1 0.2"
    )


def add_backgrounds(commands: Subparsers) -> None:
    command = add_subparser(commands, "backgrounds", "write each video's median background as a PNG")
    command.add_argument("source", type=Path, help="a video, a directory of them, a list or a table")
    add_output_option(command)
    add_shared_options(command, "--format", "--column", "--root", "--workers", "--overwrite")
    command.add_argument("--resume", action="store_true", help="pass over the videos whose image is there")


# The commands, in the groups and the order in which `--help` and the README show them.
COMMAND_GROUPS = {
    "To try it on generated clips": [add_demo, add_practice],
    "For your own videos": [
        add_scan,
        add_detect,
        add_review,
        add_preview,
        add_fit,
        add_learn,
        add_info,
        add_evaluate,
        add_audit,
        add_predict,
        add_events,
    ],
    "For research with mmaction2": [
        add_prepare,
        add_mmaction_scripts,
        add_sweep,
        add_report,
        add_split,
        add_backgrounds,
    ],
}


def build_parser() -> argparse.ArgumentParser:
    """Build the parser. A command's options are the keyword parameters of its function in `bgdebias.commands`."""
    parser = argparse.ArgumentParser(
        prog="bgdebias",
        description="Recognise actions in video by what the actor does, and not by the scenery.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="COMMAND", help="one of those below; COMMAND --help lists its options"
    )
    sections = []  # argparse cannot group commands, so they are listed after its own help.
    for heading, adders in COMMAND_GROUPS.items():
        known_count = len(commands.choices)
        for add in adders:
            add(commands)
        added = list(commands.choices.items())[known_count:]
        sections.append("\n".join([f"{heading}:", *(f"    {name:<13}{new.description}" for name, new in added)]))
    parser.epilog = "\n\n".join(sections)
    return parser


def import_package() -> None:
    """Import bgdebias with the garbage collector paused, since scanning its long-lived objects costs 1 to 2 s."""
    if "bgdebias" in sys.modules:
        return
    gc.disable()
    try:
        importlib.import_module("bgdebias")
    finally:
        gc.freeze()
        gc.enable()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. An error that the user can fix is printed without a traceback."""
    launch_time = time.time()  # before the slow imports
    arguments = sys.argv[1:] if arguments is None else arguments
    is_mmaction_script = bool(arguments) and arguments[0] in MMACTION_SCRIPTS
    options = vars(build_parser().parse_args(arguments[:1] if is_mmaction_script else arguments))
    name = options.pop("command")

    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal's encoding may lack a character of a class name.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.raiseExceptions = False  # Otherwise a full disk prints a traceback for each line of the log.

    import_package()
    from bgdebias.commands.common import format_user_error
    from bgdebias.commands.train_test import run_mmaction_script
    from bgdebias.config import validate_registry_builds
    from bgdebias.errors import ThresholdError
    from bgdebias.utils.distributed import configure_rank
    from bgdebias.utils.journal import FollowerFinished

    try:
        with validate_registry_builds():
            if is_mmaction_script:
                run_mmaction_script(name, arguments[1:])
            else:
                module = importlib.import_module(f"bgdebias.commands.{name}")
                function = getattr(module, name)
                with configure_rank(launch_time=launch_time):
                    function(**options)
    except FollowerFinished:
        return 0
    except Exception as error:
        if (message := format_user_error(error)) is None:
            raise
        print(f"bgdebias: error: {message}", file=sys.stderr)
        return EXIT_THRESHOLD if isinstance(error, ThresholdError) else EXIT_ERROR
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    return 0


if __name__ == "__main__":
    sys.exit(main())
