"""The `Predictor` of open question answering."""

import itertools
from collections.abc import Iterator, Sequence

import msgspec

from tome.checkpoints.checkpoint import Checkpoint, check_encoder
from tome.errors import TomeError
from tome.inference.evaluation import check_split
from tome.inference.predictions import open_prediction_writer
from tome.inference.predictor import Predictor
from tome.inference.reader_runner import ReaderRunner
from tome.io.paths import Location
from tome.jobs.memory.document_selection import resolve_document_ids
from tome.memory.manifest import Manifest
from tome.memory.store import Memory
from tome.progress import create_progress_bar
from tome.projects.open_qa.answer_statistics import ANSWER_STATISTICS_FILE, AnswerStatistics
from tome.projects.open_qa.calibration import MIN_PROBABILITY
from tome.projects.open_qa.chains import ChainSearch, Result
from tome.projects.open_qa.entity_search import EntitySearch
from tome.projects.open_qa.metrics import score_entities, score_replies
from tome.projects.open_qa.model import OpenQaConfig
from tome.projects.open_qa.networks import cast_network
from tome.projects.open_qa.passages import PassageIndex
from tome.projects.open_qa.reply import Hop, SpanReply, build_answer, build_evidence, group_candidates
from tome.projects.open_qa.retriever import add_retrievals, load_retriever
from tome.projects.open_qa.search import AnswerSearch, Candidate, Network, Query, retry_unanswered
from tome.tasks.examples import Example, compute_examples_fingerprint
from tome.tasks.metrics.scoring import Scores
from tome.tasks.readers.questions import read_questions
from tome.text.tokenizer import Tokenizer

RERANKER_TOKENIZER_FILE = "reranker_tokenizer.json"
MAX_QUESTION_CHARACTERS = 2000
_QUESTIONS_PER_CHUNK = 64


