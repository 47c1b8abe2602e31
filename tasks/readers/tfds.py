"""Questions in the layouts of TFDS: `trivia_qa`, `web_questions`, and any with `question` and `answers` or `answer`."""

from tome.errors import TomeError
from tome.io.file_sets import require_nonempty
from tome.io.paths import Location
from tome.io.records import to_optional_string
from tome.io.streams import open_binary_file
from tome.io.tfds import find_split, get_feature_values, read_shard
from tome.io.tfrecord import Features
from tome.tasks.examples import Example
from tome.tasks.readers.parsing import require_answer_field, require_nonblank_text

_ANSWER_FEATURES = ("answers", "answer", "answer/value")
_ALIAS_FEATURES = ("answer/matched_wiki_entity_name", "answer/aliases")
WITHHELD_ANSWER = "<unk>"  # the value of every answer in TriviaQA's test split


def read_tfds_questions(location: Location, need_answers: bool) -> list[Example]:
    """Reads questions, deduplicated by ID, since TFDS concatenates TriviaQA's overlapping source files."""
    split = find_split(location)
    if (feature := split.feature or "question") not in split.text_features:
        choices = ", ".join(split.text_features) or "none"
        raise TomeError(f"{location} has no text feature '{feature}'; its text features are {choices}.")
    examples_by_id: dict[str, Example] = {}
    for shard in split.shards:
        with open_binary_file(shard.path) as file:
            for record_location, features in read_shard(file, shard):
                example = _create_example(features, feature, record_location, need_answers)
                examples_by_id.setdefault(example.id or example.location, example)
    return require_nonempty(examples_by_id.values(), location, "questions")


def _create_example(features: Features, text_feature: str, location: str, need_answers: bool) -> Example:
    def get_values(*names: str) -> list[str]:
        return [str(value) for name in names for value in get_feature_values(features, name, location)]

    has_answers = not features.keys().isdisjoint(_ANSWER_FEATURES) and get_values("answer/value") != [WITHHELD_ANSWER]
    answers = tuple(dict.fromkeys(filter(None, get_values(*_ANSWER_FEATURES, *_ALIAS_FEATURES)))) if has_answers else ()
    require_answer_field(answers if has_answers else None, "answers", location, need_answers)
    text, ids = "".join(get_values(text_feature)), get_values("question_id") or get_values("id") or [""]
    return Example(require_nonblank_text(text, location), answers, location, id=to_optional_string(ids[0]))
