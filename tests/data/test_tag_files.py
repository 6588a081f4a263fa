"""Tag schemes, CoNLL files and entity scores."""

import gzip
import itertools

import pytest
from recorded.record_seqeval import noisy_tags

from samerun.data import conll, schemes
from samerun.data.conll import Sentence
from samerun.data.options import ReadOptions
from samerun.data.schemes import Entity, Scheme
from samerun.data.untagged import open_untagged
from samerun.errors import DataError
from samerun.tasks.tag import scores

ENTITIES = (Entity(0, 3, "PER"), Entity(3, 4, "PER"), Entity(5, 7, "LOC"))
WRITTEN = {
    Scheme.BIO: "B-PER I-PER I-PER B-PER O B-LOC I-LOC",
    Scheme.IOB1: "I-PER I-PER I-PER B-PER O I-LOC I-LOC",
    Scheme.BIOES: "B-PER I-PER E-PER S-PER O B-LOC E-LOC",
    Scheme.BMES: "B-PER M-PER E-PER S-PER O B-LOC E-LOC",
    Scheme.BILOU: "B-PER I-PER L-PER U-PER O B-LOC L-LOC",
}
NUMBERED = "# sent_id = 1\n# text = 去北京\n1\t去\tO\t-\t-\n2\t北京\tB-LOC\t-\tkim\n\n# sent_id = 2\n1\t#\tO\t-\t-\n"
PLAIN = "Ada B-PER\nsings O\n\nin O\nOslo B-LOC\n"


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, **options):
        (tmp_path / "tags.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
        return conll.read(tmp_path / "tags.txt", **options)

    return write_and_read


@pytest.mark.parametrize("scheme", Scheme)
def test_each_scheme_is_detected_reported_and_written_back(read, scheme):
    corpus = read("".join(f"字 {tag}\n" for tag in WRITTEN[scheme].split()))
    assert (corpus.scheme, corpus.sentences[0].entities) == (scheme, ENTITIES)
    assert corpus.description.endswith(f"1 sentence, 7 tokens, 3 entities ({scheme.name}, UTF-8)")
    assert scheme.write(ENTITIES, 7) == WRITTEN[scheme].split()


@pytest.mark.parametrize("scheme", Scheme)
@pytest.mark.parametrize("kinds", [("A", "B"), ("",)])
def test_the_allowed_sequences_are_exactly_those_that_the_scheme_writes(scheme, kinds):
    for tags in itertools.product(scheme.all_tags(kinds), repeat=3):
        allowed = all(itertools.starmap(scheme.allows, itertools.pairwise(["O", *tags, "O"])))
        assert allowed == (tuple(scheme.write(schemes.entities(tags), 3)) == tags), tags


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace(" ", "\t").replace("\n\n", "\n\t\n"),
        "\n\n" + PLAIN.replace(" ", "   ").replace("\n\n", "\n \n\n").rstrip(),
        PLAIN.replace("\n", "\t\r\n").replace(" ", "\t"),
        PLAIN.replace("-", "_"),
        "-DOCSTART- -X- -X- O\n\n" + PLAIN.replace(" ", " NN B-NP ").replace("\n\n", "\n-DOCSTART-\n"),
        "\ufeff" + PLAIN.replace("\n\n", "\n\n\ufeff# a comment\n"),
        PLAIN.encode("utf-16"),
        gzip.compress(PLAIN.encode(), mtime=0),
    ],
    ids=["tab breaks", "spaces", "trailing tabs", "underscores", "CoNLL-2003", "joined", "UTF-16", "gzip"],
)
def test_ways_of_saving_give_the_same_sentences(read, content):
    expected = Sentence(("Ada", "sings"), ((0, 1, "PER"),)), Sentence(("in", "Oslo"), ((1, 2, "LOC"),))
    assert read(content).sentences == expected


@pytest.mark.parametrize("separator", [" ", "\t"])
def test_hashes_and_spaces_are_tokens(read, separator):
    tokens = ("#", "#tag", " ", "\u3000", "\xa0", '"', "O", "#")
    assert read("".join(f"{token}{separator}O\n" for token in tokens)).sentences[0].tokens == tokens


def test_columns_are_chosen_by_number_or_by_name(read):
    corpus = read(NUMBERED, text=1, label=2)
    assert [sentence.tokens for sentence in corpus.sentences] == [("去", "北京"), ("#",)]
    assert len(read("a\tO\t\nb\tO\tnote\nc\tO\t\n", label=1).sentences[0].tokens) == 3
    assert "skipped 3 comments" in corpus.description
    assert corpus.sentences[0].in_characters() == Sentence(("去", "北", "京"), ((1, 3, "LOC"),))
    assert read("id\tword\tner\ta\tb\n" + NUMBERED, text="word", label="ner").sentences == corpus.sentences


