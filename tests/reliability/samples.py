from pathlib import Path

SAMPLE_VERSION_DIRECTORIES = sorted((Path(__file__).parents[1] / "samples").glob("v*/"))
SAMPLE_RUN_DIRECTORY = SAMPLE_VERSION_DIRECTORIES[-1] / "run"
