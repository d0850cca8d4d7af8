"""Clip metadata: reading it from any source format, validation, splitting, and the mmaction2 datasets."""

from .clips import Clip, ClipTable, Interval, convert_interval_to_frames, read_duration
from .datasets import BenchmarkDataset, LabeledVideoDataset, VideoListDataset, VideoTableDataset
from .metadata import assign_blank_backgrounds, fill_sites, fill_sites_and_times
from .names import BLANK, SPLITS, is_blank, normalize_class_name, normalize_site_name
from .readers import BENCHMARKS, READERS, Source, read_source
from .readers.labels import read_classes
from .readers.pair_tables import read_table, write_table
from .splits import ensure_split, find_groups, format_split_summary, split_clips, split_holdout
from .validation import drop_invalid_clips

__all__ = [
    "BENCHMARKS",
    "BLANK",
    "READERS",
    "SPLITS",
    "BenchmarkDataset",
    "Clip",
    "ClipTable",
    "Interval",
    "LabeledVideoDataset",
    "Source",
    "VideoListDataset",
    "VideoTableDataset",
    "assign_blank_backgrounds",
    "convert_interval_to_frames",
    "drop_invalid_clips",
    "ensure_split",
    "fill_sites",
    "fill_sites_and_times",
    "find_groups",
    "format_split_summary",
    "is_blank",
    "normalize_class_name",
    "normalize_site_name",
    "read_classes",
    "read_duration",
    "read_source",
    "read_table",
    "split_clips",
    "split_holdout",
    "write_table",
]
