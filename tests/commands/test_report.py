"""`report`: finding and grouping runs and audits, the best cells of its tables, and its output files."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from mmengine import Config

from bgdebias.engine.run_settings import compute_upstream_method_digest
from bgdebias.mmengine_logs import read_dumped_config
from bgdebias.reporting.comparison import Cell, find_best_cells
from bgdebias.reporting.page import write_table_files
from bgdebias.utils.formatting import Table
from bgdebias.video import read_image
from helpers.reports import STORED_DIRECTORY, run_report, write_audit, write_run_log
from helpers.support import read_results, run_cli, run_training

SHORT_SCHEDULE = ["train_cfg.max_epochs=1", "train_cfg.later_tasks.max_epochs=1", "train_cfg.finetune=None"]


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def short_run(tiny_config, tmp_path_factory):
    """The work directory of three tasks with one epoch each."""
    return run_training(tiny_config, tmp_path_factory.mktemp("short"), options=SHORT_SCHEDULE)


def test_report_joins_accuracy_and_reliance_with_best_in_bold():
    for seed, (accuracy, reliance) in enumerate([(0.5, 60), (0.6, 70), (0.7, 80)]):
        write_run_log(f"runs/plain/{seed}", [0.1, 0.2], randomness=dict(seed=seed))
        write_run_log(f"runs/plain/{seed}", test=accuracy, load_from=f"runs/plain/{seed}/epoch_2.pth")
        write_audit(f"runs/plain/{seed}/audit", reliance)
    write_run_log("runs/ours", [0.1, 0.2], test=0.9, ablation="swap_1")
    write_audit("runs/ours/audit", 7, verdict="watches the actor")

    rows = run_report("runs")
    assert [rows["plain"][key] for key in ("Runs", "Accuracy", "Reliance")] == ["3", "60.0 ± 10.0", "70.0 ± 10.0"]
    assert [rows["plain (swap_1)"][key] for key in ("Accuracy", "Verdict")] == ["90.0", "watches the actor"]
    for file, start, end in [("means.md", "**", "**"), ("means.tex", r"\textbf{", "}"), ("index.html", "<b>", "</b>")]:
        text = Path("report", file).read_text("utf-8").replace(r"\%", "%")
        assert f"{start}90.0{end}" in text
        assert f"{start}7.0% (2 to 12){end}" in text
        assert f"{start}60.0" not in text
    assert "like for like" not in text
    assert "plain,3,60.0 ± 0.0,40.0 ± 0.0,30.0 ± 0.0,20.0 ± 0.0" in Path("report/probes.csv").read_text("utf-8")
    assert Path("report/figures/reliance.pdf").read_bytes().startswith(b"%PDF")
    assert read_image("report/figures/reliance.png").shape[1] == 1500


def test_find_best_cells_marks_ties_but_not_a_single_value():
    values = [[9.0, 5.0, 1], [10.0, None, 2], [10.04, None, 3]]  # 10.04 is printed as 10.0
    rows = [[Cell("", value) for value in row] for row in values]
    assert find_best_cells(["uAP", "Reliance", "Runs"], rows) == {(1, 0), (2, 0)}


def test_report_uses_last_validation_without_a_test(capsys):
    write_run_log("validated", [0.9, 0.4], name="validated")
    write_run_log("tested", [0.1, 0.2], test=0.3, name="tested")
    write_run_log("killed", [0.8], name="killed")
    write_run_log("trained again", [0.1, 0.2], test=0.3, name="again")
    write_run_log("trained again", [0.5, 0.6], name="again")
    rows = run_report(".")
    assert {name: (row["Accuracy"], row["Scored on"]) for name, row in rows.items()} == dict(
        validated=("40.0", "val"), tested=("30.0", "test"), killed=("80.0", "val"), again=("60.0", "val")
    )
    output = capsys.readouterr().out
    assert output.count("has not finished") == output.count("killed has not finished") == 1
    assert "The runs differ in the split that is scored" in output


@pytest.mark.parametrize(
    "change", [dict(learning_rate=0.2), dict(load_from="other.pth"), dict(custom_hooks=[dict(type="EMAHook")])], ids=str
)
def test_report_separates_upstream_runs_with_other_settings(change):
    write_run_log("a", [0.1, 0.2])
    write_run_log("b", [0.1, 0.2], **change)
    assert list(run_report("a", "b")) == ["plain (a)", "plain (b)"]


def test_report_matches_audits_to_runs_by_checkpoint_hash(capsys):
    for name in ("a", "b", "c"):
        write_run_log(name, [0.1, 0.2], name="same" if name != "a" else "first")
        Path(name, "epoch_2.pth").write_text(name)
    write_audit("audits/one", 11, checkpoint=Path("b/epoch_2.pth"))
    write_audit("audits/hub_model", 22)
    write_audit("a/outdated", 33, checkpoint=Path("a/epoch_2.pth"))
    Path("a/epoch_2.pth").write_text("trained again")
    shutil.copy(STORED_DIRECTORY / "1/audit.json", "c")
    rows = run_report("a", "b", "c", "audits")
    reliance = {name: row["Reliance"][:4] for name, row in rows.items()}
    assert reliance == dict(first="", same="11.0", outdated="33.0", hub_model="22.0")
    assert rows["hub_model"]["Accuracy"] == "60.0% (55 to 65)"
    output = capsys.readouterr().out
    assert "Only 1 of the 2 runs of same have an audit" in output
    assert "same was audited by release 0.1.0" in output


def test_read_dumped_config_round_trips_without_executing(yapf_formatting):
    config = Config(dict(model=dict(keys={"a.b": dict(rate=-1e-5)}, sizes=(1, [2]), name="it's", none=None, empty={})))
    config.dump("dumped.py")
    assert compute_upstream_method_digest(read_dumped_config(Path("dumped.py"))) == compute_upstream_method_digest(
        config.to_dict()
    )
    Path("code.py").write_text("import os\nmodel = os.mkdir('made')")
    assert read_dumped_config(Path("code.py")) == dict(model="os.mkdir('made')")
    assert not Path("made").exists()


def test_report_saves_figures_and_requires_overwrite(capsys):
    write_run_log("ordinary", [0.1, 0.2])
    (incremental,) = set(run_report(STORED_DIRECTORY / "2/incremental", "ordinary")) - {"plain"}
    assert "The runs differ in the way of learning" in capsys.readouterr().out
    stems = {"accuracy", f"1_{incremental}_forgetting", f"1_{incremental}_confusion"}
    assert {file.name for file in Path("report/figures").iterdir()} == {
        f"{stem}.{suffix}" for stem in stems for suffix in ("pdf", "png")
    }
    shutil.copytree("report/figures", "other/figures")
    assert run_cli("report", STORED_DIRECTORY / "2/incremental", "--out", "other") == 1


def test_report_averages_seeds_and_flags_other_protocols(tiny_config, short_run, custom_dataset, capsys):
    second_run = run_training(tiny_config, Path("runs/second").absolute(), options=SHORT_SCHEDULE, seed=1)
    assert run_cli("report", short_run, "runs", "--out", "same") == 0
    accuracies = [read_results(run)["average"]["cnn"] for run in (short_run, second_run)]
    expected_row = f"tiny,2,{np.mean(accuracies):.1f} ± {np.std(accuracies, ddof=1):.1f}"
    assert expected_row in Path("same/means.csv").read_text("utf-8")
    page = Path("same/index.html").read_text("utf-8")
    assert "like for like" not in page
    assert "After task 2. Answer" in page
    assert page.count("data:image/svg") == 3
    last_task = read_results(second_run)["tasks"][-1]
    correct_count = sum(entry["answers"].get(entry["name"], 0) for entry in last_task["by_class"])
    assert correct_count / 9 == pytest.approx(last_task["cnn"] / 100)

    assert run_cli("report", second_run, custom_dataset / "prepared/classifier", "--out", "other") == 0
    assert "The runs differ in the classes in each task" in Path("other/index.html").read_text("utf-8")
    assert run_cli("report", "same", "--out", "none") == 1
    assert "contains no results.json" in capsys.readouterr().err


def test_report_separates_runs_with_other_training_videos(tiny_config, short_run, tmp_path, capsys):
    options = [*SHORT_SCHEDULE, "train_dataloader.dataset.indices=19"]
    subset_run = run_training(tiny_config, tmp_path / "subset", options=options)
    assert len(run_report(short_run, subset_run)) == 2
    assert "The runs differ in the training videos" in capsys.readouterr().out


def test_report_csv_escapes_only_names(tmp_path):
    rows = [["=plain", "-", "-1.2", "-", "=1"], ["\tours", "walk", "-0.4 ± 0.1", "50.0% (9 to 91)", "leans"]]
    write_table_files(Table(["Method", "Class", "BWF", "Recall", "Verdict"], rows), tmp_path, "classes", 2)
    assert (tmp_path / "classes.csv").read_text(encoding="utf-8-sig").splitlines()[1:] == [
        "'=plain,'-,-1.2,,'=1",
        "'\tours,walk,-0.4 ± 0.1,50.0% (9 to 91),leans",
    ]


def test_table_escapes_markdown_and_latex():
    table = Table(["Class", "AP"], [["a_b|[red]&50%\\", "1.0 ± 2"]])
    assert r"| a\_b\|\[red\]\&50%\\ | 1.0 ± 2 |" in table.to_markdown()
    assert "a_b|[red]&50%\\" in table.to_text()
    assert r"a\_b\textbar{}{[}red]\&50\%\textbackslash{} & 1.0 $\pm$ 2 \\" in table.to_latex()
