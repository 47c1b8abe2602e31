"""Synthetic facts in which a person is a citizen of their birthplace's country, and synthetic table questions."""

import random

from tests.commands import run_tome, write_jsonl
from tome.projects.reasoning.facts import Fact

TOWNS = {f"Town{index}": f"Land{index % 4}" for index in range(12)}
_RNG = random.Random(0)
PEOPLE = {f"Person{index}": _RNG.choice(list(TOWNS)) for index in range(160)}
CITIZENS = [Fact(person, "citizen of", TOWNS[town]) for person, town in PEOPLE.items()]
TEST_FACTS = CITIZENS[::4]
TRAIN_FACTS = [
    *(Fact(town, "in", country) for town, country in TOWNS.items()),
    *(Fact(person, "born in", town) for person, town in PEOPLE.items()),
    *(Fact(person, "likes", f"Land{_RNG.randrange(4)}") for person in PEOPLE),
    *(fact for fact in CITIZENS if fact not in TEST_FACTS),
]


def write_facts(path, facts):
    path.write_text("".join("\t".join(map(str, fact)) + "\n" for fact in facts))
    return path


def write_questions(directory, seed, table_count):
    rng, records = random.Random(seed), []
    for index in range(table_count):
        teams, scores = rng.sample(["Ash", "Elm", "Oak", "Fir", "Yew", "Box"], 5), rng.sample(range(10, 99), 5)
        lines = [f"{team},{score}\n" for team, score in zip(teams, scores, strict=True)]
        (table := directory / f"{seed}-{index}.csv").write_text("Team,Score\n" + "".join(lines))
        row = rng.randrange(4)
        answers = {
            "Which team has the best score?": teams[scores.index(max(scores))],
            f"What is the score of {teams[row]}?": scores[row],
            f"How many teams have a score over {scores[row]}?": sum(score > scores[row] for score in scores),
        }
        records += [{"question": text, "answer": answer, "table": table.name} for text, answer in answers.items()]
    return write_jsonl(directory / f"{seed}.jsonl", records)


def build_train_arguments(gin_files, output_directory, **settings):
    """Returns the arguments of `tome train`. `gin_files` is space-separated; `__` in a setting name denotes a dot."""
    settings = {"MODEL_DIR": output_directory, "Loop.eval_batches": 0, "Optimizer.warmup_steps": 2} | settings
    flags = (f"--gin.{name.replace('__', '.')}={value}" for name, value in settings.items())
    return "train", *(f"--gin_file=reasoning/{name}.gin" for name in gin_files.split()), *flags


def train_model(gin_files, output_directory, **settings):
    run_tome(*build_train_arguments(gin_files, output_directory, **settings))
    return output_directory
