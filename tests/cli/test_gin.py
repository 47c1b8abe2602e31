import pytest

from tests.commands import get_error_message
from tome.api.gin_config import GinParser
from tome.cli.command import create_gin_parser, split_gin_flags
from tome.cli.gin_bundle import GinBundle
from tome.cli.main import create_parser
from tome.config import validate_config
from tome.jobs.training.stage import Stage
from tome.memory import MemoryBuildConfig
from tome.models.entity_table import EntityTableConfig
from tome.models.reader import ReaderConfig
from tome.models.tome import TomeConfig

pytestmark = pytest.mark.devices(2)


def parse_stage(*flags):
    return validate_config(
        create_gin_parser(create_parser().parse_args(split_gin_flags(["train", *flags]))).build_config(Stage)
    )


def parse_recipe(*flags):
    args = create_parser().parse_args(split_gin_flags(["demo", "--out=unused", *flags]))
    return validate_config(create_gin_parser(args).build_recipe(needs_preparation=True))


@pytest.mark.parametrize("order", [1, -1])
def test_files_compose_in_any_order(order):
    stage = parse_stage(
        *[f"--gin_file={name}.gin" for name in ("models/tome2", "gin/sizes/small", "runs/phase2")][::order]
    )
    assert (stage.model.reader.memory_layer_positions, stage.model.k, stage.loop.batch_size) == ((2, 4), 128, 4096)


@pytest.mark.parametrize("value", ["/tmp/my run", "'/tmp/my run'", '"/tmp/my run"'])
def test_string_binding_needs_no_quotes(value):
    assert parse_stage(f"--gin.MODEL_DIR={value}").model_dir == "/tmp/my run"


def test_custom_file_can_include_bundled_files(tmp_path):
    (tmp_path / "mine.gin").write_text("include 'runs/qa.gin'\nRATE = 0.5\nOptimizer.learning_rate = %RATE\n")
    stage = parse_stage("--gin_file=mine.gin", f"--gin_search_paths={tmp_path}", "--gin_bindings=RATE = 0.25")
    assert (stage.task, stage.optimizer.learning_rate) == ("entity_qa", 0.25)


def test_flags_override_files_and_scoped_flags_override_unscoped():
    recipe = parse_recipe("--gin_file=recipes/demo.gin")
    assert [stage.loop.batch_size for stage in (recipe.phase1, recipe.qa)] == [128, 32]
    assert (recipe.phase1.model.pool_size, recipe.phase2.model.k, recipe.qa.model.k) == (128, 32, 128)
    recipe = parse_recipe("--gin_file=recipes/demo.gin", "--gin.qa/TRAIN_STEPS=3", "--gin.TRAIN_STEPS=7")
    assert [stage.loop.steps for stage in (recipe.phase1, recipe.phase2, recipe.qa)] == [7, 7, 3]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--gin.Optimizer.lerning_rate=1", "Did you mean 'Optimizer.learning_rate'?"),
        ("--gin.Optimiser.learning_rate=1", "Did you mean 'Optimizer.learning_rate'?"),
        ("--gin.Loop.learning_rate=1", "Did you mean 'Optimizer.learning_rate'?"),
        ("--gin.learning_rate=1", "Did you mean 'Optimizer.learning_rate'?"),
        ("--gin.TRAIN_STEP=1", "Did you mean 'TRAIN_STEPS'?"),
        ("--gin.phase_1/TRAIN_STEPS=1", "Did you mean 'phase1'?"),
        ("--gin.TRAIN_STEPS=%STEPS", "STEPS"),
        ("--gin.TRAIN_STEPS", "has no value"),
        ("--gin.TRAIN_STEPS=many", "Loop.steps cannot be 'many'"),
        ("--gin.Masking.mention_rate=2", "Masking.mention_rate cannot be 2"),
        ("--gin.MIXTURE_OR_TASK_NAME=related", "Did you mean 'related_mlm'?"),
        ("--gin.Stage.losses={'mlm': 1, 'coref': 1}", "Did you mean 'coreference'?"),
        ("--gin.qa/Stage.losses={'entity': 1}", "no loss named 'entity'"),
        ("--gin.BATCH_SIZE=9", "multiple of the number of devices"),
        ("--gin.Reader.layout=(3,)", "does not fit 3 layers"),
        ("--gin.qa/Reader.layout=(3,)", "does not fit 3 layers"),
        ("--gin.Stage.model=@Tome", "Stage.model cannot be"),
        ("--gin.Stage.optimizer=@Loop()", "Stage.optimizer cannot be"),
        ("--gin.Masking.keep_rate=0.95", "sum to 1.05, which exceeds 1"),
        ("--gin.Preparation.passage_length=64", "would have no effect"),
        ("--gin.QUESTIONS=q.jsonl", "--questions"),
        ("--gin_file=recipes/smok.gin", "Did you mean 'recipes/smoke.gin'?"),
    ],
)
def test_invalid_setting_is_rejected_before_training(small_corpus, world, tmp_path, flag, message):
    data = ("--corpus", small_corpus.directory, "--questions", world / "questions.jsonl")
    assert message in get_error_message("run", "--gin_file=recipes/smoke.gin", *data, "--out", tmp_path, flag)
    assert not list(tmp_path.glob("*/checkpoints/*"))


