"""Converts models of the BERT family, which give embeddings or rank texts."""
