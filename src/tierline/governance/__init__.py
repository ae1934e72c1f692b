"""Governance: policies, taint tracking, budgets, rate limits, audit and telemetry."""
