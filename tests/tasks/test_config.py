import pytest

from samerun.api.training import read_config
from samerun.errors import SamerunError

CONFIG = "task: mlm\nmodel: some/model\ndata:\n  train: a.csv\n  text: no\n"


def read(project, text=CONFIG, *overrides):
    project.write("sub/a.csv", "")
    project.write("sub/b.csv", "")
    return read_config(project.write("sub/config.yaml", text), overrides)[1]


def test_numbers_words_paths_and_defaults(project):
    config = read(
        project, CONFIG + "train:\noptimizer: {lr: 5e-4, name: AdamW}", "train.steps=10", "data.valid='*.csv'"
    )
    assert (config.optimizer.lr, config.optimizer.name, config.optimizer.schedule) == (5e-4, "adamw", "linear")
    assert (config.train.steps, config.data.text) == (10, ("no",))
    assert config.data.valid == (project / "sub" / "a.csv", project / "sub" / "b.csv")


@pytest.mark.parametrize("name", ["01", "2024-05-01", "0x10", "off", "=", "1_0.5"])
def test_a_name_that_looks_like_another_type_stays_text(project, name):
    assert read(project, CONFIG + f"  sheet: {name}").data.options.sheet == name


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gb18030"])
def test_a_config_as_windows_saves_it(project, encoding):
    project.write("a.csv", "")
    path = project / "config.yaml"
    path.write_bytes(CONFIG.replace("no", "评论内容").replace("\n", "\r\n").encode(encoding))
    assert read_config(path, [])[1].data.text == ("评论内容",)


@pytest.mark.parametrize(
    ("addition", "words"),
    [
        (
            "optimizer: {weight_decay_rate: 0.01}",
            "optimizer.weight_decay_rate is not a setting. Did you mean optimizer.weight_decay?",
        ),
        ("optimizer: {learning_rate: 0.01}", "Did you mean optimizer.lr?"),
        ("train: {lr: 0.01}", "Did you mean optimizer.lr?"),
        ("batch_size: 8", "Did you mean train.batch_size?"),
        ("train.epochs: 8", "Did you mean train.epochs?"),
        ("optimizer: {groups: [{match: a, rl: 1}]}", "optimizer.groups.0.rl is not a setting"),
        ("train: {zzz: 1}", "The keys here are: seed, epochs"),
        ("train: {steps: true}", "train.steps is True, but should be a number"),
        ("train: {batch_size: 0}", "train.batch_size is 0, but should be greater than or equal to 1"),
        ("optimizer: {lr: '5,0e-5'}", "optimizer.lr is '5,0e-5', but should be a valid number"),
        ("optimizer: {lr: .inf}", "optimizer.lr"),
        ("optimizer: {name: lion}", "should be 'adamw', 'adam', 'sgd' or 'rmsprop'"),
        ("optimizer: adamw", "optimizer is 'adamw', but should hold keys and values"),
        ("  valid: c.csv", "data.valid: there is no file"),
        ("model: other", "line 6: model is given twice, first on line 2"),
        ("\tpretrained: true", "Indent with spaces"),
        ("pretrained：true\ntokenizer: a", "Line 6 has a full-width"),
        ("tokenizer: !!python/object/apply:os.getcwd []", "line 6"),
        ("a: &a [*a]", "cannot be read"),
    ],
)
def test_a_fault_is_named(project, addition, words):
    with pytest.raises(SamerunError) as error:
        read(project, CONFIG + addition)
    assert words in str(error.value)
    assert "config.yaml" in str(error.value)


def test_all_faults_are_listed_at_once(project):
    with pytest.raises(SamerunError, match=r"(?s)epoch is not.*model is missing.*data\.text is missing"):
        read(project, "task: mlm\ndata: {train: a.csv}\ntrain: {epoch: 1}")


@pytest.mark.parametrize(
    ("text", "override", "words"),
    [
        ("", "a=1", "no keys"),
        (CONFIG, "task=MLM2", "Did you mean mlm"),
        (CONFIG, "train.steps", "KEY=VALUE"),
        (CONFIG, "model.name=x", "model has no key name"),
        (CONFIG, "train.stpes=1", "Did you mean train.steps"),
    ],
)
def test_a_bad_override_is_named(project, text, override, words):
    with pytest.raises(SamerunError, match=words):
        read(project, text, override)
