"""The strict server's mock of Amazon Bedrock's Converse API."""
