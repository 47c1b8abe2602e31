"""The passes that build a corpus from input files, on local processes or on Apache Beam."""
