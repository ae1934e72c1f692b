# One image for `tierline serve` and `tierline worker`. It has never been built: see docs/operations.md.
FROM python:3.13-slim
# A workspace needs git for checkpoints, and bubblewrap for its shell.
RUN apt-get update && apt-get install --yes --no-install-recommends bubblewrap git && rm -rf /var/lib/apt/lists/*
# The mounted folder belongs to a user of the host, and git refuses another user's repository.
RUN useradd --create-home tierline && git config --system safe.directory /agent
COPY pyproject.toml requirements.lock README.md LICENSE /source/
COPY src /source/src
# Add the extras, and the packages, that your agent needs.
RUN pip install --no-cache-dir --constraint /source/requirements.lock \
    "/source[a2a,azure,bedrock,code,embeddings,flowgram,knowledge,mcp,otel,postgres,serve,temporal,vertex,web]"
USER tierline
WORKDIR /agent
ENTRYPOINT ["tierline"]
