"""Code shared by the trained linkers: BERT+Entity, CHOLAN and GENRE."""