class OpenQaPredictor(Predictor[OpenQaConfig]):
    """Answers from the latest state of the memory. With `no_memory`, it retrieves by BM25 alone, in one hop."""

    TASKS = ("open_qa", "entity_qa")

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: OpenQaConfig,
        *,
        memory: Location | None = None,
        no_memory: bool = False,
        predictions: Location | None = None,
        within: Sequence[Location] = (),
        min_probability: float = MIN_PROBABILITY,
    ) -> None:
        if not 0 <= min_probability <= 1:
            raise TomeError(f"--min-probability must be between 0 and 1, got {min_probability}.")
        source = checkpoint.open_memory(memory)
        super().__init__(checkpoint, config)
        self._uses_entities, self._predictions_path = not no_memory, predictions
        self._within, self._min_probability = within, min_probability
        self._reader, self._reranker = Network(cast_network(self.model.reader), self.tokenizer), None
        if config.reranker:
            tokenizer = Tokenizer.from_bytes(checkpoint.read_file(RERANKER_TOKENIZER_FILE))
            self._reranker = Network(cast_network(self.model.reranker), tokenizer)
        self._statistics = AnswerStatistics()
        if any(blob.name == ANSWER_STATISTICS_FILE for blob in checkpoint.metadata.files):
            self._statistics = msgspec.json.decode(checkpoint.read_file(ANSWER_STATISTICS_FILE), type=AnswerStatistics)
        self._index: PassageIndex | None = None
        self._retriever: ReaderRunner | None = None
        self.use(source)

    def use(self, memory: Memory) -> None:
        """Switches to `memory`, which must come from the same encoder."""
        check_encoder(memory, self.checkpoint.metadata.encoder, self.checkpoint.stage_directory)
        memory = Memory.open(memory.directory.url)  # a snapshot that the caller's edits do not change
        if self.config.retriever and self._uses_entities and not self._retriever:
            self._retriever = load_retriever(self.checkpoint, self.config.retriever, self.weights, memory.directory.url)
        if self._retriever and self._retriever.memory.manifest != memory.manifest:
            self._retriever.use(memory)
        self._index = PassageIndex(memory, self._index)
        self.memory, self.catalog = memory, memory.catalogue
        self._search = AnswerSearch(self._index, self._reader, self._reranker)

    def refresh_memory(self) -> None:
        """Reopens the memory if it has been edited."""
        if self.memory.directory.read_manifest(Manifest) != self.memory.manifest:
            self.use(self.memory)

    def ask(self, question: str, *, answers: int = 5, evidence: int = 3, within: Sequence[Location] = ()) -> SpanReply:
        """Answers `question` from the documents `within` (IDs, paths or file names; default: all), or abstains."""
        (reply,) = self.ask_all([question], answers=answers, evidence=evidence, within=within)
        return reply

    def ask_all(
        self,
        questions: Sequence[str | Example],
        *,
        answers: int = 5,
        evidence: int = 3,
        within: Sequence[Location] = (),
    ) -> Iterator[SpanReply]:
        examples = [Example(question) if isinstance(question, str) else question for question in questions]
        for example in examples:
            if not 0 < (length := len(example.text.strip())) <= MAX_QUESTION_CHARACTERS:
                raise TomeError(
                    f"{example.location} has {length:,} characters; expected 1 to {MAX_QUESTION_CHARACTERS:,}."
                )
        with create_progress_bar("Answering", len(examples), "question") as bar:
            for chunk in itertools.batched((example.text for example in examples), _QUESTIONS_PER_CHUNK, strict=False):
                results = self.search_answers(chunk, within or self._within)
                yield from [self._build_reply(*pair, answers, evidence) for pair in zip(chunk, results, strict=True)]
                bar.update(len(chunk))

    def predict_file(self, data: Location) -> Iterator[SpanReply]:
        return self.ask_all(read_questions(data, need_answers=False))

    def evaluate_task(self, task: str, data: Location) -> Scores:
        examples = read_questions(data, need_answers=False)
        if not any(example.answers for example in examples):
            raise TomeError(f'No question in {data} has "answers". Use `tome predict` for unlabeled questions.')
        check_split(self.checkpoint, compute_examples_fingerprint(examples), None, data)
        with open_prediction_writer(self._predictions_path) as write_record:
            replies = list(self.ask_all(examples))
            for reply in replies:
                write_record(reply)
        return (
            score_replies(examples, replies) if task == "open_qa" else score_entities(examples, replies, self.catalog)
        )

    def search_answers(self, questions: Sequence[str], within: Sequence[Location] = ()) -> list[Result]:
        """Returns the candidates for each question, through a bridge entity where the question describes one."""
        self.refresh_memory()
        is_allowed = None
        if within:
            names = [within] if isinstance(within, str) else list(map(str, within))
            rows = self.memory.rows_of_documents(document_ids := resolve_document_ids(self.memory, names))
            if missing := set(document_ids).difference(self.memory.get_document_ids(rows)):
                raise TomeError(f"{self.memory.directory} has no document '{min(missing)}'. See `tome memory list`.")
            is_allowed = self._search.index.get_passage_mask(rows)
        mentions = [self.catalog.find(question) if self._uses_entities else [] for question in questions]
        queries = [
            Query(question, [entity for _, _, entity in spans], is_allowed)
            for question, spans in zip(questions, mentions, strict=True)
        ]
        return ChainSearch(self._search.index, self._find_candidates).find_results(queries, mentions)

    def _find_candidates(self, queries: Sequence[Query]) -> list[list[Candidate]]:
        if not (self._retriever and queries):
            return self._search.find_candidates(queries)
        queries = add_retrievals(self._retriever, self._search.index, queries)
        results = EntitySearch(self._search, self._statistics).find_candidates(queries)
        return retry_unanswered(results, queries, self._search.find_candidates)

    def _build_reply(self, question: str, result: Result, answer_count: int, evidence_count: int) -> SpanReply:
        answers, groups = [], group_candidates(result.candidates)
        for group in groups[:answer_count] if groups and groups[0][0].probability >= self._min_probability else ():
            last_hop = Hop(result.second_question, group[0].text, build_evidence(group[0], self.catalog))
            chain = [result.first_hop, last_hop] if result.first_hop else []
            answers.append(build_answer(group, self.catalog, evidence_count, chain))
        return SpanReply(question, [self.catalog.get_name(span[2]) for span in self.catalog.find(question)], answers)