def test_a_slip_is_corrected_and_reported(read):
    corpus = read(PLAIN + "\nto O\nLima I-LOC\n")
    assert (corpus.scheme, corpus.sentences[2].entities) == (Scheme.BIO, ((1, 2, "LOC"),))
    assert "corrected 1 tag that BIO does not allow there (line 8: 'I-LOC' as 'B-LOC')" in corpus.description


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (NUMBERED, {}, r"column 0 holds numbers.*column 4 holds .*'-'.*data.text: 1 and data.label: 2"),
        (NUMBERED, {"label": 2}, "column 0 holds numbers"),
        (NUMBERED, {"text": 1}, "column 4 holds"),
        (NUMBERED, {"text": 2, "label": 2}, "cannot hold both"),
        (NUMBERED, {"text": 1, "label": 5}, "data.label is column 5.*from 0 to 4"),
        (PLAIN, {"text": "word"}, "data.text is 'word'"),
        (PLAIN + "now\n", {}, "line 6: it has 1 column, but most lines have 2"),
        (PLAIN + "New York B-LOC\n", {}, "line 6: it has 3 columns"),
        (PLAIN + "\n#tag\n", {}, "line 7: it has 1 column"),
        (PLAIN + "\tO\n", {}, "line 6: the token, in column 0, is empty"),
        (PLAIN + "now 0\n", {}, "line 6: '0' is not a tag"),
        (PLAIN + "now B-\n", {}, "line 6: 'B-' is not a tag"),
        (PLAIN + "now B\n", {}, "line 6: 'B' has no type"),
        ("a O x\nb O x\nc d O x\n", {"label": 1}, "line 3: it has 4 columns"),
        (PLAIN + "now S-DATE\n", {}, "line 6: 'S-DATE' is no tag of BIO"),
        ("word tag\n" + PLAIN, {}, "line 1: 'tag' is not a tag.*header"),
        ("the DET\ncat NOUN\nsat VERB\n", {}, "No column holds tags"),
        (PLAIN.replace(" ", "/"), {}, "line 1: 'Ada/B-PER' has one column"),
        ("\n\n", {}, "holds no tokens"),
    ],
)
def test_bad_files_are_named_with_the_line_and_the_cause(read, content, options, words):
    with pytest.raises(DataError, match=rf"tags\.txt.*{words}"):
        read(content, **options)


@pytest.mark.parametrize(
    ("prefixes", "by_seqeval"),
    [
        ("BI", [0.6979260595130748, 0.6861702127659575, 0.710091743119266]),
        ("BIES", [0.7509967379485322, 0.7562043795620438, 0.7458603311735061]),
        ("BMES", [0.7509967379485322, 0.7562043795620438, 0.7458603311735061]),  # with I for M, which it lacks
    ],
)
def test_the_scores_are_seqevals(prefixes, by_seqeval):
    gold, predicted = noisy_tags(prefixes)
    ours = scores.scores(scores.count(map(schemes.entities, gold), predicted))
    assert list(ours) == ["f1", "precision", "recall"]
    assert list(ours.values()) == pytest.approx(by_seqeval, abs=1e-12)


def test_the_baseline_gives_each_token_its_commonest_tag(read):
    train = read("May O\n\nMay B-PER\n\nMay B-PER\nOslo B-LOC\n").sentences
    valid = read("May O\nOslo B-LOC\nLima B-LOC\nAda B-PER\n").sentences
    assert scores.baseline(train, valid, Scheme.BIO) == pytest.approx({"f1": 0.4, "precision": 0.5, "recall": 1 / 3})
    assert scores.scores(scores.count([()], [["O"]])) == {"f1": 0, "precision": 0, "recall": 0}


@pytest.mark.parametrize("start", ["-DOCSTART- O", "# -DOCSTART- of part one"])
def test_joined_files_are_split_for_prediction_as_for_training(tmp_path, start):
    (path := tmp_path / "joined.conll").write_text(f"\ufeff{start}\n\nLi B-PER\nran O\n" * 2, "utf-8")
    predicted = [entry.columns["text"] for entry in open_untagged(path, (), ReadOptions()).entries()]
    assert predicted == [list(sentence.tokens) for sentence in conll.read(path).sentences] == [["Li", "ran"]] * 2
