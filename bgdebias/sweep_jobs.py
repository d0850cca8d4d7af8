"""Plan the runs of a sweep, and derive from each work directory the commands that remain to be run."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mmengine import Config
from mmengine.logging import MMLogger

from .checkpoint import Checkpoint
from .config import find_config, read_config
from .engine.run_settings import compute_upstream_method_digest, get_run_settings, get_source_settings, remove_amp_keys
from .errors import InputError
from .incremental.tasks import split_classes
from .mmengine_logs import get_training_config, read_run_logs
from .reporting.runs import AUDIT_DIRECTORY, read_incremental_run
from .utils.files import read_text
from .utils.logs import suppress_logs_below
from .utils.portability import format_command

# The config keys that do not affect task 0. Runs that differ only in these share its checkpoint.
LATER_TASK_KEYS = (
    "model.distillation",
    "model.cls_head.imprints",
    "val_dataloader",
    "train_cfg.classes_per_task",
    "train_cfg.later_tasks",
    "train_cfg.memory",
    "train_cfg.finetune",
    "train_cfg.feature_pipeline",
    "train_cfg.views",
    "train_cfg.view_blend",
    "train_cfg.debias_from",
)
# A name that the parser of `--cfg-options` does not alter.
PLAIN_NAME_PATTERN = re.compile(r"[\w.-]+")


class SweepJob(NamedTuple):
    """One run of a sweep.

    Attributes:
        options: The `KEY=VALUE` overrides for `--cfg-options`.
        config: The config at `config_path`, with `options` applied.
    """

    config_path: Path
    work_directory: Path
    seed: int
    options: list[str]
    config: Config

    @property
    def is_incremental(self) -> bool:
        return "base_classes" in self.config.train_cfg

    @property
    def uses_upstream_loop(self) -> bool:
        """Whether one of mmengine's own loops trains it. Only the loops of this package have a global batch size."""
        return "global_batch_size" not in self.config.train_cfg

    def list_pending_commands(self, task_0_checkpoint: Path | None, amp: bool, audit: bool) -> list[list[str]]:
        """List the arguments of each `bgdebias` command that remains to be run: `train`, `test` and `audit`.

        Args:
            task_0_checkpoint: The checkpoint of another job, to start from instead of training task 0.

        Raises:
            InputError: The work directory holds a run with other settings.
        """
        commands = []
        is_trained = self._is_trained()
        if not is_trained:
            commands.append(self._build_train_command(task_0_checkpoint, amp))
        inputs, options = [str(self.config_path), str(self._get_final_checkpoint())], self._format_cfg_options()
        needs_test = not self._has_results_writer() and self.config.get("test_dataloader")
        if needs_test and not (is_trained and self._is_tested()):
            commands.append(["test", *inputs, "--work-dir", str(self.work_directory), *options])
        audit_directory = self.work_directory / AUDIT_DIRECTORY
        if audit and not (is_trained and (audit_directory / "audit.json").is_file()):
            commands.append(["audit", *inputs, "--out", str(audit_directory), "--overwrite", *options])
        return commands

    def find_shared_task_0(self, jobs: Sequence["SweepJob"]) -> Path | None:
        """Find the `task_0.pth` of another of `jobs` that has already trained an identical task 0."""
        key = self._get_task_0_key()
        if key is None:
            return None
        for job in jobs:
            path = job.work_directory / "task_0.pth"
            if (
                job is not self
                and path.is_file()
                and job._get_task_0_key() == key
                and job._has_matching_checkpoint(path)
            ):
                return path
        return None

    def _get_final_checkpoint(self) -> Path:
        train_cfg = self.config.train_cfg
        if self.is_incremental:
            class_count = self.config.model.cls_head.num_classes
            tasks = split_classes(class_count, train_cfg.base_classes, train_cfg.classes_per_task, seed=0)
            return self.work_directory / f"task_{len(tasks) - 1}.pth"
        if not self.uses_upstream_loop:
            return self.work_directory / "final.pth"
        if "max_epochs" in train_cfg:
            return self.work_directory / f"epoch_{train_cfg.max_epochs}.pth"
        return self.work_directory / f"iter_{train_cfg.max_iters}.pth"

    def _format_cfg_options(self, *extra_options: str) -> list[str]:
        return ["--cfg-options", *self.options, *extra_options] if self.options or extra_options else []

    def _build_train_command(self, task_0_checkpoint: Path | None, amp: bool) -> list[str]:
        flags = ["--work-dir", str(self.work_directory), "--seed", str(self.seed)]
        # With --resume but no checkpoint, an upstream loop would ignore `load_from` and start from random weights.
        if not self.uses_upstream_loop or (self.work_directory / "last_checkpoint").is_file():
            flags.append("--resume")
        if amp:
            flags.append("--amp")
        extra_options = []
        if task_0_checkpoint:
            # Relative to the work directory, because --cfg-options splits an absolute path at commas and drops spaces.
            extra_options.append(f"train_cfg.start_from=../../{'/'.join(task_0_checkpoint.parts[-3:])}")
        return ["train", str(self.config_path), *flags, *self._format_cfg_options(*extra_options)]

    def _has_results_writer(self) -> bool:
        """Return whether training itself ends with a test and writes `results.json`."""
        hooks = [*(self.config.get("default_hooks") or {}).values(), *(self.config.get("custom_hooks") or ())]
        return self.is_incremental or any(hook and hook.get("type") == "ResultsHook" for hook in hooks)

    def _is_trained(self) -> bool:
        if self.uses_upstream_loop:
            self._check_logged_settings()
        if self._has_results_writer() and not (self.work_directory / "results.json").is_file():
            return False
        if self.is_incremental and not read_incremental_run(self.work_directory).finished:
            return False
        if not self.uses_upstream_loop:
            return self._has_matching_checkpoint(self._get_final_checkpoint())
        pointer = self.work_directory / "last_checkpoint"  # mmengine writes it once the checkpoint is complete.
        return pointer.is_file() and Path(read_text(pointer).strip()).name == self._get_final_checkpoint().name

    def _is_tested(self) -> bool:
        """Return whether a test ran after the last training."""
        logs = [log for log in read_run_logs(self.work_directory) if log.has_training_steps or log.test_metrics]
        return bool(logs and logs[-1].test_metrics)

    def _check_logged_settings(self) -> None:
        """Reject a work directory of another config, from which mmengine's loops would resume without an error."""
        if (self.work_directory / "last_checkpoint").is_file():
            logged_config, config = get_training_config(read_run_logs(self.work_directory)), self.config.to_dict()
            if compute_upstream_method_digest(logged_config) != compute_upstream_method_digest(config):
                changed_keys = [
                    key
                    for key in sorted({*logged_config, *config})
                    if compute_upstream_method_digest({key: logged_config.get(key)})
                    != compute_upstream_method_digest({key: config.get(key)})
                ]
                raise InputError(
                    f"{self.work_directory} was run with other settings of {', '.join(changed_keys)}. "
                    "Choose another --out."
                )

    def _has_matching_checkpoint(self, path: Path) -> bool:
        """Return whether `path` exists, and was trained with this job's `data_root` and run settings, ignoring AMP.

        `path` must come from one of this package's loops. If it exists and does not match, resuming from it will fail.

        Raises:
            InputError: The checkpoint and the job differ in one of the keys of `get_source_settings`.
        """
        if not path.is_file():
            return False
        checkpoint = Checkpoint.read(path)
        stored_config = checkpoint.meta["config"]
        if changed := set(get_source_settings(stored_config)) ^ set(get_source_settings(self.config)):
            key, _ = min(changed)
            raise InputError(f"{self.work_directory} was run with another {key}. Choose another --out.")
        stored_data_root = stored_config["train_dataloader"]["dataset"].get("data_root")
        if stored_data_root != self.config.train_dataloader.dataset.get("data_root"):
            return False
        stored_settings = remove_amp_keys(checkpoint.settings, prefix="optim_wrapper.")
        return stored_settings == remove_amp_keys(get_run_settings(self.config), prefix="optim_wrapper.")

    def _get_task_0_key(self) -> str | None:
        """Serialize all that determines task 0. Return None if the job cannot share that task."""
        config = self.config
        trains_task_0 = self.is_incremental and config.train_cfg.max_epochs and not config.train_cfg.get("start_from")
        if not trains_task_0 or not PLAIN_NAME_PATTERN.fullmatch(self.work_directory.parent.name):
            return None
        settings = get_run_settings(config)
        task_0_settings = {key: value for key, value in settings.items() if not key.startswith(LATER_TASK_KEYS)}
        debiases_task_0 = settings.get("train_cfg.debias_from", "0") == "0"
        return repr((self.seed, task_0_settings, get_source_settings(config), config.train_dataloader, debiases_task_0))


