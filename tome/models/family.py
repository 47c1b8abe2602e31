"""Type unions over the TOME family: the models that share `Reader`."""

from tome.models.batch_tome import BatchTome, BatchTomeConfig
from tome.models.entity_table import EntityTable, EntityTableConfig
from tome.models.tome import Tome, TomeConfig

AnyReaderConfig = BatchTomeConfig | TomeConfig | EntityTableConfig
ReaderModel = BatchTome | Tome | EntityTable
READER_CONFIG_CLASSES: tuple[type[AnyReaderConfig], ...] = (BatchTomeConfig, TomeConfig, EntityTableConfig)
