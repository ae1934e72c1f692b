# A small fleet in containers. It has never been run: see docs/operations.md.
#   AGENT_FOLDER=./shop AGENT=shop:agent POSTGRES_PASSWORD=... TIERLINE_TOKEN=... docker compose up
x-tierline: &tierline
  build: .
  init: true # Reaps what commands and MCP servers leave behind.
  restart: unless-stopped
  stop_grace_period: 40s # More than --drain.
  volumes: ["${AGENT_FOLDER:?the folder of the agent's code}:/agent:ro"]
  env_file: [{ path: agent.env, required: false }] # The keys of its model and tools.
  environment:
    TIERLINE_STORE: postgresql://tierline@postgres/tierline
    PGPASSWORD: ${POSTGRES_PASSWORD:?}
    TIERLINE_TEMPORAL: temporal:7233
    TIERLINE_TOKEN: ${TIERLINE_TOKEN:?}
  depends_on:
    postgres: { condition: service_healthy }
    temporal: { condition: service_healthy }

services:
  serve:
    <<: *tierline
    command: [serve, --host, 0.0.0.0, --agent, "${AGENT:?MODULE:NAME}"]
    ports: ["127.0.0.1:8000:8000"]

  worker:
    <<: *tierline
    command: [worker, --agent, "${AGENT:?MODULE:NAME}"]
    deploy: { replicas: 3 }

  postgres:
    image: pgvector/pgvector:pg18
    environment: { POSTGRES_USER: tierline, POSTGRES_PASSWORD: "${POSTGRES_PASSWORD:?}" }
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck: { test: [CMD, pg_isready, --host, 127.0.0.1, --username, tierline], interval: 2s, retries: 30 }

  temporal: # The development server. In production, name a real one.
    image: temporalio/temporal
    command: [server, start-dev, --headless, --ip, 0.0.0.0, --db-filename, /home/temporal/temporal.db]
    volumes: ["temporal:/home/temporal"]
    healthcheck: { test: [CMD, temporal, operator, cluster, health], interval: 2s, retries: 30 }

volumes:
  postgres:
  temporal:
