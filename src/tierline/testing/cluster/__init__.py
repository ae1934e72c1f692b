"""Local Postgres and Temporal servers, for `tierline cluster` and for tests."""
