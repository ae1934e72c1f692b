"""The routes of the REST API and of FlowGram's task API."""
