"""Search building blocks: full-text tokenization, embeddings, hybrid scoring and reranking."""
