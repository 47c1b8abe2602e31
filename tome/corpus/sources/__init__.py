"""Discovery and parsing of corpus input: wikitext, JSON, Parquet, TFRecord files and TFDS data sets."""
