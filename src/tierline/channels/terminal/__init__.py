"""The conversation that bare `tierline` starts. It is a client of the workbench, and knows only what events say."""
