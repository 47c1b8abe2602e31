"""Reading input files, local or remote: paths, listing, format detection, decompression, decoding and parsing."""
