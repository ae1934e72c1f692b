"""Downloads a model from the Hugging Face Hub and converts it to GGUF. Only the worker process imports this."""
