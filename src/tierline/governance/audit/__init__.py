"""Audit: verification and reports. All of it reads journals, one session at a time, and runs nothing."""
