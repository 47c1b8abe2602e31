"""The `ModelSpec` of BERT+Entity."""

from tome.jobs.training.job import ModelSpec
from tome.projects.bert_entity.dataset import BertEntityDataset
from tome.projects.bert_entity.model import BertEntityConfig
from tome.projects.bert_entity.predictor import BertEntityPredictor
from tome.projects.bert_entity.training import BertEntityTrainingJob

SPEC = ModelSpec(BertEntityConfig, BertEntityDataset, BertEntityTrainingJob, BertEntityPredictor)
