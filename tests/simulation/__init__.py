"""A seeded simulation of several servers, users and faults on one real store. `python -m tests.simulation` runs it."""
