"""Tool policies: rules, conditions, shell and path matching, permission modes and linting."""