def test_unused_flag_is_rejected(tmp_path):
    (tmp_path / "mine.gin").write_text("include 'runs/qa.gin'\nLoop.steps = 3\n")
    assert "TRAIN_STEPS" in get_error_message("train", f"--gin_file={tmp_path}/mine.gin", "--gin.TRAIN_STEPS=5")


def test_error_in_a_gin_file_names_the_line(tmp_path):
    (tmp_path / "mine.gin").write_text("include 'runs/qa.gin'\nLoop.step = 3\n")
    assert "mine.gin, line 2: There is no setting 'Loop.step'" in get_error_message(
        "train", f"--gin_file={tmp_path}/mine.gin"
    )


@pytest.mark.parametrize("line_terminator", ["\n", "\r\n", "\r"])
def test_gin_files_are_utf8_with_optional_byte_order_marks(tmp_path, line_terminator):
    # The third line is the start of a concatenated file.
    lines = ["\ufeffinclude 'base.gin'", "MODEL_DIR = 'Zürich'", "\ufeffRANDOM_SEED = 7", ""]
    (tmp_path / "mine.gin").write_bytes(line_terminator.join(lines).encode())
    (tmp_path / "base.gin").write_text("TRAIN_STEPS = 5\n", encoding="utf-8-sig")
    stage = parse_stage("--gin_file=mine.gin", f"--gin_search_paths={tmp_path}")
    assert (stage.loop.steps, stage.model_dir, stage.loop.seed) == (5, "Zürich", 7)
    (bundle := GinBundle([str(tmp_path)])).add_file("mine.gin")
    assert bundle.files["base.gin"] == "TRAIN_STEPS = 5\n"


def test_gin_file_in_another_encoding_is_rejected_with_its_line(tmp_path):
    (tmp_path / "mine.gin").write_bytes("TRAIN_STEPS = 5\n# Zürich\n".encode("latin-1"))
    assert "mine.gin, line 2: the text is not UTF-8" in get_error_message("train", f"--gin_file={tmp_path}/mine.gin")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Optimizer.lr", "Optimizer.learning_rate"),
        ("Optimizer.wd", "Optimizer.weight_decay"),
        ("Optimizer.eps", "Optimizer.epsilon"),
        ("Optimizer.warmup", "Optimizer.warmup_steps"),
        ("Loop.lr", "Optimizer.learning_rate"),
        ("LR", "Optimizer.learning_rate"),
        ("LEARNING_RATE", "Optimizer.learning_rate"),
        ("Backbone.num_layers", "Backbone.layers"),
        ("Backbone.dropout", "Numerics.dropout"),
    ],
)
def test_unknown_setting_suggests_the_intended_one(name, expected):
    assert f"Did you mean '{expected}'?" in get_error_message("train", f"--gin.{name}=1")


def test_stage_file_changes_no_default_of_the_config_classes():
    assert GinParser([], ["Stage.model = @BatchTome()"]).build_config(Stage) == Stage()
    for config_class in (TomeConfig, EntityTableConfig, MemoryBuildConfig):
        assert GinParser([]).build_config(config_class) == config_class()
    assert GinParser([]).build_config(MemoryBuildConfig, "memory") == MemoryBuildConfig()


def test_paper_file_matches_the_paper_variant():
    assert GinParser(["models/paper.gin"]).build_config(ReaderConfig) == ReaderConfig().to_paper_variant()


def test_model_that_binds_no_numerics_keeps_the_rates_that_its_checkpoints_store():
    numerics = GinParser(["runs/reader.gin"]).build_config(Stage).model.numerics
    assert (numerics.dropout, numerics.attention_dropout) == (0.1, 0.1)