def plan_sweep(
    config_names: Sequence[str],
    output_directory: Path,
    order_seeds: Sequence[int],
    seeds: Sequence[int],
    options: Sequence[str],
    ablations: Sequence[Sequence[str]],
) -> list[SweepJob]:
    """Create a job for each combination of config, ablation, class order and seed.

    The work directories are `CONFIG[.ABLATION]/[order_N_]seed_N` in `output_directory`.

    Args:
        order_seeds: The seeds of the class orders. Only incremental configs use them.
        options: `KEY=VALUE` overrides for every job.
        ablations: Each is a name followed by further overrides. Every config also runs without an ablation.

    Raises:
        InputError: An ablation or an override is invalid, a config has no training loop or no evaluation data, or two
            jobs have the same work directory.
    """
    for name, *overrides in ablations:
        if not PLAIN_NAME_PATTERN.fullmatch(name) or not overrides:
            raise InputError(
                "--ablation takes a name of letters, digits, '_', '.' and '-', followed by KEY=VALUE overrides; "
                f"got {format_command([name, *overrides])}."
            )
    if any(option.startswith("load_from=") for option in itertools.chain(options, *ablations)):
        raise InputError("A sweep's runs resume, so load_from must be set in the config file, not as an override.")

    jobs = []
    # mmengine logs each environment variable that a config reads, which would interleave with the output of --print.
    with suppress_logs_below(MMLogger.get_current_instance(), logging.WARNING):
        for path in (find_config(name).absolute() for name in config_names):
            jobs += _plan_jobs(path, output_directory.absolute() / path.stem, order_seeds, seeds, options)
            for name, *overrides in ablations:
                directory = output_directory.absolute() / f"{path.stem}.{name}"
                jobs += _plan_jobs(path, directory, order_seeds, seeds, [*options, *overrides, f"ablation={name}"])
    for work_directory, job_count in Counter(job.work_directory for job in jobs).items():
        if job_count > 1:
            raise InputError(
                f"Two of the configs or ablations have the same name, {work_directory.parent.name!r}, and would share "
                f"a work directory: {work_directory}"
            )
    return jobs


def _plan_jobs(
    config_path: Path, directory: Path, order_seeds: Sequence[int], seeds: Sequence[int], options: Sequence[str]
) -> list[SweepJob]:
    config = read_config(str(config_path), options)
    if not config.get("train_cfg"):
        raise InputError(f"{config_path} has no train_cfg, so there is nothing to sweep.")
    if not config.get("test_dataloader") and not config.get("val_dataloader"):
        raise InputError(f"{config_path} has no test_dataloader and no val_dataloader, so it would yield no metrics.")
    options_by_prefix = {"": list(options)}
    if "base_classes" in config.train_cfg:
        options_by_prefix = {f"order_{seed}_": [*options, f"train_cfg.class_order_seed={seed}"] for seed in order_seeds}

    jobs = []
    for (prefix, job_options), seed in itertools.product(options_by_prefix.items(), dict.fromkeys(seeds)):
        if config.get("randomness") is not None:  # mmaction2 then ignores --seed.
            job_options = [*job_options, f"randomness.seed={seed}"]
        job_config = read_config(str(config_path), job_options)
        jobs.append(SweepJob(config_path, directory / f"{prefix}seed_{seed}", seed, job_options, job_config))
    return jobs
