"""`make live`: checks Tierline against real models. docs/live.md is the manual."""
