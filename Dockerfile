# One image for `tierline serve` and `tierline worker`. It has never been built: see docs/operations.md.
FROM python:3.13-slim
RUN useradd --create-home tierline
COPY pyproject.toml requirements.lock README.md LICENSE /source/
COPY src /source/src
# Add the extras, and the packages, that your agent needs.
RUN pip install --no-cache-dir --constraint /source/requirements.lock "/source[a2a,code,mcp,otel,postgres,serve,temporal,web]"
USER tierline
WORKDIR /agent
ENTRYPOINT ["tierline"]
