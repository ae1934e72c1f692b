"""The worker that runs a hub's sessions for Temporal, and the schedules that it fires."""
